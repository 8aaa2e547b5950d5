"""The engine's loop, on one thread: launch the next step, then digest the one before it."""

import time
from collections import Counter
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Int

from specjax.engine.plan import Plan, Program
from specjax.engine.ranks import Ranks, busiest, place
from specjax.engine.request import Request
from specjax.engine.runner import Runner
from specjax.engine.scheduler import Seat
from specjax.engine.tuner import Tuner


class Flight(NamedTuple):
    """A step that the device has been given."""

    result: Int[Array, "B run"]
    rows: dict[int, Seat]  # those that will emit
    program: Program | None  # None for prefill
    launched: float


class Core:
    def __init__(self, runner: Runner, plan: Plan | None = None) -> None:
        """`plan` may narrow the runner's to some of its programs."""
        self.runner, self.plan = runner, plan or runner.plan
        self.ranks, self.tuner = Ranks(self.plan.pool, self.plan.ranks), Tuner(runner.costs, self.plan.ranks)
        self.rounds: Counter[Program] = Counter()
        self.passes = self.tokens = 0  # verify passes summed over requests, and the tokens that they emitted
        self.seconds = 0.0  # that those rounds took
        self._speculative = any(program.shape.steps for program in self.plan.decodes)
        self._flight: Flight | None = None
        self._landed = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._flight or self.ranks.running or self.ranks.waiting)

    def add(self, request: Request) -> None:
        if request.length >= request.limit:
            request.end({"type": "length", "length": 0})
        else:
            self.ranks.add(request)

    def abort(self, request: Request, message: str) -> None:
        self.ranks.remove(request)
        request.end({"type": "abort", "message": message})

    def abort_all(self, message: str) -> None:
        for request in self.ranks.requests():
            self.abort(request, message)

    def step(self) -> None:
        # Prefill and decode take turns, so that neither a long prompt nor a full batch starves the other.
        after_prefill = self._flight is not None and self._flight.program is None
        first, second = (self._decode, self._prefill) if after_prefill else (self._prefill, self._decode)
        previous, self._flight = self._flight, first() or second()
        if previous:
            self._digest(previous)

    def _prefill(self) -> Flight | None:
        if not (tiles := self.ranks.next_tiles(self.plan.tile, self.plan.chunk)):
            return None
        seats = [tile.seat for tile in tiles]
        size = next(size for size in self.plan.prefills if size >= busiest(seats))
        placed = dict(zip(place(seats, size), tiles, strict=True))
        rows, now = {row: tile.seat for row, tile in placed.items() if tile.final}, time.perf_counter()
        return self._take_off(Flight(self.runner.prefill(size, placed), rows, None, now))

    def _decode(self) -> Flight | None:
        if not (seats := self.ranks.decodable()):
            return None
        program = self.tuner.choose(self.plan.options(busiest(seats)), len(seats))
        if not (seats := self.ranks.reserve(seats, _longest_run(program))):
            return None
        rows, now = dict(zip(place(seats, program.batch), seats, strict=True)), time.perf_counter()
        return self._take_off(Flight(self.runner.decode(program, rows), rows, program, now))

    def _take_off(self, flight: Flight) -> Flight:
        for seat in flight.rows.values():
            seat.flights += 1
            seat.ahead += _longest_run(flight.program)
        return flight

    def _digest(self, flight: Flight) -> None:
        result, program = np.asarray(flight.result).tolist(), flight.program
        started, self._landed = max(flight.launched, self._landed), time.perf_counter()
        drafts = program.shape.nodes - 1 if program and self._speculative else None
        counts = []
        for row, seat in flight.rows.items():
            seat.flights -= 1
            seat.ahead -= _longest_run(program)
            count, *tokens = result[row]
            if count and self.ranks.holds(seat):
                counts.append(count)
                seat.request.commit(tokens[:count], drafts)
                if seat.request.finish_reason:
                    self.ranks.remove(seat.request)
        if program and counts:
            self.rounds[program] += 1
            self.passes, self.tokens = self.passes + len(counts), self.tokens + sum(counts)
            self.seconds += self._landed - started
            self.tuner.observe(program, len(counts), sum(counts) - len(counts), self._landed - started)


def _longest_run(program: Program | None) -> int:
    return program.shape.steps + 1 if program else 1

"""The engine's loop, on one thread: launch the next step, then digest the one before it."""

import time
from collections import Counter
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Int

from specjax.engine.plan import Plan, Program
from specjax.engine.request import Request
from specjax.engine.runner import Runner
from specjax.engine.scheduler import Scheduler, Seat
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
        self.scheduler, self.tuner = Scheduler(runner.plan.pool), Tuner(runner.costs)
        self.rounds: Counter[Program] = Counter()
        self.passes = self.tokens = 0  # verify passes summed over requests, and the tokens that they emitted
        self.seconds = 0.0  # that those rounds took
        self._speculative = any(program.shape.steps for program in self.plan.decodes)
        self._flight: Flight | None = None
        self._landed = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._flight or self.scheduler.seats or self.scheduler.waiting)

    def add(self, request: Request) -> None:
        if request.length >= request.limit:
            request.end({"type": "length", "length": 0})
        else:
            self.scheduler.waiting.append(request)

    def abort(self, request: Request, message: str) -> None:
        self.scheduler.remove(request)
        request.end({"type": "abort", "message": message})

    def abort_all(self, message: str) -> None:
        for request in [*self.scheduler.seats, *self.scheduler.waiting]:
            self.abort(request, message)

    def step(self) -> None:
        # Prefill and decode take turns, so that neither a long prompt nor a full batch starves the other.
        after_prefill = self._flight is not None and self._flight.program is None
        first, second = (self._decode, self._prefill) if after_prefill else (self._prefill, self._decode)
        previous, self._flight = self._flight, first() or second()
        if previous:
            self._digest(previous)

    def _prefill(self) -> Flight | None:
        if not (tiles := self.scheduler.next_tiles(self.plan.tile, self.plan.chunk)):
            return None
        rows, now = {row: tile.seat for row, tile in enumerate(tiles) if tile.final}, time.perf_counter()
        return self._take_off(Flight(self.runner.prefill(tiles), rows, None, now))

    def _decode(self) -> Flight | None:
        if not (seats := self.scheduler.decodable()):
            return None
        program = self.tuner.choose(self.plan.options(len(seats)), len(seats))
        if not (seats := self.scheduler.reserve(seats, _longest_run(program))):
            return None
        now = time.perf_counter()
        return self._take_off(Flight(self.runner.decode(program, seats), dict(enumerate(seats)), program, now))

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
            if count and self.scheduler.holds(seat):
                counts.append(count)
                seat.request.commit(tokens[:count], drafts)
                if seat.request.finish_reason:
                    self.scheduler.remove(seat.request)
        if program and counts:
            self.rounds[program] += 1
            self.passes, self.tokens = self.passes + len(counts), self.tokens + sum(counts)
            self.seconds += self._landed - started
            self.tuner.observe(program, len(counts), sum(counts) - len(counts), self._landed - started)


def _longest_run(program: Program | None) -> int:
    return program.shape.steps + 1 if program else 1

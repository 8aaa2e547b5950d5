"""Where host and device meet: it describes requests in rows, with one array in and one array out for each step."""

import time
from collections.abc import Mapping
from typing import Self

import jax
import numpy as np
from jaxtyping import Array, Int
from tqdm.auto import tqdm

from specjax.engine.device import Device, Job
from specjax.engine.lockstep import Link
from specjax.engine.plan import Plan, Program
from specjax.engine.programs import FLOATS, LIMIT, SEEDS, SLOT, STOPS, TABLE, TOP_K, Step
from specjax.engine.scheduler import Seat, Tile
from specjax.sampling import seed_words
from specjax.step.state import Pair, State


def jobs(plan: Plan, sketch: tuple[Pair, State], decode: str = "specjax:decode_step") -> dict[Program | int, Job]:
    """Every program that the engine runs. A prefill's key is its number of rows."""

    def step(program: Program | None) -> Step:
        return Step(program, plan.pool.table_width, plan.rejection, decode, sketch)

    prefills: dict[Program | int, Job] = {size: (step(None), (_padding(plan, size),)) for size in plan.prefills}
    return prefills | {program: (step(program), (_padding(plan, program),)) for program in plan.decodes}


def _padding(plan: Plan, key: Program | int) -> Int[np.ndarray, "rows columns"]:
    size, tile = (key.batch, 0) if isinstance(key, Program) else (key, 3 + plan.tile)
    rows = np.zeros((plan.ranks * size, TABLE + plan.pool.table_width + tile), np.int32)
    rows[:, SLOT] = -1
    return rows


class Runner:
    """Launches return at once, with a row of [count, tokens...] for each input row."""

    def __init__(
        self,
        pair: Pair,
        plan: Plan,
        progress: bool = False,
        decode: str = "specjax:decode_step",
        link: Link | None = None,
    ) -> None:
        self.plan, self._progress = plan, progress
        self.device = Device(pair, plan.pool, link)
        self.device.compile(jobs(plan, self.device.sketch, decode), progress)
        self._columns = TABLE + plan.pool.table_width
        self._rows = np.zeros((plan.ranks, plan.pool.slots, self._columns), np.int32)
        self._described: dict[tuple[int, int], tuple[Seat, int]] = {}  # whom each row describes, with how many pages
        self.costs: dict[Program, float] = {}  # seconds

    def warm_up(self) -> Self:
        """Waits for the compiler, then runs and times every program. Nothing compiles after this."""
        self.device.wait()
        for key in tqdm(self.device.programs, desc="Timing", disable=not self._progress):
            seconds = self._time(key)
            if isinstance(key, Program):
                self.costs[key] = seconds
        return self

    def prefill(self, size: int, tiles: Mapping[int, Tile]) -> Int[Array, "B 2"]:
        rows = _padding(self.plan, size)
        for row, tile in tiles.items():
            described = [tile.start, len(tile.tokens), tile.final, *tile.tokens]
            rows[row, : self._columns + len(described)] = np.concatenate([self._row(tile.seat), described])
        return self.device.launch(size, rows)

    def decode(self, program: Program, seats: Mapping[int, Seat]) -> Int[Array, "B run"]:
        rows = _padding(self.plan, program)
        rows[list(seats)] = [self._row(seat) for seat in seats.values()]
        return self.device.launch(program, rows)

    def _row(self, seat: Seat) -> np.ndarray:
        row, (known, pages) = self._rows[seat.rank, seat.slot], self._described.get((seat.rank, seat.slot), (None, 0))
        if known is not seat:
            request, params, pages = seat.request, seat.request.params, 0
            row[SLOT], row[LIMIT], row[TOP_K] = seat.slot, request.limit, max(params.top_k, 0)
            temperature = 0 if params.greedy else params.temperature
            row[FLOATS] = np.array([temperature, params.top_p, params.min_p], np.float32).view(np.int32)
            row[SEEDS] = seed_words(request.seed, request.choice)
            # The host checks every stop; knowing the first few only spares the device a round.
            row[STOPS] = [*request.stop_ids, *[-1] * 8][:8]
        row[TABLE + pages : TABLE + len(seat.pages)] = seat.pages[pages:]
        self._described[seat.rank, seat.slot] = (seat, len(seat.pages))
        return row

    def _time(self, key: Program | int) -> float:
        """The program's best time on made-up requests that share page 0."""
        rows, times = _padding(self.plan, key), list[float]()
        rows[:, SLOT] = np.arange(len(rows)) % (len(rows) // self.plan.ranks)
        rows[:, LIMIT] = self.plan.pool.context_length
        # The first run also loads the program. Only a CPU's slow steps make that too small to matter.
        least = 1 if jax.default_backend() == "cpu" else 3
        while len(times) < least or (len(times) < 5 and sum(times) < 0.3):
            self.device.fill("live", True)
            self.device.fill("lengths", 0)
            start = time.perf_counter()
            np.asarray(self.device.launch(key, rows))
            times.append(time.perf_counter() - start)
        return min(times)

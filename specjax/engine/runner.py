"""Where host and device meet: the compiled programs, with one array in and one array out for each step."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Array, Int
from tqdm.auto import tqdm

from specjax.engine import traces
from specjax.engine.plan import Plan, Program
from specjax.engine.programs import FLOATS, LIMIT, SEEDS, SLOT, STOPS, TABLE, TOP_K, Step
from specjax.engine.scheduler import Seat, Tile
from specjax.sampling import seed_words
from specjax.step.state import Pair, init_state


class Runner:
    """Owns the device state. Launches return at once, with a row of [count, tokens...] for each input row."""

    def __init__(self, pair: Pair, plan: Plan, progress: bool = False, decode: str = "specjax:decode_step") -> None:
        self.plan = plan
        # Flattened once: walking the modules at every call would take longer than the launch.
        self.weights = jax.tree.leaves(pair)
        self._state, self._state_structure = jax.tree.flatten(jax.jit(init_state, static_argnums=1)(pair, plan.pool))
        self._columns = TABLE + plan.pool.table_width
        self._rows = np.zeros((plan.pool.slots, self._columns), np.int32)
        self._described: dict[int, tuple[Seat, int]] = {}  # whom each slot's row describes, with how many pages
        self.programs: dict[Program | int, Any] = {}  # a prefill's key is its number of rows
        self.costs: dict[Program, float] = {}  # seconds
        self._progress = progress
        self._compiling = self._compile(pair, decode)

    def wait(self) -> None:
        self.programs = {key: future.result() for key, future in self._compiling.items()}
        self._bar.close()

    def warm_up(self) -> Self:
        """Waits for the compiler, then runs and times every program. Nothing compiles after this."""
        self.wait()
        for key in tqdm(self.programs, desc="Timing", disable=not self._progress):
            seconds = self._time(key)
            if isinstance(key, Program):
                self.costs[key] = seconds
        return self

    def release(self) -> None:
        """Frees the caches now, whoever still refers to this object."""
        for array in self._state:
            array.delete()
        self.weights = []

    def prefill(self, tiles: Sequence[Tile]) -> Int[Array, "B 2"]:
        size = next(size for size in self.plan.prefills if size >= len(tiles))
        rows = self._padding(size)
        for row, tile in zip(rows, tiles, strict=False):
            described = [tile.start, len(tile.tokens), tile.final, *tile.tokens]
            row[: self._columns + len(described)] = np.concatenate([self._row(tile.seat), described])
        return self._launch(size, rows)

    def decode(self, program: Program, seats: Sequence[Seat]) -> Int[Array, "B run"]:
        rows = self._padding(program)
        rows[: len(seats)] = [self._row(seat) for seat in seats]
        return self._launch(program, rows)

    def _launch(self, key: Program | int, rows: np.ndarray) -> Int[Array, "B run"]:
        self._state, result = self.programs[key](self.weights, self._state, rows)
        result.copy_to_host_async()
        return result

    def _padding(self, key: Program | int) -> np.ndarray:
        shape = (key.batch, self._columns) if isinstance(key, Program) else (key, self._columns + 3 + self.plan.tile)
        rows = np.zeros(shape, np.int32)
        rows[:, SLOT] = -1
        return rows

    def _row(self, seat: Seat) -> np.ndarray:
        row, (known, pages) = self._rows[seat.slot], self._described.get(seat.slot, (None, 0))
        if known is not seat:
            request, params, pages = seat.request, seat.request.params, 0
            row[SLOT], row[LIMIT], row[TOP_K] = seat.slot, request.limit, max(params.top_k, 0)
            temperature = 0 if params.greedy else params.temperature
            row[FLOATS] = np.array([temperature, params.top_p, params.min_p], np.float32).view(np.int32)
            row[SEEDS] = seed_words(request.seed, request.choice)
            # The host checks every stop; knowing the first few only spares the device a round.
            row[STOPS] = [*request.stop_ids, *[-1] * 8][:8]
        row[TABLE + pages : TABLE + len(seat.pages)] = seat.pages[pages:]
        self._described[seat.slot] = (seat, len(seat.pages))
        return row

    def _compile(self, pair: Pair, decode: str) -> dict[Program | int, Future]:
        """Starts compiling every program, side by side. Missing traces are made by helpers, or else right here."""
        plan, folder, ours = self.plan, traces.folder(), traces.describe(pair)
        sketch = traces.sketch((pair, jax.tree.unflatten(self._state_structure, self._state)))
        keys: list[Program | int] = [*plan.prefills, *plan.decodes]
        helpers = traces.helpers()
        pool, turns, futures = ThreadPoolExecutor(min(traces.cores(), 16)), threading.Semaphore(helpers), {}

        def lower(function: Callable[..., Any], key: Program | int) -> Any:
            jitted = jax.jit(lambda *args: function(*args), donate_argnums=1)
            return jitted.lower(self.weights, self._state, self._padding(key))

        def with_helper(trace: traces.Trace, key: Program | int) -> Any:
            with turns:
                function = trace.make_elsewhere()
            return lower(function, key).compile()

        self._bar = tqdm(total=len(keys), desc="Compiling", disable=not self._progress)
        for key in keys:
            step = Step(
                key if isinstance(key, Program) else None, plan.pool.table_width, plan.rejection, decode, sketch
            )
            if not folder or not ours:
                futures[key] = pool.submit(lower(step, key).compile)
            else:
                trace = traces.Trace(step, (self.weights, self._state, self._padding(key)), f"{ours} {step}", folder)
                stored = trace.read()
                if stored or helpers < 2:
                    futures[key] = pool.submit(lower(stored or trace.make(), key).compile)
                else:
                    futures[key] = pool.submit(with_helper, trace, key)
            futures[key].add_done_callback(lambda _: self._bar.update())
        pool.shutdown(wait=False)
        return futures

    def _time(self, key: Program | int) -> float:
        """The program's best time on made-up requests that share page 0."""
        rows, times, slots = self._padding(key), list[float](), self.plan.pool.slots
        rows[:, SLOT], rows[:, LIMIT] = np.arange(len(rows)), self.plan.pool.context_length
        # The first run also loads the program. Only a CPU's slow steps make that too small to matter.
        least = 1 if jax.default_backend() == "cpu" else 3
        while len(times) < least or (len(times) < 5 and sum(times) < 0.3):
            live, lengths = jax.device_put((np.ones(slots, bool), np.zeros(slots, np.int32)))
            state = jax.tree.unflatten(self._state_structure, self._state)
            self._state = jax.tree.leaves(state._replace(live=live, lengths=lengths))
            start = time.perf_counter()
            np.asarray(self._launch(key, rows))
            times.append(time.perf_counter() - start)
        return min(times)

"""Where host and device meet: the compiled programs, with one array in and one array out for each step."""

import functools
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int
from tqdm.auto import tqdm

from specjax.engine import traces
from specjax.engine.plan import Plan, Program
from specjax.engine.scheduler import Seat, Tile
from specjax.sampling import Sampling, seed_words
from specjax.step.state import Batch, Chunk, Pair, Round, State, init_state
from specjax.step.steps import decode_step, prefill

# The columns of a row of input. The page table follows them, and in prefill the tile follows that.
_SLOT, _LIMIT, _TOP_K, _FLOATS, _SEEDS, _STOPS, _TABLE = 0, 1, 2, slice(3, 6), slice(6, 8), slice(8, 16), 16


def _batch(rows: Int[Array, "B columns"], table_width: int) -> Batch:
    temperature, top_p, min_p = jax.lax.bitcast_convert_type(rows[:, _FLOATS], jnp.float32).T
    sampling = Sampling(temperature, rows[:, _TOP_K], top_p, min_p, rows[:, _SEEDS])
    return Batch(rows[:, _SLOT], rows[:, _TABLE : _TABLE + table_width], rows[:, _LIMIT], rows[:, _STOPS], sampling)


class Runner:
    """Owns the device state. Launches return at once, with a row of [count, tokens...] for each input row."""

    def __init__(
        self, pair: Pair, plan: Plan, progress: bool = False, step: Callable[..., tuple[State, Round]] = decode_step
    ) -> None:
        self.plan, self._step = plan, step
        # Flattened once: walking the modules at every call would take longer than the launch.
        self.weights, self._structure = jax.tree.flatten(pair)
        self._state, self._state_structure = jax.tree.flatten(jax.jit(init_state, static_argnums=1)(pair, plan.pool))
        ours = traces.describe(pair)
        self._description = ours and f"{ours} {plan.pool} {plan.tile} {plan.rejection} {step.__name__}"
        self._columns = _TABLE + plan.pool.table_width
        self._rows = np.zeros((plan.pool.slots, self._columns), np.int32)
        self._described: dict[int, tuple[Seat, int]] = {}  # whom each slot's row describes, with how many pages
        self.programs: dict[Program | int, Any] = {}  # a prefill's key is its number of rows
        self.costs: dict[Program, float] = {}  # seconds
        self._progress = progress
        self._compiling = self._compile()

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
        rows[:, _SLOT] = -1
        return rows

    def _row(self, seat: Seat) -> np.ndarray:
        row, (known, pages) = self._rows[seat.slot], self._described.get(seat.slot, (None, 0))
        if known is not seat:
            request, params, pages = seat.request, seat.request.params, 0
            row[_SLOT], row[_LIMIT], row[_TOP_K] = seat.slot, request.limit, max(params.top_k, 0)
            temperature = 0 if params.greedy else params.temperature
            row[_FLOATS] = np.array([temperature, params.top_p, params.min_p], np.float32).view(np.int32)
            row[_SEEDS] = seed_words(request.seed, request.choice)
            # The host checks every stop; knowing the first few only spares the device a round.
            row[_STOPS] = [*request.stop_ids, *[-1] * 8][:8]
        row[_TABLE + pages : _TABLE + len(seat.pages)] = seat.pages[pages:]
        self._described[seat.slot] = (seat, len(seat.pages))
        return row

    def _run(
        self, key: Program | int, weights: list[Array], leaves: list[Array], rows: Int[Array, "B columns"]
    ) -> tuple[list[Array], Int[Array, "B run"]]:
        state = jax.tree.unflatten(self._state_structure, leaves)
        pair, batch = jax.tree.unflatten(self._structure, weights), _batch(rows, self.plan.pool.table_width)
        if isinstance(key, Program):
            state, done = self._step(pair, state, batch, key.shape, budget=key.budget, rejection=self.plan.rejection)
        else:
            starts, counts, final = rows[:, self._columns : self._columns + 3].T
            state, done = prefill(pair, state, Chunk(batch, rows[:, self._columns + 3 :], starts, counts, final > 0))
        return jax.tree.leaves(state), jnp.concatenate([done.counts[:, None], done.tokens], 1)

    def _compile(self) -> dict[Program | int, Future]:
        """Tracing holds the interpreter and compiling does not, so this thread traces while others compile."""
        keys: list[Program | int] = [*self.plan.prefills, *self.plan.decodes]
        self._bar = tqdm(total=len(keys), desc="Compiling", disable=not self._progress)
        pool, futures = ThreadPoolExecutor(min(os.cpu_count() or 1, 16)), {}
        for key in keys:
            function: Callable[..., Any] = functools.partial(self._run, key)
            args = (self.weights, self._state, self._padding(key))
            if self._description:
                function = traces.traced(function, args, f"{self._description} {key!r}")
            futures[key] = pool.submit(jax.jit(function, donate_argnums=1).lower(*args).compile)
            futures[key].add_done_callback(lambda _: self._bar.update())
        pool.shutdown(wait=False)
        return futures

    def _time(self, key: Program | int) -> float:
        """The program's best time on made-up requests that share page 0."""
        rows, times, slots = self._padding(key), list[float](), self.plan.pool.slots
        rows[:, _SLOT], rows[:, _LIMIT] = np.arange(len(rows)), self.plan.pool.context_length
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

"""The steps as the engine calls them: flat lists of arrays, with one int32 array in and one out."""

import pkgutil
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax.engine.plan import Program
from specjax.sampling import Sampling
from specjax.step.state import Batch, Chunk, Pair, State
from specjax.step.steps import prefill

# The columns of a row of input. In prefill, the page table is followed by start, count, final and the tile.
SLOT, LIMIT, TOP_K, FLOATS, SEEDS, STOPS, TABLE = 0, 1, 2, slice(3, 6), slice(6, 8), slice(8, 16), 16


@dataclass(frozen=True)
class Step:
    """Returns the state's leaves, and a row of [count, tokens...] for each row. Another process can trace it."""

    program: Program | None  # None for prefill
    table_width: int
    rejection: bool
    decode: str  # the decode step, as module:name
    sketch: tuple[Pair, State] = field(repr=False)  # the weights and the state, with shapes for leaves

    def __call__(
        self, weights: list[Array], leaves: list[Array], rows: Int[Array, "B columns"]
    ) -> tuple[list[Array], Int[Array, "B run"]]:
        pair, state = jax.tree.unflatten(jax.tree.structure(self.sketch), [*weights, *leaves])
        temperature, top_p, min_p = jax.lax.bitcast_convert_type(rows[:, FLOATS], jnp.float32).T
        sampling = Sampling(temperature, rows[:, TOP_K], top_p, min_p, rows[:, SEEDS])
        table, tile = jnp.split(rows[:, TABLE:], [self.table_width], axis=1)
        batch = Batch(rows[:, SLOT], table, rows[:, LIMIT], rows[:, STOPS], sampling)
        if self.program:
            decode, shape, budget = pkgutil.resolve_name(self.decode), self.program.shape, self.program.budget
            state, done = decode(pair, state, batch, shape, budget=budget, rejection=self.rejection)
        else:
            state, done = prefill(pair, state, Chunk(batch, tile[:, 3:], tile[:, 0], tile[:, 1], tile[:, 2] > 0))
        return jax.tree.leaves(state), jnp.concatenate([done.counts[:, None], done.tokens], 1)

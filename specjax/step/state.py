"""The values that the steps take and return."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax.drafters.base import Context, Drafter
from specjax.models.cache import KVCache, Pool
from specjax.models.decoder import Decoder
from specjax.sampling import Sampling

FAILED = -1  # emitted in place of a token when the target's logits hold a NaN


class Pair(NamedTuple):
    """All weights."""

    target: Decoder
    drafter: Drafter


class State(NamedTuple):
    """All that changes. Each step consumes it and returns the next."""

    cache: KVCache
    draft: Any
    history: Int[Array, "slots context"]  # each request's prompt and output
    lengths: Int[Array, "slots"]  # its tokens in the cache, which is also the root's position
    live: Bool[Array, "slots"]  # from the end of its prefill until a stop token or its limit
    record: Float[Array, "slots 2"]  # its drafts lately accepted, and as many as their scores promised


class Batch(NamedTuple):
    """The requests of a step. The host owns all of this."""

    slots: Int[Array, "B"]  # -1 marks padding
    page_table: Int[Array, "B W"]
    limits: Int[Array, "B"]  # the most tokens, prompt and output together; the table must reach the step's end
    stop_ids: Int[Array, "B stops"]  # padded with -1
    sampling: Sampling


class Chunk(NamedTuple):
    """Prompt tokens in tiles of Q. The tiles of one prompt are consecutive rows, in order."""

    batch: Batch  # one row a tile
    tokens: Int[Array, "B Q"]
    starts: Int[Array, "B"]
    counts: Int[Array, "B"]  # 0 for padding
    final: Bool[Array, "B"]  # whether the tile ends its prompt


class Round(NamedTuple):
    """What a step emitted."""

    tokens: Int[Array, "B Q"]
    counts: Int[Array, "B"]  # how many of them are real: the run ends at a stop token or the limit
    accepted: Int[Array, "B"]  # drafts that the target agreed with, even past that end
    verified: Int[Array, "B"]  # nodes that the target ran, counting the root
    path: Int[Array, "B Q"]  # the node that each token follows


def init_state(pair: Pair, pool: Pool) -> State:
    return State(
        cache=pair.target.stack.init(pool),
        draft=pair.drafter.init(pool),
        history=jnp.zeros((pool.slots, pool.context_length), jnp.int32),
        lengths=jnp.zeros(pool.slots, jnp.int32),
        live=jnp.zeros(pool.slots, bool),
        record=jnp.zeros((pool.slots, 2), jnp.float32),
    )


def context_of(state: State, batch: Batch, rejection: bool) -> Context:
    slots = jnp.maximum(batch.slots, 0)
    live = (batch.slots >= 0) & state.live[slots]
    lengths = jnp.where(live, state.lengths[slots], 0)
    root = state.history[slots, lengths]
    history, backend = state.history[slots], state.cache.backend
    return Context(history, root, lengths, live, slots, batch.page_table, batch.sampling, rejection, backend)


def emit(
    state: State, batch: Batch, roots: Int[Array, "B"], tokens: Int[Array, "B Q"], counts: Int[Array, "B"]
) -> tuple[State, Int[Array, "B"]]:
    """Appends each run after position `roots`, cut at its first stop token or its limit. Returns its length."""
    column = jnp.arange(tokens.shape[1])
    stops = (tokens[..., None] == batch.stop_ids[:, None]).any(-1) | (tokens == FAILED)
    stops |= roots[:, None] + column + 2 >= batch.limits[:, None]
    first_stop = jnp.where(stops, column, len(column)).min(1)
    ended, counts = first_stop < counts, jnp.minimum(counts, first_stop + 1)

    # Index -1 would wrap around, so rows with nothing to write point past the end.
    slots = jnp.where(counts > 0, batch.slots, len(state.lengths))
    places = jnp.where(column < counts[:, None], roots[:, None] + 1 + column, state.history.shape[1])
    state = state._replace(
        history=state.history.at[slots[:, None], places].set(tokens, mode="drop"),
        lengths=state.lengths.at[slots].set(roots + counts, mode="drop"),
        live=state.live.at[slots].set(~ended, mode="drop"),
    )
    return state, counts

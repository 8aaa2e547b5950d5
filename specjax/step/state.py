"""The values that the steps take and return."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int

from specjax.drafters.base import Context, Drafter
from specjax.drafters.replies import Replies, no_replies
from specjax.drafters.standalone import Standalone
from specjax.layers.cache import Cache, CacheConfig
from specjax.layers.image_table import ImageTable
from specjax.models.decoder import Decoder
from specjax.models.vision.encoder import Encoder
from specjax.noise import Sampling
from specjax.sampling.logprobs import Logprobs
from specjax.step.held import Held, StagedCacheConfig, init_held

FAILED = -1  # emitted in place of a token when the target's logits hold a NaN


class Pair(NamedTuple):
    """All weights."""

    target: Decoder
    drafter: Drafter

    @property
    def encoders(self) -> list[Encoder]:
        """The target's image encoder, if it has one, and then any of the drafter's own."""
        own = self.drafter.encoder if isinstance(self.drafter, Standalone) else None
        return [encoder for encoder in (self.target.encoder, own) if encoder is not None]


class State(NamedTuple):
    """All that changes. Each step consumes it and returns the next."""

    cache: Cache
    draft: Any
    history: Int[Array, "slots context"]  # each request's prompt and output
    lengths: Int[Array, "slots"]  # its tokens in the cache, which is also the root's position
    live: Bool[Array, "slots"]  # from the end of its prefill until a stop token or its limit
    record: Float[Array, "slots 2"]  # its drafts lately accepted, and as many as their scores promised
    held: Held | None = None
    images: tuple[Float[Array, "rows levels*hidden"], ...] = ()  # for each encoder, a ring of its latest results
    replies: Replies | None = None


class Batch(NamedTuple):
    """The requests of a step. The host owns all of this."""

    slots: Int[Array, "B"]  # -1 marks padding
    page_table: Int[Array, "B W"]
    limits: Int[Array, "B"]  # the most tokens, prompt and output together; the table must reach the step's end
    stop_ids: Int[Array, "B stops"]  # padded with -1
    sampling: Sampling
    images: ImageTable | None = None
    window_table: Int[Array, "B W"] | None = None  # of the sliding layers, if the pool has window pages
    salt_tags: Int[Array, "B 2"] | None = None  # if the state keeps finished replies
    adapters: Int[Array, "B"] | None = None  # as in `ForwardBatch`. None leaves all adapters out of the program
    accept: Partial | None = None  # a `Rule` in place of ours. Wrapped so, it is static


class Chunk(NamedTuple):
    """Prompt tokens in tiles of Q. The tiles of one prompt are consecutive rows, in order."""

    batch: Batch  # one row a tile
    tokens: Int[Array, "B Q"]
    starts: Int[Array, "B"]
    counts: Int[Array, "B"]  # 0 for padding
    final: Bool[Array, "B"]  # whether the tile ends its prompt
    # The token after the tile, or -1. Given one, a final tile draws nothing and leaves that token as the root.
    following: Int[Array, "B"] | None = None


class Round(NamedTuple):
    """What a step emitted."""

    tokens: Int[Array, "B Q"]
    counts: Int[Array, "B"]  # how many of them are real: the run ends at a stop token or the limit
    accepted: Int[Array, "B"]  # drafts that the target agreed with, even past that end
    verified: Int[Array, "B"]  # nodes that the target ran, counting the root
    path: Int[Array, "B Q"]  # the node that each token follows

    # The others are there only if the step was asked for them.
    logprobs: Float[Array, "B Q"] | None = None  # of the tokens
    logits: Float[Array, "B N V"] | None = None  # the target's, after each node
    features: Float[Array, "B N features"] | None = None
    prompt_logprobs: Logprobs | None = None  # [B, Q, ...]: of the next tokens of a chunk's prompts


def init_state(pair: Pair, pool: CacheConfig) -> State:
    cache = pair.target.stack.init_cache(pool, window_pool=True)
    held = None
    replies = None
    if isinstance(pool, StagedCacheConfig):
        held = init_held(pair.target, pair.drafter, cache, pool)
        replies = no_replies(pool.reply_tokens) if pool.reply_tokens else None
    return State(
        cache=cache,
        draft=pair.drafter.init(pool),
        history=jnp.zeros((pool.slots, pool.context_length), jnp.int32),
        lengths=jnp.zeros(pool.slots, jnp.int32),
        live=jnp.zeros(pool.slots, bool),
        record=jnp.zeros((pool.slots, 2), jnp.float32),
        held=held,
        replies=replies,
        images=tuple(
            jnp.zeros((pool.image_rows, encoder.config.levels * encoder.config.outputs), pair.target.stack.dtype)
            for encoder in pair.encoders
            if pool.image_rows
        ),
    )


def context_of(state: State, batch: Batch, rejection: bool) -> Context:
    slots = jnp.maximum(batch.slots, 0)
    live = (batch.slots >= 0) & state.live[slots]
    lengths = jnp.where(live, state.lengths[slots], 0)
    return Context(
        history=state.history[slots],
        root=state.history[slots, lengths],
        lengths=lengths,
        live=live,
        slots=slots,
        page_table=batch.page_table,
        sampling=batch.sampling,
        rejection=rejection,
        backend=state.cache.backend,
        images=batch.images,
        target_cache=state.cache,
        window_table=batch.window_table,
        accept=batch.accept,
    )


def emit(
    state: State, batch: Batch, *, roots: Int[Array, "B"], tokens: Int[Array, "B Q"], counts: Int[Array, "B"]
) -> tuple[State, Int[Array, "B"]]:
    """Appends each run after position `roots`, cut at its first stop token or its limit. Returns its length."""
    column = jnp.arange(tokens.shape[1])
    positions = roots[:, None] + 1 + column
    is_stop = (tokens[..., None] == batch.stop_ids[:, None]).any(-1) | (tokens == FAILED)
    is_at_limit = positions + 1 >= batch.limits[:, None]
    first_stop = jnp.where(is_stop | is_at_limit, column, len(column)).min(1)
    ended = first_stop < counts
    counts = jnp.minimum(counts, first_stop + 1)

    # Index -1 would wrap around, so rows with nothing to write point past the end.
    slots = jnp.where(counts > 0, batch.slots, len(state.lengths))
    positions = jnp.where(column < counts[:, None], positions, state.history.shape[1])
    state = state._replace(
        history=state.history.at[slots[:, None], positions].set(tokens, mode="drop"),
        lengths=state.lengths.at[slots].set(roots + counts, mode="drop"),
        live=state.live.at[slots].set(~ended, mode="drop"),
    )
    return state, counts

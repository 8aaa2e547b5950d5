"""Reads a chunk of prompt tokens into both caches, and draws the first token of each prompt that it ends."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kernels_pallas.backend import Backend
from specjax.drafters.base import Run
from specjax.layers.batch import ForwardBatch
from specjax.layers.image_table import ImageEmbeddings
from specjax.layers.stack import StackOutput
from specjax.sampling.accept import sample
from specjax.sampling.logprobs import Logprobs, compute_logprobs, token_logprobs
from specjax.step.multimodal import images_among
from specjax.step.state import Chunk, Pair, Round, State, emit


class Wanted(NamedTuple):
    """What a prefill returns beside the first tokens."""

    logprobs: bool = False  # of those tokens
    prompt_ids: Int[Array, "B ids"] | None = None  # at each position, the logprobs of these and of the next token
    hidden_states: bool = False  # with the latter


_TOKENS_ALONE = Wanted()


def prefill_chunk(pair: Pair, state: State, chunk: Chunk, wanted: Wanted = _TOKENS_ALONE) -> tuple[State, Round]:
    forward_batch = batch_of_chunk(chunk)
    target_images, drafter_images = images_among(pair, state, forward_batch)
    output = pair.target(chunk.tokens, forward_batch, state.cache, image_embeddings=target_images)
    return take_in_chunk(
        pair,
        state,
        chunk,
        forward_batch=forward_batch,
        output=output,
        drafter_images=drafter_images,
        wanted=wanted,
    )


def batch_of_chunk(chunk: Chunk) -> ForwardBatch:
    return ForwardBatch.causal(
        page_table=chunk.batch.page_table,
        starts=chunk.starts,
        counts=chunk.counts,
        width=chunk.tokens.shape[1],
        images=chunk.batch.images,
        window_table=chunk.batch.window_table,
        adapters=chunk.batch.adapters,
        is_prefill=True,
    )


def last_of_each_tile(
    hidden: Float[Array, "T hidden"], chunk: Chunk, forward_batch: ForwardBatch
) -> Float[Array, "B hidden"]:
    return jnp.take_along_axis(forward_batch.unpack(hidden), chunk.counts[:, None, None] - 1, 1, mode="clip")[:, 0]


def take_in_chunk(
    pair: Pair,
    state: State,
    chunk: Chunk,
    *,
    forward_batch: ForwardBatch,
    output: StackOutput,
    drafter_images: ImageEmbeddings | None,
    wanted: Wanted = _TOKENS_ALONE,
    drawn: Int[Array, "B"] | None = None,
) -> tuple[State, Round]:
    """All that follows the target's pass over a chunk. The token after each tile may have been `drawn` already."""
    batch = chunk.batch
    target = pair.target
    backend = state.cache.backend
    ends = chunk.starts + chunk.counts
    # Index -1 would wrap around, so whatever must not be written points past the end.
    slots = jnp.where((chunk.counts > 0) | chunk.final, batch.slots, len(state.lengths))
    positions = jnp.where(forward_batch.positions < ends[:, None], forward_batch.positions, state.history.shape[1])
    history = state.history.at[slots[:, None], positions].set(chunk.tokens, mode="drop")
    committed = Run(
        tokens=chunk.tokens,
        features=forward_batch.unpack(target.features(output, pair.drafter.taps)),
        starts=chunk.starts,
        counts=chunk.counts,
        slots=batch.slots,
        page_table=batch.page_table,
        prefill=True,
        history=history[batch.slots],
        images=batch.images,
        image_embeddings=drafter_images,
    )
    state = state._replace(
        cache=output.cache,
        draft=pair.drafter.observe(state.draft, committed),
        history=history,
        live=state.live.at[slots].set(False, mode="drop"),
        record=state.record.at[slots].set(0, mode="drop"),
    )

    hidden = output.streams[-1]
    last_logits = target.logits(last_of_each_tile(hidden, chunk, forward_batch))
    tokens = (sample(last_logits, batch.sampling, ends, backend=backend) if drawn is None else drawn)[:, None]
    if chunk.following is not None:
        is_given = chunk.following[:, None] >= 0
        tokens = jnp.where(is_given, chunk.following[:, None], tokens)
        batch = batch._replace(stop_ids=jnp.where(is_given, -1, batch.stop_ids))
    scores = None
    if wanted.prompt_ids is not None:
        logits = target.logits(hidden)
        scores = _prompt_logprobs(logits, chunk, forward_batch=forward_batch, ids=wanted.prompt_ids, backend=backend)
        if wanted.hidden_states:
            scores = scores._replace(hidden=forward_batch.unpack(target.norm(hidden)))

    state, counts = emit(state, batch, roots=ends - 1, tokens=tokens, counts=jnp.where(chunk.final, 1, 0))
    logprobs = None
    if wanted.logprobs:
        logprobs = token_logprobs(last_logits[:, None], tokens, batch.sampling.temperature)
        logprobs = jnp.where(counts[:, None] > 0, logprobs, 0)
    return state, Round(
        tokens=tokens,
        counts=counts,
        accepted=jnp.zeros_like(counts),
        verified=jnp.zeros_like(counts),
        path=jnp.zeros_like(tokens),
        logprobs=logprobs,
        prompt_logprobs=scores,
    )


def _prompt_logprobs(
    logits: Float[Array, "T V"],
    chunk: Chunk,
    *,
    forward_batch: ForwardBatch,
    ids: Int[Array, "B ids"],
    backend: Backend,
) -> Logprobs:
    assert chunk.following is not None
    width = chunk.tokens.shape[1]
    next_is_in_tile = jnp.arange(width) + 1 < chunk.counts[:, None]
    next_tokens = jnp.where(next_is_in_tile, jnp.roll(chunk.tokens, -1, 1), chunk.following[:, None])
    logprobs = compute_logprobs(
        logits, jnp.ones(len(logits)), tokens=forward_batch.pack(next_tokens), ids=ids.repeat(width, 0), backend=backend
    )
    return jax.tree.map(forward_batch.unpack, logprobs)

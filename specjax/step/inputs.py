"""Builds the steps' inputs for a fixed list of prompts, for those who call the steps without an engine."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from specjax.errors import RequestError
from specjax.models.cache import Pool
from specjax.sampling import Sampling, seed_words
from specjax.step.state import Batch, Chunk, Pair, State, init_state


def start(
    pair: Pair,
    prompts: Sequence[Sequence[int]],
    *,
    max_new_tokens: int = 128,
    stop_ids: Sequence[int] = (),
    temperature: float | Sequence[float] = 0.0,
    top_k: int | Sequence[int] = 0,
    top_p: float | Sequence[float] = 1.0,
    min_p: float | Sequence[float] = 0.0,
    seed: int | Sequence[int] = 0,
    chunk_size: int = 64,
    page_size: int | None = None,
) -> tuple[State, Batch, list[Chunk]]:
    """An empty state, the batch, and the chunks to give `prefill` in order. Row and slot i are prompt i's.

    A sampling option is one value, or one for each prompt.
    """
    vocab, count = pair.target.config.vocab_size, len(prompts)
    if not count or not all(len(prompt) and 0 <= min(prompt) <= max(prompt) < vocab for prompt in prompts):
        raise RequestError(f"prompts must be one or more non-empty lists of ids below {vocab}")
    page_size = (pair.target.config.page_size or 16) if page_size is None else page_size
    if min(max_new_tokens, chunk_size, page_size) < 1:
        raise RequestError("max_new_tokens, chunk_size and page_size must be positive")
    lengths = np.array([len(prompt) for prompt in prompts])
    context = int(lengths.max()) + max_new_tokens
    width = -(-context // page_size)
    pool = Pool(count, context, count * width, page_size, pair.target.head.backend)

    def each(value: float | Sequence[float], dtype: type) -> jax.Array:
        return jnp.broadcast_to(jnp.asarray(value, dtype), (count,))

    seeds = [seed_words(int(s)) for s in np.broadcast_to(np.asarray(seed, object), (count,))]
    sampling = Sampling(
        each(temperature, jnp.float32),
        each(top_k, jnp.int32),
        each(top_p, jnp.float32),
        each(min_p, jnp.float32),
        jnp.asarray(np.stack(seeds)),
    )
    table = jnp.arange(pool.pages).reshape(count, width)
    stops = jnp.asarray([[*stop_ids, -1]] * count)
    batch = Batch(jnp.arange(count), table, jnp.asarray(lengths + max_new_tokens), stops, sampling)

    padded = np.array([np.pad(prompt, (0, context + chunk_size - len(prompt))) for prompt in prompts])
    chunks = []
    for at in range(0, lengths.max(), chunk_size):
        counts = (lengths - at).clip(0, chunk_size)
        parts = (padded[:, at : at + chunk_size], at * (counts > 0), counts, (counts > 0) & (at + counts == lengths))
        chunks.append(Chunk(batch, *map(jnp.asarray, parts)))
    return init_state(pair, pool), batch, chunks

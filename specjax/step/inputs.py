"""Builds the steps' inputs for a fixed list of prompts, for those who call the steps without an engine."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from specjax.errors import RequestError
from specjax.layers.cache import CacheConfig
from specjax.layers.image_table import COLUMNS, FIELDS, KEPT, ROWS, START
from specjax.models.decoder import adapter_id
from specjax.models.vision.images import MAX_IMAGE_TOKENS, ImageReader, ImageToken, PreparedImage, Source, take_pictures
from specjax.noise import Sampling, seed_words
from specjax.rounding import cdiv
from specjax.sampling.params import GREEDY_BELOW, SamplingParams, token_ids
from specjax.step.multimodal import encode_image
from specjax.step.state import Batch, Chunk, Pair, State, init_state

_encode_image = jax.jit(encode_image, donate_argnames="state")


def start(
    pair: Pair,
    prompts: Sequence[Sequence[int]] | Int[Array, "B P"],
    *,
    max_new_tokens: int = 128,
    stop_token_ids: Sequence[int] = (),
    temperature: float | Sequence[float] = 0.0,
    top_k: int | Sequence[int] = 0,
    top_p: float | Sequence[float] = 1.0,
    min_p: float | Sequence[float] = 0.0,
    sampling_seed: int | Sequence[int] = 0,
    chunk_size: int = 64,
    page_size: int | None = None,
    images: Sequence[Sequence[Source]] | None = None,
    lora_path: str | Sequence[str | None] | None = None,
    context_length: int | None = None,
    prompt_lengths: Sequence[int] | Int[Array, "B"] | None = None,
) -> tuple[State, Batch, list[Chunk]]:
    """An empty state, the batch, and the chunks to give `prefill` in order. Row and slot i are prompt i's.

    A sampling option is one value, or one for each prompt. `images` has a list for each prompt, with an image for each
    of its placeholders. They are encoded here, and each then takes as many positions as it has tokens.

    With a `context_length`, the shapes do not depend on the prompts' lengths. With `prompt_lengths`, the prompts are
    padded on the right. Those, the prompts and the sampling options may be traced, and then go unchecked.
    """
    vocab = pair.target.config.vocab_size
    count = len(prompts)
    prepared: list[dict[int, PreparedImage]] = []
    if _is_traced((prompts, prompt_lengths)):
        if images is not None:
            raise RequestError("images cannot go with traced prompts")
        tokens, lengths = _traced_prompts(prompts, prompt_lengths)
    else:
        prompts = _checked_prompts(prompts, prompt_lengths, vocab)
        prompts, prepared = _with_images(pair, prompts, [()] * count if images is None else images)
        lengths = np.array([len(prompt) for prompt in prompts])
        tokens = np.array([np.pad(prompt, (0, lengths.max() - len(prompt))) for prompt in prompts])
    sampling = _sampling(
        count, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, sampling_seed=sampling_seed
    )
    if page_size is None:
        page_size = pair.target.config.page_size or 16
    if min(max_new_tokens, chunk_size, page_size) < 1:
        raise RequestError("max_new_tokens, chunk_size and page_size must be positive")
    longest = tokens.shape[1]
    context = longest + max_new_tokens if context_length is None else context_length
    if longest + max_new_tokens > context:
        raise RequestError(f"{longest} prompt tokens and {max_new_tokens} new ones exceed context_length {context}")
    limit = pair.target.config.rope_limit
    if limit is not None and context > limit:
        raise RequestError(f"past {limit} tokens the target needs RoPE's long factors: load it with a context_length")
    table_width = cdiv(context, page_size)
    pool = CacheConfig(
        slots=count,
        context_length=context,
        pages=count * table_width,
        page_size=page_size,
        backend=pair.target.head.backend,
    )
    image_rows = sum(len(image.pixels) for own in prepared for image in own.values())
    if image_rows:
        pool = dataclasses.replace(pool, images=max(map(len, prepared)), image_rows=image_rows)
    state, image_table = _encode_all(pair, pool, prepared)

    stop_ids = [*token_ids(stop_token_ids, "stop_token_ids", vocab), -1]
    batch = Batch(
        slots=jnp.arange(count),
        page_table=jnp.arange(pool.pages).reshape(count, table_width),
        limits=jnp.asarray(lengths + max_new_tokens),
        stop_ids=jnp.asarray([stop_ids] * count),
        sampling=sampling,
        images=image_table,
        adapters=_adapters(pair, count, lora_path),
    )
    return state, batch, _chunks(batch, tokens, lengths, chunk_size)


def _is_traced(values: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def _checked_prompts(prompts: Any, lengths: Any, vocab: int) -> Sequence[Sequence[int]]:
    prompts = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    if lengths is not None:
        lengths = token_ids(lengths, "prompt_lengths")
        if len(lengths) != len(prompts) or any(n > len(prompt) for n, prompt in zip(lengths, prompts, strict=True)):
            raise RequestError("prompt_lengths must have a length for each prompt, and none above that prompt's")
        prompts = [prompt[:length] for length, prompt in zip(lengths, prompts, strict=True)]
    if not len(prompts) or not all(len(prompt) and 0 <= min(prompt) <= max(prompt) < vocab for prompt in prompts):
        raise RequestError(f"prompts must be one or more non-empty lists of ids below {vocab}")
    return prompts


def _traced_prompts(prompts: Any, lengths: Any) -> tuple[Any, Any]:
    tokens = jnp.asarray(prompts)
    if tokens.ndim != 2 or not tokens.size or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise RequestError(f"traced prompts must be ids [prompts, tokens], not {tokens.dtype}{list(tokens.shape)}")
    count, width = tokens.shape
    lengths = _for_each(count, "prompt_lengths", width if lengths is None else lengths, jnp.int32)
    return tokens.astype(jnp.int32), lengths.clip(1, width)


def _for_each(count: int, name: str, value: Any, dtype: Any) -> jax.Array:
    values = jnp.asarray(value, dtype)
    if values.shape not in ((), (1,), (count,)):
        raise RequestError(f"there are {count} prompts but {name} has shape {list(values.shape)}")
    return jnp.broadcast_to(values, (count,))


def _chunks(batch: Batch, tokens: Any, lengths: Any, size: int) -> list[Chunk]:
    arrays = tokens.__array_namespace__()  # NumPy where it will do, as that compiles nothing
    padded = arrays.pad(tokens, [(0, 0), (0, size)])
    chunks = []
    for first in range(0, tokens.shape[1], size):
        counts = (lengths - first).clip(0, size)
        chunk = Chunk(
            batch=batch,
            tokens=jnp.asarray(padded[:, first : first + size]),
            starts=jnp.asarray(arrays.where(counts > 0, first, 0), jnp.int32),
            counts=jnp.asarray(counts),
            final=jnp.asarray((counts > 0) & (first + counts == lengths)),
        )
        chunks.append(chunk)
    return chunks


def _sampling(count: int, **options: Any) -> Sampling:
    """Each option is one value or `count` of them, and means what it does in a request."""
    traced = {name: value for name, value in options.items() if _is_traced(value)}
    lists = {name: np.atleast_1d(np.asarray(value, object)) for name, value in options.items() if name not in traced}
    for name, values in lists.items():
        if len(values) not in (1, count):
            raise RequestError(f"there are {count} prompts but {len(values)} values of {name}")
    rows = [SamplingParams(**{name: values[i % len(values)] for name, values in lists.items()}) for i in range(count)]
    sampling = Sampling(
        temperature=jnp.array([0 if row.greedy else row.temperature for row in rows], jnp.float32),
        top_k=jnp.array([max(row.top_k, 0) for row in rows], jnp.int32),
        top_p=jnp.array([row.top_p for row in rows], jnp.float32),
        min_p=jnp.array([row.min_p for row in rows], jnp.float32),
        seeds=jnp.array(_words_of([row.sampling_seed or 0 for row in rows])),
    )
    return _with_traced(sampling, traced) if traced else sampling


def _with_traced(sampling: Sampling, options: dict[str, Any]) -> Sampling:
    count = len(sampling.seeds)
    for name, value in options.items():
        if name != "sampling_seed":
            sampling = sampling._replace(**{name: _for_each(count, name, value, getattr(sampling, name).dtype)})
            continue
        seeds = _for_each(count, name, value, None)
        if not jnp.issubdtype(seeds.dtype, jnp.integer):
            raise RequestError(f"sampling_seed must be integers, not {seeds.dtype}")
        # On the host, so that a seed gives the text that it gives an engine.
        sampling = sampling._replace(seeds=jax.pure_callback(_words_of, sampling.seeds, seeds))
    is_greedy = (sampling.temperature < GREEDY_BELOW) | (sampling.top_k == 1) | (sampling.top_p == 0)
    return sampling._replace(temperature=jnp.where(is_greedy, 0, sampling.temperature), top_k=sampling.top_k.clip(0))


def _words_of(seeds: Any) -> np.ndarray:
    return np.array([seed_words(int(seed)) for seed in np.asarray(seeds, object)])


def _adapters(pair: Pair, count: int, lora_path: str | Sequence[str | None] | None) -> jax.Array | None:
    names: Any = lora_path if isinstance(lora_path, list | tuple) else [lora_path] * count
    if len(names) != count:
        raise RequestError(f"there are {count} prompts but {len(names)} values of lora_path")
    ids = [adapter_id(pair.target.adapter_names, name) for name in names]
    return jnp.array(ids, jnp.int32) if any(ids) else None


def _with_images(
    pair: Pair, prompts: Sequence[Sequence[int]], images: Sequence[Sequence[Source]]
) -> tuple[Sequence[Sequence[int]], list[dict[int, PreparedImage]]]:
    """The prompts with their images' tokens, and those images, whether they came beside a prompt or in its tokens."""
    if not isinstance(images, list | tuple) or not all(isinstance(own, list | tuple) for own in images):
        raise RequestError("images must hold a list for each prompt")
    if len(images) != len(prompts):
        raise RequestError(f"there are {len(prompts)} prompts but {len(images)} lists of images")
    vision = pair.target.config.vision
    if not vision:
        if any(images) or any(ImageToken in map(type, prompt) for prompt in prompts):
            raise RequestError("images are not supported, as the target has no image encoder")
        return prompts, []
    limit = pair.target.config.context_length
    reader = ImageReader(vision, limit, MAX_IMAGE_TOKENS, limit)
    given = zip(prompts, images, strict=True)
    both = [take_pictures(reader.expand(ids, own) if own else ids, vision) for ids, own in given]
    return [ids for ids, _ in both], [prepared for _, prepared in both]


def _encode_all(
    pair: Pair, pool: CacheConfig, images: list[dict[int, PreparedImage]]
) -> tuple[State, jax.Array | None]:
    """An empty state with all images side by side in its ring, and their table."""
    state = init_state(pair, pool)
    if not pool.image_rows:
        return state, None
    table = np.zeros((pool.slots, pool.images, FIELDS), np.int32)
    next_row = 0
    for entries, own in zip(table, images, strict=True):
        for entry, (position, image) in zip(entries, own.items(), strict=False):
            entry[START] = position
            entry[ROWS] = image.rows
            entry[COLUMNS] = image.columns
            entry[KEPT] = next_row
            size = len(image.pixels)
            spare = (1 << (size - 1).bit_length()) - size  # few shapes, and so few programs
            pixels = np.pad(image.pixels, [(0, spare), (0, 0)])
            ring_rows = np.pad(next_row + np.arange(size), (0, spare), constant_values=-1)
            state = _encode_image(pair, state, pixels, grid=entry[[ROWS, COLUMNS]], ring_rows=ring_rows)
            next_row += size
    return state, jnp.asarray(table)

"""Calls that reach every kernel: those of the check at start-up, and the larger and rarer ones that it leaves out."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kernels_pallas import self_check
from kernels_pallas.backend import Backend
from kernels_pallas.experts import mix_experts
from kernels_pallas.linear import LowRank, linear, project_qkv
from kernels_pallas.quantised import Code, Quantised, pack
from kernels_pallas.self_check import Probe
from kernels_pallas.tree_attention import cache_shape, padded_head_dim, tree_attention, write_cache

_PAGE = 64


def _normal(rng: np.random.Generator, *shape: int, dtype: Any = jnp.bfloat16, scale: float = 1.0) -> np.ndarray:
    return (scale * rng.normal(size=shape)).astype(dtype)


def _attention(
    rng: np.random.Generator,
    lengths: list[int],
    *,
    queries: int,
    kv_heads: int = 2,
    head_dim: int = 128,
    planes: int = 2,
    window: int | None = None,
) -> Probe:
    batch = len(lengths)
    width = max(lengths) // _PAGE + 1
    ends = np.array(lengths, np.int32)
    starts = np.maximum(ends[:, None] + np.arange(queries, dtype=np.int32) - (window or 1 << 30), 0)
    table = rng.permutation(batch * width).reshape(batch, width).astype(np.int32)
    mask = np.tile(np.tri(queries, dtype=bool), (batch, 1, 1))

    def attend(q: jax.Array, kv: jax.Array, pages: jax.Array, *, backend: Backend) -> jax.Array:
        padding = padded_head_dim(backend, head_dim, kv_heads) - head_dim
        cache = jnp.pad(pages, [(0, 0)] * 5 + [(0, padding)]).reshape(*pages.shape[:4], -1)
        return tree_attention(q, kv[0], kv[-1], mask, cache, 0, table, starts, ends, scale=0.1, backend=backend)

    q = _normal(rng, batch, queries, 16, head_dim)
    kv = _normal(rng, planes, batch, queries, kv_heads, head_dim)
    return Probe(attend, (q, kv, _normal(rng, 1, planes, batch * width, _PAGE, kv_heads, head_dim)))


def _write(rng: np.random.Generator, dtype: Any) -> Probe:
    """A prompt that starts on a page, one that does not, and the path of a tree."""
    rows = np.array([*range(64, 170), *range(261, 300), 400, -1, -1, 401, -1, 402], np.int32)
    cache = _normal(rng, *cache_shape(layers=5, pages=8, page_size=_PAGE, kv_heads=2, head_dim=128), dtype=dtype)
    kv = _normal(rng, 4, 2, len(rows), 2, 128, dtype=dtype)
    return Probe(functools.partial(write_cache, first_layer=1), (cache, kv, rows))


def _packed(rng: np.random.Generator, code: Code, *shape: int, group: int, scales: Any, **options: Any) -> Quantised:
    if code == "e4m3":
        codes = _normal(rng, *shape, dtype=jnp.float8_e4m3fn, scale=4)
    elif code == "e2m1":
        codes = rng.integers(0, 16, shape, np.uint8)
    else:
        codes = rng.integers(-8, 8, shape, np.int8)
    sizes = rng.uniform(0.02, 0.05, (*shape[:-1], shape[-1] // group)).astype(scales)
    return pack(code, jnp.asarray(codes), jnp.asarray(sizes), **options)


def _experts(rng: np.random.Generator, tokens: int, weights: tuple[Any, Any]) -> Probe:
    """Four experts are here, and two on another device."""

    def mix(x: jax.Array, choices: jax.Array, shares: jax.Array, weights: Any, *, backend: Backend) -> jax.Array:
        return mix_experts(x, choices, shares, weights=weights, biases=None, activate=jnp.multiply, backend=backend)

    choices = rng.random((tokens, 6)).argsort(1)[:, :3].astype(np.int32)
    return Probe(mix, (_normal(rng, tokens, 1024), choices, rng.random(choices.shape, np.float32), weights))


def _adapted(rng: np.random.Generator, x: np.ndarray) -> Probe:
    def product(x: jax.Array, weight: jax.Array, adapters: LowRank, *, backend: Backend) -> jax.Array:
        return linear(x, weight, low_rank=adapters, backend=backend)

    adapters = LowRank(
        down=jnp.asarray(_normal(rng, 2, 1, 16, 1024)),
        up=jnp.asarray(_normal(rng, 2, 16, 256, scale=0.25)),
        ids=jnp.arange(len(x)) % 3,
        widths=(256,),
    )
    return Probe(product, (x, _normal(rng, 1024, 256), adapters))


def probes() -> dict[str, Probe]:
    rng = np.random.default_rng(0)
    few = _normal(rng, 8, 1024)
    many = _normal(rng, 600, 1024)
    fp8 = functools.partial(_packed, rng, "e4m3", group=128, scales=np.float32)
    mxfp4 = functools.partial(_packed, rng, "e2m1", group=32, scales=jnp.float8_e8m0fnu)
    nvfp4 = _packed(rng, "e2m1", 512, 1024, group=16, scales=jnp.float8_e4m3fn, overall=jnp.ones(()))
    zeros = jnp.asarray(rng.integers(-8, 8, (512, 8), np.int8))
    awq = _packed(rng, "int4", 512, 1024, group=128, scales=np.float16, zeros=zeros)
    int8 = _packed(rng, "int8", 512, 1024, group=1024, scales=np.float32)
    rounding = fp8(512, 1024, group=1024, fp8_activations=True)
    plain = _normal(rng, 4, 1024, 512, scale=0.03), _normal(rng, 4, 256, 1024, scale=0.06)
    wide = _normal(rng, 128, 256), _normal(rng, 256, 32768, scale=0.06)
    rope = _normal(rng, 2, 8, 64, dtype=np.float32)
    return self_check.probes() | {
        "attention over a long context": _attention(rng, [9000], queries=1),
        "attention of many requests": _attention(rng, [0, 1100, *range(3, 90, 6)], queries=4),
        "attention in prefill": _attention(rng, [700, *range(0, 576, 64)], queries=64),
        "attention in a window, with heads of 64": _attention(rng, [5, 333], queries=7, head_dim=64, window=100),
        "latent attention": _attention(rng, [150, 600], queries=4, kv_heads=1, head_dim=576, planes=1),
        "latent attention in prefill": _attention(rng, [0, 64] * 4, queries=64, kv_heads=1, head_dim=576, planes=1),
        "the cache's write": _write(rng, jnp.bfloat16),
        "the FP8 cache's write": _write(rng, jnp.float8_e4m3fn),
        "the product into heads": Probe(functools.partial(project_qkv, heads=4), (few, _normal(rng, 1024, 1024), rope)),
        "the gated product of many rows": Probe(functools.partial(linear, gated=True), wide),
        "the product with adapters": _adapted(rng, few),
        "the FP8 product in blocks": Probe(linear, (few, fp8(512, 1024))),
        "the FP8 product of many rows": Probe(linear, (many, fp8(512, 1024))),
        "the product of FP8 activations": Probe(linear, (many, rounding)),
        "the INT8 product": Probe(linear, (few, int8)),
        "the INT4 product with zero points": Probe(linear, (few, awq)),
        "the NVFP4 product": Probe(linear, (few, nvfp4)),
        "the MXFP4 product": Probe(linear, (few, mxfp4(512, 1024))),
        "experts in prefill": _experts(rng, 300, plain),
        "FP8 experts": _experts(rng, 20, (fp8(4, 512, 1024), fp8(4, 1024, 256))),
        "MXFP4 experts": _experts(rng, 1, (mxfp4(4, 512, 1024), mxfp4(4, 1024, 256))),
    }

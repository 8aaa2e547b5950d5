"""The engine's attention kernel, for programs of your own."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from kernels_pallas import tree_attention as kernel
from kernels_pallas.backend import Backend
from specjax.errors import ConfigError
from specjax.loading import resolve_backend

_KERNELS = ("auto", "pallas", "portable", "reference", "interpret")


def tree_attention(
    q: Float[Array, "B Q H D"],
    k: Float[Array, "B M G D"],
    v: Float[Array, "B M G D"],
    mask: Bool[Array, "B Q M"],
    *,
    cache: Float[Array, "2 pages P GD"],
    page_table: Int[Array, "B W"],
    lengths: Int[Array, "B"],
    starts: Int[Array, "B Q"] | None = None,
    scale: float | None = None,
    kernels: str = "auto",
) -> Float[Array, "B Q H D"]:
    """Softmax attention of each query over its request's cached positions from `starts` to before `lengths`, and over
    those of `k` and `v` that its `mask` allows. Position t lies at `cache[:, page_table[b, t // P], t % P]`.
    """
    if not q.ndim == k.ndim == cache.ndim == 4:
        raise ConfigError(f"q, k and the cache must have four axes, not {q.ndim}, {k.ndim} and {cache.ndim}")
    batch, queries, heads, head_dim = q.shape
    _, keys, kv_heads, _ = k.shape
    starts = jnp.zeros((batch, queries), jnp.int32) if starts is None else starts
    shapes = {
        "k": (k, (batch, keys, kv_heads, head_dim)),
        "v": (v, k.shape),
        "mask": (mask, (batch, queries, keys)),
        "cache": (cache, (2, *cache.shape[1:3], kv_heads * head_dim)),
        "page_table": (page_table, (batch, *page_table.shape[-1:])),
        "lengths": (lengths, (batch,)),
        "starts": (starts, (batch, queries)),
    }
    for name, (array, shape) in shapes.items():
        if array.shape != shape:
            raise ConfigError(f"{name} has shape {list(array.shape)}, not {list(shape)}")
    if heads % kv_heads or mask.dtype != bool or not q.dtype == k.dtype == v.dtype == cache.dtype:
        raise ConfigError("G must divide H, the mask be boolean, and q, k, v and the cache have one dtype")
    page_table, starts, lengths = (jnp.asarray(x, jnp.int32) for x in (page_table, starts, lengths))
    backend = _backend(kernels, q, kv_heads=kv_heads, page_size=cache.shape[2])
    scale = head_dim**-0.5 if scale is None else scale
    return kernel.tree_attention(
        q, k, v, mask, cache[None], 0, page_table, starts, lengths, scale=scale, backend=backend
    )


def _backend(kernels: str, q: Float[Array, "B Q H D"], *, kv_heads: int, page_size: int) -> Backend:
    if kernels not in _KERNELS:
        raise ConfigError(f"kernels {kernels} is not supported; choose from {', '.join(_KERNELS)}")
    head_dim = q.shape[-1]
    best, reason = resolve_backend(kernels)
    backend, objection = kernel.kernel_for(best, dtype=q.dtype, head_dim=head_dim, page_size=page_size)
    padded = kernel.padded_head_dim(backend, head_dim, kv_heads)
    if padded != head_dim:
        backend = "reference"
        objection = f"heads of {head_dim} must be padded to {padded}"
    if backend == "reference" and kernels not in ("auto", "reference"):
        raise ConfigError(f"kernels is {kernels}, but {objection or reason}")
    return backend

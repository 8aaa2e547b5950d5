"""The public entry of tree attention: checks, head padding and the choice of kernel."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from kernels_pallas.backend import Backend, Choice, first_suitable, implementation


def padded_head_dim(backend: Backend, head_dim: int, kv_heads: int) -> int:
    """The head size that the cache must have for this backend."""
    return implementation("tree_attention", backend).padded_head_dim(head_dim, kv_heads)


def kernel_for(
    backend: Backend,
    *,
    dtype: DTypeLike,
    head_dim: int,
    page_size: int,
    planes: int = 2,
    cache_dtype: DTypeLike | None = None,
) -> Choice:
    """Whose kernel serves such a cache under this backend.

    `dtype` is that of the queries, and of the cache too unless `cache_dtype` is float8_e4m3fn.
    """
    dtype = jnp.dtype(dtype)
    cache_dtype = dtype if cache_dtype is None else jnp.dtype(cache_dtype)
    if cache_dtype not in (dtype, jnp.float8_e4m3fn):
        reason = f"the cache must be {dtype.name}, as the queries are, or float8_e4m3fn, not {cache_dtype.name}"
        return Choice("reference", reason)
    sizes = {"dtype": dtype, "head_dim": head_dim, "page_size": page_size, "planes": planes}
    return first_suitable(
        backend, lambda tried: implementation("tree_attention", tried).unsupported(**sizes, fp8=cache_dtype != dtype)
    )


def unsupported(
    backend: Backend,
    *,
    dtype: DTypeLike,
    head_dim: int,
    page_size: int,
    planes: int = 2,
    cache_dtype: DTypeLike | None = None,
) -> str | None:
    """Why `kernel_for` finds only the reference, or None if it finds a kernel."""
    found = kernel_for(
        backend, dtype=dtype, head_dim=head_dim, page_size=page_size, planes=planes, cache_dtype=cache_dtype
    )
    return found.reason if found.backend == "reference" else None


@functools.partial(jax.jit, static_argnames=("scale", "backend", "partial"))
def tree_attention(
    q: Float[Array, "B Q H D"],
    k: Float[Array, "B M G D"],
    v: Float[Array, "B M G D"],
    mask: Bool[Array, "B Q M"],
    cache: Float[Array, "L planes pages P GD"],
    layer: int | Int[Array, ""],
    page_table: Int[Array, "B W"],
    starts: Int[Array, "B Q"],
    lengths: Int[Array, "B"],
    *,
    scale: float,
    backend: Backend = "reference",
    partial: bool = False,
) -> Any:
    """Softmax attention of each query over a span of its request's pages and some scratch keys.

    Query i of request b sees the cached positions `starts[b, i] <= t < lengths[b]`, and the scratch keys j
    where `mask[b, i, j]`. A sliding window is a start above 0; a tree, a causal tile and a bidirectional
    block are masks. Starts are never negative. A query that sees nothing gets zeros.

    The cache is only read. If it has one plane, keys are also values, and `v` is not read. Whatever lies at or past
    `lengths[b]` may hold NaN, and table entries past it may be any valid page.
    Scores and sums are float32. The work follows the live context, not the table's width.

    A float8_e4m3fn cache is widened to the queries' dtype, which is exact. Its scales are the caller's to fold into
    `q` or `scale` and into the result, and `k` and `v` must be in the cache's units.

    Returns [B, Q, H, D]. With `partial`, also the log of each softmax's denominator, [B, Q, H, 1] in float32, by
    which results over different keys are merged.
    """
    heads, head_dim = q.shape[2:]
    kv_heads = k.shape[2]
    if heads % kv_heads:
        raise ValueError(f"{heads} query heads do not divide into {kv_heads} key/value heads")
    if not q.dtype == k.dtype == v.dtype or cache.dtype not in (q.dtype, jnp.float8_e4m3fn):
        raise ValueError(f"q, k, v and the cache differ in dtype: {[x.dtype.name for x in (q, k, v, cache)]}")
    _, planes, _, page_size, _ = cache.shape
    chosen, reason = kernel_for(
        backend, dtype=q.dtype, head_dim=head_dim, page_size=page_size, planes=planes, cache_dtype=cache.dtype
    )
    if chosen == "reference" and reason:
        raise ValueError(f"the {backend} tree attention cannot run: {reason}")
    padded = padded_head_dim(backend, head_dim, kv_heads)
    if cache.shape[-1] != kv_heads * padded:
        raise ValueError(f"cache rows hold {cache.shape[-1]} values, not {kv_heads} heads of {padded}")

    if planes == 1:
        v = k
    padding = [(0, 0), (0, 0), (0, 0), (0, padded - head_dim)]
    q, k, v = (jnp.pad(x, padding) for x in (q, k, v))
    attend = implementation("tree_attention", chosen).attend
    if backend == "tpu_interpret":
        attend = functools.partial(attend, interpret=True)
    result = attend(
        q,
        k,
        v,
        mask=mask,
        cache=cache,
        layer=jnp.asarray(layer, jnp.int32),
        page_table=page_table,
        starts=starts,
        lengths=lengths,
        scale=scale,
        partial=partial,
    )
    if not partial:
        return result[..., :head_dim]
    out, log_total = result
    return out[..., :head_dim], log_total

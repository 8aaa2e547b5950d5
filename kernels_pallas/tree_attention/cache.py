"""The layout of the paged cache, and how tokens are written to it.

One array holds every layer, as `[L, 2, pages, P, G * D]` with keys before values. A token's heads lie
side by side in one row, so a page of one head is a plain 2D tile for TMA and DMA alike, and all layers
commit in one write of whole rows. A latent cache has one plane in place of the two.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kernels_pallas.backend import TPU_BACKENDS, Backend, implementation


def cache_shape(
    layers: int, pages: int, page_size: int, kv_heads: int, head_dim: int, planes: int = 2
) -> tuple[int, ...]:
    """The cache's shape. `head_dim` is the padded size, from `padded_head_dim`."""
    return (layers, planes, pages, page_size, kv_heads * head_dim)


def write_cache(
    cache: Float[Array, "L planes pages P GD"],
    kv: Float[Array, "layers planes T G D"],
    rows: Int[Array, "T"],
    first_layer: int | Int[Array, ""] = 0,
    *,
    backend: Backend = "reference",
) -> Float[Array, "L planes pages P GD"]:
    """Writes token t of consecutive layers at `rows[t]` = page * P + offset. Negative rows are dropped.

    A TPU has a kernel, for the caches that its attention takes. Elsewhere it is a scatter.
    """
    layers, layer_planes, _, kv_heads, head_dim = kv.shape
    total_layers, _, pages, page_size, width = cache.shape
    padding = width // kv_heads - head_dim
    kv = jnp.pad(kv, [(0, 0)] * 4 + [(0, padding)]).astype(cache.dtype)
    if backend in TPU_BACKENDS:
        return _write_by_dma(cache, kv.reshape(*kv.shape[:3], width), rows, first_layer, backend=backend)
    # With the layer folded in as a constant, each layer's scatter would be compiled apart.
    planes = layer_planes * jax.lax.optimization_barrier(jnp.asarray(first_layer, jnp.int32)) + jnp.arange(
        layer_planes * layers
    )
    plane_rows = pages * page_size
    # Index -1 would wrap around, so dropped rows point past the end instead.
    past_end = total_layers * layer_planes * plane_rows
    index = (planes[:, None] * plane_rows + rows).reshape(-1)
    index = jnp.where(jnp.tile(rows >= 0, len(planes)), index, past_end + jnp.arange(len(index)))
    # A scatter on the leading axis of a 2D view is the one form that XLA never transposes the cache for.
    # No two tokens share a row. Unless XLA is told so, it stores each value on a GPU atomically.
    flat = cache.reshape(-1, width).at[index].set(kv.reshape(-1, width), mode="drop", unique_indices=True)
    return flat.reshape(cache.shape)


@functools.partial(jax.jit, static_argnames="backend")  # so that all layers share one trace of the kernel
def _write_by_dma(cache: Array, kv: Array, rows: Array, first_layer: Array, *, backend: Backend) -> Array:
    write = implementation("tree_attention", "tpu_write").write
    return write(cache, kv, rows, first_layer.astype(jnp.int32), interpret=backend == "tpu_interpret")

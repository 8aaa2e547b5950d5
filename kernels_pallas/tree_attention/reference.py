"""Tree attention in plain XLA. It defines the result, and runs on any device at any page size."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from kernels_pallas import chip
from kernels_pallas.rounding import cdiv

_BLOCK = 128  # cached positions gathered at a time, except on a GPU
_GPU_BLOCK = 4608  # at most
_GPU_BYTES = 2**28  # of a block's keys, values and scores
_GPU_PIECE = 128  # keys of one product, where there would otherwise be too few products to fill a card
_LOWEST = -1e30  # finite, so that a query that has seen nothing yet subtracts no infinities


class _Softmax(NamedTuple):
    """The running maximum, sum of weights and weighted sum of values."""

    peak: Float[Array, "B G Q group 1"]
    total: Float[Array, "B G Q group 1"]
    out: Float[Array, "B G Q group D"]


def padded_head_dim(head_dim: int, kv_heads: int) -> int:
    return head_dim


def unsupported(dtype: np.dtype, head_dim: int, page_size: int, planes: int, fp8: bool) -> str | None:
    return None


def _block_size(positions: int, *, bytes_each: int) -> int:
    """At every turn of a loop a GPU waits for the host, so it takes few blocks, which share the table evenly."""
    if not chip.is_gpu():
        return _BLOCK
    most = min(max(_GPU_BYTES // bytes_each, _BLOCK), _GPU_BLOCK) // _BLOCK
    units = math.ceil(positions / _BLOCK)
    return math.ceil(units / math.ceil(units / most)) * _BLOCK


def attend(
    q: Float[Array, "B Q H D"],
    k: Float[Array, "B M G D"],
    v: Float[Array, "B M G D"],
    mask: Bool[Array, "B Q M"],
    cache: Float[Array, "L planes pages P GD"],
    layer: Int[Array, ""],
    page_table: Int[Array, "B W"],
    starts: Int[Array, "B Q"],
    lengths: Int[Array, "B"],
    scale: float,
    partial: bool = False,
) -> Float[Array, "B Q H D"] | tuple[Float[Array, "B Q H D"], Float[Array, "B Q H 1"]]:
    batch, queries, heads, head_dim = q.shape
    kv_heads = k.shape[2]
    _, planes, pages, page_size, width = cache.shape
    grouped = q.reshape(batch, queries, kv_heads, -1, head_dim).swapaxes(1, 2)
    capacity = page_table.shape[1] * page_size
    block = _block_size(capacity, bytes_each=batch * (planes * width * q.dtype.itemsize + queries * heads * 4))
    few_products = chip.is_gpu() and batch * max(queries * heads // 64, kv_heads) < 128

    # Accelerators would otherwise round float32 operands to fewer bits.
    precision = "highest" if q.dtype == jnp.float32 else None
    product = functools.partial(jnp.einsum, precision=precision, preferred_element_type=jnp.float32)

    def weighted_sum(weights: Array, values: Float[Array, "B G M D"]) -> Array:
        if not few_products or values.shape[2] % _GPU_PIECE:
            return product("bgqhm,bgmd->bgqhd", weights, values)
        weights = weights.reshape(*weights.shape[:-1], -1, _GPU_PIECE)
        values = values.reshape(batch, kv_heads, -1, _GPU_PIECE, head_dim)
        return product("bgqhpm,bgpmd->bgpqhd", weights, values).sum(2)

    def accumulate(running: _Softmax, *, keys: Array, values: Array, visible: Array) -> _Softmax:
        visible = visible[:, None, :, None, :]
        scores = product("bgqhd,bgmd->bgqhm", grouped, keys)
        scores = jnp.where(visible, scores * scale, -jnp.inf)
        peak = jnp.maximum(running.peak, scores.max(-1, keepdims=True))
        weights = jnp.exp(scores - peak)
        fade = jnp.exp(running.peak - peak)
        update = weighted_sum(weights.astype(q.dtype), values)
        total = running.total * fade + weights.sum(-1, keepdims=True)
        return _Softmax(peak=peak, total=total, out=running.out * fade + update)

    # Each request begins at the first position that one of its queries sees, rounded down.
    origins = starts.min(1, keepdims=True) // _BLOCK * _BLOCK

    def cached_block(index: Array | int, running: _Softmax) -> _Softmax:
        positions = origins + index * block + jnp.arange(block)
        live = positions < lengths[:, None]
        page = jnp.take_along_axis(page_table, positions // page_size, axis=1, mode="clip")
        rows = page * page_size + positions % page_size

        def plane(number: int) -> Float[Array, "B G M D"]:
            first = (planes * layer + number) * pages * page_size
            held = cache.reshape(-1, width).take(first + rows, axis=0, mode="clip").astype(q.dtype)
            # A zero weight does not cancel a NaN, so dead rows are cleared as well as masked.
            return jnp.where(live[..., None], held, 0).reshape(batch, block, kv_heads, head_dim).swapaxes(1, 2)

        keys = plane(0)
        values = keys if planes == 1 else plane(1)
        visible = live[:, None] & (positions[:, None] >= starts[..., None])
        return accumulate(running, keys=keys, values=values, visible=visible)

    zeros = jnp.zeros((*grouped.shape[:-1], 1), jnp.float32)
    nothing = _Softmax(peak=zeros + _LOWEST, total=zeros, out=jnp.zeros(grouped.shape, jnp.float32))
    running = accumulate(nothing, keys=k.swapaxes(1, 2), values=v.swapaxes(1, 2), visible=mask)
    if chip.is_gpu() and block >= capacity:
        peak, total, out = cached_block(0, running)
    else:
        blocks = cdiv((lengths[:, None] - origins).max(), block)
        peak, total, out = jax.lax.fori_loop(0, blocks, cached_block, running)
    total = jnp.where(total == 0, 1, total)
    out = (out / total).swapaxes(1, 2).reshape(q.shape).astype(q.dtype)
    if not partial:
        return out
    log_total = peak + jnp.log(total)
    return out, log_total.swapaxes(1, 2).reshape(*q.shape[:3], 1)

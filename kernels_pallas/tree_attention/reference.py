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
# There every turn of a loop costs a dozen launches, so turns are few and large. Bytes count keys, values and scores.
_GPU_BLOCKS = (4096, 2048, 1024, 512)
_GPU_TURN_BYTES = 80 * 2**20
_GPU_UNLOOPED_BYTES = 192 * 2**20  # whole tables that take no more, and are at most two blocks long, need no loop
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


class _Turn(NamedTuple):
    """What is gathered at a time."""

    requests: int
    positions: int
    is_all: bool = False


def _turn_for(batch: int, capacity: int, *, bytes_each: int) -> _Turn:
    """`capacity` is the positions of a table's row, and `bytes_each` what one of those takes."""
    if not chip.is_gpu():
        return _Turn(batch, _BLOCK)
    whole = math.ceil(capacity / _BLOCK) * _BLOCK
    if whole <= 2 * _GPU_BLOCKS[0] and batch * whole * bytes_each <= _GPU_UNLOOPED_BYTES:
        return _Turn(batch, whole, is_all=True)
    room = _GPU_TURN_BYTES // bytes_each
    requests = max(
        size for size in range(1, batch + 1) if batch % size == 0 and (size == 1 or size * _GPU_BLOCKS[-1] <= room)
    )
    return _Turn(requests, next((size for size in _GPU_BLOCKS if requests * size <= room), _GPU_BLOCKS[-1]))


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
    batch, queries, heads, _ = q.shape
    _, planes, _, page_size, width = cache.shape
    bytes_each = planes * width * q.dtype.itemsize + queries * heads * 4
    turn = _turn_for(batch, page_table.shape[1] * page_size, bytes_each=bytes_each)
    if turn.is_all:  # unless the gather seems to need q, XLA does every layer's at the start, and keeps them all
        first = q.reshape(-1)[0]
        layer = jnp.where((first > 1) & (first < 0), 0, layer)

    def some(requests: tuple[Array, ...]) -> tuple[Array, Array]:
        return _attend_together(*requests, cache=cache, layer=layer, scale=scale, turn=turn)

    requests = (q, k, v, mask, page_table, starts, lengths)
    if turn.requests == batch:
        out, log_total = some(requests)
    else:  # each group stops at its own longest context
        groups = tuple(part.reshape(-1, turn.requests, *part.shape[1:]) for part in requests)
        out, log_total = (part.reshape(batch, *part.shape[2:]) for part in jax.lax.map(some, groups))
    return (out, log_total) if partial else out


def _attend_together(
    q: Float[Array, "B Q H D"],
    k: Float[Array, "B M G D"],
    v: Float[Array, "B M G D"],
    mask: Bool[Array, "B Q M"],
    page_table: Int[Array, "B W"],
    starts: Int[Array, "B Q"],
    lengths: Int[Array, "B"],
    *,
    cache: Float[Array, "L planes pages P GD"],
    layer: Int[Array, ""],
    scale: float,
    turn: _Turn,
) -> tuple[Float[Array, "B Q H D"], Float[Array, "B Q H 1"]]:
    batch, queries, heads, head_dim = q.shape
    kv_heads = k.shape[2]
    _, planes, pages, page_size, width = cache.shape
    grouped = q.reshape(batch, queries, kv_heads, -1, head_dim).swapaxes(1, 2)
    block = turn.positions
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
        # With queries and heads on separate axes, XLA would transpose the keys.
        scores = product("bgrd,bgmd->bgrm", grouped.reshape(batch, kv_heads, -1, head_dim), keys)
        scores = scores.reshape(*grouped.shape[:-1], -1)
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
    if turn.is_all:
        peak, total, out = cached_block(0, running)
    else:
        blocks = cdiv((lengths[:, None] - origins).max(), block)
        peak, total, out = jax.lax.fori_loop(0, blocks, cached_block, running)
    total = jnp.where(total == 0, 1, total)
    out = (out / total).swapaxes(1, 2).reshape(q.shape).astype(q.dtype)
    log_total = peak + jnp.log(total)
    return out, log_total.swapaxes(1, 2).reshape(*q.shape[:3], 1)

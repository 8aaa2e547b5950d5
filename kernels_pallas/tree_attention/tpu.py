"""Tree attention for TPUs.

A grid step takes one *tile*: a request's queries, or as many of them as fit VMEM. It streams the live pages
from HBM a *fetch* at a time, which is sized in bytes to keep the memory busy. A fetch is several *blocks* of T
positions, and each live one is folded into an online softmax as it arrives. The queries that share a key/value
head are the rows of one matrix (axis R).
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Bool, Float, Int, Shaped

from kernels_pallas import tpu_core
from kernels_pallas.tpu_core import LANES, Ref

BLOCK = 512  # most positions in a block, unless one page holds more
FETCH_BYTES = 4 << 20  # most bytes of keys and values in a fetch. One loads while another is scored
TILE_ROWS = 512  # most rows that share a key/value head in a tile
TILE_VALUES = 1 << 19  # most query values in a tile: 128 queries of 32 heads of 128
UNROLL_ROWS = 64  # up to here one head cannot fill the core, so the heads are unrolled to overlap
SPLIT_ROWS = 2048  # beyond this many rows in all, two cores take whole tiles instead of half contexts
_LOWEST = -1e30  # finite, so that a query that has seen nothing yet subtracts no infinities


class _Work(NamedTuple):
    """What each core does at each step, flat as `[cores * (steps + 1)]`. A core's last entry is empty."""

    first_page: Ref  # a column of the page table
    end: Ref  # a position
    scratch: Ref  # whether this core reads the scratch keys


class _Softmax(NamedTuple):
    """The running maximum, sum of weights and weighted sum of values, in float32."""

    peak: Ref  # [G, R, 1]
    total: Ref  # [G, R, 1]
    out: Ref  # [G, R, D]


def padded_head_dim(head_dim: int, kv_heads: int) -> int:
    """Cache rows must fill whole lanes. Small heads may share them, if `kv_heads` leaves none over."""
    shared = max(pl.next_power_of_2(head_dim), LANES // math.gcd(kv_heads, LANES))
    return min(shared, pl.cdiv(head_dim, LANES) * LANES)


def unsupported(dtype: np.dtype, head_dim: int, page_size: int, planes: int, fp8: bool) -> str | None:
    if dtype not in (jnp.bfloat16, jnp.float32):
        return f"the dtype must be bfloat16 or float32, not {dtype.name}"
    if fp8:
        dtype = np.dtype(jnp.float8_e4m3fn)
    if page_size % tpu_core.sublanes(dtype):
        return f"the page size must be a multiple of {tpu_core.sublanes(dtype)} for {dtype.name}, not {page_size}"
    return None


def _copy_pages(cache: Ref, table: Ref, *, buffer: Ref, semaphore: Ref, page: Array, end: Array, wait: bool) -> None:
    """Starts or awaits the copies of the block that begins at `page`. One copy moves a live page's K and V both."""
    page_size = cache.shape[2]
    live_pages = jnp.minimum(pl.cdiv(end, page_size) - page, buffer.shape[1] // page_size)

    @pl.loop(0, live_pages)
    def _copy_page(i: Array) -> None:
        rows = pl.ds(pl.multiple_of(i * page_size, page_size), page_size)
        copy = pltpu.make_async_copy(cache.at[:, table[0, page + i]], buffer.at[:, rows], semaphore)
        if wait:
            copy.wait()
        else:
            copy.start()


def _clear(values: Ref, live: Array) -> None:
    """Zeroes the rows from `live` on. A zero weight does not cancel a NaN, so masking is not enough."""

    @pl.when(live < values.shape[0])
    def _() -> None:
        stored = values[...]
        if stored.dtype == jnp.float8_e4m3fn:
            stored = stored.astype(jnp.float32)
        keep = lax.broadcasted_iota(jnp.int32, values.shape, 0) < live
        values[...] = jnp.where(keep, stored, 0).astype(values.dtype)


def _dot(left: Array, right: Array, right_axis: int) -> Array:
    # Stated outright: by default the MXU rounds float32 to bfloat16, and Mosaic refuses HIGHEST for bfloat16.
    precision = lax.Precision.HIGHEST if left.dtype == jnp.float32 else lax.Precision.DEFAULT
    contracted = ((1,), (right_axis,))
    return lax.dot_general(left, right, (contracted, ((), ())), precision=precision, preferred_element_type=jnp.float32)


def _score(
    q: Float[Array, "R D"], keys: Float[Array, "T D"], *, visible: Bool[Array, "R T"], scale: float
) -> Float[Array, "R T"]:
    return jnp.where(visible, _dot(q, keys, 1) * scale, -jnp.inf)


def _accumulate(softmax: _Softmax, head: Array, *, scores: Float[Array, "R T"], values: Float[Array, "T D"]) -> None:
    old_peak = softmax.peak[head]
    peak = jnp.maximum(old_peak, scores.max(1, keepdims=True))
    weights = jnp.exp(scores - peak)
    fade = jnp.exp(old_peak - peak)
    softmax.peak[head] = peak
    softmax.total[head] = softmax.total[head] * fade + weights.sum(1, keepdims=True)
    softmax.out[head] = softmax.out[head] * fade + _dot(weights.astype(values.dtype), values, 0)


def _store(softmax: _Softmax, out: Ref, log_total: Ref | None = None) -> None:
    total = softmax.total[...]
    total = jnp.where(total == 0, 1, total)
    out[...] = (softmax.out[...] * (1 / total)).astype(out.dtype)
    if log_total is not None:
        log_total[...] = softmax.peak[...] + jnp.log(total)


def _kernel(
    layer: Ref,
    work: _Work,
    tables: tuple[Ref, Ref],  # [1, W] of this core's tile and its next
    q: Ref,  # [G, R, D]
    scratch: tuple[Ref, Ref],  # [M, GD] of keys and values
    mask: Ref,  # [R, M]
    starts: Ref,  # [R, 1]
    cache: Ref,
    outputs: tuple[Ref, ...],
    softmax: _Softmax,
    buffers: Ref,  # [2, blocks, planes, T, GD]: two fetches of keys and values
    semaphores: Ref,  # [2, blocks]
    turn: Ref,  # which buffer holds this tile's first fetch
    *,
    scale: float,
) -> None:
    kv_heads, rows, head_dim = q.shape
    own_table, next_table = tables
    page_size = cache.shape[3]
    _, fetch_blocks, num_planes, block, _ = buffers.shape
    block_pages = block // page_size
    fetch_pages = fetch_blocks * block_pages
    step = pl.program_id(1)
    entry = pl.program_id(0) * (pl.num_programs(1) + 1) + step
    first_page = work.first_page[entry]
    end = work.end[entry]
    fetches = pl.cdiv(jnp.maximum(end - first_page * page_size, 0), fetch_blocks * block)
    planes = cache.at[layer[0]]

    def live_blocks(page: Array, end: Array) -> Array:
        return jnp.minimum(pl.cdiv(jnp.maximum(end - page * page_size, 0), block), fetch_blocks)

    def copy_block(table: Ref, side: Array | int, i: Array, *, page: Array, end: Array, wait: bool = False) -> None:
        buffer = buffers.at[side, i]
        _copy_pages(planes, table, buffer=buffer, semaphore=semaphores.at[side, i], page=page, end=end, wait=wait)

    def fetch(table: Ref, side: Array | int, *, page: Array, end: Array) -> None:
        pl.loop(0, live_blocks(page, end))(lambda i: copy_block(table, side, i, page=page + i * block_pages, end=end))

    def fetch_next_tile(side: Array) -> None:
        fetch(next_table, side, page=work.first_page[entry + 1], end=work.end[entry + 1])

    def fold(keys: Ref, values: Ref, visible: Bool[Array, "R T"]) -> None:
        @pl.loop(0, kv_heads, unroll=rows <= UNROLL_ROWS)
        def _fold_head(head: Array) -> None:
            lanes = pl.ds(pl.multiple_of(head * head_dim, LANES), head_dim)
            scores = _score(q[head], keys[:, lanes].astype(q.dtype), visible=visible, scale=scale)
            _accumulate(softmax, head, scores=scores, values=values[:, lanes].astype(q.dtype))

    # Later steps find their first fetch already under way.
    @pl.when(step == 0)
    def _start_first_fetch() -> None:
        turn[0] = 0
        fetch(own_table, 0, page=first_page, end=end)

    first_side = turn[0]
    turn[0] = (first_side + fetches) & 1
    pl.when(fetches == 0)(lambda: fetch_next_tile(first_side))
    softmax.peak[...] = jnp.full(softmax.peak.shape, _LOWEST, jnp.float32)
    softmax.total[...] = jnp.full(softmax.total.shape, 0, jnp.float32)
    softmax.out[...] = jnp.full(softmax.out.shape, 0, jnp.float32)

    @pl.when(work.scratch[entry] != 0)
    def _fold_scratch() -> None:
        keys, values = scratch
        fold(keys, values, mask[...] != 0)

    def fold_block(side: Array, i: Array, page: Array) -> None:
        copy_block(own_table, side, i, page=page, end=end, wait=True)
        keys = buffers.at[side, i, 0]
        values = buffers.at[side, i, num_planes - 1]
        _clear(values, end - page * page_size)
        positions = page * page_size + lax.broadcasted_iota(jnp.int32, (rows, block), 1)
        fold(keys, values, (positions >= starts[...]) & (positions < end))

    @pl.loop(0, fetches)
    def _fold_fetch(number: Array) -> None:
        side = (first_side + number) & 1
        page = first_page + number * fetch_pages
        # The other buffer receives the next fetch, which after this tile's last is the next tile's first.
        fetch(own_table, 1 - side, page=page + fetch_pages, end=end)
        pl.when(number == fetches - 1)(lambda: fetch_next_tile(1 - side))
        pl.loop(0, live_blocks(page, end))(lambda i: fold_block(side, i, page + i * block_pages))

    _store(softmax, *outputs)


def _divide_work(
    *,
    starts: Int[Array, "tiles"],
    ends: Int[Array, "tiles"],
    scratch: Bool[Array, "tiles"],
    page_size: int,
    splits: int,
    stride: int,
) -> _Work:
    """Cuts each tile's live pages into `splits` equal runs, or deals whole tiles to `stride` cores."""
    split = jnp.arange(splits)[:, None]
    ends = jnp.where(starts < ends, ends, 0)
    live_pages = jnp.maximum(pl.cdiv(ends, page_size) - starts // page_size, 0)
    share = pl.cdiv(live_pages, splits)
    first_page = starts // page_size + split * share
    work = _Work(
        first_page=first_page,
        end=jnp.minimum(ends, (first_page + share) * page_size),
        scratch=scratch & (split == splits - 1),
    )

    def flatten_by_core(x: Shaped[Array, "splits tiles"]) -> Int[Array, "entries"]:
        by_core = x.astype(jnp.int32).reshape(splits, -1, stride).swapaxes(1, 2)
        return jnp.pad(by_core, [(0, 0), (0, 0), (0, 1)]).reshape(-1)

    return jax.tree.map(flatten_by_core, work)


def _launch(
    q: Float[Array, "tiles G R D"],
    k: Float[Array, "B M GD"],
    v: Float[Array, "B M GD"],
    *,
    mask: Bool[Array, "tiles R M"],
    cache: Float[Array, "L planes pages P GD"],
    layer: Int[Array, ""],
    page_table: Int[Array, "B W"],
    starts: Int[Array, "tiles R"],
    lengths: Int[Array, "B"],
    scale: float,
    interpret: bool,
    partial: bool,
) -> tuple[Float[Array, "tiles G R _"], ...]:
    """The result, and with `partial` the log of its denominators."""
    tiles = len(q)
    batch = len(k)
    _, planes, pages, page_size, width = cache.shape
    cores = tpu_core.cores()
    # Split contexts keep two cores evenly busy, but merging the halves costs in proportion to the queries.
    splits = 1 if tiles % cores == 0 and tiles * q.shape[2] > SPLIT_ROWS else cores
    stride = cores // splits
    most_positions = FETCH_BYTES // (planes * width * cache.dtype.itemsize)
    block = max(min(BLOCK, most_positions) // page_size, 1) * page_size
    fetch_blocks = min(max(most_positions // block, 1), pl.cdiv(page_table.shape[1] * page_size, block))
    # Each copy would check its bounds, which takes longer than a small page does to move. So they are kept here.
    page_table = page_table.clip(0, pages - 1)
    layer = layer.clip(0, len(cache) - 1)
    ends = jnp.minimum(lengths, page_table.shape[1] * page_size).repeat(tiles // batch)
    work = _divide_work(
        starts=starts.min(1).clip(0),
        ends=ends,
        scratch=mask.any((1, 2)),
        page_size=page_size,
        splits=splits,
        stride=stride,
    )
    table = page_table[:, None]
    starts = starts[..., None]

    def row_of(x: Array, *, ahead: int = 0, memory: Any = pltpu.VMEM) -> pl.BlockSpec:
        """The row of `x` for a core's tile, or for the one `ahead` steps later. `x` has one a tile, or a request."""

        def index(core: Array, step: Array, *_: Ref) -> tuple[Array | int, ...]:
            tile = jnp.minimum((step + ahead) * stride + lax.rem(core, stride), tiles - 1)
            return lax.div(tile, tiles // len(x)), *[0] * (x.ndim - 1)

        return pl.BlockSpec((None, *x.shape[1:]), index, memory_space=memory)

    def result(core: Array, step: Array, *_: Ref) -> tuple[Array | int, ...]:
        return lax.rem(core, splits), step * stride + lax.rem(core, stride), 0, 0, 0

    column = (*q.shape[1:3], 1)
    # Each split returns a float32 result over its own pages, and its weight for the merge.
    if splits == 1 and not partial:
        shapes = [q.shape[1:]]
        dtype = q.dtype
    else:
        shapes = [q.shape[1:], column]
        dtype = jnp.dtype(jnp.float32)
    out, *log_total = pl.pallas_call(
        functools.partial(_kernel, scale=scale),
        out_shape=[tuple(jax.ShapeDtypeStruct((splits, tiles, *shape), dtype) for shape in shapes)],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(cores, tiles // stride),
            in_specs=[
                # A whole page table can outgrow the 1 MiB of SMEM, so it comes a row at a time.
                (row_of(table, memory=pltpu.SMEM), row_of(table, ahead=1, memory=pltpu.SMEM)),
                row_of(q),
                (row_of(k), row_of(v)),
                row_of(mask),
                row_of(starts),
                pl.BlockSpec(memory_space=pltpu.HBM),
            ],
            out_specs=[tuple(pl.BlockSpec((None, None, *shape), result) for shape in shapes)],
            scratch_shapes=[
                _Softmax(
                    peak=pltpu.VMEM(column, jnp.float32),
                    total=pltpu.VMEM(column, jnp.float32),
                    out=pltpu.VMEM(q.shape[1:], jnp.float32),
                ),
                pltpu.VMEM((2, fetch_blocks, planes, block, width), cache.dtype),
                pltpu.SemaphoreType.DMA((2, fetch_blocks)),
                pltpu.SMEM((1,), jnp.int32),
            ],
        ),
        name="tree_attention",
        **tpu_core.options("parallel", "arbitrary", interpret=interpret, disable_bounds_checks=True),
    )(layer[None], work, (table, table), q, (k, v), mask.astype(jnp.int32), starts, cache)[0]
    out = out[0] if splits == 1 else (out * jax.nn.softmax(log_total[0], 0)).sum(0)
    out = out.astype(q.dtype)
    if not partial:
        return (out,)
    return out, jax.nn.logsumexp(log_total[0], 0)


def _pad(x: Shaped[Array, "..."], *, axis: int, multiple: int, fill: int = 0) -> Shaped[Array, "..."]:
    widths = [(0, -size % multiple if i == axis else 0) for i, size in enumerate(x.shape)]
    return jnp.pad(x, widths, constant_values=fill)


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
    interpret: bool = False,
    partial: bool = False,
) -> Float[Array, "B Q H D"] | tuple[Float[Array, "B Q H D"], Float[Array, "B Q H 1"]]:
    batch, queries, heads, head_dim = q.shape
    # Key/value heads that share lanes act as one wide head, and a query is zero in the lanes of the others.
    sharing = max(LANES // head_dim, 1)
    kv_heads = k.shape[2] // sharing
    wide_dim = sharing * head_dim
    kv_head_of = np.arange(heads) // (heads // k.shape[2])
    own = (kv_head_of % sharing)[:, None, None] == np.arange(sharing)[:, None]  # [H, sharing, 1]
    q = jnp.where(own, q[..., None, :], 0)

    group = heads // kv_heads
    sublanes = tpu_core.sublanes(q.dtype)
    most_queries = min(TILE_ROWS // group, TILE_VALUES // (heads * wide_dim))
    parts = pl.cdiv(queries, max(most_queries, 1))  # tiles a request
    tile = pl.cdiv(queries, parts)

    def to_rows(x: Shaped[Array, "B Q n group m"], fill: int = 0) -> Shaped[Array, "tiles n R m"]:
        x = _pad(x, axis=1, multiple=parts * tile, fill=fill)
        x = x.reshape(batch * parts, tile, *x.shape[2:]).swapaxes(1, 2)
        x = x.reshape(*x.shape[:2], tile * group, -1)
        return _pad(x, axis=2, multiple=sublanes, fill=fill)

    def from_rows(x: Float[Array, "tiles n R m"]) -> Float[Array, "B Q H m"]:
        x = x[:, :, : tile * group].reshape(-1, kv_heads, tile, group, x.shape[-1]).swapaxes(1, 2)
        return x.reshape(batch, -1, heads, x.shape[-1])[:, :queries]

    k, v = (_pad(x.reshape(*x.shape[:2], -1), axis=1, multiple=sublanes) for x in (k, v))
    q = to_rows(q.reshape(batch, queries, kv_heads, group, wide_dim))
    mask = _pad(mask, axis=2, multiple=sublanes)
    mask = to_rows(mask[:, :, None, None].repeat(group, 3))[:, 0]
    # Padding rows start past any context, so that they do not widen a window.
    starts = to_rows(starts[..., None, None, None].repeat(group, 3), fill=1 << 30)[:, 0, :, 0]

    wide_out, *log_total = _launch(
        q,
        k,
        v,
        mask=mask,
        cache=cache,
        layer=layer,
        page_table=page_table,
        starts=starts,
        lengths=lengths,
        scale=scale,
        interpret=interpret,
        partial=partial,
    )
    wide_out = from_rows(wide_out).reshape(batch, queries, heads, sharing, head_dim)
    out = jnp.where(own, wide_out, 0).sum(3)
    if not partial:
        return out
    return out, from_rows(log_total[0])

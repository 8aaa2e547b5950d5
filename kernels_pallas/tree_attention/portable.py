"""Tree attention for any GPU from Ampere on.

A row is one query head of one query. A block keeps some rows that share a key/value head in registers, and streams
a share of their context past them: first the scratch keys, then the live pages. Its four warps each take 16 rows.
If a head is too wide for one warp, they all take the same 16 rows, and each sums a quarter of the columns.
A second launch merges the results of the blocks that shared a context.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Float, Int

from kernels_pallas import chip
from kernels_pallas import gpu_lanes as lanes
from kernels_pallas import gpu_mma as mma
from kernels_pallas import gpu_widening as widening
from kernels_pallas.gpu_lanes import SPAN, WARPGROUP, Ref
from kernels_pallas.gpu_mma import CHUNK, WARP_ROWS, WARPS
from kernels_pallas.tree_attention.gpu_softmax import WORD, Softmax, hide, pack_mask, span_bits
from kernels_pallas.tree_attention.portable_merge import merge

_MAX_HEAD_DIM = 576  # a thread's share of the queries and their sums must fit in its registers
_WIDEST_SUMS = 256  # of one warp
_CHEAP_MERGE = 4096  # rows in all
_COPIERS = 8  # threads that share a key
_PASS = WARPGROUP // _COPIERS  # keys that the block copies at once


@dataclass(frozen=True)
class Tuning:
    keys: int  # of a batch
    splits: int  # blocks that share a context
    stages: int = 2  # batches in shared memory or on their way there


def tuning_for(*, contexts: int, rows: int, head_dim: int, planes: int) -> Tuning:
    """There is a context, with so many rows, for each request and key/value head."""
    keys = next(keys for keys in (64, 32, 16) if keys * planes * head_dim <= 32 * _MAX_HEAD_DIM or keys == 16)
    fills_card = 2 * chip.multiprocessors() // (contexts * pl.cdiv(rows, _tile_rows(head_dim)))
    fewest = 4 if contexts * rows <= _CHEAP_MERGE else 1  # or one long context would hold up a whole batch
    return Tuning(keys, splits=min(max(fills_card, fewest), 32))


def _column_warps(head_dim: int) -> int:
    return 1 if head_dim <= _WIDEST_SUMS else WARPS


def _tile_rows(head_dim: int) -> int:
    return WARP_ROWS * WARPS // _column_warps(head_dim)


def padded_head_dim(head_dim: int, kv_heads: int) -> int:
    return pl.cdiv(head_dim, SPAN) * SPAN


def unsupported(dtype: np.dtype, head_dim: int, page_size: int, planes: int, fp8: bool) -> str | None:
    if dtype not in (jnp.bfloat16, jnp.float16):
        return f"the dtype must be bfloat16 or float16, not {dtype.name}"
    if head_dim > _MAX_HEAD_DIM:
        return f"the head size must be at most {_MAX_HEAD_DIM}, not {head_dim}"
    return None


class _Inputs(NamedTuple):
    q: Ref  # [B, Q, H, D]
    k: Ref  # [B * M, G * D]
    v: Ref
    cache: Ref  # [L * planes * pages * P, G * D]
    mask: Ref  # [B, Q, words]
    page_table: Ref
    starts: Ref
    layer: Ref
    spans: Ref  # [B, 3]: each request's lowest start, highest start and length


class _Sizes(NamedTuple):
    planes: int
    pages: int
    page_size: int
    log2_scale: float


class _Context:
    """The keys of one request and head as a list of batches, and the ring of buffers they pass through."""

    def __init__(self, refs: _Inputs, ring: Ref, *, request: Array, head: Array, sizes: _Sizes, keys: int):
        self.refs = refs
        self.request = request
        self.sizes = sizes
        self.keys = keys
        self.head_dim = refs.q.shape[3]
        self.stride = mma.padded_row(2 * self.head_dim)
        self.ring = lanes.shared_address(ring)
        lowest_start, self.highest_start, self.length = (refs.spans[request, field] for field in range(3))
        self.key_plane = refs.layer[0] * (sizes.planes * sizes.pages * sizes.page_size)
        self.scratch = len(refs.k) // len(refs.q)
        self.scratch_batches = pl.cdiv(self.scratch, keys)
        self.skipped = lax.div(lowest_start, keys)
        self.batches = self.scratch_batches + jnp.maximum(lanes.ceil_div(self.length, keys) - self.skipped, 0)
        # This thread copies eight values of every span of every 16th key.
        thread = lanes.thread_index()
        self.own_key = lax.div(thread, _COPIERS)
        self.own_column = head * self.head_dim + lax.rem(thread, _COPIERS) * 8
        self.own_place = self.own_key * self.stride + lax.rem(thread, _COPIERS) * CHUNK

    def position(self, batch: Array) -> Array:
        """The position of the first key of a cached batch."""
        return (batch - self.scratch_batches + self.skipped) * self.keys

    def buffer(self, stage: Array, plane: int) -> mma.Address:
        return self.ring + (stage * self.sizes.planes + plane) * (self.keys * self.stride)

    def _copy(self, source: Ref, row: Array, *, to: mma.Address, live: Array) -> None:
        """A zero weight does not cancel a NaN, so what is not live arrives as zeros."""
        size = source.dtype.itemsize
        offsets = [(column * size, column * 2) for column in range(0, self.head_dim, SPAN)]
        mma.copy(source, row=row, start=self.own_column * size, to=to, offsets=offsets, live=live, size=8 * size)

    def fetch(self, batch: Array, stage: Array) -> None:
        refs = self.refs
        planes, pages, page_size, _ = self.sizes
        places = [self.buffer(stage, plane) + self.own_place for plane in range(planes)]

        @pl.when(batch < self.scratch_batches)
        def _scratch() -> None:
            @pl.loop(0, self.keys, step=_PASS)
            def _pass(first: Array) -> None:
                key = batch * self.keys + first + self.own_key
                row = self.request * self.scratch + jnp.minimum(key, self.scratch - 1)
                for source, place in zip((refs.k, refs.v), places, strict=False):
                    self._copy(source, row, to=place + first * self.stride, live=key < self.scratch)

        @pl.when(batch >= self.scratch_batches)
        def _cached() -> None:
            firsts = range(0, self.keys, _PASS)
            positions = [self.position(batch) + self.own_key + first for first in firsts]
            entries = [lax.min(lax.div(position, page_size), refs.page_table.shape[1] - 1) for position in positions]
            own_pages = [refs.page_table[self.request, entry] for entry in entries]
            for first, position, page in zip(firsts, positions, own_pages, strict=True):
                row = self.key_plane + page * page_size + lax.rem(position, page_size)
                live = position < self.length
                for plane, place in enumerate(places):
                    self._copy(refs.cache, row + plane * pages * page_size, to=place + first * self.stride, live=live)

    def widen(self, batch: Array, stage: Array) -> None:
        """FP8 values land in the first half of the chunk that they fill once widened."""

        @pl.when(batch >= self.scratch_batches)
        def _cached() -> None:
            @pl.loop(0, self.sizes.planes * self.keys, step=_PASS, unroll=2 if self.keys > _PASS else 1)
            def _pass(first: Array) -> None:
                row = self.buffer(stage, 0) + self.own_place + first * self.stride
                chunks = [row + 2 * column for column in range(0, self.head_dim, SPAN)]
                loaded = [lanes.load_shared(chunk, 2) for chunk in chunks]
                for chunk, words in zip(chunks, loaded, strict=True):
                    pairs = [pair for word in words for pair in widening.widen_fp8(word, self.refs.q.dtype)]
                    lanes.store_shared(chunk, pairs)

    def mask(self, batch: Array, scores: mma.Tile, *, query: Array, starts: Array) -> mma.Tile:
        """Sets the scores of the keys that a query may not see to -inf. Most batches hide nothing."""
        position = self.position(batch)
        is_scratch = batch < self.scratch_batches

        def apply() -> Array:
            words = []
            for later in range(0, scores.shape[1], WORD):
                key = jnp.minimum(batch, self.scratch_batches - 1) * self.keys + later
                of_scratch = lanes.gather(self.refs.mask, query * self.refs.mask.shape[2] + lax.div(key, WORD))
                first = position + later
                of_cache = span_bits(starts - first, self.length - first)
                words.append(jnp.where(is_scratch, of_scratch >> lax.rem(key, WORD), of_cache))
            return hide(scores, words)

        at_edge = is_scratch | (position < self.highest_start) | (position + self.keys > self.length)
        return lax.cond(at_edge, apply, lambda: scores)


def _kernel(*args: Ref, sizes: _Sizes, tuning: Tuning) -> None:
    *inputs, out_ref, totals_ref, ring = args
    refs = _Inputs(*inputs)
    requests, queries, heads, head_dim = refs.q.shape
    group = heads * head_dim // refs.k.shape[1]
    tile_rows = _tile_rows(head_dim)
    width = head_dim // _column_warps(head_dim)

    # The last tiles of a prefill chunk have the longest contexts, so they start first.
    request = requests - 1 - lax.axis_index("request")
    head = lax.axis_index("head")
    split = lax.axis_index("split")
    first_column = lax.rem(lanes.warp_index(), _column_warps(head_dim)) * width

    row = lax.axis_index("tile") * tile_rows + (lanes.row_numbers() & (tile_rows - 1))
    live = row < queries * group
    row = jnp.minimum(row, queries * group - 1)
    query = request * queries + lax.div(row, group)
    query_head = query * heads + head * group + lax.rem(row, group)
    q = lanes.gather_rows(refs.q, query_head * head_dim, head_dim)
    starts = lanes.gather(refs.starts, query)
    context = _Context(refs, ring, request=request, head=head, sizes=sizes, keys=tuning.keys)

    def step(batch: Array, stage: Array, running: Softmax) -> Softmax:
        keys = context.buffer(stage, 0)
        values = context.buffer(stage, sizes.planes - 1) + 2 * first_column
        (scores,) = mma.multiply_shared([mma.zeros(tuning.keys)], [q], keys, stride=context.stride, transposed=True)
        scores = context.mask(batch, scores, query=query, starts=starts)
        weights, running = running.admit(scores, sizes.log2_scale)
        sums = mma.multiply_shared(running.sums, [weights.astype(q.dtype)], values, stride=context.stride)
        return running._replace(sums=sums)

    begin, end = (lax.div(context.batches * (split + i), tuning.splits) for i in range(2))
    landed = context.widen if refs.cache.dtype != q.dtype else None
    running = mma.pipeline(
        context.fetch, step, Softmax.empty([width]), begin=begin, end=end, stages=tuning.stages, landed=landed
    )
    out, log2_total = running.result(sizes.log2_scale)
    place = query_head * tuning.splits + split
    lanes.scatter_rows(out_ref, place * head_dim + first_column, out.astype(out_ref.dtype), live=live)
    lanes.scatter_rows(totals_ref, place * 8, lanes.widen(log2_total, 8), live=live)  # the fewest that a store takes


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
    tuning: Tuning | None = None,
) -> Float[Array, "B Q H D"] | tuple[Float[Array, "B Q H D"], Float[Array, "B Q H 1"]]:
    requests, queries, heads, head_dim = q.shape
    kv_heads = k.shape[2]
    _, planes, pages, page_size, width = cache.shape
    rows = queries * heads // kv_heads
    tuning = tuning or tuning_for(contexts=requests * kv_heads, rows=rows, head_dim=head_dim, planes=planes)
    sizes = _Sizes(planes=planes, pages=pages, page_size=page_size, log2_scale=scale / math.log(2))
    parts = tuning.splits
    inputs = _Inputs(
        q=q,
        k=k.reshape(-1, width),
        v=v.reshape(-1, width),
        cache=cache.reshape(-1, width),
        mask=pack_mask(mask),
        page_table=page_table,
        starts=starts,
        layer=layer.reshape(1),
        spans=jnp.stack([starts.min(1), starts.max(1), lengths], axis=1),
    )
    out, log2_totals = lanes.kernel(
        functools.partial(_kernel, sizes=sizes, tuning=tuning),
        out_type=(
            jax.ShapeDtypeStruct((requests * queries * heads, parts, head_dim), jnp.float32 if parts > 1 else q.dtype),
            jax.ShapeDtypeStruct((requests * queries * heads, parts, 8), jnp.float32),
        ),
        scratch_types=[mma.ring(tuning.stages, planes * tuning.keys * mma.padded_row(2 * head_dim))],
        grid=(requests, tuning.splits, kv_heads, pl.cdiv(rows, _tile_rows(head_dim))),
        grid_names=("request", "split", "head", "tile"),
        approx_math=True,
        kernel_name="portable_attention",
    )(*inputs)
    if parts > 1:
        out, log_total = merge(out, log2_totals, q.dtype)
    else:
        log_total = log2_totals[..., 0] * math.log(2)
    out = out.reshape(q.shape)
    return (out, log_total.reshape(*q.shape[:3], 1)) if partial else out

"""Tree attention for Hopper GPUs, in Mosaic GPU.

A tile is 64 rows, each one query head of one query, that share a key/value head. A block of one warpgroup
holds the tile's queries and streams keys and values past them, 64 at a time: first the scratch
keys, then the live pages. With few tiles, a cluster of blocks shares each context and merges its results. With many,
clusters would cost more than they save, so only a few very long contexts get them, in a second launch.
A latent is too wide for one block's registers, so several blocks score it, and each sums a part of it. So
is a head of 512. With many tiles of latents, `gpu_latent.py` has a block that scores them once.
FP8 pages land in a ring of their own, and are widened into the one buffer that the products read.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float, Int

from kernels_pallas import chip
from kernels_pallas import gpu_lanes as lanes
from kernels_pallas import gpu_widening as widening
from kernels_pallas.gpu_lanes import SPAN, TILE, TILE_ROWS, Ref, RowExchange
from kernels_pallas.rounding import cdiv
from kernels_pallas.tree_attention import gpu_latent
from kernels_pallas.tree_attention.gpu_outliers import outliers

KEYS = 64  # taken at a time
_OUTLIER_SPLITS = 8
_FEWEST_LATENT_TILES = 64  # for `gpu_latent`. Fewer are better spread over more blocks
_WORD = 32  # keys in one word of a mask
_MAX_HEAD_DIM = {2: 512, 1: 576}  # by planes: the buffers of a larger head do not fit in shared memory
_MAX_SUMS = 4  # spans of a result that a block's registers hold
_LOWEST = -1e30  # finite, so that a query that has seen nothing yet subtracts no infinities


@dataclass(frozen=True)
class Tuning:
    splits: int  # blocks that share one context: the size of a cluster, at most 16
    stages: int  # batches of keys in shared memory or on their way there
    outliers: int = 0  # the most requests that are left to a second launch
    warpgroups: int = 1  # of a block; more only in `gpu_latent`


def tuning_for(tiles: int, rows: int, wide: bool = False, fp8: bool = False) -> Tuning:
    """Splits contexts until the blocks fill the card. `rows` is the number that a request has for each head."""
    # Merging many rows in many large clusters costs more than the split saves.
    if wide:
        largest = 8
    elif rows <= 16:
        largest = 16
    elif tiles <= 8:
        largest = 8
    elif tiles <= 16:
        largest = 4
    else:
        largest = 2
    fills_card = 2 ** int(math.log2(max(chip.multiprocessors() / tiles, 1)))
    if fills_card == 1 and rows <= TILE_ROWS:  # a round, and not the tiles of a prompt, whose contexts are alike
        return Tuning(splits=1, stages=1 if fp8 else 2, outliers=4)  # either way three blocks fit on a multiprocessor
    return Tuning(splits=min(largest, fills_card), stages=2)


def padded_head_dim(head_dim: int, kv_heads: int) -> int:
    return pl.cdiv(head_dim, SPAN) * SPAN


def unsupported(dtype: np.dtype, head_dim: int, page_size: int, planes: int, fp8: bool) -> str | None:
    if dtype not in (jnp.bfloat16, jnp.float16):
        return f"the dtype must be bfloat16 or float16, not {dtype.name}"
    if head_dim > _MAX_HEAD_DIM[planes]:
        return f"the head size must be at most {_MAX_HEAD_DIM[planes]}, not {head_dim}"
    if fp8 and planes == 2 and head_dim > _MAX_SUMS * SPAN:
        return f"the head size must be at most {_MAX_SUMS * SPAN} with FP8 pages, not {head_dim}"
    if page_size not in (16, 32) and page_size % KEYS:
        return f"the page size must be 16, 32 or a multiple of {KEYS}, not {page_size}"
    return None


class _Inputs(NamedTuple):
    q: Ref  # [B, Q, H, D]
    k: Ref  # [B, M, G * D]
    v: Ref
    cache: Ref  # [L * planes * pages * P, G * D]
    mask: Ref  # [B, Q, words]
    page_table: Ref
    starts: Ref
    layer: Ref
    jobs: Ref  # a `_Job` for each place on the grid's first axis


class _Job(NamedTuple):
    """A request, and the cached positions that its queries see."""

    request: Int[Array, "*jobs"]  # -1 for none
    lowest_start: Int[Array, "*jobs"]
    highest_start: Int[Array, "*jobs"]
    length: Int[Array, "*jobs"]


class _Sizes(NamedTuple):
    pages: int
    page_size: int
    parts: int  # of a head's result, each summed by blocks of its own
    log2_scale: float


class _Softmax(NamedTuple):
    peak: Float[Array, "64"]  # of the unscaled scores
    total: Float[Array, "64"]
    out: list[Float[Array, "64 64"]]  # this block's part of the head, a span at a time


class _Context:
    """The keys of one request and head as a list of batches, and the ring of buffers they pass through."""

    REFILLS_EARLY = False  # whether a stage is free as soon as it has been received

    def __init__(self, refs: _Inputs, job: _Job, *, head: Array, sizes: _Sizes, ring: Any, arrived: Ref):
        self.refs = refs
        self.request, lowest_start, self.highest_start, self.length = job
        self.head = head
        self.page_size = sizes.page_size
        self.landing, self.operands = ring  # two views of the same buffers
        self.arrived = arrived
        self.plane_rows = sizes.pages * sizes.page_size
        self.planes = self.landing.shape[1]
        self.key_plane = self.planes * refs.layer[0] * self.plane_rows
        self.scratch_batches = pl.cdiv(refs.k.shape[1], KEYS)
        self.skipped = lax.div(lowest_start, KEYS)
        self.batches = self.scratch_batches + jnp.maximum(lanes.ceil_div(self.length, KEYS) - self.skipped, 0)

    def position(self, batch: Array) -> Array:
        """The position of the first key of a cached batch."""
        return (batch - self.scratch_batches + self.skipped) * KEYS

    def _copy(self, sources: Sequence[Ref], destination: Ref, arrived: Ref) -> None:
        """From some rows of the keys and of the values, into `destination`: [planes, spans, rows, span]."""
        _, spans, _, size = destination.shape
        for kind, source in enumerate(sources[: self.planes]):
            for span in range(spans):
                columns = pl.ds((self.head * spans + span) * size, size)
                plgpu.copy_gmem_to_smem(source.at[:, columns], destination.at[kind, span], arrived)

    def _fetch_scratch(self, batch: Array, stage: Array | int, arrived: Ref) -> None:
        size = min(self.page_size, KEYS)

        @pl.loop(0, KEYS // size)
        def _piece(piece: Array) -> None:
            # TMA fills the rows past the last scratch key with zeros.
            rows = pl.ds(batch * KEYS + piece * size, size)
            sources = (self.refs.k.at[self.request, rows], self.refs.v.at[self.request, rows])
            self._copy(sources, self.landing.at[stage, :, :, pl.ds(piece * size, size)], arrived)

    def _fetch_cached(self, batch: Array, stage: Array, ring: Ref) -> None:
        refs = self.refs
        size = min(self.page_size, KEYS)

        @pl.loop(0, KEYS // size)
        def _piece(piece: Array) -> None:
            position = self.position(batch) + piece * size
            entry = jnp.minimum(lax.div(position, self.page_size), refs.page_table.shape[1] - 1)
            page = refs.page_table[self.request, entry]
            row = self.key_plane + page * self.page_size + lax.rem(position, self.page_size)
            sources = (refs.cache.at[pl.ds(row, size)], refs.cache.at[pl.ds(row + self.plane_rows, size)])
            self._copy(sources, ring.at[stage, :, :, pl.ds(piece * size, size)], self.arrived.at[stage])

    def fetch(self, batch: Array, stage: Array) -> None:
        """Starts the copies of a batch of keys and values into a stage of the ring, at most a page at a time."""
        pl.when(batch < self.scratch_batches)(lambda: self._fetch_scratch(batch, stage, self.arrived.at[stage]))
        pl.when(batch >= self.scratch_batches)(lambda: self._fetch_cached(batch, stage, self.landing))

    def receive(self, batch: Array, stage: Array) -> Ref:
        """Waits for a batch, and returns it as [planes, spans, 64, 64]."""
        plgpu.barrier_wait(self.arrived.at[stage])
        return self.operands.at[stage]

    def clear_dead_values(self, batch: Array, values: list[Ref]) -> None:
        """A zero weight does not cancel a NaN, so values past the length are cleared as well as masked."""
        live = self.length - self.position(batch)

        @pl.when((batch >= self.scratch_batches) & (live < KEYS))
        def _clear() -> None:
            keep = lanes.widen(lanes.row_numbers(), SPAN) < live
            for span in values:
                span[...] = jnp.where(keep, span[...], 0)
            plgpu.commit_smem()

    def mask(self, batch: Array, scores: Array, *, starts: Array, scratch_words: list[Array]) -> Array:
        """Sets the scores of the keys that a query may not see to -inf. Most cached batches have none."""
        position = self.position(batch)
        is_scratch = batch < self.scratch_batches

        def apply() -> Array:
            bit = 1 << plgpu.broadcasted_iota(jnp.int32, (TILE_ROWS, _WORD), 1, layout=TILE)
            parts = []
            for index, scratch_word in enumerate(scratch_words):
                first = position + index * _WORD
                cached_word = _low_bits(self.length - first) & ~_low_bits(starts - first)
                word = lanes.widen(jnp.where(is_scratch, scratch_word, cached_word), _WORD)
                parts.append(jnp.where(word & bit != 0, scores[:, index * _WORD :][:, :_WORD], -jnp.inf))
            return jnp.concatenate(parts, axis=1)

        at_edge = is_scratch | (position < self.highest_start) | (position + KEYS > self.length)
        return lax.cond(at_edge, apply, lambda: scores)


class _FP8Context(_Context):
    """The ring has one stage. Pages are widened into it from `narrow`, and scratch keys copied when they are due."""

    REFILLS_EARLY = True

    def __init__(self, refs: _Inputs, job: _Job, *, narrow: Ref, scratch_arrived: Ref, **others: Any):
        super().__init__(refs, job, **others)
        self.narrow = narrow
        self.scratch_arrived = scratch_arrived

    def fetch(self, batch: Array, stage: Array) -> None:
        pl.when(batch >= self.scratch_batches)(lambda: self._fetch_cached(batch, stage, self.narrow))

    def receive(self, batch: Array, stage: Array) -> Ref:
        lanes.sync_block()  # every warp has finished with the batch before

        @pl.when(batch < self.scratch_batches)
        def _scratch() -> None:
            self._fetch_scratch(batch, 0, self.scratch_arrived)
            plgpu.barrier_wait(self.scratch_arrived)

        @pl.when(batch >= self.scratch_batches)
        def _cached() -> None:
            plgpu.barrier_wait(self.arrived.at[stage])
            self._widen(stage)
            plgpu.commit_smem()

        return self.operands.at[0]

    def _widen(self, stage: Array) -> None:
        """A thread takes eight values at a time, so the block takes 1,024 bytes: a multiple of eight keys."""
        _, planes, spans, _, size = self.narrow.shape
        thread = lanes.thread_index()
        key = lax.div(thread, size // 8)
        chunk = lax.rem(thread, size // 8)
        source = lanes.shared_address(self.narrow) + stage * (planes * spans * KEYS * size) + 8 * thread
        wide = lanes.shared_address(self.landing, lanes.SWIZZLED)
        destination = wide + (chunk >> 3) * (2 * KEYS * SPAN) + lanes.swizzled(key, chunk & 7)
        for first in range(0, planes * spans * KEYS * size, KEYS * size):
            keys = range(0, KEYS, 1024 // size)
            loaded = [lanes.load_shared(source + (first + later * size), 2) for later in keys]
            for later, words in zip(keys, loaded, strict=True):
                pairs = [pair for word in words for pair in widening.widen_fp8(word, self.landing.dtype)]
                lanes.store_shared(destination + 2 * (first + later * SPAN), pairs)


def _low_bits(count: Int[Array, "*s"]) -> Int[Array, "*s"]:
    """A word whose lowest `count` bits are set. The count may be negative, or larger than a word."""
    return jnp.where(count >= _WORD, -1, (1 << jnp.clip(count, 0, _WORD - 1)) - 1)


def _place_queries(q: Float[Array, "64 D"], tile: Ref) -> None:
    # They cannot stay in registers: ptxas 13.0 reuses those of a wgmma operand that a loop never changes.
    for span in range(tile.shape[0]):
        tile[span] = q[:, span * SPAN : (span + 1) * SPAN]
    plgpu.commit_smem()


def _score(queries: Ref, keys: Ref) -> Float[Array, "64 64"]:
    def multiply(scores: Ref) -> Array:
        for span in range(keys.shape[0]):
            plgpu.wgmma(scores, queries.at[span], keys.at[span].transpose((1, 0)))
        return scores[...]

    return pl.run_scoped(multiply, plgpu.ACC((TILE_ROWS, KEYS), jnp.float32))


def _accumulate(running: _Softmax, scores: Float[Array, "64 64"], *, values: list[Ref], log2_scale: float) -> _Softmax:
    peak = jnp.maximum(running.peak, scores.max(1))
    fade = jnp.exp2((running.peak - peak) * log2_scale)
    weights = jnp.exp2(scores * log2_scale - lanes.widen(peak * log2_scale, KEYS))
    rounded = weights.astype(values[0].dtype)
    total = running.total * fade + weights.sum(1)

    def multiply(sums: list[Ref]) -> None:
        for out, span in zip(sums, values, strict=True):
            plgpu.wgmma(out, rounded, span)
        plgpu.wgmma_wait(0)

    faded = [out * lanes.widen(fade, SPAN) for out in running.out]
    sums = pl.run_state(multiply)([plgpu.ACC.init(out) for out in faded])
    return _Softmax(peak=peak, total=total, out=sums)


def _merge(parts: list[Float[Array, "D"]], log2_totals: list[Float[Array, ""]]) -> tuple[Array, Array]:
    """Joins the results of the blocks that shared a context, each weighted by its softmax's denominator."""
    peak = functools.reduce(jnp.maximum, log2_totals)
    weights = [jnp.exp2(log2_total - peak) for log2_total in log2_totals]
    merged = functools.reduce(jnp.add, map(jnp.multiply, parts, weights))
    total = functools.reduce(jnp.add, weights)
    return merged * (1 / total), peak + jnp.log2(total)


def _kernel(*args: Ref, outputs: Sequence[Ref] = (), **options: Any) -> None:
    """`args` are the inputs and, unless `outputs` has them, the output and for a partial result its denominators."""
    num_inputs = len(_Inputs._fields)
    refs = _Inputs(*args[:num_inputs])
    job = _Job(*(refs.jobs[lax.axis_index("job"), field] for field in range(len(_Job._fields))))
    pl.when(job.request >= 0)(lambda: _attend_block(refs, outputs or args[num_inputs:], job, **options))


def _attend_block(
    refs: _Inputs,
    outputs: Sequence[Ref],
    job: _Job,
    *,
    query_tile: Any,
    ring: Any,
    arrived: Ref,
    inbox: Ref = None,
    handover: Any = None,
    sizes: _Sizes,
    tuning: Tuning,
    **fp8_buffers: Ref,
) -> None:
    out_ref, *totals_ref = outputs
    inbox_shares_queries = tuning.splits > 1 and inbox is None
    if inbox_shares_queries:
        query_tile, inbox = query_tile
    _, queries, heads, head_dim = refs.q.shape
    group = heads * head_dim // refs.k.shape[2]
    width = head_dim // sizes.parts  # of this block's part of a head
    own_spans = width // SPAN

    head = lax.axis_index("head")
    split = lax.axis_index("split")
    first_row = lax.div(lax.axis_index("tile"), sizes.parts) * TILE_ROWS
    first_span = lax.rem(lax.axis_index("tile"), sizes.parts) * own_spans if sizes.parts > 1 else 0
    live_rows = jnp.minimum(queries * group - first_row, TILE_ROWS)

    def locate(row: Array) -> tuple[Array, Array]:
        """A tile row's query, counted over all requests, and where its head lies in q and in the output."""
        query = job.request * queries + lax.div(first_row + row, group)
        offset = (query * heads + head * group + lax.rem(first_row + row, group)) * head_dim
        return query, offset

    # Load the queries, and start to fetch this block's share of the batches.
    query, offsets = locate(jnp.minimum(lanes.row_numbers(), live_rows - 1))
    kind = _FP8Context if fp8_buffers else _Context
    context = kind(refs, job, head=head, sizes=sizes, ring=ring, arrived=arrived, **fp8_buffers)
    starts = lanes.gather(refs.starts, query)

    def scratch_words_of(batch: Array) -> list[Array]:
        word = query * refs.mask.shape[2] + jnp.minimum(batch, context.scratch_batches - 1) * (KEYS // _WORD)
        return [lanes.gather(refs.mask, word + i) for i in range(KEYS // _WORD)]

    def masked_scores(batch: Array, stage: Array) -> Array:
        scratch_words = scratch_words_of(batch)
        latents = context.receive(batch, stage).at[0]
        context.clear_dead_values(batch, [latents.at[span] for span in range(own_spans)])
        return context.mask(batch, _score(query_tile, latents), starts=starts, scratch_words=scratch_words)

    if handover is not None:
        gpu_latent.attend_block(
            context,
            gpu_latent.Rows(offsets, live=lanes.row_numbers() < live_rows),
            q=refs.q,
            outputs=outputs,
            query_tile=query_tile,
            handover=handover,
            masked_scores=masked_scores,
            log2_scale=sizes.log2_scale,
        )
        return

    q = lanes.gather_rows(refs.q, offsets, head_dim)
    begin, end = (lax.div(context.batches * (split + i), tuning.splits) for i in range(2))

    @pl.loop(begin, jnp.minimum(begin + tuning.stages, end))
    def _fill_ring(batch: Array) -> None:
        context.fetch(batch, batch - begin)

    _place_queries(q, query_tile)

    def step(batch: Array, running: _Softmax) -> _Softmax:
        stage = lax.rem(batch - begin, tuning.stages)
        scratch_words = scratch_words_of(batch)
        operands = context.receive(batch, stage)
        if context.REFILLS_EARLY:
            pl.when(batch + tuning.stages < end)(lambda: context.fetch(batch + tuning.stages, stage))
        values = [operands.at[context.planes - 1, first_span + i] for i in range(own_spans)]
        context.clear_dead_values(batch, values)
        scores = _score(query_tile, operands.at[0])
        scores = context.mask(batch, scores, starts=starts, scratch_words=scratch_words)
        running = _accumulate(running, scores, values=values, log2_scale=sizes.log2_scale)

        def refill() -> None:
            lanes.sync_block()  # every warp has finished with the buffer
            context.fetch(batch + tuning.stages, stage)

        if not context.REFILLS_EARLY:
            pl.when(batch + tuning.stages < end)(refill)
        return running

    # Fold the batches into an online softmax.
    zeros = lanes.per_row(0, jnp.float32)
    nothing = _Softmax(peak=zeros + _LOWEST, total=zeros, out=[lanes.widen(zeros, SPAN)] * own_spans)
    peak, total, sums = lax.fori_loop(begin, end, step, nothing)
    total = jnp.where(total == 0, 1, total)
    out = jnp.concatenate(sums, axis=1) * lanes.widen(1 / total, width)
    log2_total = peak * sizes.log2_scale + jnp.log2(total)

    # Every part of a head stores the same total, and as many copies of it as one store takes.
    if tuning.splits == 1:
        live = lanes.row_numbers() < live_rows
        lanes.scatter_rows(out_ref, offsets + first_span * SPAN, out.astype(out_ref.dtype), live=live)
        for totals in totals_ref:
            lanes.scatter_rows(totals, lax.div(offsets, head_dim // SPAN), lanes.widen(log2_total, 8), live=live)
        return

    # The blocks of a cluster shared the context, so they merge their results before they store them.
    if inbox_shares_queries:
        lanes.sync_cluster()  # every block has finished with its queries
    exchange = RowExchange(inbox, split)
    exchange.send([out], log2_total, live_rows)

    def store(turn: int, row: Array) -> None:
        merged, log2_total = _merge(*exchange.parts(turn))
        _, offset = locate(row)
        out_ref[pl.ds(offset + first_span * SPAN, width)] = merged.astype(out_ref.dtype)
        for totals in totals_ref:
            copies = plgpu.layout_cast(jnp.full((SPAN,), log2_total), lanes.STRIP)
            totals[pl.ds(lax.div(offset, head_dim // SPAN), SPAN)] = copies

    for turn, row in enumerate(exchange.owned_rows()):
        pl.when(row < live_rows)(functools.partial(store, turn, row))


def _pack(mask: Bool[Array, "B Q M"]) -> Int[Array, "B Q words"]:
    """The mask with one bit a key, padded to whole batches."""
    bits = jnp.pad(mask, [(0, 0), (0, 0), (0, -mask.shape[2] % KEYS)]).reshape(*mask.shape[:2], -1, _WORD)
    return (bits.astype(jnp.int32) << jnp.arange(_WORD, dtype=jnp.int32)).sum(-1, dtype=jnp.int32)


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
    _, _, pages, page_size, width = cache.shape
    spans = head_dim // SPAN
    # The fewest equal parts of a head such that one of them fits in a block's registers.
    parts = next(parts for parts in range(1, spans + 1) if spans % parts == 0 and spans // parts <= _MAX_SUMS)
    rows = queries * heads // kv_heads
    tiles = pl.cdiv(rows, TILE_ROWS)
    fp8 = cache.dtype != q.dtype
    wide_latent = parts > 1 and cache.shape[1] == 1 and not fp8
    if tuning is None and wide_latent and rows > TILE_ROWS and requests * kv_heads * tiles >= _FEWEST_LATENT_TILES:
        tuning = Tuning(splits=1, stages=gpu_latent.STAGES, warpgroups=gpu_latent.WARPGROUPS)
        parts = 1
    tiles *= parts
    tuning = tuning or tuning_for(requests * kv_heads * tiles, rows, wide=parts > 1, fp8=fp8)
    sizes = _Sizes(pages=pages, page_size=page_size, parts=parts, log2_scale=scale / math.log(2))
    words = _pack(mask)

    def launch(chosen: Int[Array, "jobs"], tuning: Tuning, out_type: tuple = (), outputs: Sequence[Ref] = ()) -> Any:
        if parts > 1 and cache.shape[1] == 2:  # shared memory holds one batch of such keys and values
            tuning = replace(tuning, stages=1)
        inputs = _Inputs(
            q=q,
            k=k.reshape(requests, -1, width),
            v=v.reshape(requests, -1, width),
            cache=cache.reshape(-1, width),
            mask=words,
            page_table=page_table,
            starts=starts,
            layer=layer.reshape(1),
            jobs=jnp.stack(_Job(chosen, starts.min(1)[chosen], starts.max(1)[chosen], lengths[chosen]), axis=1),
        )
        return lanes.kernel(
            functools.partial(_kernel, outputs=outputs, sizes=sizes, tuning=tuning),
            out_type=out_type,
            scratch_types=_scratch(q, cache, sizes, tuning, rows=min(rows, TILE_ROWS)),
            grid=(len(chosen), kv_heads, tiles),
            grid_names=("job", "head", "tile"),
            cluster=(tuning.splits,),
            cluster_names=("split",),
            num_threads=tuning.warpgroups,
            thread_name="warpgroup",
            approx_math=True,
            kernel_name="tree_attention",
        )(*inputs)

    out_type = [jax.ShapeDtypeStruct((q.size,), q.dtype)]
    if partial:
        out_type.append(jax.ShapeDtypeStruct((q.size // spans,), jnp.float32))
    # The last tiles of a prefill chunk have the longest contexts, so they start first.
    everyone = jnp.arange(requests, dtype=jnp.int32)[::-1]
    if tuning.outliers:
        batches = jnp.maximum(cdiv(lengths, KEYS) - starts.min(1) // KEYS, 0)
        longest = outliers(batches, blocks=kv_heads * tiles, splits=_OUTLIER_SPLITS, most=tuning.outliers)
        others = jnp.where((everyone[:, None] == longest).any(1), -1, everyone)
        outputs = [jax.new_ref(result) for result in launch(others, tuning, tuple(out_type))]
        launch(longest, Tuning(splits=_OUTLIER_SPLITS, stages=2), outputs=outputs)
        out, *totals = map(jax.freeze, outputs)
    else:
        out, *totals = launch(everyone, tuning, tuple(out_type))
    out = out.reshape(q.shape)
    if not partial:
        return out
    log2_total = totals[0].reshape(*q.shape[:3], SPAN)[..., :1]
    return out, log2_total * math.log(2)


def _scratch(
    q: Float[Array, "B Q H D"], cache: Float[Array, "L planes pages P GD"], sizes: _Sizes, tuning: Tuning, *, rows: int
) -> dict[str, Any]:
    """A block's shared memory. `rows` is the number in use in a tile."""
    head_dim = q.shape[3]
    spans = head_dim // SPAN
    planes = cache.shape[1]
    copies = planes * spans * pl.cdiv(KEYS, sizes.page_size)
    scratch: dict[str, Any] = {
        "query_tile": plgpu.SMEM((spans, TILE_ROWS, SPAN), q.dtype, transforms=lanes.WGMMA_OPERAND),
        "ring": lanes.operand_buffer((tuning.stages, planes, spans, KEYS, SPAN), q.dtype),
        "arrived": plgpu.Barrier(num_arrivals=copies, num_barriers=tuning.stages),
    }
    if cache.dtype != q.dtype:
        size = math.gcd(head_dim, 2 * SPAN)  # TMA is fastest with rows of 128 bytes
        scratch |= {
            "ring": lanes.operand_buffer((1, planes, spans, KEYS, SPAN), q.dtype),
            "narrow": plgpu.SMEM((tuning.stages, planes, head_dim // size, KEYS, size), cache.dtype),
            "arrived": plgpu.Barrier(num_arrivals=copies * SPAN // size, num_barriers=tuning.stages),
            "scratch_arrived": plgpu.Barrier(num_arrivals=copies),
        }
    if tuning.warpgroups > 1:
        scratch["handover"] = gpu_latent.Handover.scratch(q.dtype)
    if tuning.splits > 1:
        inbox_shape = RowExchange.inbox_shape(rows, head_dim // sizes.parts, tuning.splits)
        scratch["inbox"] = plgpu.SMEM(inbox_shape, jnp.float32)
        if sizes.parts > 1:  # there is no room for both
            scratch["query_tile"] = plgpu.RefUnion(scratch["query_tile"], scratch.pop("inbox"))
    return scratch

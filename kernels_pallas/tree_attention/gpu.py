"""Tree attention for Hopper GPUs, in Mosaic GPU.

A tile is 64 rows, each one query head of one query, that share a key/value head. A block of one warpgroup
holds the tile's queries and streams keys and values past them, 64 at a time: first the scratch
keys, then the live pages. With few tiles, a cluster of blocks shares each context and merges its results. With many,
clusters would cost more than they save, so only a few very long contexts get them, in a second launch.
A latent is too wide for one block's registers, so several blocks score it, and each sums a part of it. So
is a head of 512. With many tiles of latents, `gpu_latent.py` has a block that scores them once.
The tiles of a prompt go to `gpu_prompt.py`, if there are enough.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float, Int

from kernels_pallas import chip
from kernels_pallas import gpu_lanes as lanes
from kernels_pallas.gpu_lanes import SPAN, TILE_ROWS, Ref, RowExchange
from kernels_pallas.rounding import cdiv
from kernels_pallas.tree_attention import gpu_latent, gpu_prompt
from kernels_pallas.tree_attention.gpu_context import KEYS, Context, FP8Context, Inputs, Job, Sizes
from kernels_pallas.tree_attention.gpu_outliers import outliers
from kernels_pallas.tree_attention.gpu_products import accumulate, place_queries, score
from kernels_pallas.tree_attention.gpu_softmax import Softmax, pack_mask

_OUTLIER_SPLITS = 8
_FEWEST_LATENT_TILES = 64  # for `gpu_latent`. Fewer are better spread over more blocks
_MAX_HEAD_DIM = {2: 512, 1: 576}  # by planes: the buffers of a larger head do not fit in shared memory
_MAX_SUMS = 4  # spans of a result that a block's registers hold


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


def _merge(parts: list[Float[Array, "D"]], log2_totals: list[Float[Array, ""]]) -> tuple[Array, Array]:
    """Joins the results of the blocks that shared a context, each weighted by its softmax's denominator."""
    peak = functools.reduce(jnp.maximum, log2_totals)
    weights = [jnp.exp2(log2_total - peak) for log2_total in log2_totals]
    merged = functools.reduce(jnp.add, map(jnp.multiply, parts, weights))
    total = functools.reduce(jnp.add, weights)
    return merged * (1 / total), peak + jnp.log2(total)


def _kernel(*args: Ref, outputs: Sequence[Ref] = (), **options: Any) -> None:
    """`args` are the inputs and, unless `outputs` has them, the output and for a partial result its denominators."""
    num_inputs = len(Inputs._fields)
    refs = Inputs(*args[:num_inputs])
    job = refs.job(lax.axis_index("job"))
    pl.when(job.request >= 0)(lambda: _attend_block(refs, outputs or args[num_inputs:], job, **options))


def _attend_block(
    refs: Inputs,
    outputs: Sequence[Ref],
    job: Job,
    *,
    query_tile: Any,
    ring: Any,
    arrived: Ref,
    inbox: Ref = None,
    handover: Any = None,
    sizes: Sizes,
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
    kind = FP8Context if fp8_buffers else Context
    context = kind(refs, job, head=head, sizes=sizes, ring=ring, arrived=arrived, **fp8_buffers)
    starts = lanes.gather(refs.starts, query)

    def masked_scores(batch: Array, stage: Array) -> Array:
        scratch_words = context.scratch_words(batch, query)
        latents = context.receive(batch, stage).at[0]
        context.clear_dead_values(batch, [latents.at[span] for span in range(own_spans)])
        return context.mask(batch, score(query_tile, latents), starts=starts, scratch_words=scratch_words)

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

    place_queries(q, query_tile)

    def step(batch: Array, running: Softmax) -> Softmax:
        stage = lax.rem(batch - begin, tuning.stages)
        scratch_words = context.scratch_words(batch, query)
        operands = context.receive(batch, stage)
        if context.REFILLS_EARLY:
            pl.when(batch + tuning.stages < end)(lambda: context.fetch(batch + tuning.stages, stage))
        values = [operands.at[context.planes - 1, first_span + i] for i in range(own_spans)]
        context.clear_dead_values(batch, values)
        scores = score(query_tile, operands.at[0])
        scores = context.mask(batch, scores, starts=starts, scratch_words=scratch_words)
        running = accumulate(running, scores, values=values, log2_scale=sizes.log2_scale)

        def refill() -> None:
            lanes.sync_block()  # every warp has finished with the buffer
            context.fetch(batch + tuning.stages, stage)

        if not context.REFILLS_EARLY:
            pl.when(batch + tuning.stages < end)(refill)
        return running

    # Fold the batches into an online softmax.
    softmax = lax.fori_loop(begin, end, step, Softmax.empty([SPAN] * own_spans))
    out, log2_total = softmax.result(sizes.log2_scale)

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
    sizes = Sizes(pages=pages, page_size=page_size, parts=parts, log2_scale=scale / math.log(2))
    words = pack_mask(mask)

    def inputs_for(chosen: Int[Array, "jobs"]) -> Inputs:
        return Inputs(
            q=q,
            k=k.reshape(requests, -1, width),
            v=v.reshape(requests, -1, width),
            cache=cache.reshape(-1, min(page_size, KEYS), width),
            mask=words,
            page_table=page_table,
            starts=starts,
            layer=layer.reshape(1),
            jobs=jnp.stack(Job(chosen, starts.min(1)[chosen], starts.max(1)[chosen], lengths[chosen]), axis=1),
        )

    if not partial and gpu_prompt.suits(q, k, cache):
        longest_first = jnp.argsort(starts.min(1) - lengths).astype(jnp.int32)
        return gpu_prompt.attend(inputs_for(longest_first), sizes)

    def launch(chosen: Int[Array, "jobs"], tuning: Tuning, out_type: tuple = (), outputs: Sequence[Ref] = ()) -> Any:
        if parts > 1 and cache.shape[1] == 2:  # shared memory holds one batch of such keys and values
            tuning = replace(tuning, stages=1)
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
        )(*inputs_for(chosen))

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
    q: Float[Array, "B Q H D"], cache: Float[Array, "L planes pages P GD"], sizes: Sizes, tuning: Tuning, *, rows: int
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

"""Tree attention on Hopper GPUs for requests with many rows, such as the tiles of a prompt.

Those are bound by the tensor cores only if each key that leaves L2 serves enough rows. So two warpgroups, with 64 rows
each, share the keys that a third fetches, two batches at a time. A block stays on its multiprocessor and takes one
task after another, so that the next one's keys arrive while it ends the last.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from kernels_pallas import chip
from kernels_pallas import gpu_lanes as lanes
from kernels_pallas.gpu_lanes import SPAN, TILE_ROWS, Ref
from kernels_pallas.tree_attention.gpu_context import KEYS, Context, Inputs, Sizes
from kernels_pallas.tree_attention.gpu_products import accumulate, place_queries, score
from kernels_pallas.tree_attention.gpu_softmax import Softmax, hide

_GROUPS = 2  # warpgroups with queries
_ROWS = _GROUPS * TILE_ROWS
_BATCHES = 2  # of keys, in a step
_STAGES = 3
_MAX_HEAD_DIM = 128  # the buffers of a larger head do not fit in shared memory


def suits(q: Float[Array, "B Q H D"], k: Float[Array, "B M G D"], cache: Float[Array, "L planes pages P GD"]) -> bool:
    """With fewer tasks than half the multiprocessors, it is better to split their contexts."""
    requests, queries, heads, head_dim = q.shape
    kv_heads = k.shape[2]
    rows = queries * heads // kv_heads
    is_plain = cache.dtype == q.dtype and cache.shape[1] == 2 and head_dim <= _MAX_HEAD_DIM
    return is_plain and rows >= _ROWS and 2 * requests * kv_heads * pl.cdiv(rows, _ROWS) > chip.multiprocessors()


class _Buffers(NamedTuple):
    queries: Ref  # [groups, spans, 64, 64]
    ring: Any  # two views of [stages, planes, spans, 128, 64]
    arrived: Ref
    emptied: Ref


class _Task(NamedTuple):
    """Up to 128 rows of a request that share a key/value head."""

    halves: list[Context]  # for the first and the second batch of each step
    first_row: Int[Array, ""]
    steps: Int[Array, ""]


class _Tasks:
    """Those of this block. They are dealt longest first, to and fro, which evens out the blocks' work."""

    def __init__(self, refs: Inputs, buffers: _Buffers, sizes: Sizes, blocks: int):
        self._refs = refs
        self._buffers = buffers
        self._sizes = sizes
        self._blocks = blocks
        self._kv_heads, self._tiles = _heads_and_tiles(refs)
        total = refs.q.shape[0] * self._kv_heads * self._tiles
        whole_turns = total // blocks
        self.count = whole_turns + jnp.where(self._number(jnp.int32(whole_turns)) < total, 1, 0)

    def _number(self, turn: Array) -> Array:
        block = lax.axis_index("block")
        return turn * self._blocks + jnp.where(turn & 1 == 0, block, self._blocks - 1 - block)

    def __getitem__(self, turn: Array) -> _Task:
        number = self._number(turn)
        job = self._refs.job(lax.div(number, self._kv_heads * self._tiles))
        head = lax.rem(lax.div(number, self._tiles), self._kv_heads)
        halves = []
        for half in range(_BATCHES):
            ring = [view.at[:, :, :, pl.ds(half * KEYS, KEYS)] for view in self._buffers.ring]
            halves.append(
                Context(self._refs, job, head=head, sizes=self._sizes, ring=ring, arrived=self._buffers.arrived)
            )
        return _Task(halves, lax.rem(number, self._tiles) * _ROWS, steps=lanes.ceil_div(halves[0].batches, _BATCHES))


def _heads_and_tiles(inputs: Inputs) -> tuple[int, int]:
    """A request's key/value heads, and its tasks for each."""
    _, queries, heads, head_dim = inputs.q.shape
    kv_heads = inputs.k.shape[2] // head_dim
    return kv_heads, pl.cdiv(queries * heads // kv_heads, _ROWS)


def _fetch(task: _Task, done: Array, buffers: _Buffers) -> None:
    """`done` counts the steps of this block's earlier tasks. A batch past the last is fetched too, and masked."""

    @pl.loop(0, task.steps)
    def _step(step: Array) -> None:
        stage = lax.rem(done + step, _STAGES)
        pl.when(done + step >= _STAGES)(lambda: plgpu.barrier_wait(buffers.emptied.at[stage]))
        for index, half in enumerate(task.halves):
            half.fetch(_BATCHES * step + index, stage)


def _attend(task: _Task, done: Array, buffers: _Buffers, *, out: Ref, log2_scale: float) -> None:
    context = task.halves[0]
    refs = context.refs
    _, queries, heads, head_dim = refs.q.shape
    group = heads * head_dim // refs.k.shape[2]
    spans = head_dim // SPAN
    warpgroup = lax.axis_index("warpgroup")
    _, operands = buffers.ring

    rows = task.first_row + warpgroup * TILE_ROWS + lanes.row_numbers()
    is_live = rows < queries * group
    rows = jnp.minimum(rows, queries * group - 1)
    query = context.request * queries + lax.div(rows, group)
    offsets = (query * heads + context.head * group + lax.rem(rows, group)) * head_dim
    starts = lanes.gather(refs.starts, query)
    first_words = context.scratch_words(jnp.int32(0), query)
    own_queries = buffers.queries.at[warpgroup]
    place_queries(lanes.gather_rows(refs.q, offsets, head_dim), own_queries)

    def masked(scores: Array, batches: list[Array]) -> Array:
        words = []
        for batch in batches:
            of_scratch = first_words if context.scratch_batches == 1 else context.scratch_words(batch, query)
            words += context.visible(batch, starts=starts, scratch_words=of_scratch)
        return hide(scores, words)

    def step(index: Array, running: Softmax) -> Softmax:
        stage = lax.rem(done + index, _STAGES)
        batches = [_BATCHES * index + half for half in range(_BATCHES)]
        plgpu.barrier_wait(buffers.arrived.at[stage])
        for batch, half in zip(batches, task.halves, strict=True):
            half.clear_dead_values(batch, [half.operands.at[stage, 1, span] for span in range(spans)])
        scores = score(own_queries, operands.at[stage, 0])
        is_at_edge = functools.reduce(jnp.logical_or, map(context.is_at_edge, batches))
        scores = lax.cond(is_at_edge, lambda: masked(scores, batches), lambda: scores)
        values = [operands.at[stage, 1, span] for span in range(spans)]
        running = accumulate(running, scores, values=values, log2_scale=log2_scale)
        plgpu.barrier_arrive(buffers.emptied.at[stage])
        return running

    result, _ = lax.fori_loop(0, task.steps, step, Softmax.empty([SPAN] * spans)).result(log2_scale)
    lanes.scatter_rows(out, offsets, result.astype(out.dtype), live=is_live)


def attend(inputs: Inputs, sizes: Sizes) -> Float[Array, "B Q H D"]:
    q = inputs.q
    kv_heads, tiles = _heads_and_tiles(inputs)
    blocks = min(chip.multiprocessors(), len(q) * kv_heads * tiles)
    spans = q.shape[3] // SPAN

    def kernel(*args: Any) -> None:
        *refs, out, buffers = args
        tasks = _Tasks(Inputs(*refs), buffers, sizes, blocks)

        def run(work: Any) -> None:
            def turn(index: Array, done: Array) -> Array:
                task = tasks[index]
                work(task, done, buffers)
                return done + task.steps

            lax.fori_loop(0, tasks.count, turn, jnp.int32(0))

        def fetching() -> None:
            plgpu.set_max_registers(40, action="decrease")
            run(_fetch)

        def attending() -> None:
            plgpu.set_max_registers(232, action="increase")
            run(functools.partial(_attend, out=out, log2_scale=sizes.log2_scale))

        lax.cond(lax.axis_index("warpgroup") == _GROUPS, fetching, attending)

    copies = _BATCHES * 2 * spans * KEYS // inputs.cache.shape[1]
    buffers = _Buffers(
        queries=plgpu.SMEM((_GROUPS, spans, TILE_ROWS, SPAN), q.dtype, transforms=lanes.WGMMA_OPERAND),
        ring=lanes.operand_buffer((_STAGES, 2, spans, _BATCHES * KEYS, SPAN), q.dtype),
        arrived=plgpu.Barrier(num_arrivals=copies, num_barriers=_STAGES),
        emptied=plgpu.Barrier(num_arrivals=_GROUPS, num_barriers=_STAGES),
    )
    out = lanes.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((q.size,), q.dtype),
        scratch_types=[buffers],
        grid=(blocks,),
        grid_names=("block",),
        num_threads=_GROUPS + 1,
        thread_name="warpgroup",
        approx_math=True,
        kernel_name="prompt_attention",
    )(*inputs)
    return out.reshape(q.shape)

"""Acceptance for Hopper GPUs, in Mosaic GPU. The kernels are written for one CUDA thread (see `gpu_lanes`)."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from kernels_pallas import chip
from kernels_pallas import gpu_lanes as lanes
from kernels_pallas.accept import gpu_scan as scan
from kernels_pallas.accept.gpu_cutoffs import cutoffs
from kernels_pallas.accept.gpu_scan import CHUNK, INT_MAX
from kernels_pallas.accept.gpu_top_k import top_k
from kernels_pallas.accept.noise import gumbel
from kernels_pallas.gpu_lanes import WARP, Ref

__all__ = ["choose", "cutoffs", "top_k", "walk"]

_WARPS = 8  # in a block of `choose`
_RESIDENT = 8  # blocks of that size that a multiprocessor holds at once
_MAX_SPLITS = 16  # the largest cluster


def _best_in_lane(row: Ref, first: Array, stride: int, score: Callable[..., Array]) -> tuple[Array, Array]:
    """This lane's best score and id among every `stride`th chunk. A NaN gives infinity and -1, which wins."""

    def visit(chunk: Array, seen: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        best, best_id, peak = seen
        for token, logit in scan.load_chunk(row, chunk):
            candidate = score(token, logit)
            wins = candidate > best
            best = jnp.where(wins, candidate, best)
            best_id = jnp.where(wins, token, best_id)
            peak = jnp.maximum(peak, logit)  # which keeps a NaN
        return best, best_id, peak

    start = (jnp.float32(-jnp.inf), jnp.int32(0), jnp.float32(0))
    chunks = pl.cdiv(row.shape[0], CHUNK)
    best, best_id, peak = scan.strided_loop(visit, start, first=first, stop=chunks, stride=stride)
    best = jnp.where(peak != peak, jnp.inf, best)  # only a NaN differs from itself
    best_id = jnp.where(peak != peak, -1, best_id)
    return best, best_id


def choose_kernel(
    row: Array,
    logits: Ref,
    temperatures: Ref,
    bounds: Ref,
    keys: Ref,
    out: Ref,
    orders: Ref,  # the best score of each warp of the cluster, in the first block's shared memory
    ids: Ref,  # the token that has it
    *,
    clustered: bool,
) -> None:
    warp, lane = lanes.warp_and_lane()
    if clustered:
        warp += lax.axis_index("split") * _WARPS
    warps = orders.shape[0]
    temperature = temperatures[row]
    cutoff = bounds[row]
    key = (keys[row, 0], keys[row, 1])

    def greedy(_: Array, logit: Array) -> Array:
        return jnp.where(logit >= cutoff, logit, -jnp.inf)

    @jax.jit  # traced once for all the logits of a chunk
    def noisy(token: Array, logit: Array) -> Array:
        return greedy(token, logit) + temperature * gumbel(*key, token)

    search = functools.partial(_best_in_lane, logits.at[row], first=warp, stride=warps)
    best, best_id = lax.cond(temperature != 0, lambda: search(score=noisy), lambda: search(score=greedy))
    order, best_id = scan.warp_argmax(scan.to_order(best), best_id)

    @pl.when(lane == 0)
    def _report() -> None:
        for ref, value in ((orders, order), (ids, best_id)):
            in_first_block = plgpu.cluster_ref(ref, {"split": jnp.int32(0)}) if clustered else ref
            in_first_block[warp] = value

    if clustered:
        lanes.sync_cluster()
    else:
        lanes.sync_block()

    @pl.when(warp == 0)
    def _decide() -> None:
        _, winner = scan.best_of(orders, lambda position: ids[position])
        out[row] = winner


def choose(
    logits: Float[Array, "R V"],
    temperature: Float[Array, "R"],
    cutoff: Float[Array, "R"],
    keys: Int[Array, "R 2"],
) -> Int[Array, "R"]:
    rows, vocab = logits.shape
    # A row is split among as many blocks as the card has room for, while each warp still gets a chunk.
    most_splits = min(_MAX_SPLITS, _RESIDENT * chip.multiprocessors() / rows, vocab / (CHUNK * _WARPS))
    splits = 2 ** int(math.log2(max(1, most_splits)))
    return scan.row_kernel(
        functools.partial(choose_kernel, clustered=splits > 1),
        name="choose",
        rows=rows,
        warps=_WARPS,
        out_type=jax.ShapeDtypeStruct((rows,), jnp.int32),
        scratch_types=[plgpu.SMEM((splits * _WARPS,), jnp.int32)] * 2,
        cluster=(splits,),
        cluster_names=("split",),
    )(logits, temperature, cutoff, keys)


def _walk_kernel(request: Array, choices: Ref, tokens: Ref, parents: Ref, sizes: Ref, path: Ref, counts: Ref) -> None:
    """The lanes of one warp look at all nodes at once, so a round goes down one level."""
    warp, lane = lanes.warp_and_lane()
    nodes = tokens.shape[1]
    size = sizes[request]

    def descend(walked: tuple[Array, Array]) -> tuple[Array, Array]:
        here, count = walked
        path[request, count] = here
        choice = choices[request, here]

        def consider(node: Array, child: Array) -> Array:
            follows = (parents[request, node] == here) & (tokens[request, node] == choice)
            return jnp.minimum(child, jnp.where(follows & (node > here) & (node < size), node, INT_MAX))

        child = scan.strided_loop(consider, jnp.int32(INT_MAX), first=lane, stop=nodes, stride=WARP)
        return lanes.warp_reduce(child, "min"), count + 1

    @pl.when(warp == 0)
    def _walk() -> None:
        _, count = lax.while_loop(lambda walked: walked[0] < size, descend, (jnp.int32(0), jnp.int32(0)))
        counts[request] = count

        def pad(offset: Array, _: None) -> None:
            path[request, count + offset] = jnp.int32(0)

        scan.strided_loop(pad, None, first=lane, stop=nodes - count, stride=WARP)


def walk(
    choices: Int[Array, "B N"], tokens: Int[Array, "B N"], parents: Int[Array, "B N"], size: Int[Array, "B"]
) -> tuple[Int[Array, "B N"], Int[Array, "B"]]:
    out_type = tuple(jax.ShapeDtypeStruct(x.shape, jnp.int32) for x in (tokens, size))
    launch = scan.row_kernel(_walk_kernel, name="walk", rows=len(size), warps=1, out_type=out_type)
    path, count = launch(choices, tokens, parents, size)
    return path, count

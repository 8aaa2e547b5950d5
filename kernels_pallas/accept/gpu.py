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

from kernels_pallas import gpu_lanes as lanes
from kernels_pallas.accept import gpu_scan as scan
from kernels_pallas.accept.gpu_cutoffs import cutoffs
from kernels_pallas.accept.gpu_scan import CHUNK, INT_MAX
from kernels_pallas.accept.gpu_top_k import top_k
from kernels_pallas.accept.noise import gumbel
from kernels_pallas.gpu_lanes import WARP, Ref

__all__ = ["choose", "cutoffs", "top_k", "walk"]

_WARPS = 8  # in a block of `choose`
_BLOCKS = 8 * lanes.SMS  # of that size, that the card holds at once
_MAX_SPLITS = 16  # the largest cluster


def _best_in_lane(row: Ref, first: Array, stride: int, score: Callable[..., Array]) -> tuple[Array, Array]:
    """This lane's best score and id among every `stride`th chunk. A NaN gives infinity and -1, which wins."""

    def visit(chunk: Array, seen: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        best, best_id, peak = seen
        for token, logit in scan.load_chunk(row, chunk):
            candidate = score(token, logit)
            wins = candidate > best
            best, best_id = jnp.where(wins, candidate, best), jnp.where(wins, token, best_id)
            peak = jnp.maximum(peak, logit)  # which keeps a NaN
        return best, best_id, peak

    start = (jnp.float32(-jnp.inf), jnp.int32(0), jnp.float32(0))
    best, best_id, peak = scan.strided_loop(first, pl.cdiv(row.shape[0], CHUNK), stride, visit, start)
    return jnp.where(peak != peak, jnp.inf, best), jnp.where(peak != peak, -1, best_id)


def _choose_kernel(row: Array, logits: Ref, temperatures: Ref, bounds: Ref, keys: Ref, *refs: Ref) -> None:
    out, orders, ids = refs
    warp, lane = lanes.warp_and_lane()
    warp += lax.axis_index("split") * _WARPS
    temperature, cutoff, key = temperatures[row], bounds[row], (keys[row, 0], keys[row, 1])

    def greedy(_: Array, logit: Array) -> Array:
        return jnp.where(logit >= cutoff, logit, -jnp.inf)

    @jax.jit  # traced once for all the logits of a chunk
    def noisy(token: Array, logit: Array) -> Array:
        return greedy(token, logit) + temperature * gumbel(*key, token)

    search = functools.partial(_best_in_lane, logits.at[row], warp, orders.shape[0])
    best, best_id = lax.cond(temperature != 0, lambda: search(noisy), lambda: search(greedy))
    order, best_id = scan.warp_argmax(scan.to_order(best), best_id)

    clustered = orders.shape[0] > _WARPS

    @pl.when(lane == 0)
    def _report() -> None:
        for ref, value in ((orders, order), (ids, best_id)):
            (plgpu.cluster_ref(ref, {"split": jnp.int32(0)}) if clustered else ref)[warp] = value

    (lanes.sync_cluster if clustered else lanes.sync_block)()

    @pl.when(warp == 0)
    def _decide() -> None:
        out[row] = scan.best_of(orders, lambda position: ids[position])[1]


def choose(
    logits: Float[Array, "R V"],
    temperature: Float[Array, "R"],
    cutoff: Float[Array, "R"],
    keys: Int[Array, "R 2"],
) -> Int[Array, "R"]:
    rows, vocab = logits.shape
    splits = 2 ** int(math.log2(max(1, min(_MAX_SPLITS, _BLOCKS / rows, vocab / (CHUNK * _WARPS)))))
    return scan.row_kernel(
        _choose_kernel,
        "choose",
        rows,
        _WARPS,
        out_type=jax.ShapeDtypeStruct((rows,), jnp.int32),
        scratch_types=[plgpu.SMEM((splits * _WARPS,), jnp.int32)] * 2,
        cluster=(splits,),
        cluster_names=("split",),
    )(logits, temperature, cutoff, keys)


def _walk_kernel(request: Array, choices: Ref, tokens: Ref, parents: Ref, sizes: Ref, *outputs: Ref) -> None:
    """The lanes of one warp look at all nodes at once, so a round goes down one level."""
    path, counts = outputs
    warp, lane = lanes.warp_and_lane()
    nodes, size = tokens.shape[1], sizes[request]

    def descend(walked: tuple[Array, Array]) -> tuple[Array, Array]:
        here, count = walked
        path[request, count] = here
        choice = choices[request, here]

        def consider(node: Array, child: Array) -> Array:
            follows = (parents[request, node] == here) & (tokens[request, node] == choice)
            return jnp.minimum(child, jnp.where(follows & (node > here) & (node < size), node, INT_MAX))

        child = scan.strided_loop(lane, nodes, WARP, consider, jnp.int32(INT_MAX))
        return lanes.warp_reduce(child, "min"), count + 1

    @pl.when(warp == 0)
    def _walk() -> None:
        _, count = lax.while_loop(lambda walked: walked[0] < size, descend, (jnp.int32(0), jnp.int32(0)))
        counts[request] = count

        def pad(offset: Array, _: None) -> None:
            path[request, count + offset] = jnp.int32(0)

        scan.strided_loop(lane, nodes - count, WARP, pad, None)


def walk(
    choices: Int[Array, "B N"], tokens: Int[Array, "B N"], parents: Int[Array, "B N"], size: Int[Array, "B"]
) -> tuple[Int[Array, "B N"], Int[Array, "B"]]:
    out_type = tuple(jax.ShapeDtypeStruct(x.shape, jnp.int32) for x in (tokens, size))
    path, count = scan.row_kernel(_walk_kernel, "walk", len(size), 1, out_type=out_type)(choices, tokens, parents, size)
    return path, count

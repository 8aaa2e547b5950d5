"""Low-rank products of few rows on Hopper GPUs. Each row reads only its own adapter, and needs no tensor core."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from kernels_pallas import chip
from kernels_pallas import gpu_lanes as lanes
from kernels_pallas.gpu_lanes import TILE_ROWS, WARPGROUP, Ref, load_strip
from kernels_pallas.linear.low_rank import LowRank

Epilogue = Callable[..., Callable[[list[Array]], None]]

_VECTOR = 8  # values that a thread loads at once
_WIDEST_STRIP = 256  # of a product's tile. A strip must lie within one projection
_RANKS_AT_ONCE = 16
_EARLY_ROWS = 16  # up to which a warp has the registers to expand its rows before the product


class Shrunk(NamedTuple):
    low: Float[Array, "T P rank"]  # each row's product with its adapter's `down`, in float32; zeros if it has none
    factors: LowRank


def suits(x: Float[Array, "T inputs"], low_rank: LowRank) -> bool:
    has_whole_strips = all(edge % _WIDEST_STRIP == 0 for edge in low_rank.edges)
    return len(x) <= TILE_ROWS and x.shape[1] % (2 * WARPGROUP) == 0 and has_whole_strips


def shrink(
    x: Float[Array, "T inputs"], low_rank: LowRank, *, gain: Float[Array, "inputs"] | None, eps: float
) -> Shrunk:
    """A block holds a row in its registers, and multiplies it by a few rows of `down`."""
    rows, inputs = x.shape
    adapters, parts, rank, _ = low_rank.down.shape
    outputs = parts * rank
    together = math.gcd(outputs, min(pl.next_power_of_2(pl.cdiv(rows * outputs, 2 * chip.multiprocessors())), 4))
    layout = plgpu.Layout.WG_STRIDED((inputs,), vec_size=math.gcd(inputs // WARPGROUP, _VECTOR))

    def load(ref: Ref) -> Float[Array, "inputs"]:
        return plgpu.load(ref, layout=layout, optimized=False).astype(jnp.float32)

    def kernel(x: Ref, ids: Ref, down: Ref, *rest: Ref) -> None:
        *gains, low = rest
        row = lax.axis_index("row")
        first = lax.axis_index("group") * together
        adapter = ids[row]
        values = load(x.at[row])
        squares = jnp.square(values)
        for gain in gains:
            values *= load(gain)
        # All loads come before the first sum over the block, so that they are in flight together.
        products = [values * load(down.at[jnp.maximum(adapter - 1, 0), first + i]) for i in range(together)]
        sums = [product.sum() for product in products]
        norm = lax.rsqrt(squares.sum() * (1 / inputs) + eps) if gains else 1
        for i, total in enumerate(sums):
            low[row, first + i] = jnp.where(adapter > 0, total * norm, 0)

    low = lanes.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((rows, outputs), jnp.float32),
        grid=(rows, outputs // together),
        grid_names=("row", "group"),
        approx_math=True,
        reduction_bytes=2048,
        kernel_name="shrink",
    )(x, low_rank.ids, low_rank.down.reshape(adapters, outputs, inputs), *([] if gain is None else [gain]))
    return Shrunk(low.reshape(rows, parts, rank), low_rank)


def expanding(epilogue: Epilogue, extras: Any, shrunk: Shrunk, *, panels: int) -> tuple[Epilogue, Any]:
    """A product's epilogue and its extras, such that each strip first gains its row's low-rank product."""
    factors = shrunk.factors
    _, rank, columns = factors.up.shape
    at_once = math.gcd(rank, _RANKS_AT_ONCE)

    def expand(row: Array, start: Any, width: int, refs: tuple[Ref, ...]) -> Float[Array, "width"]:
        low, ids, up = refs
        adapter = jnp.maximum(ids[row] - 1, 0)
        part = sum((start >= edge).astype(jnp.int32) for edge in factors.edges)
        strip = pl.ds(pl.multiple_of(start, width), width)

        def some_ranks(step: Array | int) -> Array:
            ranks = [step * at_once + i for i in range(at_once)]
            return functools.reduce(jnp.add, [load_strip(up.at[adapter, i, strip]) * low[row, part, i] for i in ranks])

        if rank == at_once:
            return some_ranks(0)
        return lax.fori_loop(1, rank // at_once, lambda step, total: total + some_ranks(step), some_ranks(0))

    def both(row: Array, place: pl.Slice, refs: Any, *outputs: Ref) -> Callable[[list[Array]], None]:
        own_refs, low_rank_refs = refs
        finish = epilogue(row, place, own_refs, *outputs)

        def added() -> list[Array]:
            starts = [place.start + panel * (columns // panels) for panel in range(panels)]
            return [expand(row, start, int(place.size), low_rank_refs) for start in starts]

        early = added() if len(shrunk.low) <= _EARLY_ROWS else None
        return lambda strips: finish(list(map(jnp.add, strips, early or added())))

    return both, (extras, (shrunk.low, factors.ids, factors.up))

"""The gated product of many rows on Hopper GPUs. It is bound by the tensor cores, and never stores the gates.

A block stays on its multiprocessor and takes one tile after another: 128 rows, with a strip of the gates and the same
strip of the values. One warpgroup fetches, and two multiply.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from kernels_pallas import chip
from kernels_pallas import gpu_lanes as lanes
from kernels_pallas.gpu_lanes import SPAN, TILE_ROWS, Ref
from kernels_pallas.linear.gpu import gated
from kernels_pallas.linear.reference import Activation

_MULTIPLIERS = 2  # warpgroups
_ROWS = _MULTIPLIERS * TILE_ROWS
_STAGES = {128: 4, 64: 6}  # by the width of a strip
_LEAST_BUSY = 0.9  # of the multiprocessors' time, below which cuBLAS and a launch for the gate are faster


def strip_width(x: Float[Array, "T inputs"], weight: Float[Array, "inputs columns"]) -> int | None:
    """None if the kernel cannot take this product, or if its tiles would leave too much of the card idle."""
    rows, inputs = x.shape
    if x.dtype != jnp.bfloat16 or not rows or rows % _ROWS or inputs % SPAN:
        return None
    blocks = chip.multiprocessors()
    # Narrow strips read x twice as often, which only few rows can afford.
    for width in (128, 64) if rows <= 2 * _ROWS else (128,):
        strips, left_over = divmod(weight.shape[1], 2 * width)
        tiles = rows // _ROWS * strips
        if not left_over and tiles >= _LEAST_BUSY * blocks * pl.cdiv(tiles, blocks):
            return width
    return None


class _Ring(NamedTuple):
    x: Ref  # [stages, 128, SPAN]
    weight: Ref  # [stages, 2, SPAN, width]
    filled: Ref
    emptied: Ref


class _Tiles:
    """Those of this block. Blocks that run together take the same strips, so the weight leaves memory once."""

    def __init__(self, out: Ref, *, width: int, steps: int, blocks: int):
        self.width = width
        self.steps = steps  # of each tile
        self._blocks = blocks
        self._down = out.shape[0] // _ROWS
        self._first = lax.axis_index("block")
        self.count = lanes.ceil_div(self._down * (out.shape[1] // width) - self._first, blocks)

    def corner(self, turn: Array) -> tuple[Array, Array]:
        """A tile's first row and column."""
        index = self._first + turn * self._blocks
        row = lax.rem(index, self._down) * _ROWS
        column = lax.div(index, self._down) * self.width
        return pl.multiple_of(row, _ROWS), pl.multiple_of(column, self.width)


def _fetch(x: Ref, weight: Ref, ring: _Ring, tiles: _Tiles) -> None:
    plgpu.set_max_registers(40, action="decrease")
    stages = ring.x.shape[0]

    @pl.loop(0, tiles.count)
    def _tile(turn: Array) -> None:
        row, column = tiles.corner(turn)

        @pl.loop(0, tiles.steps)
        def _step(step: Array) -> None:
            index = turn * tiles.steps + step
            stage = lax.rem(index, stages)
            pl.when(index >= stages)(lambda: plgpu.barrier_wait(ring.emptied.at[stage]))
            inputs = pl.ds(pl.multiple_of(step * SPAN, SPAN), SPAN)
            filled = ring.filled.at[stage]
            plgpu.copy_gmem_to_smem(x.at[pl.ds(row, _ROWS), inputs], ring.x.at[stage], filled)
            for panel in range(2):
                strip = weight.at[inputs, pl.ds(column + panel * weight.shape[1] // 2, tiles.width)]
                plgpu.copy_gmem_to_smem(strip, ring.weight.at[stage, panel], filled)


def _multiply(out: Ref, results: Ref, ring: _Ring, tiles: _Tiles, gate: Activation) -> None:
    plgpu.set_max_registers(232, action="increase")
    stages = ring.x.shape[0]
    warpgroup = lax.axis_index("warpgroup")
    own_rows = pl.ds(pl.multiple_of(warpgroup * TILE_ROWS, TILE_ROWS), TILE_ROWS)

    def release(index: Array) -> None:
        plgpu.barrier_arrive(ring.emptied.at[lax.rem(index, stages)])

    def products(first: Array, *sums: Ref) -> list[Array]:
        @pl.loop(first, first + tiles.steps)
        def _step(index: Array) -> None:
            stage = lax.rem(index, stages)
            plgpu.barrier_wait(ring.filled.at[stage])
            for panel, total in enumerate(sums):
                plgpu.wgmma(total, ring.x.at[stage, own_rows], ring.weight.at[stage, panel])
            plgpu.wgmma_wait(len(sums))  # for those of the step before
            pl.when(index > first)(lambda: release(index - 1))

        totals = [total[...] for total in sums]
        release(first + tiles.steps - 1)
        return totals

    @pl.loop(0, tiles.count)
    def _tile(turn: Array) -> None:
        sums = [plgpu.ACC((TILE_ROWS, tiles.width), jnp.float32)] * 2
        gates, values = pl.run_scoped(functools.partial(products, turn * tiles.steps), *sums)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        results[warpgroup] = gated(gate, gates, values).astype(out.dtype)
        plgpu.commit_smem()
        row, column = tiles.corner(turn)
        place = out.at[pl.ds(row + own_rows.start, TILE_ROWS), pl.ds(column, tiles.width)]
        plgpu.copy_smem_to_gmem(results.at[warpgroup], place)

    plgpu.wait_smem_to_gmem(0)


def product(
    x: Float[Array, "T inputs"], weight: Float[Array, "inputs columns"], *, gate: Activation, width: int
) -> Float[Array, "T outputs"]:
    rows, inputs = x.shape
    outputs = weight.shape[1] // 2
    blocks = min(chip.multiprocessors(), rows // _ROWS * (outputs // width))
    stages = _STAGES[width]

    def kernel(x: Ref, weight: Ref, out: Ref, results: Ref, ring: _Ring) -> None:
        tiles = _Tiles(out, width=width, steps=inputs // SPAN, blocks=blocks)
        lax.cond(
            lax.axis_index("warpgroup") == _MULTIPLIERS,
            lambda: _fetch(x, weight, ring, tiles),
            lambda: _multiply(out, results, ring, tiles, gate),
        )

    buffer = functools.partial(plgpu.SMEM, dtype=x.dtype, transforms=lanes.WGMMA_OPERAND)
    ring = _Ring(
        x=buffer((stages, _ROWS, SPAN)),
        weight=buffer((stages, 2, SPAN, width)),
        filled=plgpu.Barrier(num_arrivals=3, num_barriers=stages),
        emptied=plgpu.Barrier(num_arrivals=_MULTIPLIERS, num_barriers=stages),
    )
    return lanes.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((rows, outputs), x.dtype),
        scratch_types=[buffer((_MULTIPLIERS, TILE_ROWS, width)), ring],
        grid=(blocks,),
        grid_names=("block",),
        num_threads=_MULTIPLIERS + 1,
        thread_name="warpgroup",
        approx_math=True,
        kernel_name="gated_tiles",
    )(x, weight)

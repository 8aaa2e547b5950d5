"""Streams a block's part of a 16-bit weight, dense or an expert's, past at most 64 rows on Hopper GPUs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from kernels_pallas import gpu_lanes as lanes
from kernels_pallas.gpu_lanes import TILE_ROWS, Ref

_PADDING = 8  # after each row of x in shared memory, which puts successive rows in different banks


class Streamed(NamedTuple):
    """In global memory, or the ring of buffers in shared memory that each passes through."""

    x: Any  # in global memory, [rows, steps, depth]
    weight: Any
    gain: Any  # or None


@dataclass(frozen=True, kw_only=True)
class Stage:
    """What a block takes in one step."""

    rows: int
    depth: int  # inputs
    panels: int  # strips of the weight: 2 for a gate and its values
    width: int  # columns of a strip

    @property
    def _x_shape(self) -> tuple[int, int]:
        """The unused rows of a wgmma repeat the last, and zeros there draw less power."""
        return min(self.rows // 8 * 8 + 8, TILE_ROWS), self.depth + _PADDING

    @property
    def bytes(self) -> int:
        rows, columns = self._x_shape
        return 2 * (rows * columns + self.panels * self.depth * self.width)

    def scratch(self, stages: int, dtype: np.dtype, *, has_gain: bool) -> list[Any]:
        """The rings, and the barriers that say when a stage has arrived."""
        copies = self.panels + 1 + has_gain
        rings = Streamed(
            x=plgpu.SMEM((stages, *self._x_shape), dtype),
            weight=plgpu.SMEM((stages, self.panels, self.depth, self.width), dtype, transforms=lanes.WGMMA_OPERAND),
            gain=plgpu.SMEM((stages, self.depth), dtype),
        )
        return [rings, plgpu.Barrier(num_arrivals=copies, num_barriers=stages)]


class Stream:
    """Of the strips that begin at `columns`. Where blocks share out the inputs, this one takes `share` of `shares`."""

    def __init__(
        self,
        refs: Streamed,
        ring: Streamed,
        arrived: Ref,
        *,
        columns: Sequence[Int[Array, ""]],
        share: Int[Array, ""] | int = 0,
        shares: int = 1,
    ):
        self.refs = refs
        self.ring = ring
        self.arrived = arrived
        self.columns = columns
        self.steps = refs.x.shape[1] // shares
        self.first = share * self.steps
        self.stages, _, self.depth, self.width = ring.weight.shape

    def start(self) -> None:
        pl.loop(0, min(self.stages, self.steps))(self._fetch)

    def _fetch(self, step: Array) -> None:
        x, weight, gain = self.refs
        stage = lax.rem(step, self.stages)
        arrived = self.arrived.at[stage]
        inputs = pl.ds(pl.multiple_of((self.first + step) * self.depth, self.depth), self.depth)
        for panel, column in enumerate(self.columns):
            strip = weight.at[inputs, pl.ds(column, self.width)]
            plgpu.copy_gmem_to_smem(strip, self.ring.weight.at[stage, panel], arrived)
        # TMA fills what lies outside x with zeros. The start is traced only to get past Pallas's bounds check.
        rows, depth = (pl.ds(0 * step, size) for size in self.ring.x.shape[1:])
        plgpu.copy_gmem_to_smem(x.at[rows, self.first + step, depth], self.ring.x.at[stage], arrived)
        if gain is not None:
            plgpu.copy_gmem_to_smem(gain.at[inputs], self.ring.gain.at[stage], arrived)

    def multiply(self) -> tuple[list[Float[Array, "64 width"]], Float[Array, "64"]]:
        """This block's part of the products and, if there is a gain, of the sums of squares of x."""
        ring = self.ring
        has_gain = self.refs.gain is not None
        offsets = jnp.minimum(lanes.row_numbers(), ring.x.shape[1] - 1) * ring.x.shape[2]

        def run(*sums: Ref) -> tuple[list[Array], Array]:
            def add(step: Array, squares: Array) -> Array:
                stage = lax.rem(step, self.stages)
                plgpu.barrier_wait(self.arrived.at[stage])
                scaled = x = lanes.gather_rows(ring.x.at[stage], offsets, self.depth)
                if has_gain:
                    scaled *= lanes.gather_rows(ring.gain.at[stage], lanes.per_row(0, jnp.int32), self.depth)
                for panel, into in enumerate(sums):
                    plgpu.wgmma(into, scaled, ring.weight.at[stage, panel])
                if has_gain:
                    squares += jnp.square(x.astype(jnp.float32)).sum(1)
                plgpu.wgmma_wait(0)

                @pl.when(step + self.stages < self.steps)
                def _refill() -> None:
                    lanes.sync_block()  # every warp has finished with the buffers
                    self._fetch(step + self.stages)

                return squares

            squares = lax.fori_loop(0, self.steps, add, lanes.per_row(0, jnp.float32))
            return [into[...] for into in sums], squares

        return pl.run_scoped(run, *(plgpu.ACC((TILE_ROWS, self.width), jnp.float32) for _ in self.columns))

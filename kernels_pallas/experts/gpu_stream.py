"""Streams a block's columns of one 16-bit expert past at most 64 rows, on Hopper GPUs."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from kernels_pallas import gpu_lanes as lanes
from kernels_pallas.experts.gpu_columns import Columns
from kernels_pallas.gpu_lanes import SPAN, TILE_ROWS, Ref

_PADDING = 8  # after each row of x in shared memory, which puts successive rows in different banks
_STAGES = 4  # steps in shared memory or on their way there. More were slower


class Operands(NamedTuple):
    """In global memory, or the ring of buffers in shared memory that each passes through."""

    x: Any
    weight: Any
    gain: Any  # or None

    @classmethod
    def of(
        cls,
        x: Float[Array, "tiles_or_1 T inputs"],
        weight: Float[Array, "E inputs columns"],
        gain: Float[Array, "inputs"] | None = None,
    ) -> "Operands":
        steps = x.reshape(*x.shape[:2], -1, SPAN)
        return cls(steps, weight.reshape(-1, weight.shape[2]), None if gain is None else gain.astype(x.dtype))

    def scratch(self, columns: Columns) -> list[Any]:
        """The rings, and the barriers that say when a stage has arrived."""
        dtype = self.x.dtype
        padded_rows = min(self.x.shape[1] // 8 * 8 + 8, TILE_ROWS)  # a wgmma's unused rows repeat the last: zeros
        copies = columns.panels + 1 + (self.gain is not None)
        rings = Operands(
            x=plgpu.SMEM((_STAGES, padded_rows, SPAN + _PADDING), dtype),
            weight=columns.ring(_STAGES, dtype),
            gain=plgpu.SMEM((_STAGES, SPAN), dtype),
        )
        return [rings, plgpu.Barrier(num_arrivals=copies, num_barriers=_STAGES)]


class Stream:
    """The block takes the rows of x from its axis "tile", and its columns from its axis "split"."""

    def __init__(self, refs: Operands, ring: Operands, arrived: Ref, *, columns: Columns, owner: Int[Array, ""]):
        self.refs = refs
        self.ring = ring
        self.arrived = arrived
        self.columns = columns
        self.owner = owner
        self.tile = lax.axis_index("tile") * (refs.x.shape[0] > 1)  # a single tile of x serves every expert
        self.split = lax.axis_index("split")
        self.steps = refs.x.shape[2]

    def start(self) -> None:
        pl.loop(0, min(_STAGES, self.steps))(self._fetch)

    def _fetch(self, step: Array) -> None:
        x, weight, gain = self.refs
        ring = self.ring
        stage = lax.rem(step, _STAGES)
        arrived = self.arrived.at[stage]
        self.columns.fetch(weight, ring.weight.at[stage], arrived, owner=self.owner, split=self.split, step=step)
        # TMA fills what lies outside x with zeros. The start is traced only to get past Pallas's bounds check.
        rows, depth = (pl.ds(0 * step, size) for size in ring.x.shape[1:])
        plgpu.copy_gmem_to_smem(x.at[self.tile, rows, step, depth], ring.x.at[stage], arrived)
        if gain is not None:
            plgpu.copy_gmem_to_smem(gain.at[pl.ds(step * SPAN, SPAN)], ring.gain.at[stage], arrived)

    def multiply(self, eps: float = 0.0) -> list[Float[Array, "64 width"]]:
        """Each panel's sums, for x after its norm if there is a gain."""
        ring = self.ring
        has_norm = self.refs.gain is not None
        offsets = jnp.minimum(lanes.row_numbers(), ring.x.shape[1] - 1) * ring.x.shape[2]

        def run(*sums: Ref) -> list[Array]:
            def add(step: Array, squares: Array) -> Array:
                stage = lax.rem(step, _STAGES)
                plgpu.barrier_wait(self.arrived.at[stage])
                left = rows = lanes.gather_rows(ring.x.at[stage], offsets, SPAN)
                if has_norm:
                    left *= lanes.gather_rows(ring.gain.at[stage], lanes.per_row(0, jnp.int32), SPAN)
                for panel, into in enumerate(sums):
                    plgpu.wgmma(into, left, ring.weight.at[stage, panel])
                if has_norm:
                    squares += jnp.square(rows.astype(jnp.float32)).sum(1)
                plgpu.wgmma_wait(0)

                @pl.when(step + _STAGES < self.steps)
                def _refill() -> None:
                    lanes.sync_block()  # every warp has finished with the buffers
                    self._fetch(step + _STAGES)

                return squares

            squares = lax.fori_loop(0, self.steps, add, lanes.per_row(0, jnp.float32))
            if not has_norm:
                return [into[...] for into in sums]
            factors = lanes.widen(lax.rsqrt(squares * (1 / self.columns.inputs) + eps), self.columns.width)
            return [into[...] * factors for into in sums]

        return pl.run_scoped(run, *self.columns.accumulators())

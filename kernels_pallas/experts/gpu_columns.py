"""A block's columns of a 16-bit expert: how they reach shared memory, and how their sums are finished and stored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float, Int

from kernels_pallas import gpu_lanes as lanes
from kernels_pallas.gpu_lanes import SPAN, TILE_ROWS, Ref


@dataclass(frozen=True, kw_only=True)
class Columns:
    """Each panel is cut into `splits`, of which a block takes one at a time."""

    inputs: int
    panels: int  # 2 where a gate and the values are side by side in the weight
    total: int  # columns of a panel
    width: int  # of those, in one block

    @classmethod
    def of(cls, weight: Float[Array, "E inputs columns"], *, panels: int, most: int, rows: int) -> "Columns":
        """At most so many for a block, of a product that has `rows` rows."""
        _, inputs, columns = weight.shape
        total = columns // panels
        if rows * max(inputs, total) >= 2**31:
            raise ValueError(f"{rows} rows of {total} are too many for the experts' 32-bit offsets: pass fewer tokens")
        width = max(size for size in range(SPAN, most // panels + 1, SPAN) if total % size == 0)
        return cls(inputs=inputs, panels=panels, total=total, width=width)

    @property
    def splits(self) -> int:
        return self.total // self.width

    def ring(self, stages: int, dtype: np.dtype) -> Any:
        return plgpu.SMEM((stages, self.panels, SPAN, self.width), dtype, transforms=lanes.WGMMA_OPERAND)

    def accumulators(self) -> list[Any]:
        return [plgpu.ACC((TILE_ROWS, self.width), jnp.float32)] * self.panels

    def starts(self, split: Int[Array, ""]) -> list[Int[Array, ""]]:
        first = split * self.width
        return [pl.multiple_of(first + panel * self.total, SPAN) for panel in range(self.panels)]

    def fetch(self, weight: Ref, stage: Ref, arrived: Ref, *, owner: Array, split: Array, step: Array) -> None:
        """Starts one copy for each panel, from a weight [E * inputs, columns]."""
        depth = pl.multiple_of(owner * self.inputs + step * SPAN, SPAN)
        for panel, start in enumerate(self.starts(split)):
            plgpu.copy_gmem_to_smem(weight.at[pl.ds(depth, SPAN), pl.ds(start, self.width)], stage.at[panel], arrived)

    def biased(
        self, sums: Sequence[Float[Array, "64 width"]], *, bias: Sequence[Ref], owner: Array, split: Array
    ) -> Sequence[Float[Array, "64 width"]]:
        if not bias:
            return sums
        offsets = [lanes.per_row(owner * self.panels * self.total + start, jnp.int32) for start in self.starts(split)]
        return [y + lanes.gather_rows(bias[0], at, self.width) for y, at in zip(sums, offsets, strict=True)]

    def store(
        self,
        out: Ref,
        sums: Sequence[Float[Array, "64 width"]],
        *,
        bias: Sequence[Ref],
        owner: Int[Array, ""],
        split: Int[Array, ""],
        activate: Callable[..., Array] | None,
        place: Int[Array, "64"],
        live: Bool[Array, "64"],
    ) -> None:
        """Adds the bias, if there is one, and stores each live row in the row of `out` that `place` names."""
        sums = self.biased(sums, bias=bias, owner=owner, split=split)
        y = activate(*sums) if activate else sums[0]
        lanes.scatter_rows(out, place * self.total + self.starts(split)[0], y.astype(out.dtype), live=live)

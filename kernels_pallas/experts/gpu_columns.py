"""A block's columns of a 16-bit expert: where they lie, and how their sums are finished."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from kernels_pallas import gpu_lanes as lanes
from kernels_pallas.gpu_lanes import SPAN, Ref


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

    def starts(self, split: Int[Array, ""]) -> list[Int[Array, ""]]:
        first = split * self.width
        return [pl.multiple_of(first + panel * self.total, SPAN) for panel in range(self.panels)]

    def finish(
        self,
        sums: Sequence[Float[Array, "64 width"]],
        *,
        bias: Sequence[Ref],
        owner: Int[Array, ""],
        split: Int[Array, ""],
        activate: Callable[..., Array] | None,
    ) -> Float[Array, "64 width"]:
        """Adds the bias, if there is one. Then `activate` joins the panels; without it there is only one."""
        if bias:
            starts = self.starts(split)
            offsets = [lanes.per_row(owner * self.panels * self.total + start, jnp.int32) for start in starts]
            sums = [y + lanes.gather_rows(bias[0], at, self.width) for y, at in zip(sums, offsets, strict=True)]
        return activate(*sums) if activate else sums[0]

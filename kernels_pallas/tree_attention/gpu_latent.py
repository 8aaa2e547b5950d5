"""A block of the Hopper kernel for latents, where there are tiles enough to fill the card.

One warpgroup's registers cannot hold the sums of a whole latent. So a block has three warpgroups. The first scores each
batch of keys once, and hands the weights to the other two, which each sum half of the latent while it scores the next.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float, Int

from kernels_pallas import gpu_lanes as lanes
from kernels_pallas.gpu_lanes import SPAN, TILE, TILE_ROWS, WARPGROUP, Ref
from kernels_pallas.tree_attention.gpu_context import Context
from kernels_pallas.tree_attention.gpu_softmax import Softmax

WARPGROUPS = 3
STAGES = 2
_SCORING_REGISTERS = 104  # of a thread. The block has 168 for each
_SUMMING_REGISTERS = 200
# Hardware barriers that Mosaic does not use.
_FREE = 8  # the handover may be written
_READY = 9  # it may be read
_SUMMED = 10  # both halves have finished with a batch


class Handover(NamedTuple):
    """Shared memory."""

    weights: Any  # [64, 64]
    factors: Any  # [64]: by which each row's sums are multiplied first

    @classmethod
    def scratch(cls, dtype: np.dtype) -> "Handover":
        weights = plgpu.SMEM((TILE_ROWS, SPAN), dtype, transforms=lanes.WGMMA_OPERAND)
        return cls(weights, plgpu.SMEM((TILE_ROWS,), jnp.float32))

    def give(self, factors: Float[Array, "64"], weights: Float[Array, "64 64"] | None = None) -> None:
        lanes.sync_threads(_FREE, WARPGROUPS * WARPGROUP)
        self.factors[...] = factors
        if weights is not None:
            self.weights[...] = weights
        lanes.arrive(_READY, WARPGROUPS * WARPGROUP)

    def take(self, sums: list[Float[Array, "64 64"]]) -> list[Float[Array, "64 64"]]:
        """Waits for the next, and returns the sums times its factors."""
        lanes.arrive(_FREE, WARPGROUPS * WARPGROUP)
        lanes.sync_threads(_READY, WARPGROUPS * WARPGROUP)
        factors = lanes.widen(lanes.gather(self.factors, lanes.row_numbers()), SPAN)
        return [part * factors for part in sums]


class Rows(NamedTuple):
    offsets: Int[Array, "64"]  # in q and in the output
    live: Bool[Array, "64"]


def attend_block(
    context: Context,
    rows: Rows,
    *,
    q: Ref,
    outputs: Sequence[Ref],
    query_tile: Ref,
    handover: Handover,
    masked_scores: Callable[[Array, Array], Float[Array, "64 64"]],
    log2_scale: float,
) -> None:
    """`context` is that of the keys. `masked_scores(batch, stage)` waits for a batch, and scores it."""
    out, *totals = outputs
    spans = query_tile.shape[0]
    group = lax.axis_index("warpgroup")

    @pl.when(group == WARPGROUPS - 1)
    def _fill_ring() -> None:
        pl.loop(0, jnp.minimum(STAGES, context.batches))(lambda batch: context.fetch(batch, batch))

    # Each warpgroup places a third of the queries. Where that does not come out even, some spans are placed twice.
    own = [jnp.minimum(first + group, spans - 1) for first in range(0, spans, WARPGROUPS)]
    parts = [lanes.gather_rows(q, rows.offsets + span * SPAN, SPAN) for span in own]
    for span, part in zip(own, parts, strict=True):
        query_tile[span] = part
    plgpu.commit_smem()
    lanes.sync_block()

    def score(batch: Array, softmax: Softmax) -> Softmax:
        weights, fade, softmax = softmax.weigh(masked_scores(batch, lax.rem(batch, STAGES)), log2_scale)
        handover.give(fade, weights.astype(q.dtype))
        return softmax

    def scoring() -> None:
        plgpu.set_max_registers(_SCORING_REGISTERS, action="decrease")
        softmax = lax.fori_loop(0, context.batches, score, Softmax.empty(widths=()))
        factors, log2_total = softmax.denominator(log2_scale)
        handover.give(factors)
        for ref in totals:
            lanes.scatter_rows(ref, lax.div(rows.offsets, spans), lanes.widen(log2_total, 8), live=rows.live)

    def summing(own: range, refills: bool) -> None:
        plgpu.set_max_registers(_SUMMING_REGISTERS, action="increase")

        def add(batch: Array, sums: list[Array]) -> list[Array]:
            stage = lax.rem(batch, STAGES)
            sums = handover.take(sums)
            values = context.receive(batch, stage)
            weights = plgpu.load(handover.weights, layout=TILE)

            def multiply(accumulators: list[Ref]) -> None:
                for into, span in zip(accumulators, own, strict=True):
                    plgpu.wgmma(into, weights, values.at[0, span])
                plgpu.wgmma_wait(0)

            sums = pl.run_state(multiply)([plgpu.ACC.init(part) for part in sums])
            lanes.sync_threads(_SUMMED, 2 * WARPGROUP)
            if refills:
                pl.when(batch + STAGES < context.batches)(lambda: context.fetch(batch + STAGES, stage))
            return sums

        nothing = [lanes.widen(lanes.per_row(0, jnp.float32), SPAN)] * len(own)
        sums = handover.take(lax.fori_loop(0, context.batches, add, nothing))
        result = jnp.concatenate(sums, axis=1).astype(out.dtype)
        lanes.scatter_rows(out, rows.offsets + own.start * SPAN, result, live=rows.live)

    half = pl.cdiv(spans, 2)
    lax.switch(group, [scoring, lambda: summing(range(half), False), lambda: summing(range(half, spans), True)])

"""The grouped products on Hopper GPUs, in Mosaic GPU.

A block has a tile of up to 64 rows that share an expert, and streams some columns of that expert past them.
Up to 64 tokens need no sorting: each chosen expert multiplies them all, and keeps the rows that chose it.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from kernels_pallas import gpu_lanes as lanes
from kernels_pallas.experts.tiles import most_tiles, sort_into_tiles
from kernels_pallas.gpu_lanes import SPAN, TILE_ROWS, Ref


@dataclass(frozen=True)
class Tuning:
    columns: int  # of the weight in one block, at most
    stages: int  # steps in shared memory or on their way there


def tuning_for(tokens: int) -> Tuning:
    """Few tokens want many small blocks, to draw all of the bandwidth. Many want to read each row less often."""
    return Tuning(128, 4) if tokens <= TILE_ROWS else Tuning(256, 2)


def suits(down: Float[Array, "E inner hidden"]) -> bool:
    return down.dtype in (jnp.bfloat16, jnp.float16) and down.shape[1] % SPAN == down.shape[2] % SPAN == 0


def _product(
    x: Float[Array, "tiles_or_1 R inputs"],
    weight: Float[Array, "E inputs columns"],
    bias: Float[Array, "E columns"] | None,
    owners: Int[Array, "tiles"],
    places: Int[Array, "tiles R"],
    outputs: int,
    activate: Callable[[Array, Array], Array] | None,
    tuning: Tuning,
) -> Float[Array, "outputs width"]:
    """Stores each row's result in the output row that `places` names, unless that or the tile's owner is -1."""
    (shared, rows, inputs), panels, stages = x.shape, 2 if activate else 1, tuning.stages
    total, steps = weight.shape[2] // panels, inputs // SPAN
    if outputs * total >= 2**31:
        raise ValueError(f"{outputs} rows of {total} are too many for the experts' 32-bit offsets: pass fewer tokens")
    width = max(size for size in range(SPAN, tuning.columns // panels + 1, SPAN) if total % size == 0)

    def kernel(x: Ref, weight: Ref, owners: Ref, places: Ref, *rest: Ref) -> None:
        *bias, out, (x_landing, x_ring), weight_ring, arrived = rest
        tile, first = lax.axis_index("tile"), lax.axis_index("strip") * width
        owner, starts = owners[tile], [pl.multiple_of(first + panel * total, SPAN) for panel in range(panels)]

        def fetch(step: Array) -> None:
            stage, depth = lax.rem(step, stages), pl.multiple_of(owner * inputs + step * SPAN, SPAN)
            for panel, start in enumerate(starts):
                source = weight.at[pl.ds(depth, SPAN), pl.ds(start, width)]
                plgpu.copy_gmem_to_smem(source, weight_ring.at[stage, panel], arrived.at[stage])
            # TMA fills the rows that x lacks with zeros. Their start is traced to get past Pallas's bounds check.
            source = x.at[tile * int(shared > 1), pl.ds(0 * step, TILE_ROWS), pl.ds(step * SPAN, SPAN)]
            plgpu.copy_gmem_to_smem(source, x_landing.at[stage], arrived.at[stage])

        def multiply(*sums: Ref) -> list[Array]:
            @pl.loop(0, steps)
            def _step(step: Array) -> None:
                stage = lax.rem(step, stages)
                plgpu.barrier_wait(arrived.at[stage])
                for panel, into in enumerate(sums):
                    plgpu.wgmma(into, x_ring.at[stage], weight_ring.at[stage, panel])
                plgpu.wgmma_wait(0)

                @pl.when(step + stages < steps)
                def _refill() -> None:
                    lanes.sync_block()  # every warp has finished with the buffers
                    fetch(step + stages)

            return [into[...] for into in sums]

        @pl.when(owner >= 0)
        def _used() -> None:
            pl.loop(0, min(stages, steps))(fetch)
            row = lanes.row_numbers()
            place = lanes.gather(places, tile * rows + jnp.minimum(row, rows - 1))
            ys = pl.run_scoped(multiply, *[plgpu.ACC((TILE_ROWS, width), jnp.float32)] * panels)
            if bias:
                offsets = [lanes.per_row(owner * panels * total + start, jnp.int32) for start in starts]
                ys = [y + lanes.gather_rows(bias[0], at, width) for y, at in zip(ys, offsets, strict=True)]
            y = activate(*ys) if activate else ys[0]
            lanes.scatter_rows(out, place * total + first, y.astype(out.dtype), (place >= 0) & (row < rows))

    return lanes.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((outputs, total), x.dtype),
        scratch_types=[
            lanes.operand_buffer((stages, TILE_ROWS, SPAN), x.dtype),
            plgpu.SMEM((stages, panels, SPAN, width), x.dtype, transforms=lanes.WGMMA_OPERAND),
            plgpu.Barrier(num_arrivals=panels + 1, num_barriers=stages),
        ],
        grid=(len(owners), total // width),
        grid_names=("tile", "strip"),
        approx_math=True,
        kernel_name="experts_up" if activate else "experts_down",
    )(x, weight.reshape(-1, weight.shape[2]), owners, places, *([] if bias is None else [bias]))


def _whole_tiles(choices: Int[Array, "T K"], experts: int) -> tuple[Int[Array, "tiles"], Int[Array, "tiles T"]]:
    """A tile of all tokens for each expert, or if they are fewer for each choice: the owners, and each row's choice."""
    flat, numbers = choices.reshape(-1), jnp.arange(choices.size)
    if choices.size < experts:
        owners, wanted = flat, ~((flat[:, None] == flat) & (numbers[:, None] > numbers)).any(1) & (flat < experts)
    else:
        owners, wanted = jnp.arange(experts), (jnp.arange(experts)[:, None] == flat).any(1)
    taken = jnp.where(choices == owners[:, None, None], numbers.reshape(choices.shape), -1).max(2)
    return jnp.where(wanted, owners, -1), taken


def through_experts(
    x: Float[Array, "T hidden"],
    choices: Int[Array, "T K"],
    weights: Sequence[Float[Array, "E inputs outputs"]],
    biases: Sequence[Float[Array, "E outputs"]] | None,
    activate: Callable[[Array, Array], Array],
) -> Float[Array, "T K hidden"]:
    experts, (first, second) = len(weights[0]), biases or (None, None)
    if len(x) <= TILE_ROWS:
        rows, (owners, taken) = x[None], _whole_tiles(choices, experts)
    else:
        tiles = sort_into_tiles(choices, experts, most_tiles(choices, experts, TILE_ROWS), TILE_ROWS)
        owners, taken = jnp.where(tiles.owners() < experts, tiles.owners(), -1), tiles.choices
        rows = x.take(taken // choices.shape[1], 0, mode="clip")
    product = functools.partial(_product, tuning=tuning_for(len(x)))
    inner = product(rows, weights[0], first, owners, jnp.arange(taken.size).reshape(taken.shape), taken.size, activate)
    out = product(inner.reshape(*taken.shape, -1), weights[1], second, owners, taken, choices.size, None)
    return jnp.where(((choices >= 0) & (choices < experts))[..., None], out.reshape(*choices.shape, -1), 0)

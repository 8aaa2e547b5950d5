"""The grouped products for many tokens on Hopper GPUs, in Mosaic GPU.

One launch lists each expert's choices. A block of a product then has a tile of such a list, 64 rows for each of its
warpgroups, and streams some columns of the expert past them. A tile is large enough that most experts are read once.
Rows are gathered on their way to shared memory, and both products store theirs in the order of the choices.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from kernels_pallas import gpu_lanes as lanes
from kernels_pallas.experts.gpu_columns import Columns
from kernels_pallas.experts.tiles import most_tiles
from kernels_pallas.gpu_lanes import SPAN, TILE_ROWS, WARPGROUP, Ref
from kernels_pallas.rounding import cdiv

_LOADS = 16  # choices that a thread reads at a time
_ROWS_A_PASS = WARPGROUP // 8  # of a warpgroup's gather, in which a thread copies 16 of a row's 128 bytes
_BARRIER = 8  # a hardware barrier that Mosaic does not use


@dataclass(frozen=True)
class Tuning:
    warpgroups: int
    columns: int  # of the weight in one block, at most
    stages: int  # steps in shared memory or on their way there


def tuning_for(mean_load: float) -> Tuning:
    """By the rows that an expert has on average."""
    if mean_load <= 32:
        return Tuning(warpgroups=1, columns=256, stages=2)
    return Tuning(warpgroups=3, columns=256, stages=4)


class _Tiles(NamedTuple):
    """Choice k of token t has the number t * K + k."""

    numbers: Int[Array, "E*T"]  # each expert's choices, and then room for more
    owners: Int[Array, "tiles"]  # each tile's expert
    firsts: Int[Array, "tiles"]  # where its choices begin among the numbers
    sizes: Int[Array, "tiles"]  # its rows; none if it is not used


def _list_choices(choices: Int[Array, "T K"], experts: int) -> tuple[Int[Array, "E*T"], Int[Array, "E"]]:
    """Each expert's choices, in any order, and how many they are. A block looks through all for one expert's."""
    tokens = len(choices)
    batch = _LOADS * WARPGROUP
    flat = jnp.pad(choices.reshape(-1), (0, -choices.size % batch), constant_values=-1)

    def kernel(flat: Ref, numbers: Ref, counts: Ref, counter: Ref) -> None:
        expert = lax.axis_index("expert")
        thread = lanes.thread_index()
        counter[0] = jnp.int32(0)
        lanes.sync_block()

        def note(number: Array) -> None:
            (place,) = lanes.ptx("atom.shared.add.s32 $0, [$1], 1;", lanes.shared_address(counter), results=[jnp.int32])
            numbers[expert * tokens + jnp.minimum(place, tokens - 1)] = number

        @pl.loop(0, flat.shape[0] // batch)
        def _look(index: Array) -> None:
            first = index * batch + thread
            offsets = range(0, batch, WARPGROUP)
            for offset, chosen in zip(offsets, lanes.load_bits(flat, first, offsets), strict=True):
                pl.when(chosen == expert)(functools.partial(note, first + offset))

        lanes.sync_block()
        counts[expert] = jnp.minimum(counter[0], tokens)

    return lanes.kernel(
        kernel,
        out_type=(jax.ShapeDtypeStruct((experts * tokens,), jnp.int32), jax.ShapeDtypeStruct((experts,), jnp.int32)),
        scratch_types=[plgpu.SMEM((4,), jnp.int32)],
        grid=(experts,),
        grid_names=("expert",),
        approx_math=True,
        kernel_name="experts_list",
    )(flat)


def _tiles(choices: Int[Array, "T K"], experts: int, rows: int) -> _Tiles:
    numbers, counts = _list_choices(choices, experts)
    expert = jnp.arange(experts)
    tiles_before = jnp.where(expert < expert[:, None], cdiv(counts, rows), 0).sum(1)
    skipped = (jnp.arange(most_tiles(choices, experts, rows))[:, None] - tiles_before) * rows
    owns = (skipped >= 0) & (skipped < counts)
    fields = (expert, expert * len(choices) + skipped, jnp.minimum(counts - skipped, rows))
    return _Tiles(numbers, *(jnp.where(owns, field, 0).sum(1) for field in fields))


class _Gather:
    """A warpgroup's rows of x on their way to shared memory. Those past the tile's size are zeros."""

    def __init__(self, x: Ref, ring: Ref, *, source_of: Callable[[Array], Array], size: Array):
        self.x = x
        self.stage_bytes = 2 * ring.shape[1] * TILE_ROWS * SPAN
        thread = lanes.thread_index() & (WARPGROUP - 1)
        chunk = thread & 7
        first = lax.axis_index("warpgroup") * TILE_ROWS + (thread >> 3)
        rows = [first + later for later in range(0, TILE_ROWS, _ROWS_A_PASS)]
        self.offsets = [source_of(jnp.minimum(row, size - 1)) * x.shape[1] + 8 * chunk for row in rows]
        self.sizes = [jnp.where(row < size, 16, 0) for row in rows]
        self.address = lanes.shared_address(ring, lanes.SWIZZLED) + lanes.swizzled(first, chunk)

    def start(self, step: Array, stage: Array) -> None:
        text = ".reg .b64 at; mad.wide.s32 at, $1, 2, $0; cp.async.cg.shared.global [$2], [at], 16, $3;"
        for index, (offset, size) in enumerate(zip(self.offsets, self.sizes, strict=True)):
            address = self.address + stage * self.stage_bytes + index * (2 * _ROWS_A_PASS * SPAN)
            lanes.ptx(text, self.x, offset + step * SPAN, address, size)

    @staticmethod
    def end_step() -> None:
        lanes.ptx("cp.async.commit_group;")

    @staticmethod
    def wait(in_flight: int) -> None:
        """For this thread's copies of all but the latest steps, which wgmma may then read."""
        lanes.ptx(f"cp.async.wait_group {in_flight}; fence.proxy.async.shared::cta;")


def _product(
    x: Float[Array, "rows inputs"],
    weight: Float[Array, "E inputs columns"],
    *,
    bias: Float[Array, "E columns"] | None,
    tiles: _Tiles,
    choices: int,
    activate: Callable[..., Array] | None,
    tuning: Tuning,
    panels: int = 1,
) -> Float[Array, "choices width"]:
    """x has a row for each token, or for each choice. Only the rows of choices that some tile has are written."""
    columns = Columns.of(weight, panels=panels, most=tuning.columns, rows=choices)
    steps = x.shape[1] // SPAN
    stages = tuning.stages

    def kernel(x: Ref, weight: Ref, *rest: Ref) -> None:
        numbers, owners, firsts, sizes, *bias, out, (x_landing, x_ring), weight_ring, arrived = rest
        tile = lax.axis_index("tile")
        split = lax.axis_index("split")
        group = lax.axis_index("warpgroup")
        owner, first, size = (field[tile] for field in (owners, firsts, sizes))

        def source_of(row: Array) -> Array:
            return lax.div(numbers[first + row], choices // x.shape[0])

        def multiply(*sums: Ref) -> list[Array]:
            gather = _Gather(x, x_landing, source_of=source_of, size=size)
            threads = lanes.ceil_div(size, TILE_ROWS) * WARPGROUP

            def fetch(step: Array) -> None:
                stage = lax.rem(step, stages)

                @pl.when(step < steps)
                def _copy() -> None:
                    buffers = weight_ring.at[stage], arrived.at[stage]
                    pl.when(group == 0)(lambda: columns.fetch(weight, *buffers, owner=owner, split=split, step=step))
                    gather.start(step, stage)

                gather.end_step()

            pl.loop(0, stages - 1)(fetch)

            @pl.loop(0, steps)
            def _step(step: Array) -> None:
                stage = lax.rem(step, stages)
                gather.wait(stages - 2)
                # All rows of this step have landed, and every warp has finished with the buffers of the one before.
                lanes.sync_threads(_BARRIER, threads)
                fetch(step + (stages - 1))
                plgpu.barrier_wait(arrived.at[stage])
                for panel, into in enumerate(sums):
                    plgpu.wgmma(into, x_ring.at[stage, group], weight_ring.at[stage, panel])
                plgpu.wgmma_wait(0)

            return [into[...] for into in sums]

        @pl.when(group * TILE_ROWS < size)
        def _used() -> None:
            row = group * TILE_ROWS + lanes.row_numbers()
            place = lanes.gather(numbers, first + jnp.minimum(row, size - 1))
            ys = pl.run_scoped(multiply, *columns.accumulators())
            columns.store(out, ys, bias=bias, owner=owner, split=split, activate=activate, place=place, live=row < size)

    return lanes.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((choices, columns.total), x.dtype),
        scratch_types=[
            lanes.operand_buffer((stages, tuning.warpgroups, TILE_ROWS, SPAN), x.dtype),
            columns.ring(stages, x.dtype),
            plgpu.Barrier(num_arrivals=panels, num_barriers=stages),
        ],
        grid=(len(tiles.owners), columns.splits),
        grid_names=("tile", "split"),
        num_threads=tuning.warpgroups,
        thread_name="warpgroup",
        approx_math=True,
        kernel_name="experts_up" if activate else "experts_down",
    )(x, weight.reshape(-1, weight.shape[2]), *tiles, *([] if bias is None else [bias]))


def through_experts(
    x: Float[Array, "T hidden"],
    choices: Int[Array, "T K"],
    weights: Sequence[Float[Array, "E inputs outputs"]],
    biases: Sequence[Float[Array, "E outputs"]] | None,
    activate: Callable[..., Array],
) -> Float[Array, "TK hidden"]:
    up, down = weights
    up_bias, down_bias = biases or (None, None)
    tuning = tuning_for(choices.size / len(up))
    tiles = _tiles(choices, len(up), tuning.warpgroups * TILE_ROWS)
    product = functools.partial(_product, tiles=tiles, choices=choices.size, tuning=tuning)
    inner = product(x, up, bias=up_bias, activate=activate, panels=up.shape[2] // down.shape[1])
    return product(inner, down, bias=down_bias, activate=None)

"""What the portable kernels are made of: `cp.async`, `ldmatrix` and `mma.sync`, which every card from Ampere on has.

A warp's share of a 64-row tile is the 16 rows that one `mma.sync` takes, so Pallas's own arithmetic works on these
tiles. But the warps need not work on one matrix: each multiplies its 16 rows by whatever its own addresses name.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float, Int

from kernels_pallas import gpu_lanes as lanes
from kernels_pallas.gpu_lanes import TILE_ROWS, Ref

WARPS = 4  # of a block
WARP_ROWS = 16  # of a tile, and also the depth of one product
CHUNK = 16  # bytes of one copy
SHARED_BYTES = 99 * 1024  # the most that a block may have on the smallest cards

Address = Int[Array, ""]  # in shared memory
Tile = Float[Array, "64 _"]


def padded_row(size: int) -> int:
    """The bytes from one row to the next in shared memory. An odd number of chunks puts eight rows in all banks."""
    return size + CHUNK


def ring(stages: int, stage_bytes: int) -> Any:
    """A block's shared memory."""
    assert stages * stage_bytes <= SHARED_BYTES, "a larger card would hide that the smallest cannot run this"
    return plgpu.SMEM((stages, stage_bytes), jnp.int8)


def copy(
    source: Ref,
    *,
    row: Int[Array, ""],
    start: Int[Array, ""],
    to: Address,
    offsets: Sequence[tuple[int, int]] = ((0, 0),),
    live: Bool[Array, ""] | bool = True,
    size: int = CHUNK,
) -> None:
    """Starts this thread's copies from byte `start` of a matrix's row, each with an offset there and one from `to`.

    Unless `live`, they read nothing and write zeros.
    """
    caching = "cg" if size == CHUNK else "ca"
    text = f".reg .b64 at, first; cvt.s64.s32 first, $2; mad.wide.s32 at, $1, {source.shape[1] * source.dtype.itemsize}"
    text += ", $0; add.s64 at, at, first;"
    for there, here in offsets:
        text += f"cp.async.{caching}.shared.global.L2::128B [$3 + {here}], [at + {there}], {size}, $4;"
    lanes.ptx(text, source, row, start, to, jnp.where(live, jnp.int32(size), 0))


def pipeline(
    fetch: Callable[[Array, Array], None],
    compute: Callable[[Array, Array, Any], Any],
    carry: Any,
    *,
    begin: Array,
    end: Array,
    stages: int,
    landed: Callable[[Array, Array], None] | None = None,
) -> Any:
    """Folds `compute(step, stage, carry)` over the steps, while `fetch(step, stage)` copies those that follow.

    `landed(step, stage)` may rewrite what this thread has copied, before the others see it.
    """

    def start(step: Array) -> None:
        pl.when(step < end)(lambda: fetch(step, lax.rem(step - begin, stages)))
        lanes.ptx("cp.async.commit_group;")  # even if it is empty, as the wait counts groups

    def turn(step: Array, carry: Any) -> Any:
        stage = lax.rem(step - begin, stages)
        lanes.ptx(f"cp.async.wait_group {stages - 2};")
        if landed:
            landed(step, stage)
        lanes.sync_block()  # this step has arrived, and every warp has finished with the one before
        start(step + (stages - 1))
        return compute(step, stage, carry)

    pl.loop(0, stages - 1)(lambda ahead: start(begin + ahead))
    return lax.fori_loop(begin, end, turn, carry)


def zeros(width: int) -> Tile:
    return lanes.widen(lanes.per_row(0, jnp.float32), width)


def _row_and_chunk(address: Address, stride: int, *, rows_first: bool) -> Address:
    """This lane's row of the four 8 by 8 quarters of a square, which are loaded downwards first or else across."""
    lane = lanes.lane_index()
    if rows_first:
        return address + (lane & 15) * stride + (lane >> 4) * CHUNK
    return address + ((lane & 7) + (lane >> 4) * 8) * stride + ((lane >> 3) & 1) * CHUNK


def load_rows(address: Address, *, stride: int, width: int, dtype: Any) -> Tile:
    """Each warp's 16 rows from shared memory, as a left operand."""
    count = width // 4
    text = f".reg .b32 at; mov.b32 at, ${count};"
    for first in range(0, count, 4):
        text += f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {lanes.operands(first, 4)}, [at + {8 * first}];"
    result = jax.ShapeDtypeStruct((TILE_ROWS, width), dtype)
    return lanes.ptx(text, _row_and_chunk(address, stride, rows_first=True), results=[result])[0]


def _multiply(
    sums: Sequence[Tile], lefts: Sequence[Tile], load: Callable[[int, int, int], str], rights: Sequence[Array]
) -> list[Tile]:
    """`load(depth, column, first)` is PTX that puts that square of the right operand in b0 to b3, from `rights`.

    `first` is the number of the first of them among the operands.
    """
    width = sums[0].shape[1]
    depth = lefts[0].shape[1]
    count = len(sums) * width // 2  # registers of sums
    kind = "bf16" if lefts[0].dtype == jnp.bfloat16 else "f16"
    text = f".reg .b32 b<4>; .reg .f32 c<{count}>;"
    text += "".join(f"mov.f32 c{index}, ${count + index};" for index in range(count))
    for k in range(0, depth, 16):
        for n in range(0, width, 16):
            text += load(k, n, 2 * count + len(lefts) * depth // 4)
            for tile in range(len(sums)):
                left = lanes.operands(2 * count + (tile * depth + k) // 4, 4)
                for half, right in enumerate(("{b0, b1}", "{b2, b3}")):
                    first = (tile * width + n) // 2 + 4 * half
                    own = f"{{c{first}, c{first + 1}, c{first + 2}, c{first + 3}}}"
                    text += f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {own}, {left}, {right}, {own};"
    text += "".join(f"mov.f32 ${index}, c{index};" for index in range(count))
    results = [jax.ShapeDtypeStruct(tile.shape, jnp.float32) for tile in sums]
    return lanes.ptx(text, *sums, *lefts, *rights, results=results)


def multiply_shared(
    sums: Sequence[Tile], lefts: Sequence[Tile], address: Address, *, stride: int, transposed: bool = False
) -> list[Tile]:
    """Adds each left tile's product with one matrix in shared memory, or with its transpose."""

    def load(depth: int, column: int, first: int) -> str:
        offset = column * stride + 2 * depth if transposed else depth * stride + 2 * column
        turn = "" if transposed else ".trans"  # `mma` wants the transpose
        return f"ldmatrix.sync.aligned.m8n8.x4{turn}.shared.b16 {{b0, b1, b2, b3}}, [${first} + {offset}];"

    return _multiply(sums, lefts, load, [_row_and_chunk(address, stride, rows_first=not transposed)])


def multiply_pairs(sums: Tile, left: Tile, columns: Sequence[Sequence[Int[Array, ""]]]) -> Tile:
    """Adds a product with a matrix in registers. Of every 8 columns, lane l has pairs of column l // 4.

    They meet the pairs of `left` that the lanes with the same l % 4 hold, in the same order.
    """
    pairs = len(columns[0])

    def load(depth: int, column: int, first: int) -> str:
        held = [first + (column // 8 + half) * pairs + depth // 8 + i for half in range(2) for i in range(2)]
        return "".join(f"mov.b32 b{index}, ${number};" for index, number in enumerate(held))

    return _multiply([sums], [left], load, [pair for column in columns for pair in column])[0]

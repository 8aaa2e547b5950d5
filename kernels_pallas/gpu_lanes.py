"""What the GPU kernels need and Pallas lacks: lane indices, warp reductions, row gathers, barriers and plain PTX.

Every kernel is lowered with lane semantics, where a scalar is a register of each CUDA thread. A scalar made
from `thread_index()` therefore differs between threads, and so do the addresses and branches that follow it.
"""

import itertools
from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float, Int, Shaped

from kernels_pallas.gpu_mosaic import (  # noqa: F401 - the kernels take these from here too
    PER_ROW,
    STRIP,
    TILE,
    TILE_ROWS,
    WARP,
    Ref,
    gather,
    gather_rows,
    kernel,
    own_values,
    ptx,
    scatter_rows,
    shared_address,
    strip_values,
    thread_index,
    tile_of_pairs,
    warp_reduce,
)

WARPGROUP = 128
_WARPS = WARPGROUP // WARP
SPAN = 64  # 16-bit values in the 128 bytes that a swizzle covers

WGMMA_OPERAND = (plgpu.TilingTransform((8, SPAN)), plgpu.SwizzleTransform(128))  # type: ignore[abstract]
SWIZZLED = WGMMA_OPERAND[1:]  # but not tiled


def operand_buffer(shape: tuple[int, ...], dtype: Any) -> Any:
    """Shared memory that is `SPAN` wide, as two views: one for copies to land in, and one for wgmma to read.

    Their bytes are the same. Copies take the plain view, as a tiled copy needs a multiple of 8 rows in its source.
    """
    landing = plgpu.SMEM(shape, dtype, transforms=SWIZZLED)
    operand = plgpu.SMEM(shape, dtype, transforms=WGMMA_OPERAND)
    return plgpu.RefUnion(landing, operand)


def sync_block() -> None:
    """Waits for all threads of the block, and sees their writes to shared memory."""
    ptx("bar.sync 0;")


def sync_threads(barrier: int, count: int | Int[Array, ""]) -> None:
    """`sync_block` among the `count` threads that call it or `arrive`, on one of the block's 16 hardware barriers."""
    ptx(f"bar.sync {barrier}, $0;", jnp.int32(count))


def arrive(barrier: int, count: int) -> None:
    """Counts as `sync_threads` for those that wait, and goes on."""
    ptx(f"bar.arrive {barrier}, {count};")


def sync_cluster() -> None:
    """Waits for all threads of the cluster, and sees their writes to shared memory."""
    ptx("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;")


def swizzled(row: Int[Array, ""], chunk: Int[Array, ""]) -> Int[Array, ""]:
    """Where one of the eight 16-byte chunks of a row lies in a swizzled buffer."""
    return row * 128 + (chunk ^ (row & 7)) * 16


def operands(first: int, count: int) -> str:
    """A vector of consecutive registers, in PTX."""
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def load_shared(address: Int[Array, ""], count: Literal[2, 4]) -> list[Int[Array, ""]]:
    return ptx(f"ld.shared.v{count}.b32 {operands(0, count)}, [${count}];", address, results=[jnp.int32] * count)


def store_shared(address: Int[Array, ""], words: Sequence[Int[Array, ""]]) -> None:
    ptx(f"st.shared.v{len(words)}.b32 [$0], {operands(1, len(words))};", address, *words)


def load_bits(ref: Ref, first: Int[Array, ""], offsets: Sequence[int]) -> list[Int[Array, ""]]:
    """`ref.ravel()[first + offset]` from global memory for each offset, as the low bits of an int32."""
    size = ref.dtype.itemsize
    text = f".reg .b64 at; mad.wide.s32 at, ${len(offsets) + 1}, {size}, ${len(offsets)};"
    for index, offset in enumerate(offsets):
        text += f"ld.global.nc.u{8 * size} ${index}, [at + {size * offset}];"
    return ptx(text, ref, first, results=[jnp.int32] * len(offsets))


def load_pairs(
    ref: Ref, first: Int[Array, ""], *, stride: int, count: int, room: Int[Array, ""]
) -> list[Int[Array, ""]]:
    """Pairs of 16-bit values from global memory, `stride` values apart. Those `room` or more past `first` are 0."""
    text = f".reg .b64 at; .reg .pred live<{count}>; mad.wide.s32 at, ${count + 1}, 2, ${count};"
    for i in range(count):
        text += f"setp.gt.s32 live{i}, ${count + 2}, {i * stride};"
    for i in range(count):
        text += f"mov.b32 ${i}, 0; @live{i} ld.global.nc.b32 ${i}, [at + {2 * i * stride}];"
    return ptx(text, ref, first, room, results=[jnp.int32] * count)


def warp_and_lane() -> tuple[Int[Array, ""], Int[Array, ""]]:
    thread = thread_index()
    return thread >> 5, thread & (WARP - 1)


def warp_index() -> Int[Array, ""]:
    warp, _ = warp_and_lane()
    return warp


def lane_index() -> Int[Array, ""]:
    _, lane = warp_and_lane()
    return lane


def ceil_div(x: Int[Array, ""], divisor: int) -> Int[Array, ""]:
    """For x >= 0. `lax.div` spares the sign corrections of `//`."""
    return lax.div(x + (divisor - 1), divisor)


def row_numbers() -> Int[Array, "64"]:
    return plgpu.broadcasted_iota(jnp.int32, (TILE_ROWS,), 0, layout=PER_ROW)


def own_rows() -> list[Int[Array, ""]]:
    """The upper and the lower row of a tile in which this thread has values."""
    warp, lane = warp_and_lane()
    upper = 16 * (warp & (_WARPS - 1)) + (lane >> 2)
    return [upper, upper + 8]


def store_rows(
    ref: Ref, offsets: Sequence[Int[Array, ""]], tile: Float[Array, "64 width"], *, live: Sequence[Bool[Array, ""]]
) -> None:
    """As `scatter_rows`, for 16-bit values in global memory. `offsets` and `live` are for this thread's `own_rows`.

    A thread has 4 bytes of every 16 in a row, and memory takes such stores slowly. So the four lanes of a row first
    transpose their pairs, in two rounds of swaps, and each then stores 16 bytes.
    """
    quarter = lane_index() & 3
    text = ".reg .b64 at<2>; .reg .b32 pair<4>, swapped; .reg .pred live<2>, side<3>;"
    for half in range(2):
        text += f"mad.wide.s32 at{half}, ${1 + half}, 2, $0; setp.ne.b32 live{half}, ${3 + half}, 0;"
    for bit in (1, 2):
        text += f"and.b32 swapped, $5, {bit}; setp.ne.b32 side{bit}, swapped, 0;"
    for column, half in itertools.product(range(0, tile.shape[1], 32), range(2)):
        for index in range(4):
            text += f"mov.b32 pair{index}, ${6 + column // 4 + 2 * index + half};"
        for low, high in ((0, 1), (2, 3), (0, 2), (1, 3)):
            bit = high - low
            text += f"selp.b32 swapped, pair{low}, pair{high}, side{bit};"
            text += f"shfl.sync.bfly.b32 swapped, swapped, {bit}, 31, -1;"
            text += f"selp.b32 pair{low}, swapped, pair{low}, side{bit};"
            text += f"selp.b32 pair{high}, pair{high}, swapped, side{bit};"
        text += f"@live{half} st.global.v4.b32 [at{half} + {2 * column}], {{pair0, pair1, pair2, pair3}};"
    starts = [offset + 8 * quarter for offset in offsets]
    ptx(text, ref, *starts, *(own.astype(jnp.int32) for own in live), quarter, tile, writes=True)


def per_row(value: Any, dtype: Any) -> Shaped[Array, "64"]:
    return plgpu.layout_cast(jnp.full((TILE_ROWS,), value, dtype), PER_ROW)


def widen(rows: Shaped[Array, "64"], width: int) -> Shaped[Array, "64 width"]:
    return plgpu.layout_cast(lax.broadcast_in_dim(rows, (TILE_ROWS, width), (0,)), TILE)


def load_strip(ref: Ref) -> Float[Array, "width"]:
    return plgpu.load(ref, layout=STRIP, optimized=False).astype(jnp.float32)


def strip_places(width: int) -> list[Int[Array, ""]]:
    """Where in a strip each of this lane's `strip_values` lies."""
    lane = lane_index()
    return [first + 2 * lane + odd for first in range(0, width, 2 * WARP) for odd in range(2)]


class RowExchange:
    """Brings together the partial results of the blocks of a cluster, through distributed shared memory.

    Row r of every block's tile goes to block r % blocks, with one number of the sender's choice. There a warp
    takes the row and combines the parts in a fixed order, so the result is deterministic.
    """

    _NOTE = 8  # columns that carry the number; they also move successive rows to other banks

    def __init__(self, inbox: Ref, block: Int[Array, ""] | int):
        self.inbox = inbox
        self.block = block
        self.blocks = inbox.shape[1]
        self.width = inbox.shape[2] - self._NOTE
        self.turns = pl.cdiv(inbox.shape[0], _WARPS)

    @classmethod
    def inbox_shape(cls, rows: int, width: int, blocks: int) -> tuple[int, int, int]:
        return (pl.cdiv(rows, blocks), blocks, width + cls._NOTE)

    def send(self, tiles: list[Float[Array, "64 _"]], note: Float[Array, "64"], rows: Any) -> None:
        """Sends the first `rows` rows of the tiles, laid side by side, and waits for everyone else's."""
        row = row_numbers()
        offsets = (lax.div(row, self.blocks) * self.blocks + self.block) * (self.width + self._NOTE)
        owners = lax.rem(row, self.blocks) if self.blocks > 1 else None
        tile = jnp.concatenate([*tiles, widen(note, self._NOTE)], axis=1)
        scatter_rows(self.inbox, offsets, tile, live=row < rows, blocks=owners)
        self.sync()

    def send_transposed(self, tiles: list[Float[Array, "64 _"]], rows: Any) -> None:
        """As `send`, for tiles whose columns are the rows. Any numbers must have gone before, by `send_note`."""
        warp, lane = warp_and_lane()
        values = [own_values(tile) for tile in tiles]
        for index in range(tiles[0].shape[1] // 4):
            eighth, odd = divmod(index, 2)
            row = 8 * eighth + 2 * (lane & 3) + odd
            by_offset = {
                TILE_ROWS * tile + 8 * lower: own[4 * eighth + 2 * lower + odd]
                for tile, own in enumerate(values)
                for lower in range(2)
            }
            self._store(row, 16 * warp + (lane >> 2), by_offset, live=row < rows)
        self.sync()

    def send_note(self, row: Array, index: Array | int, note: Float[Array, ""], *, live: Bool[Array, ""]) -> None:
        """One of up to eight numbers that go with a row."""
        self._store(row, self.width + index, {0: note}, live=live)

    def _store(self, row: Array, column: Array | int, by_offset: dict[int, Array], *, live: Array) -> None:
        """One thread's values of a row, at these offsets from a column."""
        place = (lax.div(row, self.blocks) * self.blocks + self.block) * (self.width + self._NOTE) + column
        text = ".reg .b32 at; .reg .pred live; setp.ne.b32 live, $2, 0;"
        text += "mapa.shared::cluster.u32 at, $0, $1;" if self.blocks > 1 else "mov.b32 at, $0;"
        space = "cluster" if self.blocks > 1 else "cta"
        for index, offset in enumerate(by_offset, start=3):
            text += f"@live st.shared::{space}.f32 [at + {4 * offset}], ${index};"
        address = shared_address(self.inbox) + 4 * place
        ptx(text, address, lax.rem(row, self.blocks), live.astype(jnp.int32), *by_offset.values())

    def sync(self) -> None:
        """Waits for the threads of all the blocks."""
        if self.blocks > 1:
            sync_cluster()
        else:
            sync_block()

    def owned_row(self, turn: Int[Array, ""] | int) -> Int[Array, ""]:
        """The row that this warp takes at a turn. The last ones may lie past those that were sent."""
        return (warp_index() + turn * _WARPS) * self.blocks + self.block

    def owned_rows(self) -> list[Int[Array, ""]]:
        return [self.owned_row(turn) for turn in range(self.turns)]

    def parts(self, turn: Array | int, notes: int = 1) -> tuple[list[Float[Array, "width"]], list[Float[Array, ""]]]:
        """Every block's strip and numbers for this warp's row of that turn."""
        slot = warp_index() + turn * _WARPS
        parts = [self.inbox.at[slot, block] for block in range(self.blocks)]
        strips = [load_strip(part.at[: self.width]) for part in parts]
        return strips, [part[self.width + index] for part in parts for index in range(notes)]

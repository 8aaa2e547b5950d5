"""Lists each expert's choices and cuts the lists into tiles, in one launch of Mosaic GPU."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int

from kernels_pallas import gpu_lanes as lanes
from kernels_pallas.experts.tiles import most_tiles
from kernels_pallas.gpu_lanes import WARP, WARPGROUP, Ref

_WARPGROUPS = 4
_THREADS = _WARPGROUPS * WARPGROUP
_MOST_LOADS = 16  # choices that a thread reads at a time


class Lists(NamedTuple):
    """Choice k of token t has the number t * K + k. Only the first `used` tiles are written."""

    numbers: Int[Array, "E*T"]  # each expert's choices in any order, and then room for more
    owners: Int[Array, "tiles"]  # each tile's expert
    firsts: Int[Array, "tiles"]  # where its choices begin among the numbers
    sizes: Int[Array, "tiles"]  # its rows
    used: Int[Array, "1"]


def _count(flat: Ref, counts: Ref, numbers: Ref, *, loads: int, tokens: int) -> None:
    """Lists the choices of this block's expert. It counts those, and the choices of each expert before it."""
    expert = lax.axis_index("expert")
    thread = lanes.thread_index()
    for first in range(0, counts.shape[0], _THREADS):
        counts[first + thread] = jnp.int32(0)
    lanes.sync_block()
    address = lanes.shared_address(counts)

    def note(number: Array) -> None:
        (place,) = lanes.ptx("atom.shared.add.s32 $0, [$1], 1;", address + 4 * expert, results=[jnp.int32])
        numbers[expert * tokens + jnp.minimum(place, tokens - 1)] = number

    @pl.loop(0, flat.shape[0] // (loads * _THREADS))
    def _look(turn: Array) -> None:
        first = turn * loads * _THREADS + thread
        offsets = range(0, loads * _THREADS, _THREADS)
        for offset, chosen in zip(offsets, lanes.load_bits(flat, first, offsets), strict=True):
            # Unsigned, so that a negative choice is no earlier expert.
            text = ".reg .pred earlier; setp.lt.u32 earlier, $1, $2; @earlier red.shared.add.s32 [$0], 1;"
            lanes.ptx(text, address + 4 * chosen, chosen, expert)
            pl.when(chosen == expert)(functools.partial(note, first + offset))

    lanes.sync_block()


def _cut(counts: Ref, lists: Lists, *, experts: int, tokens: int, rows: int) -> None:
    """Writes the tiles of this block's expert, after those of the experts before it."""
    expert = lax.axis_index("expert")
    thread = lanes.thread_index()

    def length_of(other: Array) -> Array:
        return jnp.minimum(counts[other], tokens)

    lane = lanes.lane_index()
    tiles_by_lane = [lanes.ceil_div(length_of(first + lane), rows) for first in range(0, experts, WARP)]
    end = lanes.warp_reduce(functools.reduce(jnp.add, tiles_by_lane), "add")  # later experts were not counted
    length = length_of(expert)
    start = end - lanes.ceil_div(length, rows)

    @pl.loop(start + thread, end, step=_THREADS)
    def _write(tile: Array) -> None:
        skipped = (tile - start) * rows
        lists.owners[tile] = expert
        lists.firsts[tile] = expert * tokens + skipped
        lists.sizes[tile] = jnp.minimum(length - skipped, rows)

    @pl.when((expert == experts - 1) & (thread == 0))
    def _last() -> None:
        lists.used[0] = end


def list_choices(
    choices: Int[Array, "T K"], *, experts: int, rows: int, counters: int
) -> tuple[Lists, list[Int[Array, "1"]]]:
    """In tiles of at most `rows`. Each expert has a block, which looks through all choices.

    It also returns so many `counters` at zero, which would otherwise take a launch each.
    """
    tokens = len(choices)
    loads = min(pl.cdiv(choices.size, _THREADS), _MOST_LOADS)
    flat = jnp.pad(choices.reshape(-1), (0, -choices.size % (loads * _THREADS)), constant_values=-1)

    def kernel(flat: Ref, lists: Lists, zeros: list[Ref], counts: Ref) -> None:
        for zero in zeros:
            zero[0] = jnp.int32(0)
        _count(flat, counts, lists.numbers, loads=loads, tokens=tokens)
        _cut(counts, lists, experts=experts, tokens=tokens, rows=rows)

    def integers(size: int) -> Any:
        return jax.ShapeDtypeStruct((size,), jnp.int32)

    by_tile = integers(most_tiles(choices, experts, rows))
    lists = Lists(numbers=integers(experts * tokens), owners=by_tile, firsts=by_tile, sizes=by_tile, used=integers(1))
    return lanes.kernel(
        kernel,
        out_type=(lists, [integers(1)] * counters),
        scratch_types=[plgpu.SMEM((pl.cdiv(experts, _THREADS) * _THREADS,), jnp.int32)],
        grid=(experts,),
        grid_names=("expert",),
        num_threads=_WARPGROUPS,
        thread_name="warpgroup",
        approx_math=True,
        kernel_name="experts_list",
    )(flat)

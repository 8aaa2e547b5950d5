"""Lets a product ask for the start of the next product's weight, which then flows into L2 between the launches.

Memory would otherwise idle from one kernel's last load to the next one's first. It is a hint, and changes no result.
"""

from dataclasses import dataclass, field
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl

from kernels_pallas import gpu_lanes as lanes
from kernels_pallas.quantised import Matrix, Quantised

_LINE = 128  # bytes


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pieces:
    """The first bytes of each of `count` equal parts of an array, `total` in all."""

    array: Any
    count: int = field(metadata={"static": True})
    total: int = field(metadata={"static": True})


def first_read(weight: Matrix | None, total: int) -> Pieces | None:
    """Any bytes of a packed weight will do. A 16-bit one is read from the start of up to eight shares of its inputs."""
    if isinstance(weight, Quantised):
        return Pieces(weight.codes, count=1, total=total)
    return None if weight is None else Pieces(weight, count=8, total=total)


def start(pieces: Pieces, *, tiles: int, splits: int) -> None:
    """Every block of a grid of tiles and splits must call. Each thread asks for at most one run of bytes."""
    blocks = tiles * splits
    runs = pl.cdiv(4 * blocks, pieces.count)  # of a piece
    run = lanes.thread_index() * blocks + lax.axis_index("tile") * splits + lax.axis_index("split")
    pl.when(run < runs * pieces.count)(lambda: _ask(pieces, lax.div(run, runs), lax.rem(run, runs), runs=runs))


def start_piece(pieces: Pieces, piece: jax.Array, *, splits: int) -> None:
    """As `start`, for one piece, by the blocks of one tile."""
    runs = 4 * splits
    run = lanes.thread_index() * splits + lax.axis_index("split")
    pl.when(run < runs)(lambda: _ask(pieces, piece, run, runs=runs))


def _ask(pieces: Pieces, piece: jax.Array, run: jax.Array, *, runs: int) -> None:
    stride = pieces.array.size * pieces.array.dtype.itemsize // pieces.count // _LINE * _LINE
    size = min(stride, pieces.total // pieces.count) // runs // _LINE * _LINE
    if size:
        text = f".reg .b64 at; mad.wide.s32 at, $1, {stride}, $0; mad.wide.s32 at, $2, {size}, at;"
        lanes.ptx(text + f"cp.async.bulk.prefetch.L2.global [at], {size};", pieces.array, piece, run)

"""The delta rule on Hopper GPUs, in Mosaic GPU.

With S the matrix before a tile, and `left` what remains at each token of an earlier one's update, the updates U solve

    (1 + beta * left * K K^T) U = beta * (V - decayed K S), where only the part below the diagonal of K K^T counts.

The first launch inverts that for all tiles at once, as it does not depend on S. In the second, a block keeps 64 columns
of one head's matrix in its registers, and takes the tiles in order.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from kernels_pallas import gpu_lanes as lanes
from kernels_pallas.delta_rule.reference import FROM_ABOVE, FROM_ZERO, Places, Tokens
from kernels_pallas.gpu_lanes import SPAN, TILE, TILE_ROWS, Ref

_STAGES = 2
_HALF = jnp.float16  # of the products' operands

Square = Float[Array, "64 64"]


def suits(width: int, key_dim: int, value_dim: int) -> bool:
    return width == TILE_ROWS and key_dim in (SPAN, 2 * SPAN) and value_dim % SPAN == 0


class _Tile(NamedTuple):
    """In shared memory. The ring has the same fields, for several tiles."""

    q: Any  # [spans, 64, 64]
    k: Any
    v: Any  # [64, 64]
    within: Any  # [2, 64, 64]: the inverse, and what each query takes of each update
    gates: Any  # [128]: the logarithm of the decay up to each token, and then each token's beta


class _Operands(NamedTuple):
    """Shared memory through which a result becomes the right operand of another product."""

    matrix: Any  # [spans, 64, 64]
    lack: Any
    updates: Any
    faded: Any


def _product(lefts: Sequence[Any], rights: Sequence[Ref], start: Square | None = None) -> Square:
    """The sum of each pair's product, added to `start`."""

    def multiply(sums: Ref) -> Square:
        for left, right in zip(lefts, rights, strict=True):
            plgpu.wgmma(sums, left, right)
        return sums[...]

    if start is None:
        return pl.run_scoped(multiply, plgpu.ACC((TILE_ROWS, SPAN), jnp.float32))

    def add(sums: Ref) -> None:
        multiply(sums)

    return pl.run_state(add)(plgpu.ACC.init(start))


def _share(buffer: Ref, x: Square) -> Ref:
    buffer[...] = x.astype(_HALF)
    plgpu.commit_smem()
    return buffer


def _spans(buffer: Ref, transposed: bool = False) -> list[Ref]:
    spans = [buffer.at[span] for span in range(buffer.shape[0])]
    return [span.transpose((1, 0)) for span in spans] if transposed else spans


def _rows_and_columns() -> list[Int[Array, "64 64"]]:
    return [plgpu.broadcasted_iota(jnp.int32, (TILE_ROWS, SPAN), axis, layout=TILE) for axis in range(2)]


def _inverse(lower: Square, buffers: Ref) -> Square:
    """Of `1 + lower`, from the inverses of the blocks on its diagonal, whose size doubles in each turn.

    Two neighbours X and Y, with L below the first, make a block that has -Y L X there. A power series would overflow.
    """
    row, column = _rows_and_columns()
    parted = row ^ column  # its highest bit is the size of the largest blocks that part the two
    buffers[2] = lower.astype(_HALF)  # the other two take turns
    inverse = jnp.where(parted == 1, -lower, (parted == 0).astype(jnp.float32))
    for level in range(1, TILE_ROWS.bit_length() - 1):
        blocks = _share(buffers.at[level % 2], inverse)
        below = _product([_product([blocks], [buffers.at[2]]).astype(_HALF)], [blocks])
        inverse = jnp.where(parted >> level == 1, -below, inverse)
    return inverse


def _per_token(gates: Ref) -> tuple[Float[Array, "64"], Float[Array, "64"]]:
    row = lanes.row_numbers()
    return lanes.gather(gates, row), lanes.gather(gates, TILE_ROWS + row)


def _fetch_keys(q: Ref, k: Ref, into: Sequence[Ref], arrived: Ref, *, tile: Array, heads: int) -> None:
    """The queries and keys of the block's head."""
    spans = into[0].shape[0]
    first = lax.div(lax.axis_index("head"), heads * spans * SPAN // k.shape[2]) * spans
    for source, buffer in zip((q, k), into, strict=True):
        for span in range(spans):
            plgpu.copy_gmem_to_smem(source.at[tile, :, pl.ds((first + span) * SPAN, SPAN)], buffer.at[span], arrived)


def _store(out: Ref, square: Square, *, first_row: Array, column: Array | int = 0) -> None:
    """Rows count through all axes but the last. JAX 0.12.1 refuses a plain store of a 16-bit tile to global memory."""
    row = lanes.row_numbers()
    lanes.scatter_rows(out, (first_row + row) * out.shape[-1] + column, square.astype(out.dtype), live=row >= 0)


def _within_kernel(q: Ref, k: Ref, gates: Ref, within: Ref, *scratch: Ref) -> None:
    queries, keys, buffers, arrived = scratch
    tile = lax.axis_index("tile")
    head = lax.axis_index("head")
    _fetch_keys(q, k, (queries, keys), arrived, tile=tile, heads=gates.shape[1])
    own = gates.at[tile, head]
    total, beta = _per_token(own)
    row, column = _rows_and_columns()
    age = lanes.widen(total, SPAN) - lanes.gather_rows(own, lanes.per_row(0, jnp.int32), SPAN)
    left = jnp.where(row >= column, jnp.exp(age), 0)

    plgpu.barrier_wait(arrived)
    turned = _spans(keys, transposed=True)
    first_row = (tile * within.shape[1] + head) * 2 * TILE_ROWS
    _store(within, _product(_spans(queries), turned) * left, first_row=first_row + TILE_ROWS)
    lower = jnp.where(row > column, _product(_spans(keys), turned) * left * lanes.widen(beta, SPAN), 0)
    _store(within, _inverse(lower, buffers), first_row=first_row)


def _read(tile: _Tile, matrix: list[Square], operands: _Operands) -> tuple[Square, Square]:
    """The tile's results, and its updates."""
    for span, part in enumerate(matrix):
        operands.matrix[span] = part.astype(_HALF)
    plgpu.commit_smem()
    total, beta = _per_token(tile.gates)
    stored = lanes.widen(jnp.exp(total), SPAN)  # what is left of the matrix
    values = plgpu.load(tile.v, layout=TILE).astype(jnp.float32)
    lack = lanes.widen(beta, SPAN) * (values - stored * _product(_spans(tile.k), _spans(operands.matrix)))
    updates = _product([tile.within.at[0]], [_share(operands.lack, lack)])
    _share(operands.updates, updates)
    found = stored * _product(_spans(tile.q), _spans(operands.matrix))
    return _product([tile.within.at[1]], [operands.updates], found), updates


def _after(end: Array | int, tile: _Tile, matrix: list[Square], *, updates: Square, buffer: Ref) -> list[Square]:
    """The matrix after the tile's token `end`."""
    row = lanes.row_numbers()
    total = tile.gates[end]
    left = jnp.exp(total - lanes.gather(tile.gates, row))
    _share(buffer, jnp.where(lanes.widen(row, SPAN) <= end, updates * lanes.widen(left, SPAN), 0))
    keys = _spans(tile.k, transposed=True)
    after = [_product([span], [buffer], part * jnp.exp(total)) for span, part in zip(keys, matrix, strict=True)]
    lanes.sync_block()  # every warp has finished with the buffers
    return after


def _kernel(*args: Ref, matrices: Ref, ring: _Tile, operands: _Operands, arrived: Ref) -> None:
    q, k, v, within, gates, sources, pages, ends, out = args
    tiles = sources.shape[0]
    _, heads, key_dim, value_dim = matrices.shape
    spans = key_dim // SPAN
    head = lax.axis_index("head")
    first_column = lax.axis_index("columns") * SPAN
    own_values = pl.ds(head * value_dim + first_column, SPAN)

    def fetch(index: Array) -> None:
        stage = lax.rem(index, _STAGES)
        copy = functools.partial(plgpu.copy_gmem_to_smem, barrier=arrived.at[stage])
        _fetch_keys(q, k, (ring.q.at[stage], ring.k.at[stage]), arrived.at[stage], tile=index, heads=heads)
        copy(within.at[index, head], ring.within.at[stage])
        copy(v.at[index, :, own_values], ring.v.at[stage])
        copy(gates.at[index, head], ring.gates.at[stage])

    def in_page(page: Array) -> list[Ref]:
        return [matrices.at[page, head, pl.ds(span * SPAN, SPAN), pl.ds(first_column, SPAN)] for span in range(spans)]

    def recall(source: Array) -> list[Square]:
        parts = [plgpu.load(part, layout=TILE, optimized=False) for part in in_page(jnp.maximum(source, 0))]
        return [jnp.where(source == FROM_ZERO, 0, part) for part in parts]

    def step(index: Array, above: list[Square]) -> list[Square]:
        source = sources[index]
        matrix = lax.cond(source == FROM_ABOVE, lambda: above, lambda: recall(source))
        stage = lax.rem(index, _STAGES)
        plgpu.barrier_wait(arrived.at[stage])
        tile = _Tile(*(buffer.at[stage] for buffer in ring))
        results, updates = _read(tile, matrix, operands)
        _store(out, results, first_row=index * out.shape[1], column=own_values.start)
        after = functools.partial(_after, tile=tile, matrix=matrix, updates=updates, buffer=operands.faded)

        @pl.loop(0, pages.shape[1])
        def _each_page(column: Array) -> None:
            page = pages[index, column]

            @pl.when(page >= 0)
            def _store() -> None:
                for place, part in zip(in_page(page), after(ends[index, column]), strict=True):
                    place[...] = part

        last = after(TILE_ROWS - 1)
        pl.when(index + _STAGES < tiles)(lambda: fetch(index + _STAGES))
        return last

    pl.loop(0, min(_STAGES, tiles))(fetch)
    lax.fori_loop(0, tiles, step, [lanes.widen(lanes.per_row(0, jnp.float32), SPAN)] * spans)


def through_tiles(
    tokens: Tokens, matrices: Float[Array, "pages H Dk Dv"], places: Places
) -> tuple[Float[Array, "B Q H Dv"], Float[Array, "pages H Dk Dv"]]:
    _, heads, key_dim, value_dim = matrices.shape
    spans = key_dim // SPAN
    q, k, v = (x.astype(_HALF).reshape(*x.shape[:2], -1) for x in (tokens.q, tokens.k, tokens.v))
    totals = jnp.where(jnp.tri(TILE_ROWS, dtype=bool), tokens.decay.mT[:, :, None], 0).sum(-1)
    gates = jnp.concatenate([totals, tokens.beta.mT], -1)

    def squares(*count: int) -> Any:
        return plgpu.SMEM((*count, TILE_ROWS, SPAN), _HALF, transforms=lanes.WGMMA_OPERAND)

    within = lanes.kernel(
        _within_kernel,
        out_type=jax.ShapeDtypeStruct((len(q), heads, 2, TILE_ROWS, TILE_ROWS), _HALF),
        scratch_types=[squares(spans), squares(spans), squares(3), plgpu.Barrier(num_arrivals=2 * spans)],
        grid=(len(q), heads),
        grid_names=("tile", "head"),
        approx_math=True,
        kernel_name="delta_rule_within",
    )(q, k, gates)

    ring = _Tile(
        q=squares(_STAGES, spans),
        k=squares(_STAGES, spans),
        v=squares(_STAGES),
        within=squares(_STAGES, 2),
        gates=plgpu.SMEM((_STAGES, 2 * TILE_ROWS), jnp.float32),
    )
    operands = _Operands(matrix=squares(spans), lack=squares(), updates=squares(), faded=squares())
    arrived = plgpu.Barrier(num_arrivals=2 * spans + 3, num_barriers=_STAGES)
    in_place = jax.new_ref(matrices)
    out = lanes.kernel(
        functools.partial(_kernel, matrices=in_place),
        out_type=jax.ShapeDtypeStruct(v.shape, _HALF),
        scratch_types={"ring": ring, "operands": operands, "arrived": arrived},
        grid=(heads, value_dim // SPAN),
        grid_names=("head", "columns"),
        approx_math=True,
        kernel_name="delta_rule",
    )(q, k, v, within, gates, *places)
    return out.reshape(tokens.v.shape).astype(jnp.float32), jax.freeze(in_place)

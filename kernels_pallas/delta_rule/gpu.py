"""The delta rule on Hopper GPUs, in Mosaic GPU.

A block keeps 64 columns of one head's matrix in its registers, and takes the tiles in order. With S the matrix before a
tile, and `left` what remains at each token of an earlier one's update, the tile's updates U solve

    (1 + beta * left * K K^T) U = beta * (V - decayed K S), where only the part below the diagonal of K K^T counts.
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
    gates: Any  # [128]: the logarithm of the decay up to each token, and then each token's beta


class _Operands(NamedTuple):
    """Shared memory through which a result becomes the right operand of another product."""

    matrix: Any  # [spans, 64, 64]
    lower: Any
    inverses: Any  # two, which take turns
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


def _inverse(lower: Square, operands: _Operands) -> Square:
    """Of `1 + lower`, from the inverses of the blocks on its diagonal, whose size doubles in each turn.

    Two neighbours X and Y, with L below the first, make a block that has -Y L X there. A power series would overflow.
    """
    row, column = _rows_and_columns()
    parted = row ^ column  # its highest bit is the size of the largest blocks that part the two
    operands.lower[...] = lower.astype(_HALF)
    inverse = jnp.where(parted == 1, -lower, (parted == 0).astype(jnp.float32))
    for level in range(1, TILE_ROWS.bit_length() - 1):
        blocks = _share(operands.inverses.at[level % 2], inverse)
        below = _product([_product([blocks], [operands.lower]).astype(_HALF)], [blocks])
        inverse = jnp.where(parted >> level == 1, -below, inverse)
    return inverse


def _read(tile: _Tile, matrix: list[Square], operands: _Operands) -> tuple[Square, Square]:
    """The tile's results, and its updates."""
    for span, part in enumerate(matrix):
        operands.matrix[span] = part.astype(_HALF)
    row, column = _rows_and_columns()
    total = lanes.gather(tile.gates, lanes.row_numbers())
    beta = lanes.widen(lanes.gather(tile.gates, TILE_ROWS + lanes.row_numbers()), SPAN)
    age = lanes.widen(total, SPAN) - lanes.gather_rows(tile.gates, lanes.per_row(0, jnp.int32), SPAN)
    left = jnp.where(row >= column, jnp.exp(age), 0)
    stored = lanes.widen(jnp.exp(total), SPAN)  # what is left of the matrix

    keys = _spans(tile.k, transposed=True)
    scores = (_product(_spans(tile.q), keys) * left).astype(_HALF)
    lower = jnp.where(row > column, _product(_spans(tile.k), keys) * left * beta, 0)
    inverse = _inverse(lower, operands).astype(_HALF)

    values = plgpu.load(tile.v, layout=TILE).astype(jnp.float32)
    lack = beta * (values - stored * _product(_spans(tile.k), _spans(operands.matrix)))
    updates = _product([inverse], [_share(operands.lack, lack)])
    _share(operands.updates, updates)
    found = stored * _product(_spans(tile.q), _spans(operands.matrix))
    return _product([scores], [operands.updates], found), updates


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
    q, k, v, gates, sources, pages, ends, out = args
    tiles = sources.shape[0]
    _, heads, key_dim, value_dim = matrices.shape
    spans = key_dim // SPAN
    head = lax.axis_index("head")
    key_head = lax.div(head, heads * key_dim // k.shape[2])
    first_column = lax.axis_index("columns") * SPAN
    own_values = pl.ds(head * value_dim + first_column, SPAN)

    def fetch(index: Array) -> None:
        stage = lax.rem(index, _STAGES)
        copy = functools.partial(plgpu.copy_gmem_to_smem, barrier=arrived.at[stage])
        for span in range(spans):
            own_keys = pl.ds(key_head * key_dim + span * SPAN, SPAN)
            copy(q.at[index, :, own_keys], ring.q.at[stage, span])
            copy(k.at[index, :, own_keys], ring.k.at[stage, span])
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
        row = lanes.row_numbers()  # JAX 0.12.1 refuses a plain store of a 16-bit tile to global memory
        offsets = (index * out.shape[1] + row) * out.shape[2] + own_values.start
        lanes.scatter_rows(out, offsets, results.astype(out.dtype), live=row >= 0)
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

    ring = _Tile(
        q=squares(_STAGES, spans),
        k=squares(_STAGES, spans),
        v=squares(_STAGES),
        gates=plgpu.SMEM((_STAGES, 2 * TILE_ROWS), jnp.float32),
    )
    operands = _Operands(
        matrix=squares(spans), lower=squares(), inverses=squares(2), lack=squares(), updates=squares(), faded=squares()
    )
    arrived = plgpu.Barrier(num_arrivals=2 * spans + 2, num_barriers=_STAGES)
    in_place = jax.new_ref(matrices)
    out = lanes.kernel(
        functools.partial(_kernel, matrices=in_place),
        out_type=jax.ShapeDtypeStruct(v.shape, _HALF),
        scratch_types={"ring": ring, "operands": operands, "arrived": arrived},
        grid=(heads, value_dim // SPAN),
        grid_names=("head", "columns"),
        approx_math=True,
        kernel_name="delta_rule",
    )(q, k, v, gates, *places)
    return out.reshape(tokens.v.shape).astype(jnp.float32), jax.freeze(in_place)

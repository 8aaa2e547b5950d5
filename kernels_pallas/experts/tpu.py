"""The grouped products on TPUs, for plain and packed experts alike.

The tokens that chose an expert of this device are laid out in *tiles* of R rows, each with one expert. Three kernels
visit the tiles in use, and no others: one gathers their rows, one makes the first product and activates it, and one
makes the second and adds each row to its token. So the work follows the choices that fall here, although the arrays
between the kernels have room for all of them. A *strip* is the columns that one grid step takes.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int

from kernels_pallas import tpu_core, tpu_packed
from kernels_pallas.quantised import Matrix, Quantised, sides
from kernels_pallas.tpu_core import LANES, Ref

MOST_TOKENS = 4096  # at once, as a strip of all of them stays in VMEM
FEWEST_ROWS = 16
MOST_ROWS = 512
BLOCK_BYTES = 4 << 20  # of a strip of a weight, and of a tile's rows
STRIP_BYTES = 6 << 20  # of a strip of all tokens, in float32


class _Tiles(NamedTuple):
    """Those in use come first. An unused one has size 0, and the expert of the last that is used."""

    owners: Int[Array, "tiles"]
    sizes: Int[Array, "tiles"]  # the rows that hold a token. The others hold anything, and are never added
    tokens: Int[Array, "tiles 1 R"]
    shares: Float[Array, "tiles R 1"]

    @property
    def visited(self) -> Int[Array, ""]:
        return jnp.maximum(jnp.count_nonzero(self.sizes), 1)


class _Layer(NamedTuple):
    """One of an expert's two products, as arrays, as their blocks or as references."""

    weight: Any
    factor: Any  # [E, 1, outputs] or None
    bias: Any  # the same

    def __call__(self, x: Ref) -> Float[Array, "R strip"]:
        """Inside a kernel. x is in planes, of which a plain weight has one."""
        y = _multiply(x, self.weight)
        if self.factor is not None:
            y *= self.factor[...]
        return y if self.bias is None else y + self.bias[...]


def unsupported(up: Matrix, down: Matrix, dtype: np.dtype) -> str | None:
    if dtype not in (jnp.bfloat16, jnp.float32):
        return f"the activations must be bfloat16 or float32, not {dtype.name}"
    reasons = [tpu_packed.unsupported(weight, dtype) for weight in (up, down) if isinstance(weight, Quantised)]
    return next(filter(None, reasons), None)


def _dot(x: Array, y: Array) -> Array:
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else lax.Precision.DEFAULT
    return jnp.dot(x, y, precision=precision, preferred_element_type=jnp.float32)


def _multiply(x: Ref, weight: Any) -> Float[Array, "R strip"]:
    if isinstance(weight, Quantised):
        return tpu_packed.multiply(x, weight)
    return _dot(x[0], weight[...])


def _strip(columns: int, most: int) -> int:
    """All the columns, or else an even share in whole lanes. The last strip may overhang."""
    if columns <= max(most, LANES):
        return columns
    strips = pl.cdiv(columns, max(most // LANES, 1) * LANES)
    return pl.align_to(pl.cdiv(columns, strips), LANES)


def _weight_strip(weight: Matrix, most: int) -> int:
    inputs, outputs = sides(weight)
    fitting = tpu_packed.OUTPUTS if isinstance(weight, Quantised) else BLOCK_BYTES // (inputs * weight.dtype.itemsize)
    return _strip(outputs, min(fitting, most))


def _sort_into_tiles(choices: Int[Array, "T K"], shares: Float[Array, "T K"], *, experts: int, rows: int) -> _Tiles:
    """It compares and sums, where a sort or a scatter would take every choice in turn, another device's too."""
    tokens, per_token = choices.shape
    most_choices = tokens * min(per_token, experts)
    count = min(experts * pl.cdiv(tokens, rows), experts + most_choices // rows, most_choices)
    count = pl.align_to(count, tpu_core.cores())

    is_choice = jnp.arange(experts)[:, None, None] == choices.T  # [E, K, T]
    is_member = is_choice.any(1)
    loads = is_member.sum(1)
    ends = jnp.cumsum(pl.cdiv(loads, rows))
    numbers = jnp.arange(count)
    owners = (jnp.minimum(numbers, ends[-1] - 1)[:, None] >= ends).sum(1)
    skipped = rows * (numbers - (ends - pl.cdiv(loads, rows))[owners])  # the expert's tokens in earlier tiles

    places = jnp.where(is_member, jnp.cumsum(is_member, 1) - 1, -1)[owners]
    holds = places[:, None] == (skipped[:, None] + jnp.arange(rows))[..., None]  # [tiles, R, T]
    own_shares = jnp.where(is_choice, shares.T, 0).sum(1)[owners]
    return _Tiles(
        owners=owners,
        sizes=jnp.clip(loads[owners] - skipped, 0, rows),
        tokens=jnp.where(holds, jnp.arange(tokens), 0).sum(2)[:, None],
        shares=jnp.where(holds, own_shares[:, None], 0).sum(2, keepdims=True),
    )


def _in_blocks(
    weight: Matrix, bias: Array | None, tiles: _Tiles, *, strip: int, place: Callable[..., tuple[Array, Array]]
) -> tuple[_Layer, _Layer]:
    """A product's operands, and their blocks. `place` gives the tile and the strip at a point of the grid."""
    # XLA converts the small operands first. So with fewer tiles than experts, it picks out each tile's.
    by_tile = len(tiles.owners) < len(jax.tree.leaves(weight)[0])

    def picked(part: Array | None) -> Any:
        return part[tiles.owners] if by_tile and part is not None else part

    def block(array: Array, *, outputs_last: bool, is_picked: bool) -> pl.BlockSpec:
        def index(*point: Any) -> tuple[Any, ...]:
            *_, owners, sizes = point
            tile, number = place(*point)
            first = tile if is_picked else owners[tile]
            number = jnp.where(sizes[tile] > 0, number, 0)  # an unused tile names one block, which is fetched once
            return (first, 0, number) if outputs_last else (first, number, 0)

        return pl.BlockSpec((None, array.shape[1], strip) if outputs_last else (None, strip, array.shape[2]), index)

    factor = None
    if isinstance(weight, Quantised):
        small = {name: picked(getattr(weight, name)) for name in ("scales", "zeros", "overall")}
        weight, factor = tpu_packed.split_scales(dataclasses.replace(weight, **small))
        blocks = jax.tree.map(functools.partial(block, outputs_last=False, is_picked=by_tile), weight)
        blocks = dataclasses.replace(blocks, codes=block(weight.codes, outputs_last=False, is_picked=False))
    else:
        blocks = block(weight, outputs_last=True, is_picked=False)
    rows = (factor, None if bias is None else picked(bias)[:, None].astype(jnp.float32))
    row_blocks = jax.tree.map(functools.partial(block, outputs_last=True, is_picked=by_tile), rows)
    return _Layer(weight, *rows), _Layer(blocks, *row_blocks)


def _gather(x: Float[Array, "planes T width"], tiles: _Tiles, interpret: bool) -> Float[Array, "tiles planes R width"]:
    planes, tokens, width = x.shape
    count, _, rows = tiles.tokens.shape
    strip = _strip(width, STRIP_BYTES // (4 * max(tokens, rows)))
    # A round's few tokens take all planes in one step.
    together = planes if 4 * planes * max(tokens, rows) * strip <= STRIP_BYTES else 1

    def kernel(sizes: Ref, own_tokens: Ref, x: Ref, out: Ref, wide: Ref, staged: Ref) -> None:
        tile = pl.program_id(2)

        @pl.when(tile == 0)
        def _widen() -> None:  # only 32-bit values can be addressed a row at a time
            wide[...] = x[...].astype(jnp.float32)

        @pl.loop(0, sizes[tile])
        def _copy_row(row: Array) -> None:
            staged[:, pl.ds(row, 1), :] = wide[:, pl.ds(own_tokens[0, row], 1), :]

        out[...] = staged[...].astype(out.dtype)

    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((count, planes, rows, width), x.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(planes // together, pl.cdiv(width, strip), tiles.visited),
            in_specs=[
                pl.BlockSpec((None, 1, rows), lambda plane, number, tile, _: (tile, 0, 0), memory_space=pltpu.SMEM),
                pl.BlockSpec((together, tokens, strip), lambda plane, number, *_: (plane, 0, number)),
            ],
            out_specs=pl.BlockSpec(
                (None, together, rows, strip), lambda plane, number, tile, _: (tile, plane, 0, number)
            ),
            scratch_shapes=[pltpu.VMEM((together, height, strip), jnp.float32) for height in (tokens, rows)],
        ),
        name="experts_gather",
        **tpu_core.options("parallel", "parallel", "arbitrary", interpret=interpret),
    )(tiles.sizes, tiles.tokens, x)


def _store_in_planes(values: Float[Array, "R inner"], out: Ref) -> None:
    """Plane p takes column p of every eight. Lanes cannot be strided, so a product with ones and zeros picks them."""
    planes, _, width = out.shape
    if planes == 1:
        out[0] = values
        return
    for start in range(0, width, LANES):
        stop = min(start + LANES, width)
        column, word = (lax.broadcasted_iota(jnp.int32, (planes * (stop - start), stop - start), i) for i in range(2))
        for plane in range(planes):
            picks = jnp.where(column == planes * word + plane, 1.0, 0.0).astype(values.dtype)
            out[plane, :, start:stop] = _dot(values[:, planes * start : planes * stop], picks).astype(out.dtype)


def _up(
    x: Float[Array, "tiles planes R _"],
    tiles: _Tiles,
    weights: Sequence[Matrix],
    *,
    bias: Float[Array, "E outputs"] | None,
    activate: Callable[..., Array],
    interpret: bool,
) -> Float[Array, "tiles planes R _"]:
    """The activated rows, in the planes that the second product takes."""
    up, down = weights
    count, _, rows, _ = x.shape
    _, outputs = sides(up)
    inner, _ = sides(down)
    planes = tpu_packed.num_planes(down) if isinstance(down, Quantised) else 1
    strip = _weight_strip(up, outputs)
    strips = pl.cdiv(outputs, strip)
    cores = tpu_core.cores()

    def kernel(owners: Ref, sizes: Ref, x: Ref, layer: _Layer, out: Ref, sums: Ref) -> None:
        is_used = sizes[pl.program_id(1) * cores + pl.program_id(0)] > 0
        number = pl.program_id(2)

        @pl.when(is_used)
        def _sum() -> None:
            sums[number] = layer(x)

        @pl.when(is_used & (number == strips - 1))
        def _activate() -> None:
            whole = jnp.concatenate([sums[i] for i in range(strips)], 1)
            parts = [whole[:, start : start + inner] for start in range(0, outputs, inner)]
            _store_in_planes(activate(*parts).astype(out.dtype), out)

    def of_tile(*shape: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, *shape), lambda core, step, *_: (step * cores + core, 0, 0, 0))

    layer, blocks = _in_blocks(
        up, bias, tiles, strip=strip, place=lambda core, step, number, *_: (step * cores + core, number)
    )
    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((count, planes, rows, inner // planes), x.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(cores, pl.cdiv(tiles.visited, cores), strips),
            in_specs=[of_tile(*x.shape[1:]), blocks],
            out_specs=of_tile(planes, rows, inner // planes),
            scratch_shapes=[pltpu.VMEM((strips, rows, strip), jnp.float32)],
        ),
        name="experts_up",
        **tpu_core.options("parallel", "arbitrary", "arbitrary", interpret=interpret),
    )(tiles.owners, tiles.sizes, x, layer)


def _down(
    x: Float[Array, "tiles planes R _"],
    tiles: _Tiles,
    weight: Matrix,
    *,
    bias: Float[Array, "E hidden"] | None,
    tokens: int,
    interpret: bool,
) -> Float[Array, "T hidden"]:
    _, _, rows, _ = x.shape
    _, hidden = sides(weight)
    strip = _weight_strip(weight, min(STRIP_BYTES // (4 * max(tokens, rows)), pl.cdiv(hidden, tpu_core.cores())))

    def kernel(
        owners: Ref, sizes: Ref, own_tokens: Ref, shares: Ref, x: Ref, layer: _Layer, out: Ref, sums: Ref, staged: Ref
    ) -> None:
        tile = pl.program_id(1)

        @pl.when(tile == 0)
        def _clear() -> None:
            sums[...] = jnp.zeros(sums.shape, jnp.float32)

        staged[...] = layer(x) * shares[...]

        @pl.loop(0, sizes[tile])
        def _add_row(row: Array) -> None:
            sums[pl.ds(own_tokens[0, row], 1), :] += staged[pl.ds(row, 1), :]

        @pl.when(tile == pl.num_programs(1) - 1)
        def _store() -> None:
            out[...] = sums[...].astype(out.dtype)

    layer, blocks = _in_blocks(weight, bias, tiles, strip=strip, place=lambda number, tile, *_: (tile, number))
    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((tokens, hidden), x.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(pl.cdiv(hidden, strip), tiles.visited),
            in_specs=[
                pl.BlockSpec((None, 1, rows), lambda _, tile, *__: (tile, 0, 0), memory_space=pltpu.SMEM),
                pl.BlockSpec((None, rows, 1), lambda _, tile, *__: (tile, 0, 0)),
                pl.BlockSpec((None, *x.shape[1:]), lambda _, tile, *__: (tile, 0, 0, 0)),
                blocks,
            ],
            out_specs=pl.BlockSpec((tokens, strip), lambda number, *_: (0, number)),
            scratch_shapes=[pltpu.VMEM((height, strip), jnp.float32) for height in (tokens, rows)],
        ),
        name="experts_down",
        **tpu_core.options("parallel", "arbitrary", interpret=interpret),
    )(tiles.owners, tiles.sizes, tiles.tokens, tiles.shares, x, layer)


def _tile_rows(x: Float[Array, "T hidden"], up: Matrix, *, mean_load: int) -> int:
    """Twice an expert's mean load, since each further tile reads the expert again."""
    inputs, outputs = sides(up)
    fitting = BLOCK_BYTES // max(inputs * x.dtype.itemsize, outputs * 4)
    rows = min(pl.next_power_of_2(max(2 * mean_load, 1)), pl.align_to(len(x), FEWEST_ROWS), MOST_ROWS, fitting)
    return max(rows // FEWEST_ROWS, 1) * FEWEST_ROWS


def mix_experts(
    x: Float[Array, "T hidden"],
    choices: Int[Array, "T K"],
    shares: Float[Array, "T K"],
    *,
    weights: Sequence[Matrix],
    biases: Sequence[Float[Array, "E outputs"]] | None,
    activate: Callable[..., Array],
    groups: int,
    interpret: bool,
) -> Float[Array, "T hidden"]:
    up, down = weights
    up_bias, down_bias = biases or (None, None)
    experts = len(jax.tree.leaves(up)[0])

    def mix(x: Array, choices: Array, shares: Array) -> Array:
        rows = _tile_rows(x, up, mean_load=choices.size // (experts * groups))
        tiles = _sort_into_tiles(choices, shares.astype(jnp.float32), experts=experts, rows=rows)
        padded = jnp.pad(x, [(0, -len(x) % FEWEST_ROWS), (0, 0)])
        planes = tpu_packed.in_planes(padded, up) if isinstance(up, Quantised) else padded[None]
        gathered = _gather(planes, tiles, interpret)
        inner = _up(gathered, tiles, weights, bias=up_bias, activate=activate, interpret=interpret)
        return _down(inner, tiles, down, bias=down_bias, tokens=len(padded), interpret=interpret)[: len(x)]

    parts = pl.cdiv(len(x), MOST_TOKENS)
    return jnp.concatenate(list(map(mix, *(jnp.array_split(part, parts) for part in (x, choices, shares)))))

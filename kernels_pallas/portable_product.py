"""Products for any GPU from Ampere on: with packed weights, and with stacks of experts, packed or not.

A block streams some columns of one matrix past a tile of up to 64 rows. Each warp takes a quarter of those columns,
and all the rows. If that makes too few blocks, several share the inputs. XLA adds their sums, and does whatever
comes before or after the product.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from kernels_pallas import chip
from kernels_pallas import gpu_lanes as lanes
from kernels_pallas import gpu_mma as mma
from kernels_pallas import gpu_widening as widening
from kernels_pallas.gpu_lanes import SPAN, TILE_ROWS, WARPGROUP, Ref
from kernels_pallas.gpu_mma import CHUNK, WARP_ROWS, WARPS
from kernels_pallas.quantised import CODE_BITS, Matrix, Quantised, sides

_QUARTER = 32  # inputs of a packed step that one thread widens


@dataclass(frozen=True)
class Tuning:
    columns: int  # of a block
    splits: int  # blocks that share the inputs
    stages: int  # steps in shared memory or on their way there


class Routing(NamedTuple):
    """For a stack of experts, the tiles of rows."""

    owners: Int[Array, "tiles"]  # each tile's expert, or -1
    places: Int[Array, "tiles rows"]  # the row of the result that each of its rows gives, or -1


def unsupported(weight: Matrix, dtype: np.dtype) -> str | None:
    inputs, outputs = sides(weight)
    if not isinstance(weight, Quantised):
        if dtype not in (jnp.bfloat16, jnp.float16):
            return f"the dtype must be bfloat16 or float16, not {dtype.name}"
        return (
            f"a matrix is {inputs} by {outputs}, not multiples of {SPAN}" if inputs % SPAN or outputs % SPAN else None
        )
    if dtype != jnp.bfloat16:
        return f"the activations must be bfloat16, not {dtype.name}"
    if inputs % _QUARTER or outputs % SPAN:
        return f"a matrix needs a multiple of {_QUARTER} inputs and of {SPAN} outputs, not {inputs} and {outputs}"
    if weight.group != 16 and weight.group % _QUARTER:
        return f"a group must be 16 or a multiple of {_QUARTER} inputs, not {weight.group}"
    return None


class _Operands(NamedTuple):
    x: Any
    values: Any  # all experts' rows of a plain weight, or of codes
    scales: Any  # of groups. This and the rest may be None.
    zeros: Any
    routing: Any


class _Plain:
    """A step of a 16-bit weight in shared memory: its rows, and then those of x."""

    DEPTH = SPAN  # inputs of a step
    X_STRIDE = mma.padded_row(2 * DEPTH)

    def __init__(self, weight: Any, *, columns: int, rows: int):
        self.weight = weight  # only for its sizes
        self.columns = columns
        self.rows = pl.cdiv(rows, WARP_ROWS) * WARP_ROWS
        self.stride = mma.padded_row(2 * columns)
        self.x_offset = self.DEPTH * self.stride

    def x_place(self, chunk: Array) -> Array:
        return chunk * CHUNK

    def fetch(self, refs: _Operands, step: Array, buffer: mma.Address, *, owner: Array | int, column: Array) -> None:
        thread = lanes.thread_index()
        row = lax.div(thread, 8)
        start = lax.rem(thread, 8) * CHUNK
        offsets = [
            (down * 2 * refs.values.shape[1] + across, down * self.stride + across)
            for down in range(0, self.DEPTH, WARPGROUP // 8)
            for across in range(0, 2 * self.columns, 8 * CHUNK)
        ]
        first = owner * self.weight.shape[-2] + step * self.DEPTH
        to = buffer + row * self.stride + start
        mma.copy(refs.values, row=first + row, start=2 * column + start, to=to, offsets=offsets)

    def load_groups(self, refs: _Operands, step: Array, *, owner: Array | int, column: Array) -> None:
        return None

    def multiply(self, sums: list[mma.Tile], buffer: mma.Address, groups: None) -> list[mma.Tile]:
        load = functools.partial(mma.load_rows, stride=self.X_STRIDE, width=self.DEPTH, dtype=self.weight.dtype)
        lefts = [load(buffer + (self.x_offset + row * self.X_STRIDE)) for row in range(0, self.rows, WARP_ROWS)]
        own = buffer + lanes.warp_index() * (2 * self.columns // WARPS)
        return mma.multiply_shared(sums, lefts, own, stride=self.stride)


class _Packed:
    """A step of a packed weight in shared memory: each output's codes, and then the rows of x.

    Four threads share an output, and each widens a quarter of its codes. The order of a sum's terms is free, so each
    simply reads the same quarter of x. Chunks of the four quarters alternate, which keeps them in different banks.
    """

    DEPTH = 4 * _QUARTER
    X_STRIDE = 2 * DEPTH + 4 * CHUNK

    def __init__(self, weight: Quantised, *, columns: int, rows: int):
        self.weight = weight
        self.columns = columns
        self.rows = 8 if rows <= 8 else pl.cdiv(rows, WARP_ROWS) * WARP_ROWS
        self.size = self.DEPTH * CODE_BITS[weight.code] // 8  # bytes of an output's codes
        self.stride = self.size if self.size == 4 * CHUNK else mma.padded_row(self.size)
        self.x_offset = columns * self.stride
        self.eighths = range(0, columns // WARPS, 8)  # of a warp's outputs. A thread has one output in each.

    def x_place(self, chunk: Array) -> Array:
        return ((chunk & 3) * 4 + (chunk >> 2)) * CHUNK

    def _own_output(self) -> Array:
        warp, lane = lanes.warp_and_lane()
        return warp * (self.columns // WARPS) + (lane >> 2)

    def fetch(self, refs: _Operands, step: Array, buffer: mma.Address, *, owner: Array | int, column: Array) -> None:
        thread = lanes.thread_index()
        chunks = self.size // CHUNK
        output = lax.div(thread, chunks)
        own = lax.rem(thread, chunks) * CHUNK
        row_bytes = refs.values.shape[1] * refs.values.dtype.itemsize
        offsets = [(down * row_bytes, down * self.stride) for down in range(0, self.columns, WARPGROUP // chunks)]
        row = owner * self.weight.outputs + column + output
        start = step * self.size + own
        to = buffer + output * self.stride + own
        mma.copy(refs.values, row=row, start=start, to=to, offsets=offsets, live=start < row_bytes)

    def load_groups(self, refs: _Operands, step: Array, *, owner: Array | int, column: Array) -> list[Any]:
        """For each of this thread's outputs, the bits of the scale and zero point of each group in its quarter."""
        groups = self.weight.scales.shape[-1]
        first = lax.div(step * self.DEPTH + (lanes.lane_index() & 3) * _QUARTER, self.weight.group)
        output = owner * self.weight.outputs + column + self._own_output()
        offsets = [eighth * groups for eighth in self.eighths]

        def load(ref: Ref, group: Array) -> Any:
            start = output * groups + jnp.minimum(group, groups - 1)
            return [None] * len(offsets) if ref is None else lanes.load_bits(ref, start, offsets)

        held = [first + i for i in range(pl.cdiv(_QUARTER, self.weight.group))]
        return list(zip(*(zip(load(refs.scales, i), load(refs.zeros, i), strict=True) for i in held), strict=True))

    def multiply(self, sums: list[mma.Tile], buffer: mma.Address, groups: list[Any]) -> list[mma.Tile]:
        lane = lanes.lane_index()
        codes = buffer + self._own_output() * self.stride + (lane & 3) * (self.size // 4)
        columns = []
        for eighth, own_groups in zip(self.eighths, groups, strict=True):
            chunks = range(eighth * self.stride, eighth * self.stride + self.size // 4, CHUNK)
            words = [word for chunk in chunks for word in lanes.load_shared(codes + chunk, 4)]
            constants = [widening.constants(self.weight, *group, lifted=True) for group in own_groups]
            pairs = []
            for index, word in enumerate(words):
                pairs += widening.widen(self.weight.code, word, **constants[index * len(constants) // len(words)])
            columns.append(pairs)

        x = buffer + (lane >> 2) * self.X_STRIDE + (lane & 3) * CHUNK

        def pairs_of(row: int) -> list[Array]:
            first = self.x_offset + row * self.X_STRIDE
            return [pair for i in range(4) for pair in lanes.load_shared(x + (first + 4 * i * CHUNK), 4)]

        results = []
        for index, tile in enumerate(sums):
            upper = pairs_of(index * WARP_ROWS)
            lower = pairs_of(index * WARP_ROWS + 8) if self.rows > 8 else upper
            results.append(mma.multiply_pairs(tile, lanes.tile_of_pairs(upper, lower), columns))
        return results


def _layout(weight: Matrix, *, columns: int, rows: int) -> _Plain | _Packed:
    if isinstance(weight, Quantised):
        return _Packed(weight, columns=columns, rows=rows)
    return _Plain(weight, columns=columns, rows=rows)


def _stage_bytes(layout: _Plain | _Packed) -> int:
    return layout.x_offset + layout.rows * layout.X_STRIDE


def tuning_for(weight: Matrix, *, rows: int, tiles: int) -> Tuning:
    inputs, outputs = sides(weight)
    columns = 64 if outputs % 128 else 128
    layout = _layout(weight, columns=columns, rows=rows)
    steps = pl.cdiv(inputs, layout.DEPTH)
    # Widening takes many warps, and so small blocks. Plain weights only need their loads in flight.
    resident, stages = 2, 4
    if isinstance(weight, Quantised):
        resident, stages = {4: 6, 8: 4}[CODE_BITS[weight.code]], 2
    splits = min(resident * chip.multiprocessors() // (outputs // columns * tiles), steps // 4)
    return Tuning(columns, splits=max(splits, 1), stages=min(mma.SHARED_BYTES // _stage_bytes(layout), stages))


def _block(
    refs: _Operands, out: Ref, ring: Ref, *, layout: Any, tuning: Tuning, owner: Array | int, rows: int, fan_out: int
) -> None:
    tile = lax.axis_index("tile")
    split = lax.axis_index("split")
    column = lax.axis_index("strip") * tuning.columns
    _, results, outputs = out.shape
    inputs = refs.x.shape[1]

    def place_of(row: Array) -> Array:
        """The row of the result for a row of the tile, or -1. It takes one row or a tile's."""
        place = tile * rows + jnp.minimum(row, rows - 1)
        if refs.routing is None:
            return jnp.where((row < rows) & (place < results), place, -1)
        found = lanes.gather(refs.routing.places, place) if row.ndim else refs.routing.places[place]
        return jnp.where(row < rows, found, -1)

    chunks = 2 * layout.DEPTH // CHUNK  # of a row of x in one step
    own_row = lax.div(lanes.thread_index(), chunks)
    own_chunk = lax.rem(lanes.thread_index(), chunks)
    passes = range(0, layout.rows, WARPGROUP // chunks)
    own_places = [place_of(own_row + first) for first in passes]

    def buffer(stage: Array) -> mma.Address:
        return lanes.shared_address(ring) + stage * ring.shape[1]

    def fetch(step: Array, stage: Array) -> None:
        layout.fetch(refs, step, buffer(stage), owner=owner, column=column)
        start = step * (2 * layout.DEPTH) + own_chunk * CHUNK
        to = buffer(stage) + layout.x_offset + own_row * layout.X_STRIDE + layout.x_place(own_chunk)
        for first, place in zip(passes, own_places, strict=True):
            source = lax.div(lax.max(place, 0), fan_out)
            live = (place >= 0) & (start < 2 * inputs)
            mma.copy(refs.x, row=source, start=start, to=to + first * layout.X_STRIDE, live=live)

    def multiply(step: Array, stage: Array, carried: Any) -> Any:
        sums, groups = carried
        following = layout.load_groups(refs, step + 1, owner=owner, column=column)  # they arrive during this step
        return layout.multiply(sums, buffer(stage), groups), following

    width = tuning.columns // WARPS
    begin, end = (lax.div(pl.cdiv(inputs, layout.DEPTH) * (split + i), tuning.splits) for i in range(2))
    first = [mma.zeros(width)] * pl.cdiv(rows, WARP_ROWS), layout.load_groups(refs, begin, owner=owner, column=column)
    sums, _ = mma.pipeline(fetch, multiply, first, begin=begin, end=end, stages=tuning.stages)
    for index, part in enumerate(sums):
        place = place_of((lanes.row_numbers() & (WARP_ROWS - 1)) + index * WARP_ROWS)
        offsets = (split * results + place) * outputs + (column + lanes.warp_index() * width)
        lanes.scatter_rows(out, offsets, part.astype(out.dtype), live=place >= 0)


def product(
    x: Float[Array, "T inputs"],
    weight: Matrix,
    *,
    name: str,
    routing: Routing | None = None,
    experts: Int[Array, "results"] | None = None,
    tuning: Tuning | None = None,
) -> Float[Array, "results outputs"]:
    """`x @ weight` in float32.

    For a stack, `experts` has the expert of each row of the result, and `routing` puts those rows in tiles. Each row
    of x serves an equal number of consecutive ones. A row that is in no tile may hold anything.
    """
    results = len(x) if experts is None else len(experts)
    if routing is None:
        tiles = pl.cdiv(results, TILE_ROWS)
        rows = pl.cdiv(results, tiles)
    else:
        tiles, rows = routing.places.shape
        routing = routing._replace(places=routing.places.reshape(-1))
    _, outputs = sides(weight)
    tuning = tuning or tuning_for(weight, rows=rows, tiles=tiles)
    layout = _layout(weight, columns=tuning.columns, rows=rows)
    if isinstance(weight, Quantised):
        by_output = widening.scales_whole_outputs(weight)
        codes = weight.codes.reshape(-1, weight.codes.shape[-1])
        operands = _Operands(x, codes, None if by_output else weight.scales, weight.zeros, routing)
        factors = [
            factor[..., 0] for factor in (weight.scales if by_output else None, weight.overall) if factor is not None
        ]
        headroom = widening.headroom(weight)
    else:
        operands = _Operands(x, weight.reshape(-1, outputs), None, None, routing)
        factors = []
        headroom = 1.0
    shape = (tuning.splits, results, outputs)
    if max(np.prod(shape), 0 if operands.scales is None else operands.scales.size) >= 2**31:
        raise ValueError(f"{results} rows of {outputs}, or the weight's scales, are too many for 32-bit offsets")
    arrays, structure = jax.tree.flatten(operands)

    def kernel(*args: Ref) -> None:
        *inputs, out, ring = args
        refs = jax.tree.unflatten(structure, inputs)
        block = functools.partial(_block, layout=layout, tuning=tuning, rows=rows, fan_out=results // len(x))
        if routing is None:
            block(refs, out, ring, owner=0)
        else:
            owner = refs.routing.owners[lax.axis_index("tile")]
            pl.when(owner >= 0)(lambda: block(refs, out, ring, owner=owner))

    grid = {"tile": tiles, "strip": outputs // tuning.columns, "split": tuning.splits}
    if routing is None:  # the tiles of a strip run together, and share its codes in L2
        grid["tile"] = grid.pop("tile")
    is_whole = tuning.splits == 1 and not isinstance(weight, Quantised)
    sums = lanes.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct(shape, x.dtype if is_whole else jnp.float32),
        scratch_types=[mma.ring(tuning.stages, _stage_bytes(layout))],
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        approx_math=False,
        kernel_name=name,
    )(*arrays)
    # Written out, the additions join whatever XLA does next.
    y = functools.reduce(jnp.add, sums.astype(jnp.float32)) * headroom
    for factor in factors:
        y *= factor if experts is None else factor.take(experts, 0, mode="clip")
    return y

"""Products with packed weights on Hopper GPUs, for `linear` and `experts` alike.

A wgmma takes only its left operand from registers, which is where codes are widened. So the product is transposed:
a panel of 64 of the weight's outputs, times up to 64 rows of x in shared memory. A cluster has a tile of panels, and
each of its blocks a share of the inputs. Then the blocks exchange their sums, and one warp finishes each row.

A step takes 128 bytes of each output's codes. Four threads share an output, and each widens a quarter of those bytes.
A wgmma expects their pairs to alternate, so x is put in that order on its way to shared memory.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from kernels_pallas import chip, gpu_prefetch
from kernels_pallas import gpu_lanes as lanes
from kernels_pallas import gpu_widening as widening
from kernels_pallas.gpu_lanes import SPAN, TILE_ROWS, WARP, WARPGROUP, Ref, RowExchange, load_strip
from kernels_pallas.gpu_widening import Pair, Word
from kernels_pallas.quantised import CODE_BITS, Quantised

PANEL = 64  # outputs of one wgmma
_STEP_BYTES = 128

# `epilogue(row, columns, extras, *outputs)` loads what it needs, and returns the function that takes the row's strips.
Epilogue = Callable[..., Callable[[list[Array]], None]]


@dataclass(frozen=True)
class Tuning:
    width: int  # outputs of a tile
    splits: int  # blocks that share a tile: the size of a cluster
    stages: int  # steps in shared memory or on their way there


class Routing(NamedTuple):
    """For a stack of experts, the tiles of rows."""

    owners: Int[Array, "jobs"]  # each tile's expert, or -1
    sources: Int[Array, "jobs rows"]  # the row of x that each of its rows takes


def _depth(weight: Quantised) -> int:
    """The inputs of a step."""
    return _STEP_BYTES * 8 // CODE_BITS[weight.code]


def unsupported(weight: Quantised, dtype: np.dtype) -> str | None:
    quarter = _depth(weight) // 4
    if dtype != jnp.bfloat16:
        return f"the activations must be bfloat16, not {dtype.name}"
    if weight.inputs % 32 or weight.outputs % PANEL:
        return f"a matrix needs a multiple of 32 inputs and of 64 outputs, not {weight.inputs} and {weight.outputs}"
    if weight.group not in (16, 32, weight.inputs) and weight.group % quarter:
        return f"a group must be 16, 32 or a multiple of {quarter} inputs, not {weight.group}"
    return None


def tuning_for(weight: Quantised, *, rows: int, jobs: int, widths: Sequence[int]) -> Tuning:
    """Widening needs several warps on each scheduler, and so several blocks on each multiprocessor.

    Few rows get narrow tiles. Many get wide ones and fewer splits, as every block prepares and exchanges them all.
    """
    few = rows <= 16
    fitting = [width for width in widths if width <= 128 and weight.outputs % width == 0]
    width = min(fitting) if few and weight.outputs * jobs < 128 * chip.multiprocessors() else max(fitting)
    panels = weight.outputs // PANEL * jobs
    steps = pl.cdiv(weight.inputs, _depth(weight))
    if few:
        splits = [
            n for n in (2, 4, 8) if panels * n <= 6 * chip.multiprocessors() and 2 * n <= steps and n * width <= 512
        ]
    else:
        splits = [n for n in (2, 4, 8) if panels * n <= 4 * chip.multiprocessors() and 4 * n <= steps]
    return Tuning(width, splits=max(splits, default=1), stages=2)


def _padded(rows: int) -> int:
    return pl.cdiv(rows, 8) * 8


class _Operands(NamedTuple):
    x: Any
    gain: Any  # this and those after `codes` may be None
    codes: Any  # [all experts' outputs, bytes or words]
    scales: Any  # of groups
    zeros: Any
    factors: Any  # a list of scales, each with one for every output
    bias: Any
    routing: Any
    ahead: Any


class _Codes:
    """A block's panels of the weight, and the ring of buffers that they pass through."""

    def __init__(self, weight: Quantised, refs: _Operands, first: Array, panels: list[int], *, ring: Ref, arrived: Ref):
        """The panels start so many outputs after `first`."""
        self.weight = weight  # only for its sizes
        self.refs = refs
        self.first = first
        self.panels = panels
        self.ring = ring
        self.arrived = arrived
        self.depth = _depth(weight)
        warp, lane = lanes.warp_and_lane()
        self.output = warp * 16 + (lane >> 2)  # of a panel. The thread also has the eighth after it.
        self.quarter = lane & 3
        self.groups_held = 1 if weight.group == weight.inputs else pl.cdiv(self.depth // 4, weight.group)

    def fetch(self, step: Array, stage: Array) -> None:
        size = self.ring.shape[-1]
        for index, panel in enumerate(self.panels):  # TMA fills what lies past the last input with zeros
            source = self.refs.codes.at[pl.ds(self.first + panel, PANEL), pl.ds(step * size, size)]
            plgpu.copy_gmem_to_smem(source, self.ring.at[stage, index], self.arrived.at[stage])

    def load_groups(self, step: Array) -> list[tuple[tuple[Word | None, Word | None], ...]]:
        """The bits of the scales and zero points of this thread's outputs, for each group within its quarter."""
        groups = self.weight.scales.shape[-1]
        first = lax.div(step * self.depth + self.quarter * (self.depth // 4), self.weight.group)
        offsets = [(panel + down) * groups for panel in self.panels for down in (0, 8)]

        def load(group: Array) -> Any:
            start = (self.first + self.output) * groups + jnp.minimum(group, groups - 1)
            refs = (self.refs.scales, self.refs.zeros)
            scales, zeros = ([None] * len(offsets) if r is None else lanes.load_bits(r, start, offsets) for r in refs)
            return zip(scales, zeros, strict=True)

        return list(zip(*(load(first + i) for i in range(self.groups_held)), strict=True))

    def multiply(self, sums: Sequence[Ref], x: Sequence[Ref], *, stage: Array, groups: Any) -> None:
        """Adds a step's products to each panel's sums. `x` has the step's spans."""
        ring = lanes.shared_address(self.ring, lanes.SWIZZLED) + stage * (len(sums) * PANEL * _STEP_BYTES)
        chunks = [ring + lanes.swizzled(self.output, 2 * self.quarter + i) for i in range(2)]
        for panel, out in enumerate(sums):
            halves: list[list[Pair]] = [[], []]
            for half, pairs in enumerate(halves):
                offset = (panel * PANEL + 8 * half) * _STEP_BYTES
                words = [word for at in chunks for word in lanes.load_shared(at + offset, 4)]
                constants = [widening.constants(self.weight, *group) for group in groups[2 * panel + half]]
                for index, word in enumerate(words):
                    pairs += widening.widen(self.weight.code, word, **constants[index * self.groups_held // 8])
            for index, span in enumerate(x):
                tile = lanes.tile_of_pairs(*(pairs[8 * index : 8 * index + 8] for pairs in halves))
                plgpu.wgmma(out, tile, span.transpose((1, 0)))
            plgpu.wgmma_wait(0)  # or the next panel would need registers of its own


class _Rows:
    """A block's rows of x, which pass through shared memory a window of steps at a time.

    Of each of its rows, a thread has one pair from each quarter of a step: 16 bytes.
    """

    def __init__(self, weight: Quantised, refs: _Operands, tile: Ref, *, rows: int, source: Callable[[Array], Array]):
        self.weight = weight
        self.refs = refs
        self.tile = tile
        self.depth = _depth(weight)
        self.window = tile.shape[0] * SPAN // self.depth
        self.threads = tile.shape[0] * SPAN // 8  # that share a row
        thread = lanes.thread_index()
        self.chunk = thread & (self.threads - 1)
        self.slots = [lax.div(thread, self.threads) + first for first in range(0, rows, WARPGROUP // self.threads)]
        self.starts = [source(jnp.minimum(slot, rows - 1)) * refs.x.shape[1] for slot in self.slots]

    def load(self, step: Array, end: Array) -> tuple[list[list[Pair]], list[Pair] | None]:
        """The pairs of each row and of the gain, for the window from `step` on. From the step `end` on they are 0."""
        step += lax.div(self.chunk, self.depth // 8)
        first = step * self.depth + 2 * lax.rem(self.chunk, self.depth // 8)
        room = jnp.minimum(end * self.depth, self.refs.x.shape[1]) - first

        def pairs(ref: Ref, start: Array | int) -> list[Pair]:
            return lanes.load_pairs(ref, start + first, stride=self.depth // 4, count=4, room=room)

        gains = None if self.refs.gain is None else pairs(self.refs.gain, 0)
        return [pairs(self.refs.x, start) for start in self.starts], gains

    def store(self, rows: list[list[Pair]], gains: list[Pair] | None) -> None:
        span_bytes = self.tile.shape[1] * 2 * SPAN
        span = lanes.shared_address(self.tile, lanes.WGMMA_OPERAND) + (self.chunk >> 3) * span_bytes
        factors = gains
        if self.refs.scales is None and widening.lift(self.weight) != 1:
            lift = widening.twice(jnp.float32(widening.lift(self.weight)))
            factors = [lift] * 4 if gains is None else [widening.multiply(gain, lift) for gain in gains]
        for slot, pairs in zip(self.slots, rows, strict=True):
            if factors is not None:
                pairs = list(map(widening.multiply, pairs, factors))
            if self.weight.fp8_activations:
                pairs = list(map(widening.round_to_fp8, pairs))
            lanes.store_shared(span + lanes.swizzled(slot, self.chunk & 7), pairs)
        plgpu.commit_smem()

    def spans(self, step: Array | int) -> list[Ref]:
        """Of a step of the window."""
        count = self.depth // SPAN
        return [self.tile.at[step * count + index] for index in range(count)]


def _multiply(codes: _Codes, x: _Rows, *, begin: Array, end: Array) -> tuple[list[Array], list[Array]]:
    """These steps' part of each panel's [64, rows] sums, and this thread's part of its rows' sums of squares."""
    stages = codes.ring.shape[0]

    def step(sums: Sequence[Ref], index: Array, groups: Any) -> Any:
        stage = lax.rem(index - begin, stages)
        following = codes.load_groups(index + 1)  # they arrive during this step
        plgpu.barrier_wait(codes.arrived.at[stage])
        codes.multiply(sums, x.spans(lax.rem(index - begin, x.window)), stage=stage, groups=groups)
        lanes.sync_block()  # every warp has finished with the buffers
        pl.when(index + stages < end)(lambda: codes.fetch(index + stages, stage))
        return following

    def window(sums: Sequence[Ref], number: Array, carried: Any) -> Any:
        (rows, gains), groups, squares = carried
        first = begin + number * x.window
        x.store(rows, gains)
        if gains is not None:
            squares = [functools.reduce(widening.add_squares, *row) for row in zip(rows, squares, strict=True)]
        following = x.load(first + x.window, end)
        if x.window == 1:
            return following, step(sums, first, groups), squares
        groups = lax.fori_loop(first, jnp.minimum(first + x.window, end), functools.partial(step, sums), groups)
        return following, groups, squares

    def run(*sums: Ref) -> tuple[list[Array], list[Array]]:
        first = x.load(begin, end), codes.load_groups(begin), [jnp.float32(0)] * len(x.slots)
        pl.loop(begin, jnp.minimum(begin + stages, end))(lambda index: codes.fetch(index, index - begin))
        *_, squares = lax.fori_loop(0, lanes.ceil_div(end - begin, x.window), functools.partial(window, sums), first)
        return [out[...] for out in sums], squares

    return pl.run_scoped(run, *(plgpu.ACC((PANEL, x.tile.shape[1]), jnp.float32) for _ in codes.panels))


def product(
    x: Float[Array, "T inputs"],
    weight: Quantised,
    *,
    name: str,
    gain: Float[Array, "inputs"] | None = None,
    eps: float = 0.0,
    bias: Float[Array, "*E outputs"] | None,
    routing: Routing | None = None,
    ahead: gpu_prefetch.Pieces | None = None,
    strips: int,
    widths: Sequence[int],
    epilogue: Epilogue,
    extras: Any,
    out_type: tuple[jax.ShapeDtypeStruct, ...],
) -> tuple[Array, ...]:
    """Runs the product, and has a warp finish each row of each tile.

    The outputs are cut into equal parts, one for each of the `strips` of a tile, which together are one of `widths`
    wide. With `routing`, the rows that `epilogue` is given count through its tiles.
    """
    if routing is None:
        total_rows = len(x)
        jobs = pl.cdiv(total_rows, TILE_ROWS)
        rows = pl.cdiv(total_rows, jobs)
    else:
        jobs, rows = routing.sources.shape
        total_rows = jobs * rows
    if max(x.size, weight.scales.size) >= 2**31:
        raise ValueError(f"{x.size} activations or {weight.scales.size} scales are too many for 32-bit offsets")
    tuning = tuning_for(weight, rows=rows, jobs=jobs, widths=widths)
    width = tuning.width // strips
    steps = pl.cdiv(weight.inputs, _depth(weight))
    window = 8 * WARPGROUP if rows <= 8 else _depth(weight)  # the inputs of x in shared memory
    shares_memory = rows > 16  # between the inbox and the other buffers, which costs a barrier

    by_output = widening.scales_whole_outputs(weight)
    factors = [weight.scales if by_output else None, weight.overall]
    operands = _Operands(
        x=x,
        gain=None if gain is None else gain.astype(x.dtype),
        codes=weight.codes.reshape(-1, weight.codes.shape[-1]),
        scales=None if by_output else weight.scales,
        zeros=weight.zeros,
        factors=[factor[..., 0].reshape(-1) for factor in factors if factor is not None],
        bias=None if bias is None else bias.reshape(-1),
        routing=routing,
        ahead=ahead,
    )
    arrays, structure = jax.tree.flatten((operands, extras))

    def kernel(*args: Ref) -> None:
        refs, extra_refs = jax.tree.unflatten(structure, args[: len(arrays)])
        if routing is None:
            block(refs, extra_refs, 0, *args[len(arrays) :])
        else:
            owner = refs.routing.owners[lax.axis_index("job")]
            pl.when(owner >= 0)(lambda: block(refs, extra_refs, owner, *args[len(arrays) :]))

    def block(refs: _Operands, extra_refs: Any, owner: Array | int, *rest: Ref) -> None:
        *outputs, ((ring, tile), inbox), arrived = rest
        job = lax.axis_index("job")
        split = lax.axis_index("split")
        column = pl.multiple_of(lax.axis_index("tile") * width, PANEL)
        starts = [owner * weight.outputs + strip * weight.outputs // strips + column for strip in range(strips)]
        starts = [pl.multiple_of(start, PANEL) for start in starts]
        live_rows = jnp.minimum(total_rows - job * rows, rows)

        def row_of(slot: Array) -> Array:
            return job * rows + jnp.minimum(slot, live_rows - 1)

        def source(slot: Array) -> Array:
            return row_of(slot) if routing is None else refs.routing.sources[job, slot]

        def finisher(slot: Array) -> Callable[[list[Array]], None]:
            return epilogue(row_of(slot), pl.ds(column, width), extra_refs, *outputs)

        def load_strips(ref: Ref) -> list[Array]:
            return [load_strip(ref.at[pl.ds(start, width)]) for start in starts]

        # What the first turn needs is loaded before the product, and arrives meanwhile.
        exchange = RowExchange(inbox, split)
        finish_first = finisher(exchange.owned_row(0))
        scales = [load_strips(ref) for ref in refs.factors]
        biases = [0] * strips if bias is None else load_strips(refs.bias)

        panels = [strip * weight.outputs // strips + i for strip in range(strips) for i in range(0, width, PANEL)]
        codes = _Codes(weight, refs, starts[0], panels, ring=ring, arrived=arrived)
        own_rows = _Rows(weight, refs, tile, rows=rows, source=source)
        begin, end = (lax.div(steps * (split + i), tuning.splits) for i in range(2))
        sums, squares = _multiply(codes, own_rows, begin=begin, end=end)
        if ahead is not None:
            gpu_prefetch.start(refs.ahead, tiles=weight.outputs // tuning.width, splits=tuning.splits)
        if shares_memory:
            exchange.sync()  # every block has finished with its buffers
        if gain is not None:
            warp, lane = lax.div(own_rows.chunk, WARP), lax.rem(own_rows.chunk, WARP)  # among those that share a row
            for slot, part in zip(own_rows.slots, squares, strict=True):
                total = lanes.warp_reduce(part, "add", lanes=own_rows.threads)
                exchange.send_note(slot, warp, total, live=(slot < live_rows) & (lane == 0))
        exchange.send_transposed(sums, live_rows)

        def combine(turn: Array | int, finish: Callable[[list[Array]], None]) -> None:
            received = exchange.parts(turn, notes=pl.cdiv(own_rows.threads, WARP))
            total, squares = (functools.reduce(jnp.add, parts) for parts in received)
            total *= widening.headroom(weight)
            if gain is not None:
                total *= lax.rsqrt(squares * (1 / weight.inputs) + eps)
            ys = [total[i * width : (i + 1) * width] for i in range(strips)]
            for factor in scales:
                ys = list(map(jnp.multiply, ys, factor))
            finish(list(map(jnp.add, ys, biases)))

        def later_turn(turn: Array) -> None:
            slot = exchange.owned_row(turn)
            pl.when(slot < live_rows)(lambda: combine(turn, finisher(slot)))

        pl.when(exchange.owned_row(0) < live_rows)(lambda: combine(0, finish_first))
        if exchange.turns > 1:
            pl.loop(1, exchange.turns)(later_turn)

    ring_shape = (tuning.stages, tuning.width // PANEL, PANEL, _STEP_BYTES // weight.codes.dtype.itemsize)
    streamed = [
        plgpu.SMEM(ring_shape, weight.codes.dtype, transforms=lanes.SWIZZLED),
        plgpu.SMEM((window // SPAN, _padded(rows), SPAN), x.dtype, transforms=lanes.WGMMA_OPERAND),
    ]
    inbox = plgpu.SMEM(RowExchange.inbox_shape(rows, tuning.width, tuning.splits), jnp.float32)
    return lanes.kernel(
        kernel,
        out_type=out_type,
        scratch_types=[
            plgpu.RefUnion(streamed, inbox) if shares_memory else (streamed, inbox),
            plgpu.Barrier(num_arrivals=tuning.width // PANEL, num_barriers=tuning.stages),
        ],
        grid=(weight.outputs // tuning.width, jobs),  # the jobs of a tile run together, and share its codes in L2
        grid_names=("tile", "job"),
        cluster=(tuning.splits,),
        cluster_names=("split",),
        approx_math=True,
        kernel_name=f"{name}_{weight.code}",
    )(*arrays)

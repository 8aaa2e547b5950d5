"""The grouped products for many tokens on Hopper GPUs, in Mosaic GPU.

A job is a tile of one expert's choices, with some columns of that expert. A tile is large enough that most experts are
read once. A block stays on its multiprocessor and takes one job after another. One warpgroup fetches, and gathers the
rows on their way to shared memory. The others multiply 64 rows each, and store them in the order of the choices.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from kernels_pallas import chip
from kernels_pallas import gpu_lanes as lanes
from kernels_pallas.experts.gpu_columns import Columns
from kernels_pallas.experts.gpu_lists import Lists, list_choices
from kernels_pallas.gpu_lanes import SPAN, TILE_ROWS, WARPGROUP, Ref

_MULTIPLIERS = 3  # warpgroups
_ROWS = _MULTIPLIERS * TILE_ROWS
_COLUMNS = 256  # of the weight in one job, at most
_STAGES = 4  # steps in shared memory or on their way there
# Each thread starts with 128 registers, and the multipliers get those that the fetcher gives up. More would never come.
_FETCHER_REGISTERS = 32
_MULTIPLIER_REGISTERS = 128 + (128 - _FETCHER_REGISTERS) // _MULTIPLIERS
_QUEUE = 2 * _STAGES  # claims kept. The fetcher is at most a turn ahead for each stage
_BARRIER = 8  # a hardware barrier that Mosaic does not use
_ROWS_A_PASS = WARPGROUP // 8  # of the gather, in which a thread copies 16 of a row's 128 bytes


class _Ring(NamedTuple):
    x: tuple[Ref, Ref]  # [stages, multipliers, 64, SPAN]: the view that copies land in, and the one that wgmma reads
    weight: Ref  # [stages, panels, SPAN, width]
    filled: Ref
    emptied: Ref


class _Job(NamedTuple):
    owner: Int[Array, ""]
    split: Int[Array, ""]  # of the owner's columns
    first: Int[Array, ""]  # where its choices begin in the lists
    size: Int[Array, ""]


class _Jobs:
    """Those of this block. Tiles differ in size, so after its first it takes whichever job no block has yet."""

    def __init__(self, lists: Lists, columns: Columns, *, taken: Ref, queue: Ref, blocks: int):
        self.columns = columns
        self.steps = columns.inputs // SPAN  # of each job
        self._lists = lists
        self._taken = taken
        self._queue = queue
        self._blocks = blocks

    def each(self, work: Callable[[_Job, Array], None]) -> Int[Array, ""]:
        """Calls `work(job, turn)` until there are no more, and returns the number of turns."""
        lists = self._lists
        splits = self.columns.splits
        total = lists.used[0] * splits

        def take(state: tuple[Array, Array]) -> tuple[Array, Array]:
            number, turn = state
            tile = lax.div(number, splits)
            split = lax.rem(number, splits)
            work(_Job(owner=lists.owners[tile], split=split, first=lists.firsts[tile], size=lists.sizes[tile]), turn)
            return self._queue[lax.rem(turn, _QUEUE)], turn + 1

        _, turns = lax.while_loop(lambda state: state[0] < total, take, (lax.axis_index("block"), jnp.int32(0)))
        return turns

    def claim_next(self, turn: Array) -> None:
        """By the fetching warpgroup, before it hands over this turn's last step. The others then see the claim."""

        @pl.when(lanes.thread_index() == _MULTIPLIERS * WARPGROUP)
        def _claim() -> None:
            (before,) = lanes.ptx("atom.global.add.s32 $0, [$1], 1;", self._taken, results=[jnp.int32], writes=True)
            self._queue[lax.rem(turn, _QUEUE)] = self._blocks + before

        lanes.sync_threads(_BARRIER, WARPGROUP)

    def choice(self, job: _Job, row: Array) -> Int[Array, ""]:
        """The number of the choice that a row serves. Rows past the job's size repeat its last."""
        return self._lists.numbers[job.first + jnp.minimum(row, job.size - 1)]


class _Gather:
    """This thread's part of a job's rows of x. Zeros fill up the last 64, as they draw less power in a wgmma."""

    def __init__(self, x: Ref, landing: Ref, *, source_of: Callable[[Array], Array], size: Array):
        thread = lanes.thread_index() & (WARPGROUP - 1)
        chunk = thread & 7
        self.x = x
        self.size = size
        self.top = thread >> 3
        self.offsets = [source_of(self.top + row) * x.shape[1] + 8 * chunk for row in range(0, _ROWS, _ROWS_A_PASS)]
        self.address = lanes.shared_address(landing, lanes.SWIZZLED) + lanes.swizzled(self.top, chunk)

    def start(self, step: Array, stage: Array) -> None:
        row_bytes = 2 * SPAN
        # $3 is the job's rows from this thread's first on, and $4 all its rows. A copy of no bytes writes zeros.
        text = ".reg .b64 column, at; .reg .b32 bytes; .reg .pred row_used, group_used; mad.wide.s32 column, $1, 2, $0;"
        for index, row in enumerate(range(0, _ROWS, _ROWS_A_PASS)):
            text += f"setp.gt.s32 row_used, $3, {row}; selp.b32 bytes, 16, 0, row_used;"
            text += f"setp.gt.s32 group_used, $4, {row // TILE_ROWS * TILE_ROWS};"
            text += f"mad.wide.s32 at, ${5 + index}, 2, column;"
            text += f"@group_used cp.async.cg.shared.global [$2 + {row * row_bytes}], [at], 16, bytes;"
        text += "cp.async.commit_group;"
        address = self.address + stage * (_ROWS * row_bytes)
        lanes.ptx(text, self.x, step * SPAN, address, self.size - self.top, self.size, *self.offsets)


def _fetch(x: Ref, weight: Ref, ring: _Ring, jobs: _Jobs, *, choices_a_row: int) -> None:
    plgpu.set_max_registers(_FETCHER_REGISTERS, action="decrease")
    landing, _ = ring.x

    def hand_over(index: Array, *, in_flight: int) -> None:
        """Waits for the rows of a step, which wgmma may then read. The weight's copies report by themselves."""
        lanes.ptx(f"cp.async.wait_group {in_flight}; fence.proxy.async.shared::cta;")
        plgpu.barrier_arrive(ring.filled.at[lax.rem(index, _STAGES)])

    def fetch_job(job: _Job, turn: Array) -> None:
        def source_of(row: Array) -> Array:
            return lax.div(jobs.choice(job, row), choices_a_row)

        gather = _Gather(x, landing, source_of=source_of, size=job.size)

        @pl.loop(0, jobs.steps)
        def _step(step: Array) -> None:
            index = turn * jobs.steps + step
            stage = lax.rem(index, _STAGES)
            pl.when(index >= _STAGES)(lambda: plgpu.barrier_wait(ring.emptied.at[stage]))
            inputs = pl.ds(pl.multiple_of(step * SPAN, SPAN), SPAN)
            for panel, column in enumerate(jobs.columns.starts(job.split)):
                strip = weight.at[job.owner, inputs, pl.ds(column, jobs.columns.width)]
                plgpu.copy_gmem_to_smem(strip, ring.weight.at[stage, panel], ring.filled.at[stage])
            gather.start(step, stage)
            pl.when(index > 0)(lambda: hand_over(index - 1, in_flight=1))

        jobs.claim_next(turn)

    turns = jobs.each(fetch_job)
    pl.when(turns > 0)(lambda: hand_over(turns * jobs.steps - 1, in_flight=0))


def _each_step(ring: _Ring, first: Array, steps: int, use: Callable[[Array], None]) -> None:
    """Has `use` take each stage between its filling and its release."""

    @pl.loop(first, first + steps)
    def _step(index: Array) -> None:
        stage = lax.rem(index, _STAGES)
        plgpu.barrier_wait(ring.filled.at[stage])
        use(stage)
        plgpu.barrier_arrive(ring.emptied.at[stage])


def _sums(ring: _Ring, first: Array, steps: int) -> list[Float[Array, "64 width"]]:
    """This warpgroup's rows of one job, for each panel."""
    _, x = ring.x
    _, panels, _, width = ring.weight.shape
    # ptxas refuses a wgmma of 256 columns in a block of four warpgroups, whatever their share of the registers.
    pieces = 2 if width == _COLUMNS else 1
    strips = [pl.ds(piece * width // pieces, width // pieces) for piece in range(pieces)]

    def run(sums: list[list[Ref]]) -> list[Array]:
        def multiply(stage: Array) -> None:
            rows = x.at[stage, lax.axis_index("warpgroup")]
            for panel in range(panels):
                for into, strip in zip(sums[panel], strips, strict=True):
                    plgpu.wgmma(into, rows, ring.weight.at[stage, panel, :, strip])
            plgpu.wgmma_wait(0)

        _each_step(ring, first, steps, multiply)
        return [jnp.concatenate([into[...] for into in of_panel], axis=1) for of_panel in sums]

    return pl.run_scoped(run, [[plgpu.ACC((TILE_ROWS, width // pieces), jnp.float32)] * pieces] * panels)


def _multiply(
    out: Ref, ring: _Ring, jobs: _Jobs, *, bias: Sequence[Ref], activate: Callable[..., Array] | None
) -> None:
    plgpu.set_max_registers(_MULTIPLIER_REGISTERS, action="increase")
    columns = jobs.columns
    top = lax.axis_index("warpgroup") * TILE_ROWS

    def multiply_job(job: _Job, turn: Array) -> None:
        first = turn * jobs.steps

        def work() -> None:
            rows = [top + row for row in lanes.own_rows()]
            offsets = [jobs.choice(job, row) * columns.total + job.split * columns.width for row in rows]
            sums = _sums(ring, first, jobs.steps)
            y = columns.finish(sums, bias=bias, owner=job.owner, split=job.split, activate=activate)
            lanes.store_rows(out, offsets, y.astype(out.dtype), live=[row < job.size for row in rows])

        def keep_pace() -> None:
            _each_step(ring, first, jobs.steps, lambda _: None)

        lax.cond(top < job.size, work, keep_pace)

    jobs.each(multiply_job)


def _product(
    x: Float[Array, "rows inputs"],
    weight: Float[Array, "E inputs columns"],
    *,
    bias: Float[Array, "E columns"] | None,
    lists: Lists,
    zero: Int[Array, "1"],
    choices: int,
    activate: Callable[..., Array] | None,
    panels: int = 1,
) -> Float[Array, "choices width"]:
    """x has a row for each token, or for each choice. Only the rows of choices that some tile has are written."""
    columns = Columns.of(weight, panels=panels, most=_COLUMNS, rows=choices)
    blocks = min(chip.multiprocessors(), len(lists.owners) * columns.splits)
    arrays, structure = jax.tree.flatten((x, weight, lists, [] if bias is None else [bias]))
    taken = jax.new_ref(zero)

    def kernel(*args: Ref) -> None:
        *inputs, out, ring, queue = args
        x, weight, lists, bias = jax.tree.unflatten(structure, inputs)
        jobs = _Jobs(lists, columns, taken=taken, queue=queue, blocks=blocks)
        lax.cond(
            lax.axis_index("warpgroup") == _MULTIPLIERS,
            lambda: _fetch(x, weight, ring, jobs, choices_a_row=choices // x.shape[0]),
            lambda: _multiply(out, ring, jobs, bias=bias, activate=activate),
        )

    ring = _Ring(
        x=lanes.operand_buffer((_STAGES, _MULTIPLIERS, TILE_ROWS, SPAN), x.dtype),
        weight=plgpu.SMEM((_STAGES, panels, SPAN, columns.width), x.dtype, transforms=lanes.WGMMA_OPERAND),
        filled=plgpu.Barrier(num_arrivals=panels + 1, num_barriers=_STAGES),
        emptied=plgpu.Barrier(num_arrivals=_MULTIPLIERS, num_barriers=_STAGES),
    )
    return lanes.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((choices, columns.total), x.dtype),
        scratch_types=[ring, plgpu.SMEM((_QUEUE,), jnp.int32)],
        grid=(blocks,),
        grid_names=("block",),
        num_threads=_MULTIPLIERS + 1,
        thread_name="warpgroup",
        approx_math=True,
        kernel_name="experts_up" if activate else "experts_down",
    )(*arrays)


def through_experts(
    x: Float[Array, "T hidden"],
    choices: Int[Array, "T K"],
    weights: Sequence[Float[Array, "E inputs outputs"]],
    biases: Sequence[Float[Array, "E outputs"]] | None,
    activate: Callable[..., Array],
) -> Float[Array, "TK hidden"]:
    # As one call, since `vmap` and `grad` would fail at the counters, which are written in place.
    @jax.custom_batching.sequential_vmap
    def run(x: Array, choices: Array, weights: Sequence[Array], biases: Sequence[Array] | None) -> Array:
        up, down = weights
        up_bias, down_bias = biases or (None, None)
        lists, (up_zero, down_zero) = list_choices(choices, experts=len(up), rows=_ROWS, counters=2)
        product = functools.partial(_product, lists=lists, choices=choices.size)
        inner = product(x, up, bias=up_bias, zero=up_zero, activate=activate, panels=up.shape[2] // down.shape[1])
        return product(inner, down, bias=down_bias, zero=down_zero, activate=None)

    return run(x, choices, weights, biases)

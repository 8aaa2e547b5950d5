"""Products of few rows on Hopper GPUs, in Mosaic GPU. They take as long as it takes to read the weight.

A cluster has a tile of columns, and each of its blocks a share of the inputs. A block streams its weights past
the rows of x. Then the blocks exchange their sums, and one warp finishes each row of the tile.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from kernels_pallas import chip, gpu_packed, gpu_prefetch
from kernels_pallas import gpu_lanes as lanes
from kernels_pallas.gpu_lanes import SPAN, TILE_ROWS, Ref, RowExchange, load_strip
from kernels_pallas.gpu_stream import Stage, Stream, Streamed
from kernels_pallas.linear.gpu_low_rank import expanding, shrink
from kernels_pallas.linear.low_rank import LowRank
from kernels_pallas.linear.reference import Activation
from kernels_pallas.quantised import Matrix, Quantised, sides

HEAD_DIM = 128  # the head size that `project_qkv` takes: one tile
_SHARED_BYTES = 220 * 1024  # for the large buffers, of the 227 KiB that a block may have
_MOST_PACKED_ROWS = 512  # beyond which it pays to widen a weight once, rather than for every 64 rows
_MOST_FP8_ROWS = 32  # beyond which the FP8 tensor cores are faster, if the weight allows them
# Of the next weight, to prefetch. More gained nothing, and delays the loads that follow.
_AHEAD_BYTES = 3 << 20
_AHEAD_OF_ATTENTION_BYTES = 8 << 20


@dataclass(frozen=True)
class Tuning:
    width: int  # columns of a tile
    depth: int  # inputs taken in a step
    splits: int  # blocks that share a tile: the size of a cluster
    stages: int  # steps in shared memory or on their way there


def tuning_for(rows: int, inputs: int, columns: int, widths: Sequence[int]) -> Tuning:
    """Gives as many multiprocessors as it can one block each, since those with two would finish last.

    Only the number of stages depends on `rows`, so a row's result is the same whatever rows come with it.
    """
    fitting = [
        (columns // width * splits, -splits, width)
        for width in widths
        for splits in (1, 2, 4, 8)
        if columns % width == 0
        and inputs % (splits * SPAN) == 0
        and columns // width * splits <= chip.multiprocessors()
    ]
    # A weight too wide for that runs in waves of small blocks, which even out.
    _, minus_splits, width = max(fitting, default=(0, -1, 128))
    splits = -minus_splits
    depth = 2 * SPAN if width == SPAN and inputs % (splits * 2 * SPAN) == 0 else SPAN
    stage_bytes = Stage(rows=rows, depth=depth, panels=1, width=width).bytes
    free_bytes = _SHARED_BYTES - 4 * math.prod(RowExchange.inbox_shape(rows, width, splits))
    return Tuning(width, depth, splits, stages=min(4 if width <= 128 else 3, free_bytes // stage_bytes))


def suits(x: Float[Array, "T inputs"], weight: Matrix) -> bool:
    if isinstance(weight, Quantised):
        most = _MOST_FP8_ROWS if weight.fp8_activations else _MOST_PACKED_ROWS
        return 0 < len(x) <= most and not gpu_packed.unsupported(weight, x.dtype)
    # The gain is applied before the division by the norm, which could overflow float16.
    inputs, columns = weight.shape
    return x.dtype == jnp.bfloat16 and 0 < len(x) <= TILE_ROWS and inputs % SPAN == 0 and columns % 128 == 0


class Operands(NamedTuple):
    x: Any
    weight: Any
    gain: Any  # or None
    bias: Any  # or None


def product(
    operands: Operands,
    *,
    name: str,
    eps: float,
    panels: int,
    ahead: gpu_prefetch.Pieces | None,
    widths: Sequence[int],
    epilogue: Callable[..., Callable[[list[Array]], None]],
    extras: Any,
    out_type: tuple[jax.ShapeDtypeStruct, ...],
    low_rank: LowRank | None,
) -> tuple[Array, ...]:
    """Runs the product, and has a warp finish each row of each tile.

    The weight's columns are cut into equal `panels`, and a tile, one of `widths` wide, has a strip of each.
    `epilogue(row, columns, extras, *outputs)` is called before the product, so that what it loads arrives
    meanwhile. It returns the function that takes the row's strips.
    """
    x, weight, gain, bias = operands
    if low_rank is not None:
        shrunk = shrink(x, low_rank, gain=gain, eps=eps)
        epilogue, extras = expanding(epilogue, extras, shrunk, panels=panels)
    if isinstance(weight, Quantised):
        return gpu_packed.product(
            x,
            weight,
            name=name,
            gain=gain,
            eps=eps,
            bias=bias,
            ahead=ahead if len(x) <= TILE_ROWS else None,
            strips=panels,
            widths=widths,
            epilogue=epilogue,
            extras=extras,
            out_type=out_type,
        )
    rows, inputs = x.shape
    columns = weight.shape[1]
    tuning = tuning_for(rows, inputs, columns, widths)
    width = tuning.width // panels
    stage = Stage(rows=rows, depth=tuning.depth, panels=panels, width=width)
    streamed = Streamed(x.reshape(rows, -1, tuning.depth), weight, None if gain is None else gain.astype(x.dtype))
    arrays, structure = jax.tree.flatten((streamed, bias, extras, ahead))

    def kernel(*args: Ref) -> None:
        refs, bias_ref, extra_refs, ahead_refs = jax.tree.unflatten(structure, args[: len(arrays)])
        *outputs, ring, arrived, inbox = args[len(arrays) :]
        starts = [lax.axis_index("tile") * width + panel * columns // panels for panel in range(panels)]
        starts = [pl.multiple_of(start, width) for start in starts]
        split = lax.axis_index("split")
        stream = Stream(refs, ring, arrived, columns=starts, share=split, shares=tuning.splits)
        exchange = RowExchange(inbox, split)
        stream.start()
        owned = exchange.owned_rows()
        place = pl.ds(starts[0], width)
        finishers = [epilogue(jnp.minimum(row, rows - 1), place, extra_refs, *outputs) for row in owned]
        biases = [0 if bias is None else load_strip(bias_ref.at[pl.ds(start, width)]) for start in starts]
        sums, squares = stream.multiply()
        if ahead is not None:
            gpu_prefetch.start(ahead_refs, tiles=columns // tuning.width, splits=tuning.splits)
        exchange.send(sums, squares, rows)

        def combine(turn: int) -> None:
            total, squares = (functools.reduce(jnp.add, parts) for parts in exchange.parts(turn))
            if gain is not None:
                total *= lax.rsqrt(squares * (1 / inputs) + eps)
            finishers[turn]([total[i * width : (i + 1) * width] + biases[i] for i in range(panels)])

        for turn, row in enumerate(owned):
            pl.when(row < rows)(functools.partial(combine, turn))

    return lanes.kernel(
        kernel,
        out_type=out_type,
        scratch_types=[
            *stage.scratch(tuning.stages, x.dtype, has_gain=gain is not None),
            plgpu.SMEM(RowExchange.inbox_shape(rows, tuning.width, tuning.splits), jnp.float32),
        ],
        grid=(columns // tuning.width,),
        grid_names=("tile",),
        cluster=(tuning.splits,),
        cluster_names=("split",),
        approx_math=True,
        kernel_name=name,
    )(*arrays)


def linear(
    x: Float[Array, "T inputs"],
    weight: Matrix,
    *,
    gain: Float[Array, "inputs"] | None,
    bias: Float[Array, "columns"] | None,
    residual: Float[Array, "T outputs"] | None,
    eps: float,
    gate: Activation | None,
    dtype: np.dtype,
    ahead: Matrix | None,
    low_rank: LowRank | None = None,
) -> Float[Array, "T outputs"]:
    def epilogue(row: Array, columns: pl.Slice, residual: Ref, out: Ref) -> Callable[[list[Array]], None]:
        added = 0 if residual is None else load_strip(residual.at[row, columns])

        def finish(strips: list[Array]) -> None:
            y = strips[0] if gate is None else gated(gate, *strips)
            out[row, columns] = (y + added).astype(dtype)

        return finish

    panels = 2 if gate else 1
    (y,) = product(
        Operands(x, weight, gain, bias),
        name="gated_linear" if gate else "linear",
        eps=eps,
        panels=panels,
        ahead=gpu_prefetch.first_read(ahead, _AHEAD_BYTES),
        # One wgmma has at most 256 columns, and the registers hold the sums of 384.
        widths=(128, 256, 384) if gate else (64, 128, 256),
        epilogue=epilogue,
        extras=residual,
        low_rank=low_rank,
        out_type=(jax.ShapeDtypeStruct((len(x), sides(weight)[1] // panels), dtype),),
    )
    return y


def gated(activation: Activation, gates: Float[Array, "*s"], values: Float[Array, "*s"]) -> Float[Array, "*s"]:
    """Both activations are the gate times a sigmoid, as (1 + tanh(z)) / 2 is the sigmoid of 2z."""
    argument = gates
    if activation == "gelu_tanh":
        argument = gates * (1 + 0.044715 * gates * gates) * math.sqrt(8 / math.pi)
    return gates * values / (1 + jnp.exp(-argument))


def project_qkv(
    x: Float[Array, "T inputs"],
    weight: Matrix,
    rope: Float[Array, "2 T half"],
    *,
    gain: Float[Array, "inputs"] | None,
    bias: Float[Array, "columns"] | None,
    head_gains: tuple[Float[Array, "D"], Float[Array, "D"]] | None,
    heads: int,
    eps: float,
    ahead: Matrix | None,
    low_rank: LowRank | None = None,
) -> tuple[Array, ...]:
    kv_heads = (sides(weight)[1] // HEAD_DIM - heads) // 2
    counts = (heads, kv_heads, kv_heads)

    def epilogue(row: Array, columns: pl.Slice, extras: Any, *outputs: Ref) -> Callable[[list[Array]], None]:
        rope, gains = extras
        head = lax.div(columns.start, HEAD_DIM)
        cos, sin = (load_strip(rope.at[i, row]) for i in range(2))
        head_gain = jnp.where(head < heads, load_strip(gains[0]), load_strip(gains[1])) if gains else None

        def finish(strips: list[Array]) -> None:
            (y,) = strips
            if head_gain is not None:
                y *= head_gain * lax.rsqrt(jnp.square(y).sum() * (1 / HEAD_DIM) + eps)
            first, second = y[: HEAD_DIM // 2], y[HEAD_DIM // 2 :]
            turned = jnp.concatenate([first * cos - second * sin, second * cos + first * sin])
            for kind, (out, value) in enumerate(zip(outputs, (turned, turned, *strips), strict=True)):
                _store_head(out, row, head - sum(counts[:kind]), value)

        return finish

    out_type = tuple(jax.ShapeDtypeStruct((len(x), count, HEAD_DIM), x.dtype) for count in counts)
    return product(
        Operands(x, weight, gain, bias),
        name="project_qkv",
        eps=eps,
        panels=1,
        ahead=gpu_prefetch.first_read(ahead, _AHEAD_OF_ATTENTION_BYTES),
        widths=(HEAD_DIM,),
        epilogue=epilogue,
        extras=(rope, head_gains),
        low_rank=low_rank,
        out_type=out_type,
    )


def _store_head(out: Ref, row: Array, head: Array, value: Float[Array, "D"]) -> None:
    @pl.when((head >= 0) & (head < out.shape[1]))
    def _store() -> None:
        out[row, head] = value.astype(out.dtype)

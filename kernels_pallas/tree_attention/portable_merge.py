"""Joins the results of softmaxes over different keys in one launch, where XLA takes four. A thread has one column."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from kernels_pallas import gpu_lanes as lanes
from kernels_pallas.gpu_lanes import WARPGROUP, Ref

_AT_ONCE = 16  # parts whose loads are in flight together, at most


def _kernel(means: Ref, log2_totals: Ref, out: Ref, out_totals: Ref) -> None:
    _, parts, width = means.shape
    copies = log2_totals.shape[2]
    count = max(count for count in range(1, _AT_ONCE + 1) if parts % count == 0)
    row = lax.axis_index("row")
    column = lax.min(lax.axis_index("strip") * WARPGROUP + lanes.thread_index(), width - 1)

    def load(ref: Ref, first: Array, stride: int) -> list[Array]:
        words = lanes.load_bits(ref, first, range(0, count * stride, stride))
        return [lax.bitcast_convert_type(word, jnp.float32) for word in words]

    def admit(turn: Array, running: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        old_peak, total, weighted = running
        first = row * parts + turn * count
        logs = load(log2_totals, first * copies, copies)
        values = load(means, first * width + column, width)
        peak = functools.reduce(lax.max, logs, old_peak)
        fade = lax.exp2(old_peak - peak)
        weights = [lax.exp2(log - peak) for log in logs]
        total = functools.reduce(lax.add, weights, total * fade)
        return peak, total, functools.reduce(lax.add, map(lax.mul, weights, values), weighted * fade)

    nothing = (jnp.float32(-jnp.inf), jnp.float32(0), jnp.float32(0))
    peak, total, weighted = lax.fori_loop(0, parts // count, admit, nothing)
    out[row, column] = (weighted / total).astype(out.dtype)
    out_totals[row] = peak * math.log(2) + jnp.log(total)


def merge(
    means: Float[Array, "R parts D"], log2_totals: Float[Array, "R parts copies"], dtype: np.dtype
) -> tuple[Float[Array, "R D"], Float[Array, "R"]]:
    """The parts' mean, each weighted by its finite denominator, and the natural logarithm of the denominators' sum."""
    rows, _, width = means.shape
    return lanes.kernel(
        _kernel,
        out_type=(jax.ShapeDtypeStruct((rows, width), dtype), jax.ShapeDtypeStruct((rows,), jnp.float32)),
        grid=(pl.cdiv(width, WARPGROUP), rows),  # only the last axis may pass 65,535
        grid_names=("strip", "row"),
        approx_math=True,
        kernel_name="merge_attention",
    )(means, log2_totals)

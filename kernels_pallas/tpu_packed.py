"""Products with packed weights on TPUs, for `linear` and `experts` alike.

A grid step has a tile of rows and 256 outputs, whose codes it widens in VMEM, a chunk at a time.
Eight 4-bit codes share a word, and lanes cannot be interleaved cheaply. So x is cut into eight planes, each with
one input of every word, and a chunk of words makes eight products.
"""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from kernels_pallas.quantised import CODE_BITS, NIBBLE_SHIFTS, Quantised, nibble_values
from kernels_pallas.tpu_core import LANES, Ref

OUTPUTS = 256  # of a grid step: the width of an MXU from v6e on
CHUNK = 1024  # bytes or words of an output that are widened at a time
MOST_INPUTS = 32768  # all inputs of a tile's rows stay in VMEM


def num_planes(weight: Quantised) -> int:
    return len(NIBBLE_SHIFTS) if CODE_BITS[weight.code] == 4 else 1


def unsupported(weight: Quantised, dtype: np.dtype) -> str | None:
    if dtype not in (jnp.bfloat16, jnp.float32):
        return f"the activations must be bfloat16 or float32, not {dtype.name}"
    if weight.group % num_planes(weight):
        return f"a group of 4-bit codes must be a multiple of 8 inputs, not {weight.group}"
    if weight.inputs * dtype.itemsize > 2 * MOST_INPUTS:
        return f"a matrix may have {2 * MOST_INPUTS // dtype.itemsize} inputs, not {weight.inputs}"
    return None


def in_planes(x: Float[Array, "rows inputs"], weight: Quantised) -> Float[Array, "planes rows _"]:
    return jnp.moveaxis(x.reshape(len(x), -1, num_planes(weight)), 2, 0)


def split_scales(weight: Quantised) -> tuple[Quantised, Float[Array, "*stack 1 outputs"] | None]:
    """The weight as `multiply` takes it, and the factors of its sums.

    A scale that serves a whole output is such a factor. In the kernel it would fill a register's row by itself.
    """
    scales: Any = weight.scales
    factors = weight.overall
    if scales.shape[-1] == 1:
        factors = scales.astype(jnp.float32) * (1 if factors is None else factors)
        scales = None
    elif scales.dtype in (jnp.float16, jnp.float8_e8m0fnu):  # a TPU loads neither
        scales = scales.astype(jnp.float32 if scales.dtype == jnp.float16 else jnp.bfloat16)
    return dataclasses.replace(weight, scales=scales, overall=None), None if factors is None else factors.mT


def _for_each_column(by_group: Ref, columns: slice, width: int) -> Float[Array, "outputs _"]:
    """The value of each of these columns, out of `width` in all."""
    values = by_group[...].astype(jnp.float32)
    size = width // values.shape[1]
    if values.shape[1] == 1:
        return values
    if size % LANES == 0:
        groups = [start // size for start in range(columns.start, columns.stop, LANES)]
        return jnp.concatenate([jnp.broadcast_to(values[:, i : i + 1], (len(values), LANES)) for i in groups], 1)
    # Within a register, only a product with ones and zeros can repeat them.
    shape = (values.shape[1], columns.stop - columns.start)
    group, column = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in range(2))
    into_group = columns.start + column - size * group
    members = jnp.where((into_group >= 0) & (into_group < size), 1.0, 0.0)
    return jnp.dot(values, members, precision="highest", preferred_element_type=jnp.float32)


def multiply(x: Ref, weight: Quantised) -> Float[Array, "rows outputs"]:
    """Inside a kernel: x, in planes, times the transpose of a weight from `split_scales`. All are references."""
    planes, rows, width = x.shape
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else lax.Precision.DEFAULT
    product = functools.partial(
        lax.dot_general,
        dimension_numbers=(((1,), (1,)), ((), ())),
        precision=precision,
        preferred_element_type=jnp.float32,
    )
    sums = jnp.zeros((rows, weight.outputs), jnp.float32)
    for start in range(0, width, CHUNK):
        columns = slice(start, min(start + CHUNK, width))
        scales = None if weight.scales is None else _for_each_column(weight.scales, columns, width)
        zeros = None if weight.zeros is None else _for_each_column(weight.zeros, columns, width)
        codes = weight.codes[:, columns]
        for plane in range(planes):
            if planes == 1:
                values = codes.astype(jnp.float32)
            else:
                values = nibble_values(weight.code, (codes >> NIBBLE_SHIFTS[plane]).astype(jnp.int32))
            if zeros is not None:
                values -= zeros
            if scales is not None:
                values *= scales
            sums += product(x[plane, :, columns], values.astype(x.dtype))
    return sums

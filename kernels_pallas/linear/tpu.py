"""The product with a packed weight on TPUs. `kernels_pallas.tpu_packed` widens and multiplies."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from kernels_pallas import tpu_core, tpu_packed
from kernels_pallas.linear.reference import left_operand
from kernels_pallas.quantised import Quantised
from kernels_pallas.tpu_core import Ref

MOST_ROWS = 512  # in a tile. The weight is read and widened again for each tile
TILE_BYTES = 8 << 20


def _kernel(x: Ref, weight: Quantised, out: Ref) -> None:
    out[...] = tpu_packed.multiply(x, weight)


def product(
    x: Float[Array, "T inputs"], weight: Quantised, *, gain: Float[Array, "inputs"] | None, eps: float, interpret: bool
) -> Float[Array, "T outputs"]:
    """`rms_norm(x) @ weight.T`, in float32."""
    left, factors = left_operand(x, weight, gain, eps)
    most_rows = min(MOST_ROWS, TILE_BYTES // (weight.inputs * left.dtype.itemsize) // 16 * 16)
    tiles = pl.cdiv(len(x), most_rows)
    rows = pl.align_to(pl.cdiv(len(x), tiles), 16)
    planes = tpu_packed.in_planes(jnp.pad(left, [(0, tiles * rows - len(x)), (0, 0)]), weight)
    outputs = min(tpu_packed.OUTPUTS, weight.outputs)
    packed, of_outputs = tpu_packed.split_scales(weight)
    sums = pl.pallas_call(
        _kernel,
        out_shape=jax.ShapeDtypeStruct((tiles * rows, weight.outputs), jnp.float32),
        grid=(tiles, pl.cdiv(weight.outputs, outputs)),
        in_specs=[
            pl.BlockSpec((len(planes), rows, planes.shape[2]), lambda tile, _: (0, tile, 0)),
            jax.tree.map(lambda leaf: pl.BlockSpec((outputs, leaf.shape[1]), lambda _, strip: (strip, 0)), packed),
        ],
        out_specs=pl.BlockSpec((rows, outputs), lambda tile, strip: (tile, strip)),
        name=f"product_{weight.code}",
        **tpu_core.options("parallel", "parallel", interpret=interpret),
    )(planes, packed)[: len(x)]
    if of_outputs is not None:
        sums *= of_outputs
    return sums if factors is None else sums * factors

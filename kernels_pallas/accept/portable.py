"""Acceptance for any GPU from Ampere on: Hopper's kernels, but that one block, and no cluster, chooses for a row."""

import functools

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from kernels_pallas.accept.gpu import choose_kernel, cutoffs, top_k, walk
from kernels_pallas.accept.gpu_scan import ROW_WARPS, row_kernel

__all__ = ["choose", "cutoffs", "top_k", "walk"]


def choose(
    logits: Float[Array, "R V"],
    temperature: Float[Array, "R"],
    cutoff: Float[Array, "R"],
    keys: Int[Array, "R 2"],
) -> Int[Array, "R"]:
    return row_kernel(
        functools.partial(choose_kernel, clustered=False),
        name="portable_choose",
        rows=len(logits),
        warps=ROW_WARPS,
        out_type=jax.ShapeDtypeStruct((len(logits),), jnp.int32),
        scratch_types=[plgpu.SMEM((ROW_WARPS,), jnp.int32)] * 2,
    )(logits, temperature, cutoff, keys)

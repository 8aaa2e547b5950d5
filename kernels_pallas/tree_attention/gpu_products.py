"""The two products of attention on Hopper's tensor cores, for a warpgroup with 64 rows."""

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from kernels_pallas.gpu_lanes import SPAN, TILE_ROWS, Ref
from kernels_pallas.tree_attention.gpu_softmax import Softmax


def place_queries(q: Float[Array, "64 D"], tile: Ref) -> None:
    # They cannot stay in registers: ptxas 13.0 reuses those of a wgmma operand that a loop never changes.
    for span in range(tile.shape[0]):
        tile[span] = q[:, span * SPAN : (span + 1) * SPAN]
    plgpu.commit_smem()


def score(queries: Ref, keys: Ref) -> Float[Array, "64 keys"]:
    def multiply(scores: Ref) -> Array:
        for span in range(keys.shape[0]):
            plgpu.wgmma(scores, queries.at[span], keys.at[span].transpose((1, 0)))
        return scores[...]

    return pl.run_scoped(multiply, plgpu.ACC((TILE_ROWS, keys.shape[1]), jnp.float32))


def accumulate(running: Softmax, scores: Float[Array, "64 keys"], *, values: list[Ref], log2_scale: float) -> Softmax:
    weights, faded = running.admit(scores, log2_scale)
    rounded = weights.astype(values[0].dtype)

    def multiply(sums: list[Ref]) -> None:
        for out, span in zip(sums, values, strict=True):
            plgpu.wgmma(out, rounded, span)
        plgpu.wgmma_wait(0)

    return faded._replace(sums=pl.run_state(multiply)([plgpu.ACC.init(part) for part in faded.sums]))

"""The public entry for what follows the product of queries, keys and values."""

import functools

import jax
from jaxtyping import Array, Float, Int

from kernels_pallas.backend import GPU_BACKENDS, Backend, implementation
from kernels_pallas.linear import reference


@functools.partial(jax.jit, static_argnames=("heads", "eps", "backend"))
def split_heads(
    qkv: Float[Array, "T columns"],
    rope: Float[Array, "2 T half"],
    *,
    heads: int,
    head_gains: tuple[Float[Array, "D"], Float[Array, "D"]] | None = None,
    eps: float = 1e-6,
    rows: Int[Array, "R"] | None = None,
    backend: Backend = "reference",
) -> tuple[Float[Array, "R H D"], Float[Array, "R G D"], Float[Array, "R G D"]]:
    """The heads of each row, normed and turned as `project_qkv` says.

    Given `rows`, which are never negative, it returns those. One that is T or more gives zeros.
    """
    if backend in GPU_BACKENDS:
        gpu = implementation("linear", "gpu_heads")
        if gpu.suits(qkv, head_dim=2 * rope.shape[2]):
            return gpu.split_heads(qkv, rope, head_gains=head_gains, heads=heads, eps=eps, rows=rows)
    parts = reference.split_heads(qkv, rope, head_gains=head_gains, heads=heads, eps=eps)
    return parts if rows is None else jax.tree.map(lambda part: part.take(rows, 0, mode="fill", fill_value=0), parts)

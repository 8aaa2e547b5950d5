"""Products to which each row adds a low-rank product of its own choice, as LoRA does.

Launches are what this costs on a GPU. So one launch takes each row down to its rank, and the product's own kernel
takes it up again. In XLA every row meets every adapter, and keeps the result of its own.
"""

import functools
import itertools
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from kernels_pallas.backend import Backend, implementation
from kernels_pallas.linear import api, reference
from kernels_pallas.linear.heads import split_heads
from kernels_pallas.quantised import Matrix, Quantised


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class LowRank:
    """S adapters of a weight whose columns are P projections side by side. Each projection has factors of its own."""

    down: Float[Array, "S P rank inputs"]
    up: Float[Array, "S rank columns"]
    ids: Int[Array, "T"]  # each row's adapter, counted from 1; 0 for none
    widths: tuple[int, ...] = field(metadata={"static": True})  # of the projections

    @property
    def edges(self) -> list[int]:
        """The first column of each projection but the first."""
        return list(itertools.accumulate(self.widths[:-1]))

    def product(self, x: Float[Array, "T inputs"]) -> Float[Array, "T columns"]:
        """In float32."""
        precision = "highest" if x.dtype == jnp.float32 else None
        multiply = functools.partial(jnp.einsum, precision=precision, preferred_element_type=jnp.float32)
        is_own = self.ids[:, None] == 1 + jnp.arange(len(self.down))
        low = jnp.where(is_own[..., None, None], multiply("ti,spri->tspr", x, self.down), 0).astype(x.dtype)
        ups = jnp.split(self.up, self.edges, 2)
        return jnp.concatenate([multiply("tsr,src->tc", low[:, :, part], up) for part, up in enumerate(ups)], 1)


def _shrunk(
    x: Float[Array, "T inputs"], weight: Matrix, low_rank: LowRank, *, gain: Array | None, eps: float, backend: Backend
) -> Any:
    """What a GPU's product takes as its `low_rank`, or None if its kernel cannot add this one."""
    if backend != "gpu" or not api.uses_kernel(backend, x, weight):
        return None
    gpu = implementation("linear", "gpu_low_rank")
    return gpu.shrink(x, low_rank, gain=gain, eps=eps) if gpu.suits(x, low_rank) else None


@functools.partial(jax.jit, static_argnames=("eps", "gated", "activation", "dtype", "backend"))
def linear(
    x: Float[Array, "T inputs"],
    weight: Matrix,
    *,
    low_rank: LowRank,
    gain: Float[Array, "inputs"] | None = None,
    eps: float = 1e-6,
    bias: Float[Array, "columns"] | None = None,
    gated: bool = False,
    activation: reference.Activation = "silu",
    residual: Float[Array, "T outputs"] | None = None,
    dtype: DTypeLike | None = None,
    ahead: Matrix | None = None,
    backend: Backend = "reference",
) -> Float[Array, "T outputs"]:
    """`api.linear`, with the low-rank product of the normed x added where the bias is. That x is never quantised."""
    dtype = jnp.dtype(dtype or x.dtype)
    after: dict[str, Any] = {"bias": bias, "residual": residual, "gate": activation if gated else None, "dtype": dtype}
    shrunk = _shrunk(x, weight, low_rank, gain=gain, eps=eps, backend=backend)
    if shrunk is not None:
        return api._gpu().linear(x, weight, gain=gain, eps=eps, ahead=ahead, low_rank=shrunk, **after)
    # A kernel keeps its sums in float32, and XLA rounds them: a row with no adapter should get what it gets alone.
    is_wide = api.uses_kernel(backend, x, weight) or (isinstance(weight, Quantised) and backend != "gpu")
    sums = api.linear(x, weight, gain=gain, eps=eps, dtype=jnp.float32 if is_wide else dtype, backend=backend)
    return reference.finish(sums + low_rank.product(reference.normalise(x, gain, eps)), **after)


@functools.partial(jax.jit, static_argnames=("heads", "eps", "backend"))
def project_qkv(
    x: Float[Array, "T inputs"],
    weight: Matrix,
    rope: Float[Array, "2 T half"],
    *,
    low_rank: LowRank,
    heads: int,
    gain: Float[Array, "inputs"] | None = None,
    eps: float = 1e-6,
    bias: Float[Array, "columns"] | None = None,
    head_gains: tuple[Float[Array, "D"], Float[Array, "D"]] | None = None,
    ahead: Matrix | None = None,
    backend: Backend = "reference",
) -> tuple[Float[Array, "T H D"], Float[Array, "T G D"], Float[Array, "T G D"]]:
    """`api.project_qkv`, of this module's `linear`."""
    product: dict[str, Any] = {"gain": gain, "eps": eps, "bias": bias, "ahead": ahead}
    if backend == "gpu" and 2 * rope.shape[-1] == api._gpu().HEAD_DIM:
        shrunk = _shrunk(x, weight, low_rank, gain=gain, eps=eps, backend=backend)
        if shrunk is not None:
            return api._gpu().project_qkv(
                x, weight, rope, head_gains=head_gains, heads=heads, low_rank=shrunk, **product
            )
    qkv = linear(x, weight, low_rank=low_rank, backend=backend, **product)
    return split_heads(qkv, rope, head_gains=head_gains, heads=heads, eps=eps, backend=backend)


WITH_LOW_RANK: dict[Any, Any] = {api.linear: linear, api.project_qkv: project_qkv}

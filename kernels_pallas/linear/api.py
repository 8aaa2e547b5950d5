"""The public entries of the products: checks, and the choice between a kernel and XLA.

A kernel pays only while reading the weight is most of the cost. So the "gpu" backend takes its kernel where
`uses_kernel` holds, and XLA's product elsewhere, but for a gated one that fills the card.
Other GPUs and TPUs have a kernel only for packed weights.
"""

import functools
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from kernels_pallas.backend import TPU_BACKENDS, Backend, Choice, first_suitable, implementation
from kernels_pallas.linear import reference
from kernels_pallas.linear.heads import split_heads
from kernels_pallas.linear.low_rank import LowRank
from kernels_pallas.quantised import Matrix, Quantised, sides


def _gpu() -> ModuleType:
    return implementation("linear", "gpu")


def uses_kernel(backend: Backend, x: Float[Array, "T inputs"], weight: Matrix) -> bool:
    """True on "gpu" for 1 to 64 bfloat16 rows, with inputs a multiple of 64 and columns a multiple of 128.

    A packed weight takes it for up to 512 rows, or 32 with `fp8_activations`, if `kernel_for` finds it.
    """
    return backend == "gpu" and _gpu().suits(x, weight)


def _kernel_adds(low_rank: LowRank, backend: Backend, x: Float[Array, "T inputs"], weight: Matrix) -> bool:
    return uses_kernel(backend, x, weight) and implementation("linear", "gpu_low_rank").suits(x, low_rank)


def kernel_for(backend: Backend, weight: Quantised, dtype: DTypeLike) -> Choice:
    """Whose kernel reads one device's shard of a packed weight, for activations of `dtype`.

    The reference widens it at every call, which is slower than a 16-bit weight, so tell the user. The leaves may be
    `jax.ShapeDtypeStruct`s.
    """

    def objection(tried: Backend) -> str | None:
        module = implementation("linear", tried)
        if tried != "portable":
            module = module.gpu_packed if tried == "gpu" else module.tpu_packed
        return module.unsupported(weight, jnp.dtype(dtype))

    return first_suitable(backend, objection)


def _check(x: Array, weight: Matrix, **others: tuple[Array | None, tuple[int, ...]]) -> None:
    if isinstance(weight, Quantised):
        if x.ndim != 2 or weight.codes.ndim != 2 or x.shape[1] != weight.inputs:
            stored = [*weight.codes.shape[:-1], weight.inputs]
            raise ValueError(f"cannot multiply {x.dtype.name}{list(x.shape)} by the transpose of {weight.code}{stored}")
    elif x.ndim != 2 or weight.ndim != 2 or x.shape[1] != weight.shape[0] or x.dtype != weight.dtype:
        raise ValueError(f"cannot multiply {x.dtype.name}{list(x.shape)} by {weight.dtype.name}{list(weight.shape)}")
    for name, (array, shape) in others.items():
        if array is not None and array.shape != shape:
            raise ValueError(f"{name} has shape {array.shape}, not {shape}")


@functools.partial(jax.jit, static_argnames=("eps", "gated", "activation", "dtype", "backend"))
def linear(
    x: Float[Array, "T inputs"],
    weight: Matrix,
    *,
    gain: Float[Array, "inputs"] | None = None,
    eps: float = 1e-6,
    bias: Float[Array, "columns"] | None = None,
    gated: bool = False,
    activation: reference.Activation = "silu",
    residual: Float[Array, "T outputs"] | None = None,
    dtype: DTypeLike | None = None,
    low_rank: LowRank | None = None,
    ahead: Matrix | None = None,
    backend: Backend = "reference",
) -> Float[Array, "T outputs"]:
    """`residual + rms_norm(x, gain, eps) @ weight + bias`, in `dtype` or else that of x.

    Each part is left out unless it is given. With `gated`, the columns are a gate and then as many values, and
    `activation(gate) * values` takes their place before the residual is added. Sums are float32.

    The weight is an array [inputs, columns] of x's dtype, or a `Quantised`, whose outputs are the columns. That is
    widened to x's dtype on the way, and x is not quantised, unless the weight has `fp8_activations`. Then
    `x * gain` is rounded to four significant bits, and the norm divides the product. Either way a row's arithmetic
    does not depend on the others, or on their number, but for the order of its sums.

    The `low_rank` product of the normed x is added where the bias is. That x is never quantised.

    `ahead` is the weight of the next product, which a GPU's kernel then starts to read. It changes no result.
    """
    _, columns = sides(weight)
    outputs = (len(x), columns // 2 if gated else columns)
    _check(x, weight, gain=(gain, x.shape[1:]), bias=(bias, (columns,)), residual=(residual, outputs))
    dtype = jnp.dtype(dtype or x.dtype)
    after: dict[str, Any] = {"bias": bias, "residual": residual, "gate": activation if gated else None, "dtype": dtype}
    if low_rank is not None:
        if _kernel_adds(low_rank, backend, x, weight):
            return _gpu().linear(x, weight, gain=gain, eps=eps, low_rank=low_rank, ahead=ahead, **after)
        # A kernel keeps its sums in float32, and XLA rounds them: a row with no adapter should get what it gets alone.
        is_wide = uses_kernel(backend, x, weight) or (isinstance(weight, Quantised) and backend != "gpu")
        sums = linear(x, weight, gain=gain, eps=eps, dtype=jnp.float32 if is_wide else dtype, backend=backend)
        return reference.finish(sums + low_rank.product(reference.normalise(x, gain, eps)), **after)
    if uses_kernel(backend, x, weight):
        if gated and columns % 128:  # the kernel cannot cut such a packed weight in two
            sums = linear(x, weight, gain=gain, eps=eps, dtype=jnp.float32, backend=backend)
            return reference.finish(sums, **after)
        return _gpu().linear(x, weight, gain=gain, eps=eps, ahead=ahead, **after)
    if isinstance(weight, Quantised) and len(x):
        chosen, _ = kernel_for(backend, weight, x.dtype)
        if chosen == "gpu" and weight.fp8_activations:
            sums = implementation("linear", "gpu_fp8").product(x, weight, gain=gain, eps=eps, dtype=dtype)
            return reference.finish(sums, **after)
        kernel = implementation("linear", chosen)
        if chosen in TPU_BACKENDS or (chosen == "portable" and len(x) <= kernel.MOST_ROWS):
            options = {} if chosen == "portable" else {"interpret": chosen == "tpu_interpret"}
            return reference.finish(kernel.product(x, weight, gain=gain, eps=eps, **options), **after)
    elif backend == "gpu" and not isinstance(weight, Quantised) and bias is None and dtype == x.dtype == jnp.bfloat16:
        rows, _ = reference.left_operand(x, weight, gain, eps)
        tiles = implementation("linear", "gpu_gated")
        if gated and residual is None and (width := tiles.strip_width(x, weight)):
            return tiles.product(rows, weight, gate=activation, width=width)
        if not gated and residual is not None and residual.dtype == dtype:
            # In this form cuBLAS adds it. Without the barrier, each later norm would add up the stream anew.
            return jax.lax.optimization_barrier(rows @ weight + residual)
    return reference.linear(x, weight, gain=gain, eps=eps, **after)


@functools.partial(jax.jit, static_argnames=("heads", "eps", "backend"))
def project_qkv(
    x: Float[Array, "T inputs"],
    weight: Matrix,
    rope: Float[Array, "2 T half"],
    *,
    heads: int,
    gain: Float[Array, "inputs"] | None = None,
    eps: float = 1e-6,
    bias: Float[Array, "columns"] | None = None,
    head_gains: tuple[Float[Array, "D"], Float[Array, "D"]] | None = None,
    low_rank: LowRank | None = None,
    ahead: Matrix | None = None,
    backend: Backend = "reference",
) -> tuple[Float[Array, "T H D"], Float[Array, "T G D"], Float[Array, "T G D"]]:
    """Queries, keys and values from `linear`, whose columns hold them in that order.

    Each query and key head gets an RMS norm with its one of `head_gains`, if given. Then its dimensions i and
    i + D / 2 turn together by the cosines and sines in `rope`.
    """
    _, columns = sides(weight)
    head_dim = 2 * rope.shape[-1]
    q_gain, k_gain = head_gains or (None, None)
    _check(x, weight, gain=(gain, x.shape[1:]), bias=(bias, (columns,)), rope=(rope, (2, len(x), head_dim // 2)))
    _check(x, weight, q_gain=(q_gain, (head_dim,)), k_gain=(k_gain, (head_dim,)))
    if columns <= heads * head_dim or (columns - heads * head_dim) % (2 * head_dim):
        raise ValueError(f"{columns} columns are not {heads} query heads of {head_dim}, then keys and values")
    product: dict[str, Any] = {"gain": gain, "eps": eps, "bias": bias, "low_rank": low_rank, "ahead": ahead}
    on_kernel = uses_kernel(backend, x, weight) if low_rank is None else _kernel_adds(low_rank, backend, x, weight)
    if on_kernel and head_dim == _gpu().HEAD_DIM:
        return _gpu().project_qkv(x, weight, rope, head_gains=head_gains, heads=heads, **product)
    qkv = linear(x, weight, backend=backend, **product)
    return split_heads(qkv, rope, head_gains=head_gains, heads=heads, eps=eps, backend=backend)

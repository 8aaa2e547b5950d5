"""The products in plain XLA. It defines the results, and runs on any device."""

import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from kernels_pallas.quantised import Matrix, Quantised, widened_for

Activation = Literal["silu", "gelu_tanh"]
ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
}


def normalise(x: Float[Array, "*s n"], gain: Float[Array, "n"] | None, eps: float) -> Float[Array, "*s n"]:
    if gain is None:
        return x
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps) * gain).astype(x.dtype)


def _product(x: Float[Array, "T inputs"], weight: Float[Array, "inputs columns"], dtype: np.dtype) -> Array:
    # Accelerators would otherwise round float32 operands to fewer bits.
    precision = "highest" if x.dtype == jnp.float32 else None
    multiply = functools.partial(jnp.matmul, precision=precision, preferred_element_type=dtype)

    def weight_first(x: Array, weight: Array) -> Array:
        # XLA's CPU product repacks its right operand at every call, so that must be the small one. The weight
        # should be the transpose of a stored [columns, inputs] array, and the barriers keep the order.
        rows = len(x)
        x = jnp.pad(x, [(0, -rows % min(1 << (rows - 1).bit_length(), 32)), (0, 0)])  # odd widths run at half speed
        return jax.lax.optimization_barrier(multiply(weight.T, jax.lax.optimization_barrier(x.T))).T[:rows]

    def among_zeros(x: Array, weight: Array) -> Array:
        # For one row XLA would not call cuBLAS but reduce, and may first write a float32 copy of the weight. For fewer
        # than eight it would pad them in launches of its own.
        rows = jax.lax.optimization_barrier(jnp.pad(x, [(0, 7), (0, 0)]))
        return jax.lax.optimization_barrier(multiply(rows, weight))[:1]

    on_gpu = among_zeros if len(x) == 1 else multiply
    return jax.lax.platform_dependent(x, weight, cpu=weight_first, cuda=on_gpu, default=multiply)


def fp8_rows(
    x: Float[Array, "T inputs"], gain: Float[Array, "inputs"] | None, eps: float
) -> tuple[Float[Array, "T inputs"], Float[Array, "T 1"]]:
    """`x * gain` with four significant bits, in float32, and what the norm multiplies each row by."""
    wide = x.astype(jnp.float32)
    factors = jnp.ones((len(x), 1), jnp.float32)
    if gain is not None:
        factors = jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)
        wide = jax.lax.reduce_precision(wide * gain.astype(x.dtype), 8, jnp.finfo(x.dtype).nmant)
    rounded = jax.lax.reduce_precision(wide, 8, 3)
    return wide + jax.lax.stop_gradient(rounded - wide), factors  # gradients pass straight through


def left_operand(
    x: Float[Array, "T inputs"], weight: Matrix, gain: Float[Array, "inputs"] | None, eps: float
) -> tuple[Float[Array, "T inputs"], Float[Array, "T 1"] | None]:
    """What multiplies the weight, and then any factors for the product's rows."""
    if not (isinstance(weight, Quantised) and weight.fp8_activations):
        return normalise(x, gain, eps), None
    rows, factors = fp8_rows(x, gain, eps)
    return rows.astype(jnp.bfloat16 if x.dtype == jnp.float16 else x.dtype), factors  # float16 could overflow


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
) -> Float[Array, "T outputs"]:
    rows, factors = left_operand(x, weight, gain, eps)
    if factors is None:
        y = _product(rows, widened_for(x, weight), dtype).astype(jnp.float32)
    else:
        y = _product(rows, widened_for(rows, weight), np.dtype(np.float32)) * factors
    return finish(y, bias=bias, residual=residual, gate=gate, dtype=dtype)


def finish(
    y: Float[Array, "T columns"],
    *,
    bias: Float[Array, "columns"] | None,
    residual: Float[Array, "T outputs"] | None,
    gate: Activation | None,
    dtype: np.dtype,
) -> Float[Array, "T outputs"]:
    """What follows the product."""
    if bias is not None:
        y += bias
    if gate is not None:
        gates, values = jnp.split(y, 2, axis=1)
        y = ACTIVATIONS[gate](gates) * values
    if residual is not None:
        y += residual
    return y.astype(dtype)


def split_heads(
    qkv: Float[Array, "T columns"],
    rope: Float[Array, "2 T half"],
    *,
    head_gains: tuple[Float[Array, "D"], Float[Array, "D"]] | None,
    heads: int,
    eps: float,
) -> tuple[Float[Array, "T H D"], Float[Array, "T G D"], Float[Array, "T G D"]]:
    cos, sin = rope[:, :, None]

    def turn(x: Array, gain: Array | None) -> Array:
        first, second = jnp.split(normalise(x.astype(jnp.float32), gain, eps), 2, axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)

    q, kv = jnp.split(qkv.reshape(len(qkv), -1, 2 * rope.shape[2]), [heads], axis=1)
    k, v = jnp.split(kv, 2, axis=1)
    q_gain, k_gain = head_gains or (None, None)
    return turn(q, q_gain), turn(k, k_gain), v

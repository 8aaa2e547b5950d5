"""The public entry of the grouped products: the choice between a kernel and XLA."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from kernels_pallas.backend import GPU_BACKENDS, Backend, Choice, first_suitable, implementation
from kernels_pallas.experts import reference
from kernels_pallas.quantised import Matrix, Quantised


def uses_kernel(backend: Backend, down: Float[Array, "E inner hidden"]) -> bool:
    """True on a GPU for 16-bit experts whose sides are multiples of 64. For packed ones, ask `kernel_for`."""
    return backend in GPU_BACKENDS and implementation("experts", "gpu").suits(down)


def kernel_for(backend: Backend, weights: Sequence[Matrix], dtype: DTypeLike) -> Choice:
    """Whose kernel reads one device's shards of the experts, for activations of `dtype`. Shapes will do."""
    packed = [isinstance(weight, Quantised) for weight in weights]

    def objection(tried: Backend) -> str | None:
        if tried == "portable":
            return implementation("experts", "portable").unsupported(*weights, jnp.dtype(dtype))
        if all(packed):
            module = implementation("experts", "gpu_packed" if tried == "gpu" else "tpu_packed")
            return module.unsupported(*weights, jnp.dtype(dtype))
        if any(packed):
            return "only one of an expert's two products is quantised"
        if tried == "gpu" and not implementation("experts", "gpu").suits(weights[1]):
            return "they must be 16-bit, with sides that are multiples of 64"
        return None

    return first_suitable(backend, objection)


def through_experts(
    x: Float[Array, "T hidden"],
    choices: Int[Array, "T K"],
    weights: Sequence[Matrix],
    biases: Sequence[Float[Array, "E outputs"]] | None,
    activate: Callable[..., Array],
    backend: Backend,
    differentiable: bool = False,
    ahead: Matrix | None = None,
) -> Float[Array, "T K hidden"]:
    """An expert is two products. The first gives a gate and then as many values, which `activate` joins.
    If it has only as many outputs as the second has inputs, there is no gate, and `activate` takes the values alone.

    A token's choices in [0, E) are distinct. One outside is another device's, and gives zeros.
    Each of the two weights is an array [E, inputs, outputs], or a `Quantised` stack of E matrices.
    With `differentiable`, XLA runs it on any backend, in a form that has a gradient. `ahead` is as in `linear`.
    """
    if differentiable:
        return reference.through_experts(x, choices, weights, biases, activate, ragged=False, every_tile=True)
    chosen, _ = kernel_for(backend, weights, x.dtype)
    packed = isinstance(weights[0], Quantised)
    operands = x, choices, weights, biases, activate
    if chosen == "reference":  # XLA's ragged product would multiply by every expert, or need them all widened
        return reference.through_experts(*operands, ragged=False)
    if chosen == "portable":
        return implementation("experts", "portable").through_experts(*operands)
    if chosen == "gpu" and packed:
        return implementation("experts", "gpu_packed").through_experts(*operands)
    if chosen == "gpu":
        return implementation("experts", "gpu").through_experts(*operands, ahead=ahead)
    if packed:
        return implementation("experts", "tpu_packed").through_experts(*operands, interpret=chosen == "tpu_interpret")
    return reference.through_experts(*operands, ragged=True)

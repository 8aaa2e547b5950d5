"""The public entry of the grouped products: the choice between a kernel and XLA."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from kernels_pallas.backend import GPU_BACKENDS, TPU_BACKENDS, Backend, Choice, first_suitable, implementation
from kernels_pallas.experts import reference
from kernels_pallas.linear.reference import normalise
from kernels_pallas.quantised import Matrix, Quantised


def uses_kernel(backend: Backend, down: Float[Array, "E inner hidden"]) -> bool:
    """True on a GPU for 16-bit experts whose sides are multiples of 64. For packed ones, ask `kernel_for`."""
    return backend in GPU_BACKENDS and implementation("experts", "gpu").suits(down)


def kernel_for(backend: Backend, weights: Sequence[Matrix], dtype: DTypeLike) -> Choice:
    """Whose kernel reads one device's shards of the experts, for activations of `dtype`. Shapes will do."""
    packed = [isinstance(weight, Quantised) for weight in weights]

    def objection(tried: Backend) -> str | None:
        if tried != "gpu":
            return implementation("experts", tried).unsupported(*weights, jnp.dtype(dtype))
        if all(packed):
            return implementation("experts", "gpu_packed").unsupported(*weights, jnp.dtype(dtype))
        if any(packed):
            return "only one of an expert's two products is quantised"
        if not implementation("experts", "gpu").suits(weights[1]):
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
    gain: Float[Array, "hidden"] | None = None,
    eps: float = 1e-6,
    ahead: Matrix | None = None,
) -> Float[Array, "T K hidden"]:
    """An expert is two products. The first gives a gate and then as many values, which `activate` joins.
    If it has only as many outputs as the second has inputs, there is no gate, and `activate` takes the values alone.

    A token's choices in [0, E) are distinct. One outside is another device's, and gives zeros.
    Each of the two weights is an array [E, inputs, outputs], or a `Quantised` stack of E matrices.
    With `differentiable`, XLA runs it on any backend, in a form that has a gradient.
    The norm of x by `gain` and `eps`, and `ahead`, are as in `linear`.
    """
    chosen, _ = kernel_for("reference" if differentiable else backend, weights, x.dtype)
    packed = isinstance(weights[0], Quantised)
    if chosen == "gpu" and not packed:
        gpu = implementation("experts", "gpu")
        return gpu.through_experts(x, choices, weights, biases, activate, gain=gain, eps=eps, ahead=ahead)
    x = normalise(x, gain, eps)
    operands = x, choices, weights, biases, activate
    if chosen == "reference":  # XLA's ragged product would multiply by every expert, or need them all widened
        return reference.through_experts(*operands, every_tile=differentiable)
    if chosen == "portable":
        return implementation("experts", "portable").through_experts(*operands)
    if chosen == "gpu":
        return implementation("experts", "gpu_packed").through_experts(*operands)
    # A TPU's kernels add up each token's rows, so here each choice goes as a token of its own.
    apart = choices.reshape(-1, 1)
    options: dict = {"weights": weights, "biases": biases, "activate": activate, "backend": chosen}
    rows = mix_experts(x.repeat(choices.shape[1], 0), apart, jnp.ones(apart.shape), **options)
    return rows.reshape(*choices.shape, -1)


def mix_experts(
    x: Float[Array, "T hidden"],
    choices: Int[Array, "T K"],
    shares: Float[Array, "T K"],
    *,
    weights: Sequence[Matrix],
    biases: Sequence[Float[Array, "E outputs"]] | None,
    activate: Callable[..., Array],
    backend: Backend,
    differentiable: bool = False,
    gain: Float[Array, "hidden"] | None = None,
    eps: float = 1e-6,
    residual: Float[Array, "T hidden"] | None = None,
    ahead: Matrix | None = None,
    groups: int = 1,
) -> Float[Array, "T hidden"]:
    """The sum of each token's rows from `through_experts`, times their shares, plus any `residual` of x's dtype.

    A TPU makes no row for another device's choice. `groups` of devices share out the experts, which tells it how many
    of the choices to expect, and changes no result.
    """
    chosen, _ = kernel_for("reference" if differentiable else backend, weights, x.dtype)
    experts: dict[str, Any] = {"weights": weights, "biases": biases, "activate": activate}
    if chosen == "gpu" and groups == 1 and not isinstance(weights[0], Quantised):
        gpu = implementation("experts", "gpu")
        if gpu.can_mix(choices, len(weights[0])):
            return gpu.mix_experts(x, choices, shares, **experts, gain=gain, eps=eps, residual=residual, ahead=ahead)
    if chosen in TPU_BACKENDS:
        mix = implementation("experts", chosen).mix_experts
        y = mix(normalise(x, gain, eps), choices, shares, **experts, groups=groups, interpret=chosen == "tpu_interpret")
    else:
        rows = through_experts(
            x, choices, weights, biases, activate, backend, differentiable, gain=gain, eps=eps, ahead=ahead
        )
        y = (rows * shares[..., None]).sum(1).astype(x.dtype)
    return y if residual is None else residual + y

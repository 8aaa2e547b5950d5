"""The public entry of the grouped products: the choice between a kernel and XLA."""

import importlib
from collections.abc import Callable, Sequence
from types import ModuleType

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from kernels_pallas.backend import Backend
from kernels_pallas.experts import reference
from kernels_pallas.quantised import Matrix, Quantised


def _gpu() -> ModuleType:
    # Imported on demand: Mosaic's APIs move quickly, and a CPU user should not depend on them.
    return importlib.import_module("kernels_pallas.experts.gpu")


def _gpu_packed() -> ModuleType:
    return importlib.import_module("kernels_pallas.experts.gpu_packed")


def _tpu_packed() -> ModuleType:
    return importlib.import_module("kernels_pallas.experts.tpu_packed")


def uses_kernel(backend: Backend, down: Float[Array, "E inner hidden"]) -> bool:
    """True on "gpu" for 16-bit experts whose sides are multiples of 64. For packed ones, ask `unsupported`."""
    return backend == "gpu" and _gpu().suits(down)


def unsupported(backend: Backend, weights: Sequence[Matrix], dtype: DTypeLike) -> str | None:
    """Why no kernel of this backend reads one device's shards of packed experts, for activations of `dtype`.

    The chosen experts are then widened in XLA at every call, so tell the user. None if a kernel does, or if the
    backend is the reference. The leaves may be `jax.ShapeDtypeStruct`s.
    """
    if backend == "reference":
        return None
    if not all(isinstance(weight, Quantised) for weight in weights):
        return "only one of an expert's two products is quantised"
    return (_gpu_packed() if backend == "gpu" else _tpu_packed()).unsupported(*weights, jnp.dtype(dtype))


def through_experts(
    x: Float[Array, "T hidden"],
    choices: Int[Array, "T K"],
    weights: Sequence[Matrix],
    biases: Sequence[Float[Array, "E outputs"]] | None,
    activate: Callable[..., Array],
    backend: Backend,
    differentiable: bool = False,
) -> Float[Array, "T K hidden"]:
    """An expert is two products. The first gives a gate and then as many values, which `activate` joins.
    If it has only as many outputs as the second has inputs, there is no gate, and `activate` takes the values alone.

    A token's choices in [0, E) are distinct. One outside is another device's, and gives zeros.
    Each of the two weights is an array [E, inputs, outputs], or a `Quantised` stack of E matrices.
    With `differentiable`, XLA runs it on any backend, in a form that has a gradient.
    """
    if differentiable:
        return reference.through_experts(x, choices, weights, biases, activate, ragged=False, every_tile=True)
    _, down = weights
    if isinstance(down, Quantised) or isinstance(weights[0], Quantised):
        if backend == "reference" or unsupported(backend, weights, x.dtype):
            # A ragged product would need every expert widened.
            return reference.through_experts(x, choices, weights, biases, activate, ragged=False)
        if backend == "gpu":
            return _gpu_packed().through_experts(x, choices, weights, biases, activate)
        return _tpu_packed().through_experts(
            x, choices, weights, biases, activate, interpret=backend == "tpu_interpret"
        )
    if uses_kernel(backend, down):
        return _gpu().through_experts(x, choices, weights=weights, biases=biases, activate=activate)
    ragged = backend in ("tpu", "tpu_interpret")  # elsewhere XLA's ragged product multiplies by every expert
    return reference.through_experts(x, choices, weights=weights, biases=biases, activate=activate, ragged=ragged)

"""Names the implementations of an op, and finds those that suit a device."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Literal, NamedTuple

import jax

# "gpu" is for Hopper, and "portable" for any GPU from Ampere on.
# "tpu_interpret" runs the TPU kernel in Pallas's interpreter, on any machine.
Backend = Literal["reference", "gpu", "portable", "tpu", "tpu_interpret"]
GPU_BACKENDS: tuple[Backend, ...] = ("gpu", "portable")
TPU_BACKENDS: tuple[Backend, ...] = ("tpu", "tpu_interpret")

# What an op tries next, if a backend's own kernel cannot take the call.
NEXT: dict[Backend, Backend] = {
    "gpu": "portable",
    "portable": "reference",
    "tpu": "reference",
    "tpu_interpret": "reference",
}

# The GPU kernels use Mosaic's lower level, which changes between releases. These are the ones that they lower on.
JAX_SUITS_GPU = (0, 11, 2) <= jax.__version_info__ <= (0, 12, 1)


class Choice(NamedTuple):
    backend: Backend
    reason: str | None  # why the one before it was passed over, if one was


def first_suitable(backend: Backend, unsupported: Callable[[Backend], str | None]) -> Choice:
    """This backend, or the first after it against which `unsupported` gives no reason."""
    reason = None
    while backend != "reference":
        objection = unsupported(backend)
        if objection is None:
            break
        reason = objection
        backend = NEXT[backend]
    return Choice(backend, reason)


def implementation(op: str, name: str) -> ModuleType:
    """Imported on demand: Mosaic's APIs move quickly, and a CPU user should not depend on them."""
    return importlib.import_module(f"kernels_pallas.{op}.{name.removesuffix('_interpret')}")


def native_backend(device: jax.Device) -> Choice:
    """The best kernels for `device`, or the reference and the reason for it."""
    if device.platform == "tpu":
        return Choice("tpu", None)
    if device.platform != "gpu":
        return Choice("reference", f"there are no Pallas kernels for {device.platform.upper()}s")
    major, _, _ = device.compute_capability.partition(".")  # AMD's are names, such as gfx942
    if not major.isdigit() or int(major) < 8:
        return Choice("reference", f"the GPU kernels need an NVIDIA card from Ampere on, not {device.device_kind}")
    if not JAX_SUITS_GPU:
        needed = "JAX 0.11.2 to 0.12.1"
        return Choice("reference", f"the GPU kernels need {needed}, not {jax.__version__}: install specjax[cuda]")
    return Choice("gpu" if major == "9" else "portable", None)

"""Names the implementations of an op, and finds the one that suits a device."""

from typing import Literal

import jax

# "tpu_interpret" runs the TPU kernel in Pallas's interpreter, on any machine.
Backend = Literal["reference", "gpu", "tpu", "tpu_interpret"]

# Mosaic GPU changes between releases. JAX 0.12.1 refuses to write to an input array, as the cache is written.
JAX_SUITS_GPU = (0, 11, 2) <= jax.__version_info__ < (0, 12)


def native_backend(device: jax.Device) -> tuple[Backend, str | None]:
    """The kernels written for `device`, or the reference and the reason for it."""
    if device.platform == "tpu":
        return "tpu", None
    if device.platform != "gpu":
        return "reference", f"there are no Pallas kernels for {device.platform.upper()}s"
    if getattr(device, "compute_capability", None) != "9.0":
        return "reference", f"the GPU kernels need a Hopper card (H100, H200), not {device.device_kind}"
    if not JAX_SUITS_GPU:
        return "reference", f"the GPU kernels need JAX 0.11.2, not {jax.__version__}: install specjax[cuda]"
    return "gpu", None

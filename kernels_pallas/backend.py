"""Names the implementations of an op, and finds the one that suits a device."""

from typing import Literal

import jax

# "tpu_interpret" runs the TPU kernel in Pallas's interpreter, on any machine.
Backend = Literal["reference", "gpu", "tpu", "tpu_interpret"]


def native_backend(device: jax.Device) -> tuple[Backend, str | None]:
    """The kernels written for `device`, or the reference and the reason for it."""
    if device.platform == "tpu":
        return "tpu", None
    if device.platform != "gpu":
        return "reference", f"there are no Pallas kernels for {device.platform.upper()}s"
    if getattr(device, "compute_capability", None) != "9.0":
        return "reference", f"the GPU kernels need a Hopper card (H100, H200), not {device.device_kind}"
    return "gpu", None

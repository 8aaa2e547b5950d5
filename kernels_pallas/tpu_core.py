"""What the TPU kernels know of the core that they run on."""

from typing import Any

import numpy as np
from jax.experimental.pallas import tpu as pltpu

LANES = 128
VMEM_BYTES = 48 << 20  # a core of v5p or TPU7x has 64 MiB

Ref = Any  # a Pallas reference to HBM, VMEM, SMEM or semaphores


def sublanes(dtype: np.dtype) -> int:
    """The rows in a vector register. A DMA moves whole registers."""
    return 32 // dtype.itemsize


def cores() -> int:
    """Those of one device, which share out a grid's parallel axes."""
    return pltpu.get_tpu_info().num_cores if pltpu.is_tpu_device() else 1


def options(*axes: Any, interpret: bool, **compiler: Any) -> dict[str, Any]:
    """For `pallas_call`, with a grid whose `axes` are each "parallel" or "arbitrary"."""
    return {
        "compiler_params": pltpu.CompilerParams(axes, vmem_limit_bytes=VMEM_BYTES, **compiler),
        "interpret": pltpu.InterpretParams(num_cores_or_threads=cores()) if interpret else False,
    }

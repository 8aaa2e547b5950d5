import jax
import pytest

from kernels_pallas.backend import native_backend

NATIVE, _ = native_backend(jax.devices()[0])


KERNELS = {"reference": ["tpu_interpret"], "gpu": ["gpu", "portable"]}.get(NATIVE, [NATIVE])


@pytest.fixture(params=["reference", *KERNELS])
def backend(request):
    """Every case runs on the reference and on this machine's kernels; without any, on the TPU interpreter."""
    return request.param

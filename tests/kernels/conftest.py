import jax
import pytest

from kernels_pallas.backend import native_backend

NATIVE, _ = native_backend(jax.devices()[0])


@pytest.fixture(params=["reference", "tpu_interpret" if NATIVE == "reference" else NATIVE])
def backend(request):
    """Every case runs on the reference and on this machine's kernels; without any, on the TPU interpreter."""
    return request.param

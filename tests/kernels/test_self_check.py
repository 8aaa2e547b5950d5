import pytest

from kernels_pallas.self_check import first_failure


@pytest.mark.exhaustive
def test_this_machines_kernels_pass(backend):
    assert first_failure(backend) is None

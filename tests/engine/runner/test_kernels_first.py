"""A GPU's kernels are compiled before its programs, and each only once."""

import functools
import threading
import time

import jax
import pytest

from kernels_pallas.backend import JAX_SUITS_GPU
from kernels_pallas.linear import linear
from specjax.engine.runner import kernels_first

pytestmark = pytest.mark.skipif(not JAX_SUITS_GPU, reason="the GPU kernels need another JAX")


def lower(*rows):
    product = functools.partial(linear, backend="gpu")
    weight, *inputs = (jax.ShapeDtypeStruct((count, 128), "bfloat16") for count in (128, *rows))
    traced = jax.jit(lambda weight, inputs: [product(x, weight) for x in inputs]).trace(weight, inputs)
    return traced.lower(lowering_platforms=("cuda",))


def test_each_kernel_is_compiled_once_and_before_any_program(monkeypatch):
    compiled = []
    monkeypatch.setattr(kernels_first, "_compile", lambda attributes: (time.sleep(0.05), compiled.append(attributes)))
    programs = [lower(1, 1), lower(1, 2), lower(100)]
    first = kernels_first.KernelsFirst(cores=2)
    all_added = threading.Event()
    waits = [first.add(lambda program=program: all_added.wait(60) and program) for program in programs]
    all_added.set()
    assert waits[2]() is programs[2]
    assert sorted(own["kernel_hash"] for own in compiled) == sorted(kernels_first.kernels_in(programs[1]))
    assert len(compiled) == 2
    first.close()

    stub = kernels_first.stub(compiled[0]).trace().lower(lowering_platforms=("cuda",))
    assert list(kernels_first.kernels_in(stub).values()) == compiled[:1]

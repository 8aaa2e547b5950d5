"""The GPU kernels compile for each card that takes them, which catches instructions that the card lacks."""

import functools

import jax
import jax.numpy as jnp
import pytest

from kernels_pallas.backend import JAX_SUITS_GPU
from kernels_pallas.experts import through_experts
from kernels_pallas.linear import linear
from kernels_pallas.self_check import NOT_PORTABLE, probes
from kernels_pallas.tree_attention import cache_shape, tree_attention
from specjax import Shape, decode_step
from tests.kernels.packed import FORMATS, packed_shapes
from tests.kernels.test_gpu_lowering import array
from tests.step.test_kernel_paths import abstract_step
from tests.support.gpu_topology import CAPABILITY, compiled_text, needs_cuda_compiler

PROBES = probes()

pytestmark = [needs_cuda_compiler, pytest.mark.skipif(not JAX_SUITS_GPU, reason="the GPU kernels need a newer JAX")]
oldest = pytest.mark.skipif(CAPABILITY != "8.0", reason="what compiles for 8.0 uses nothing that a later card lacks")


def kernels(function, *operands, backend="portable", **options):
    text = compiled_text(functools.partial(function, backend=backend, **options), *operands)
    return text.count('custom_call_target="mosaic_gpu')


@pytest.mark.parametrize("backend", ["portable", "gpu"] if CAPABILITY == "9.0" else ["portable"])
@pytest.mark.parametrize("name", list(PROBES))
def test_every_op_compiles(name, backend):
    function, operands = PROBES[name]
    assert bool(kernels(function, *operands, backend=backend)) == (backend == "gpu" or name not in NOT_PORTABLE)


def test_an_instruction_that_the_card_lacks_is_refused():
    from kernels_pallas import gpu_lanes as lanes

    def subtract(x, out):
        (out[0],) = lanes.ptx("sub.rn.bf16x2 $0, $1, $1;", x[0], results=[jnp.int32])

    def run(x):
        return lanes.kernel(subtract, out_type=array("int32", 1), approx_math=False)(x)

    if CAPABILITY.startswith("8."):
        with pytest.raises(jax.errors.JaxRuntimeError, match="Pass pipeline failed"):
            compiled_text(run, array("int32", 1))
    else:
        assert "mosaic_gpu" in compiled_text(run, array("int32", 1))


@oldest
@pytest.mark.parametrize(
    "batch, queries, kv_heads, head_dim, planes, dtype, cache_dtype",
    [
        (32, 64, 8, 128, 2, "bfloat16", "bfloat16"),
        (1, 1, 8, 64, 2, "float16", "float8_e4m3fn"),
        (4, 8, 2, 512, 2, "bfloat16", "bfloat16"),
        (4, 4, 1, 576, 1, "bfloat16", "float8_e4m3fn"),
    ],
)
def test_attention_at_real_sizes(batch, queries, kv_heads, head_dim, planes, dtype, cache_dtype):
    q, keys = (array(dtype, batch, queries, heads, head_dim) for heads in (32, kv_heads))
    cache = array(cache_dtype, *cache_shape(36, 600, 64, kv_heads, head_dim, planes))
    integers = [array("int32", *shape) for shape in [(), (batch, 640), (batch, queries), (batch,)]]
    assert kernels(tree_attention, q, keys, keys, array("bool", batch, queries, queries), cache, *integers, scale=0.1)


@oldest
@pytest.mark.parametrize("name", FORMATS)
def test_each_packed_format(name):
    assert kernels(linear, array("bfloat16", 20, 4096), packed_shapes(name, 4096, 4096))


@oldest
def test_packed_experts_at_real_sizes():
    weights = packed_shapes("mxfp4", 32, 5760, 2880), packed_shapes("mxfp4", 32, 2880, 2880)
    operands = array("bfloat16", 512, 2880), array("int32", 512, 4), weights, None
    assert kernels(through_experts, *operands, activate=jnp.multiply) == 2


@pytest.mark.skipif(CAPABILITY != "9.0", reason="the kernel is Hopper's")
@pytest.mark.parametrize("hidden, inner", [(2048, 768), (2880, 2880)])
def test_many_tokens_experts_at_real_sizes(hidden, inner):
    weights = array("bfloat16", 32, hidden, 2 * inner), array("bfloat16", 32, inner, hidden)
    biases = array("bfloat16", 32, 2 * inner), array("bfloat16", 32, hidden)
    operands = array("bfloat16", 512, hidden), array("int32", 512, 4), weights, biases
    assert kernels(through_experts, *operands, activate=jnp.multiply, backend="gpu") == 3


@oldest
def test_a_whole_round_takes_nothing_of_hoppers(monkeypatch):
    pair, state, batch, _ = abstract_step("portable", "dspark", monkeypatch)
    text = compiled_text(functools.partial(decode_step, shape=Shape(7, 8, 32)), pair, state, batch)
    assert text.count('custom_call_target="mosaic_gpu') > 12

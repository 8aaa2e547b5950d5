"""The GPU kernels lower for CUDA on any machine, which catches layout and shared-memory errors."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest

from kernels_pallas.accept import choose, cutoffs, walk
from kernels_pallas.backend import JAX_SUITS_GPU
from kernels_pallas.delta_rule import Places, Tokens, through_tiles
from kernels_pallas.experts import Rule, mix_experts, project_and_route, route, through_experts
from kernels_pallas.linear import linear, project_qkv, split_heads
from kernels_pallas.self_check import NOT_PORTABLE, probes
from kernels_pallas.tree_attention import cache_shape, padded_head_dim, tree_attention
from tests.kernels.packed import FORMATS, packed_shapes
from tests.support.marks import exhaustive, slow

PROBES = probes()

pytestmark = pytest.mark.skipif(not JAX_SUITS_GPU, reason="the GPU kernels need a newer JAX")


def array(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, dtype)


def lowered(function, *args, backend="gpu", **options):
    traced = jax.jit(functools.partial(function, backend=backend, **options)).trace(*args)
    return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    "batch, queries, scratch, heads, kv_heads, head_dim, page_size, dtype",
    [
        (1, 1, 1, 32, 8, 128, 64, "bfloat16"),
        (32, 8, 8, 32, 8, 128, 64, "bfloat16"),
        (32, 64, 64, 32, 8, 128, 64, "bfloat16"),
        (2, 12, 200, 15, 5, 40, 16, "float16"),
        (1, 128, 128, 2, 1, 256, 128, "bfloat16"),
        exhaustive(1, 5, 5, 32, 4, 512, 64, "bfloat16"),
        exhaustive(32, 64, 64, 32, 4, 512, 64, "bfloat16"),
    ],
)
def test_tree_attention(batch, queries, scratch, heads, kv_heads, head_dim, page_size, dtype):
    keys = array(dtype, batch, scratch, kv_heads, head_dim)
    cache = array(dtype, *cache_shape(36, 6000, page_size, kv_heads, padded_head_dim("gpu", head_dim, kv_heads)))
    integers = [array("int32", *shape) for shape in [(), (batch, 640), (batch, queries), (batch,)]]
    q, mask = array(dtype, batch, queries, heads, head_dim), array("bool", batch, queries, scratch)
    assert "mosaic_gpu" in lowered(tree_attention, q, keys, keys, mask, cache, *integers, scale=0.1)


@pytest.mark.parametrize("batch, heads", [(1, 128), (32, 128), (32, 16)])
def test_latent_attention_with_partial_results(batch, heads):
    shapes = [(batch, 4, heads, 576), (batch, 4, 1, 576), (61, 1, 999, 64, 576)]
    q, keys, cache = (array("bfloat16", *shape) for shape in shapes)
    integers = [array("int32", *shape) for shape in [(), (batch, 640), (batch, 4), (batch,)]]
    mask = array("bool", batch, 4, 4)
    assert "mosaic_gpu" in lowered(tree_attention, q, keys, keys, mask, cache, *integers, scale=0.1, partial=True)


@pytest.mark.parametrize(
    "batch, kv_heads, head_dim, planes, dtype",
    [(1, 8, 128, 2, "bfloat16"), exhaustive(32, 8, 64, 2, "float16"), exhaustive(1, 1, 576, 1, "bfloat16")],
)
def test_attention_over_fp8_pages(batch, kv_heads, head_dim, planes, dtype):
    q, keys = (array(dtype, batch, 4, heads, head_dim) for heads in (32, kv_heads))
    cache = array("float8_e4m3fn", *cache_shape(36, 6000, 64, kv_heads, head_dim, planes))
    integers = [array("int32", *shape) for shape in [(), (batch, 640), (batch, 4), (batch,)]]
    mask = array("bool", batch, 4, 4)
    assert "mosaic_gpu" in lowered(tree_attention, q, keys, keys, mask, cache, *integers, scale=0.1)


@pytest.mark.parametrize(
    "name, rows, kernel",
    [
        ("int4-zeros", 1, "gated_linear_int4"),
        ("fp8-activations", 33, "rows_to_fp8"),
        ("int4", 2048, None),
        slow("fp8-block", 200, "gated_linear_e4m3"),
        *[exhaustive(name, 9, f"gated_linear_{code}") for name, (code, _, _) in FORMATS.items()],
    ],
)
def test_packed_weights_take_the_kernel_for_the_rows_it_suits(name, rows, kernel):
    def product(x, weight, gain, backend):
        return linear(x, weight, gain=gain, gated=True, ahead=weight, backend=backend)

    operands = array("bfloat16", rows, 4096), packed_shapes(name, 24576, 4096), array("bfloat16", 4096)
    text = lowered(product, *operands)
    assert kernel in text if kernel else "mosaic_gpu" not in text


@pytest.mark.parametrize("name, tokens", [slow("mxfp4", 1), exhaustive("fp8-block", 2048)])
def test_packed_experts(name, tokens):
    weights = packed_shapes(name, 128, 5760, 2880), packed_shapes(name, 128, 2880, 2880)
    biases = array("bfloat16", 128, 5760), array("bfloat16", 128, 2880)
    operands = array("bfloat16", tokens, 2880), array("int32", tokens, 4), weights, biases
    text = lowered(through_experts, *operands, activate=lambda gate, up: jax.nn.sigmoid(gate) * up.clip(-7, 7))
    assert "experts_up" in text and "experts_down" in text


@pytest.mark.exhaustive
def test_packed_experts_with_no_gate():
    weights = packed_shapes("nvfp4", 128, 1856, 2688), packed_shapes("nvfp4", 128, 2688, 1856)
    operands = array("bfloat16", 4, 2688), array("int32", 4, 6), weights, None
    assert "experts_up" in lowered(through_experts, *operands, activate=lambda up: up * up)


@pytest.mark.parametrize("tokens, inner, kernel", [(4, 768, True), (2048, 2880, True), (4, 96, False)])
def test_experts_take_the_kernel_for_the_shapes_it_suits(tokens, inner, kernel):
    weights = array("bfloat16", 128, 2880, 2 * inner), array("bfloat16", 128, inner, 2880)
    biases = array("bfloat16", 128, 2 * inner), array("bfloat16", 128, 2880)
    operands = array("bfloat16", tokens, 2880), array("int32", tokens, 8), weights, biases
    text = lowered(through_experts, *operands, activate=lambda gate, up: jax.nn.sigmoid(gate) * up.clip(-7, 7))
    assert ("mosaic_gpu" in text) == kernel


@pytest.mark.parametrize("under", ["jit", slow("vmap"), slow("grad")])
def test_xla_knows_that_many_tokens_experts_write_their_counters(under):
    """Or two calls with the same choices would share them, and the second would find its jobs taken."""

    def run(x, choices, weights, backend):
        def experts(x):
            return through_experts(x, choices, weights, None, jnp.multiply, backend)

        if under == "grad":  # of something else, as in training on a frozen target
            return jax.grad(lambda scale: (scale * experts(x)).sum())(1.0)
        return jax.vmap(experts)(jnp.stack([x, -x])) if under == "vmap" else experts(x)

    weights = array("bfloat16", 8, 128, 128), array("bfloat16", 8, 64, 128)
    text = lowered(run, array("bfloat16", 128, 128), array("int32", 128, 2), weights)
    products = [line for line in text.splitlines() if "experts_up" in line or "experts_down" in line]
    assert [line.count("#stablehlo.output_operand_alias") for line in products if "@mosaic_gpu" in line] == [1, 1]


@pytest.mark.parametrize("scoring", ["softmax", slow("sigmoid")])
def test_route(scoring):
    rule = Rule(per_token=8, scoring=scoring, normalise=True)
    assert "experts_route" in lowered(route, array("float32", 5, 72), array("float32", 72), rule=rule)


@pytest.mark.parametrize("hidden, launches", [(2048, 3), slow(2880, 4)])
def test_one_tokens_router_and_experts_leave_nothing_to_xla(hidden, launches):
    def layer(x, router, weights, biases, *, backend):
        rule = Rule(per_token=8, scoring="softmax", normalise=True)
        choices, shares = project_and_route(x, router, rule=rule, backend=backend)
        options = {"weights": weights, "biases": biases, "activate": jax.numpy.multiply}
        return mix_experts(x, choices, shares, **options, residual=x, backend=backend)

    weights = array("bfloat16", 128, hidden, 1536), array("bfloat16", 128, 768, hidden)
    biases = array("bfloat16", 128, 1536), array("bfloat16", 128, hidden)
    text = lowered(layer, array("bfloat16", 1, hidden), array("bfloat16", hidden, 128), weights, biases)
    assert text.count("@mosaic_gpu") == launches and "stablehlo.add" not in text


def test_delta_rule():
    keys, gates = array("float32", 32, 64, 16, 128), array("float32", 32, 64, 32)
    tokens = Tokens(keys, keys, array("float32", 32, 64, 32, 128), gates, gates)
    places = Places(array("int32", 32), array("int32", 32, 2), array("int32", 32, 2))
    text = lowered(through_tiles, tokens, array("float32", 9000, 32, 128, 128), places)
    assert "delta_rule" in text and "output_operand_alias" in text


@pytest.mark.parametrize("rows, vocab", [(1, 259), (32, 151936)])
def test_cutoffs_and_choose(rows, vocab):
    logits, option = array("float32", rows, vocab), array("float32", rows)
    text = lowered(cutoffs, logits, option, array("int32", rows), option, option)
    assert "mosaic_gpu" in text
    assert "stablehlo.while" not in text and "stablehlo.case" not in text, "these would wait for the host"
    assert "mosaic_gpu" in lowered(choose, logits, option, option, array("int32", rows, 2))


@pytest.mark.parametrize("nodes", [1, 100])
def test_walk(nodes):
    assert "mosaic_gpu" in lowered(walk, *[array("int32", 3, nodes)] * 3, array("int32", 3))


def test_top_k():
    from kernels_pallas.accept.gpu_top_k import top_k

    assert "mosaic_gpu" in lowered(lambda scores, backend: top_k(scores, 8), array("float32", 4, 32000))


@pytest.mark.parametrize(
    "rows, columns, gated, kernel",
    [(1, 4096, False, True), (64, 24576, True, True), (65, 4096, False, False), (1, 259, False, False)],
)
def test_linear_takes_the_kernel_for_the_shapes_it_suits(rows, columns, gated, kernel):
    def product(x, weight, gain, backend):
        return linear(x, weight, gain=gain, gated=gated, backend=backend)

    operands = [array("bfloat16", *shape) for shape in [(rows, 4096), (4096, columns), (4096,)]]
    assert ("mosaic_gpu" in lowered(product, *operands)) == kernel


def test_linear_gated_by_gelu():
    def product(x, weight, backend):
        return linear(x, weight, gated=True, activation="gelu_tanh", backend=backend)

    assert "mosaic_gpu" in lowered(product, array("bfloat16", 8, 1152), array("bfloat16", 1152, 13824))


def test_project_qkv():
    operands = array("bfloat16", 5, 4096), array("bfloat16", 4096, 6144), array("float32", 2, 5, 64)
    assert "mosaic_gpu" in lowered(project_qkv, *operands, heads=32)


@pytest.mark.parametrize("head_dim, picks", [(128, True), (256, False)])
def test_split_heads(head_dim, picks):
    def split(qkv, rope, gain, rows, backend):
        return split_heads(qkv, rope, heads=14, head_gains=(gain, gain), rows=rows if picks else None, backend=backend)

    operands = array("bfloat16", 300, 18 * head_dim), array("float32", 2, 300, head_dim // 2)
    assert "mosaic_gpu" in lowered(split, *operands, array("bfloat16", head_dim), array("int32", 384))


@pytest.mark.parametrize("name", [name for name in PROBES if name not in NOT_PORTABLE])
def test_the_portable_kernels(name):
    function, operands = PROBES[name]
    assert "mosaic_gpu" in lowered(function, *operands, backend="portable")


def test_two_programs_share_a_kernel_so_that_it_compiles_once():
    args = array("bfloat16", 8, 256), array("bfloat16", 256, 256)
    texts = lowered(linear, *args), lowered(lambda x, w, backend: linear(2 * x, w, backend=backend), *args)
    first, second = (re.findall(r'kernel_hash = ".*?", ', text) for text in texts)
    assert len(first) == 1 and first == second


@pytest.mark.parametrize("rows, takes_it", [(256, True), (1024, True), (200, False), (384, False)])
def test_a_gated_product_of_many_rows_takes_its_kernel_if_the_tiles_fill_the_card(rows, takes_it):
    text = lowered(linear, array("bfloat16", rows, 4096), array("bfloat16", 4096, 24576), gated=True)
    assert ("gated_tiles" in text) == takes_it

"""Products with a low-rank part for each row, on every backend, against float64 NumPy."""

import functools

import jax
import numpy as np
import pytest

from kernels_pallas.backend import JAX_SUITS_GPU
from kernels_pallas.linear import LowRank, linear, project_qkv, split_heads
from tests.kernels.packed import packed_shapes, random_weight
from tests.kernels.test_linear import EPS, assert_close, drawer, normalise
from tests.support.marks import exhaustive, slow


def operands(rows, inputs, widths, rank, packed=None):
    """The last is the product that the others stand for. Rows take three adapters and none in turn."""
    draw = drawer()
    columns = sum(widths)
    x, gain, bias = draw(rows, inputs, scale=0.3), draw(inputs), draw(columns)
    weight = draw(inputs, columns, scale=inputs**-0.5)
    matrix = np.float64(weight)
    if packed:
        weight, transposed = random_weight(packed, columns, inputs)
        matrix = transposed.T
    down, up = draw(3, len(widths), rank, inputs, scale=inputs**-0.5), draw(3, rank, columns, scale=rank**-0.5)
    ids = np.int32(np.arange(2, 2 + rows) % 4)
    normed = normalise(x, gain)
    expected = normed @ matrix + np.float64(bias)
    for row in np.flatnonzero(ids):
        ups = np.split(np.float64(up[ids[row] - 1]), np.cumsum(widths)[:-1], 1)
        downs = np.float64(down[ids[row] - 1])
        expected[row] += np.concatenate([a @ normed[row] @ b for a, b in zip(downs, ups, strict=True)])
    factors = LowRank(down=down, up=up, ids=ids, widths=widths)
    return x, weight, {"low_rank": factors, "gain": gain, "bias": bias, "eps": EPS}, expected


@pytest.mark.parametrize(
    "rows, inputs, widths, rank, packed",
    [
        (1, 1024, (512, 512), 16, None),
        exhaustive(5, 768, (256,), 3, None),
        exhaustive(40, 512, (512, 256, 256), 64, None),
        exhaustive(70, 256, (256, 256), 8, None),
        exhaustive(4, 256, (192, 192), 8, None),
        exhaustive(6, 1024, (512, 512), 16, "int4"),
        exhaustive(33, 512, (512,), 24, "fp8-block"),
    ],
)
def test_each_row_gains_its_own_adapters_product(rows, inputs, widths, rank, packed, backend):
    x, weight, options, expected = operands(rows, inputs, widths, rank, packed)
    gated = len(widths) == 2
    if gated:
        gate, values = np.split(expected, 2, 1)
        expected = gate / (1 + np.exp(-gate)) * values
    residual = drawer()(*expected.shape)
    out = linear(x, weight, gated=gated, residual=residual, backend=backend, **options)
    assert_close(out, expected + np.float64(residual))


@pytest.mark.parametrize("rows, packed", [slow(7, None), exhaustive(20, "int8")])
def test_the_heads_are_turned_after_that(rows, packed, backend):
    x, weight, options, expected = operands(rows, 512, (512, 256, 256), 16, packed)
    angles = np.random.default_rng(1).uniform(0, 6, (rows, 64))
    rope = np.float32([np.cos(angles), np.sin(angles)])
    heads = project_qkv(x, weight, rope, heads=4, backend=backend, **options)
    for actual, wanted in zip(heads, split_heads(np.float32(expected), rope, heads=4), strict=True):
        assert_close(actual, np.float64(wanted))


@pytest.mark.skipif(not JAX_SUITS_GPU, reason="the GPU kernels need a newer JAX")
@pytest.mark.parametrize("rows, rank, packed", [slow(1, 16, None), exhaustive(20, 32, None), exhaustive(3, 8, "int4")])
def test_on_a_gpu_it_is_one_more_launch(rows, rank, packed):
    def array(*shape, dtype="bfloat16"):
        return jax.ShapeDtypeStruct(shape, dtype)

    factors = LowRank(
        down=array(2, 2, rank, 4096), up=array(2, rank, 24576), ids=array(rows, dtype="int32"), widths=(12288, 12288)
    )
    weight = packed_shapes(packed, 24576, 4096) if packed else array(4096, 24576)
    product = jax.jit(functools.partial(linear, gated=True, backend="gpu"))
    traced = product.trace(array(rows, 4096), weight, low_rank=factors, gain=array(4096))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("@mosaic_gpu") == 2 and "dot_general" not in text

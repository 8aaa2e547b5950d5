"""One suite for every backend of the fused products, against float64 NumPy."""

import jax.numpy as jnp
import numpy as np
import pytest

from kernels_pallas.linear import linear, project_qkv, split_heads

EPS = 1e-2  # large enough for the result to show it


def drawer(dtype="bfloat16"):
    rng = np.random.default_rng(0)
    return lambda *shape, scale=1.0: (rng.normal(size=shape) * scale).astype(jnp.dtype(dtype))


def normalise(x, gain):
    x = np.float64(x)
    return x if gain is None else x / np.sqrt((x * x).mean(-1, keepdims=True) + EPS) * np.float64(gain)


def product(x, weight, gain, bias):
    return normalise(x, gain) @ np.float64(weight) + (0 if bias is None else np.float64(bias))


def assert_close(actual, expected, tolerance=8e-3):
    assert actual.shape == expected.shape
    errors = np.linalg.norm(np.float64(actual) - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert errors.max() < tolerance


@pytest.mark.parametrize(
    "rows, inputs, columns, parts",
    [
        (1, 64, 128, ""),
        (1, 2048, 512, "gain gated"),
        (5, 960, 384, "gain bias residual"),
        (19, 4096, 256, "residual"),
        (33, 384, 1152, "gain bias gated residual"),
        (64, 512, 25600, "gain float32"),
        (64, 1024, 24576, "gain gated"),
        (8, 1536, 4096, "residual"),
        (40, 320, 38400, "gain"),
        (65, 128, 256, "gain gated"),
        (128, 64, 16384, "gated gelu"),
        (256, 448, 24576, "gain gated"),
        (1024, 320, 8192, "gain gated"),
        (200, 256, 384, "residual"),
        (7, 1152, 1536, "gain gated gelu"),
        (3, 40, 259, "gain bias residual float32"),
    ],
)
def test_linear_matches_a_direct_computation(rows, inputs, columns, parts, backend):
    draw, gated = drawer(), "gated" in parts
    x, weight = draw(rows, inputs, scale=0.3), draw(inputs, columns, scale=inputs**-0.5)
    shapes = {"gain": (inputs,), "bias": (columns,), "residual": (rows, columns // (1 + gated))}
    given = {name: draw(*shape) if name in parts else None for name, shape in shapes.items()}
    dtype = "float32" if "float32" in parts else None
    activation = "gelu_tanh" if "gelu" in parts else "silu"
    out = linear(x, weight, **given, eps=EPS, gated=gated, activation=activation, dtype=dtype, backend=backend)

    expected = product(x, weight, given["gain"], given["bias"])
    if gated:
        gate, values = np.split(expected, 2, axis=1)
        gelu = gate * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3))) / 2
        expected = (gelu if "gelu" in parts else gate / (1 + np.exp(-gate))) * values
    assert out.dtype == (dtype or "bfloat16")
    assert_close(out, expected + (np.float64(given["residual"]) if "residual" in parts else 0))


@pytest.mark.parametrize(
    "rows, heads, kv_heads, head_dim, parts",
    [
        (1, 8, 2, 128, "gain heads"),
        (37, 7, 1, 128, "bias"),
        (6, 4, 2, 64, "gain heads"),
        (70, 2, 2, 128, "heads"),
        (130, 14, 2, 128, "gain bias"),
        (3, 5, 1, 256, "heads"),
    ],
)
def test_project_qkv_norms_and_turns_queries_and_keys(rows, heads, kv_heads, head_dim, parts, backend):
    draw, inputs, columns = drawer(), 512, (heads + 2 * kv_heads) * head_dim
    x, weight = draw(rows, inputs, scale=0.3), draw(inputs, columns, scale=inputs**-0.5)
    gain, bias = draw(inputs) if "gain" in parts else None, draw(columns) if "bias" in parts else None
    head_gains = tuple(draw(2, head_dim)) if "heads" in parts else None
    angles = np.float32(draw(rows, head_dim // 2, scale=3))
    rope = np.stack([np.cos(angles), np.sin(angles)])
    out = project_qkv(
        x, weight, rope, heads=heads, gain=gain, eps=EPS, bias=bias, head_gains=head_gains, backend=backend
    )

    expected = np.split(product(x, weight, gain, bias).reshape(rows, -1, head_dim), [heads, heads + kv_heads], 1)
    for kind, head_gain in enumerate(head_gains or (None, None)):
        real, imaginary = np.split(normalise(expected[kind], head_gain), 2, axis=-1)
        turned = (real + 1j * imaginary) * np.exp(1j * angles)[:, None]
        expected[kind] = np.concatenate([turned.real, turned.imag], -1)
    for actual, wanted in zip(out, expected, strict=True):
        assert actual.dtype == x.dtype
        assert_close(actual, wanted)


def test_split_heads_takes_keys_and_values_without_queries(backend):
    draw = drawer()
    qkv, rope, gains = draw(9, 10 * 128), np.float32(draw(2, 9, 64)), tuple(draw(2, 128))
    options = {"head_gains": gains, "eps": EPS, "backend": backend}
    none, *found = split_heads(qkv[:, 6 * 128 :], rope, heads=0, **options)
    assert none.shape == (9, 0, 128)
    np.testing.assert_array_equal(np.float32(found), np.float32(split_heads(qkv, rope, heads=6, **options)[1:]))


def test_split_heads_picks_rows_and_gives_zeros_past_the_last(backend):
    draw = drawer()
    qkv, rope, gains = draw(9, 10 * 128), np.float32(draw(2, 9, 64)), tuple(draw(2, 128))
    qkv[8] = np.nan
    rows = np.array([7, 9, 0, 0, 3, 12], np.int32)
    options = {"heads": 6, "head_gains": gains, "eps": EPS, "backend": backend}
    for picked, whole in zip(
        split_heads(qkv, rope, rows=rows, **options), split_heads(qkv, rope, **options), strict=True
    ):
        wanted = np.concatenate([np.float32(whole), np.zeros((4, *whole.shape[1:]))])[rows]
        np.testing.assert_array_equal(np.float32(picked), wanted)


def test_float32_keeps_its_precision(backend):
    draw = drawer("float32")
    x, weight, gain = draw(3, 128), draw(128, 128), draw(128)
    assert_close(linear(x, weight, gain=gain, eps=EPS, backend=backend), product(x, weight, gain, None), 1e-5)


def test_the_kernel_gives_a_row_the_same_bits_in_any_batch(backend):
    if backend != "gpu":
        pytest.skip("XLA makes no such promise")
    draw = drawer()
    x, weight, gain = draw(64, 2048), draw(2048, 1024), draw(2048)
    few, many = (linear(rows, weight, gain=gain, dtype="float32", backend=backend) for rows in (x[61:], x))
    np.testing.assert_array_equal(few, many[61:])


def test_a_nan_stays_in_its_row(backend):
    draw = drawer()
    x = draw(8, 512)
    x[[2, 7], 64] = np.nan
    out = linear(x, draw(512, 256), gain=draw(512), backend=backend)
    assert np.isnan(np.float32(out)).any(1).nonzero()[0].tolist() == [2, 7]


def test_bad_shapes_are_named():
    draw = drawer()
    with pytest.raises(ValueError, match="cannot multiply"):
        linear(draw(2, 8), draw(4, 8))
    with pytest.raises(ValueError, match="residual has shape"):
        linear(draw(2, 8), draw(8, 8), gated=True, residual=draw(2, 8))
    with pytest.raises(ValueError, match="query heads"):
        project_qkv(draw(2, 8), draw(8, 20), np.float32(draw(2, 2, 2)), heads=2)

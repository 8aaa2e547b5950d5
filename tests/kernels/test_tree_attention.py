"""One suite for every backend of tree attention, against a float64 loop in NumPy."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kernels_pallas import chip
from kernels_pallas.tree_attention import (
    cache_shape,
    padded_head_dim,
    reference,
    tree_attention,
    unsupported,
    write_cache,
)
from kernels_pallas.tree_attention.gpu_outliers import outliers
from tests.support.marks import exhaustive


@dataclass(frozen=True)
class Case:
    lengths: tuple
    queries: int
    scratch: int
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 128
    page_size: int = 64
    window: int | None = None
    dtype: str = "bfloat16"
    planes: int = 2
    fp8: bool = False


CASES = {
    "plain": Case((300,), 1, 1, heads=8),
    "uneven-batch": Case((0, 1, 63, 64, 65, 700), 4, 4),
    "split-context": Case((2100,), 16, 16, heads=8),
    "two-long-of-many": Case((1100, *range(3, 45, 5), 1500), 2, 2, heads=16, kv_heads=8, head_dim=64),
    "frontier": Case((77, 130), 4, 21),
    "128-nodes": Case((150,), 128, 128),
    "window": Case((5, 333, 640), 7, 7, window=100),
    "tiny-window": Case((40,), 8, 8, window=3, page_size=16),
    "head-32-padded": Case((90, 17), 5, 5, head_dim=32, page_size=16),
    "head-64-group-3": Case((200, 31), 12, 12, heads=15, kv_heads=5, head_dim=64, page_size=32),
    "head-256": Case((140,), 6, 6, head_dim=256),
    "head-512": Case((140, 3), 6, 6, heads=8, kv_heads=1, head_dim=512),
    "no-grouping": Case((260,), 3, 3, heads=2, page_size=128),
    "many-requests": Case((0, 200, *range(3, 80, 5)), 3, 3, kv_heads=4, head_dim=64, window=70),
    "group-7-wide-scratch": Case((330,), 10, 256, heads=7, kv_heads=1, head_dim=160),
    "many-requests-head-128": Case((400, *range(3, 80, 10)), 20, 20, heads=16, kv_heads=4, page_size=32),
    "long-head-256": Case((900, 5), 16, 16, heads=8, head_dim=256),
    "prompt": Case((0, 64, 128, 700, 191, 5), 64, 64, heads=32, kv_heads=8),
    "prompt-page-16": Case((*range(0, 400, 23),), 40, 150, heads=20, kv_heads=4, head_dim=64, page_size=16, window=90),
    "prompt-page-128": Case((300, *range(1, 200, 13)), 32, 32, heads=32, kv_heads=8, page_size=128, dtype="float16"),
    "latent": Case((150, 9), 5, 5, kv_heads=1, head_dim=576, planes=1),
    "latent-128-heads": Case((1100,), 4, 4, heads=128, kv_heads=1, head_dim=576, planes=1),
    "latent-batch": Case((0, *range(3, 300, 12)), 5, 5, heads=16, kv_heads=1, head_dim=576, planes=1, page_size=16),
    "latent-long-of-many": Case((*range(3, 70, 3), 1100), 2, 2, heads=16, kv_heads=1, head_dim=576, planes=1),
    "latent-tiles": Case((0, 64, 100, 333), 63, 63, heads=16, kv_heads=1, head_dim=576, planes=1),
    "latent-tiles-of-320": Case((0, 150), 64, 64, heads=32, kv_heads=1, head_dim=320, planes=1, page_size=32),
    "head-512-split": Case((700,), 5, 5, heads=16, head_dim=512),
    "head-512-tiles": Case((0, 64, 100, 333), 40, 40, heads=16, head_dim=512),
    "latent-narrow": Case((70, 9), 5, 5, kv_heads=1, head_dim=32, planes=1),
    "fp8": Case((0, 63, 65, 700), 4, 4, fp8=True),
    "fp8-many-requests": Case((1500, *range(3, 200, 11)), 2, 70, heads=16, kv_heads=8, page_size=32, fp8=True),
    "fp8-head-64-float16": Case((37, 340), 3, 3, head_dim=64, page_size=16, dtype="float16", fp8=True),
    "fp8-latent": Case((450, 9), 5, 5, kv_heads=1, head_dim=576, planes=1, fp8=True),
    "float16": Case((37, 140), 3, 3, dtype="float16"),
    "page-24": Case((37, 140), 3, 3, page_size=24),
    "page-1": Case((37, 140), 3, 3, page_size=1, dtype="float32"),
    "page-5": Case((37, 140), 3, 3, page_size=5, dtype="float32"),
    "float32": Case((37, 140), 3, 3, dtype="float32"),
}


def cache_dtype(case):
    return jnp.dtype(jnp.float8_e4m3fn if case.fp8 else case.dtype)


def build(case, backend):
    """The kernel's arguments and the right answer. Every cache row that no request owns holds NaN."""
    rng = np.random.default_rng(0)
    batch, size, dim = len(case.lengths), case.page_size, case.head_dim

    def draw(*shape):
        return rng.normal(size=shape).astype(jnp.dtype(case.dtype))

    q = draw(batch, case.queries, case.heads, dim)
    k, v = draw(2, batch, case.scratch, case.kv_heads, dim)
    v = k if case.planes == 1 else v
    mask = rng.random((batch, case.queries, case.scratch)) < 0.5
    mask[0, 0] = case.lengths[0] > 0  # with no context either, this query sees nothing
    positions = np.array(case.lengths)[:, None] + rng.integers(0, 6, (batch, case.queries))
    starts = np.maximum(positions - case.window + 1, 0) if case.window else positions % 2

    width = max(case.lengths) // size + 3
    table = rng.permutation(batch * width).reshape(batch, width).astype(np.int32)
    padded = padded_head_dim(backend, dim, case.kv_heads)
    cache = np.full((3, case.planes, batch * width, size, case.kv_heads, padded), np.nan, cache_dtype(case))
    expected, totals = np.zeros(q.shape), np.zeros((*q.shape[:3], 1))
    for b, length in enumerate(case.lengths):
        t = np.arange(length)
        prefix = draw(case.planes, length, case.kv_heads, dim).astype(cache.dtype).astype(q.dtype)
        cache[1][:, table[b, t // size], t % size] = np.pad(prefix, [(0, 0)] * 3 + [(0, padded - dim)])
        joined = np.concatenate([prefix[[0, -1]], np.stack([k[b], v[b]])], 1).astype(np.float64)
        keys, values = joined.repeat(case.heads // case.kv_heads, 2)
        for i in range(case.queries):
            seen = np.concatenate([t >= starts[b, i], mask[b, i]])
            if seen.any():
                weights = np.exp(np.einsum("hd,thd->th", q[b, i].astype(np.float64), keys[seen]) * dim**-0.5)
                expected[b, i] = np.einsum("th,thd->hd", weights / weights.sum(0), values[seen])
                totals[b, i, :, 0] = weights.sum(0)
    cache = cache.reshape(cache_shape(3, batch * width, size, case.kv_heads, padded, case.planes))
    return (q, k, v, mask, cache, 1, table, starts.astype(np.int32), np.int32(case.lengths)), (expected, totals)


@pytest.mark.parametrize(
    "name",
    [
        exhaustive(name) if name.startswith(("fp8-", "prompt")) or "tiles" in name or "512-" in name else name
        for name in CASES
    ],
)
def test_matches_a_direct_computation_or_says_why_it_cannot_run(name, backend):
    case = CASES[name]
    args, (expected, _) = build(case, backend)
    options = {"scale": case.head_dim**-0.5, "backend": backend}
    sizes = {"head_dim": case.head_dim, "page_size": case.page_size, "planes": case.planes}
    if unsupported(backend, dtype=case.dtype, cache_dtype=cache_dtype(case), **sizes):
        assert case.dtype != "bfloat16" or case.fp8 or (name == "page-24" and backend.startswith("tpu"))
        with pytest.raises(ValueError, match="cannot run"):
            tree_attention(*args, **options)
        return
    with jax.default_matmul_precision("highest" if case.dtype == "float32" else "default"):
        out = tree_attention(*args, **options)
    assert out.dtype == case.dtype
    np.testing.assert_allclose(np.float64(out), expected, atol=2e-5 if case.dtype == "float32" else 2e-2)


@pytest.mark.parametrize(
    "name", ["uneven-batch", "many-requests", "two-long-of-many", "latent", exhaustive("latent-tiles")]
)
def test_partial_results_come_with_their_denominators(name, backend):
    args, (expected, totals) = build(CASES[name], backend)
    out, log_totals = tree_attention(*args, scale=CASES[name].head_dim ** -0.5, backend=backend, partial=True)
    np.testing.assert_allclose(np.float64(out), expected, atol=2e-2)
    np.testing.assert_allclose(np.exp(log_totals), totals, rtol=1e-2)


@pytest.mark.parametrize(
    "name, looped", [("uneven-batch", False), ("window", True), exhaustive("latent-long-of-many", True)]
)
def test_the_reference_in_a_gpus_large_blocks(name, looped, monkeypatch):
    """Looped, there is room for one request's smallest block at a time."""
    args, (expected, _) = build(CASES[name], "reference")
    if looped:
        monkeypatch.setattr(reference, "_GPU_UNLOOPED_BYTES", 0)
        monkeypatch.setattr(reference, "_GPU_TURN_BYTES", 0)
    with chip.tracing_for(chip.Card("a card", 100, "gpu")):
        traced = jax.jit(lambda *args: reference.attend(*args, scale=CASES[name].head_dim ** -0.5)).trace(*args)
        run = traced.lower(lowering_platforms=("cpu",)).compile()
    assert ("while" in str(traced.jaxpr)) == looped
    np.testing.assert_allclose(np.float64(run(*args)), expected, atol=2e-2)


@pytest.mark.parametrize(
    "batches, apart",
    [
        ([17] * 32, []),
        ([3] * 31 + [449], [31]),
        ([110, 3, 111, 110] + [3] * 28, [2, 0, 3]),
        ([200] * 6 + [3] * 26, []),  # the two that stayed would take as long as before
        ([40] + [10] * 255, []),  # it ends long before the rest
        ([9] + [1] * 15, []),
        ([0] * 16, []),
    ],
)
def test_only_contexts_that_would_hold_up_a_gpu_are_set_apart(batches, apart):
    found = outliers(jnp.array(batches), blocks=8, splits=8, most=4)
    assert found.tolist() == apart + [-1] * (4 - len(apart))


def test_bad_shapes_are_named():
    (q, k, v, mask, cache, *rest), _ = build(CASES["frontier"], "reference")
    with pytest.raises(ValueError, match="3 query heads"):
        tree_attention(q[:, :, :3], k, v, mask, cache, *rest, scale=1.0)
    with pytest.raises(ValueError, match="dtype"):
        tree_attention(np.float32(q), k, v, mask, cache, *rest, scale=1.0)
    with pytest.raises(ValueError, match="cache rows"):
        tree_attention(q, k, v, mask, cache[..., :128], *rest, scale=1.0)


def test_write_pads_heads_and_drops_negative_rows():
    kv = jnp.arange(1.0, 25).reshape(1, 2, 3, 2, 2)
    cache = write_cache(jnp.zeros(cache_shape(2, 2, 4, 2, 3)), kv, jnp.array([5, -1, 0]), first_layer=1)
    expected = np.zeros((2, 2, 8, 2, 3))
    expected[1, :, 5, :, :2], expected[1, :, 0, :, :2] = kv[0, :, 0], kv[0, :, 2]
    np.testing.assert_array_equal(cache.reshape(expected.shape), expected)

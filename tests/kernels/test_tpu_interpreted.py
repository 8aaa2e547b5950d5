"""The TPU kernels in Pallas's interpreter, on two cores and with race detection on, against NumPy or the reference."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractDevice, AbstractMesh

from kernels_pallas.accept import reference as accept_reference
from kernels_pallas.accept import tpu as accept
from kernels_pallas.experts import tpu as experts
from kernels_pallas.linear import tpu as linear
from kernels_pallas.tree_attention import cache_shape, tpu_write
from kernels_pallas.tree_attention import tpu as attention
from tests.kernels.packed import random_weight
from tests.kernels.test_linear import assert_close
from tests.kernels.test_tree_attention import Case, build
from tests.support.marks import exhaustive, slow

V5P = AbstractMesh((), (), abstract_device=AbstractDevice(device_kind="TPU v5", num_cores=2, platform="tpu"))


@pytest.fixture
def no_races(capsys):
    """A context that fails if a kernel in it has a race. Wait for the results inside it."""

    @contextlib.contextmanager
    def watching(**options):
        params = pltpu.InterpretParams(detect_races=True, num_cores_or_threads=2, vector_clock_size=64, **options)
        with jax.sharding.use_abstract_mesh(V5P), pltpu.force_tpu_interpret_mode(params):
            yield
        assert "RACE DETECTED" not in capsys.readouterr().out

    yield watching
    pltpu.reset_tpu_interpret_mode_state()


def attend_in_small_fetches(monkeypatch, lengths):
    """Fetches of two blocks of two pages each. Returns the result and the right one."""
    monkeypatch.setattr(attention, "BLOCK", 32)
    monkeypatch.setattr(attention, "FETCH_BYTES", 64 * 2 * 128 * 2)
    args, (expected, _) = build(Case(lengths, 2, 2, heads=2, kv_heads=1, page_size=16), "tpu")
    return np.float64(attention.attend(*map(jnp.asarray, args), scale=128**-0.5, interpret=True)), expected


def test_attention_over_several_fetches(no_races, monkeypatch):
    with no_races():
        out, expected = attend_in_small_fetches(monkeypatch, (300, 0, 33, 128))
    np.testing.assert_allclose(out, expected, atol=2e-2)


def test_a_planted_race_is_found_although_the_result_is_right(no_races, monkeypatch):
    copy_pages = attention._copy_pages

    def never_waiting(*args, wait, **others):
        if not wait:
            copy_pages(*args, wait=False, **others)

    monkeypatch.setattr(attention, "_copy_pages", never_waiting)
    with pytest.raises(AssertionError, match="RACE DETECTED"), no_races(dma_execution_mode="eager"):
        out, expected = attend_in_small_fetches(monkeypatch, (40,))
    np.testing.assert_allclose(out, expected, atol=2e-2)


def rows_of_every_kind(tile):
    """Pages of two tiles. Two runs share a tile, a tile is cut by a step's end, and single tokens lie anywhere."""
    rng = np.random.default_rng(0)
    aligned = np.arange(4 * tile, 6 * tile)
    path = np.full(tile + 3, -1)
    path[[0, 2, 3, tile]] = np.arange(tile - 2, tile + 2)
    unaligned = np.arange(8 * tile + 5, 10 * tile + 9)
    continued = np.arange(tile + 2, tile + 4)
    anywhere = rng.permutation(np.arange(12 * tile, 40 * tile))[:25]
    return np.int32([*aligned, *path, *continued, *unaligned, *anywhere, -1, 2 * tile])


@pytest.mark.parametrize(
    "dtype, planes",
    [("bfloat16", 2), exhaustive("float8_e4m3fn", 1), exhaustive("float32", 2), exhaustive("bfloat16", 1)],
)
def test_the_cache_is_written_exactly_and_nowhere_else(dtype, planes, no_races, monkeypatch):
    dtype = jnp.dtype(dtype)
    tile = 32 // dtype.itemsize
    monkeypatch.setattr(tpu_write, "MOST_TOKENS", 4 * tile)
    monkeypatch.setattr(tpu_write, "TOKEN_VALUES", 2 * planes * 128)
    rng = np.random.default_rng(1)
    rows = rows_of_every_kind(tile)
    cache = rng.normal(size=cache_shape(6, 20, 2 * tile, 1, 128, planes)).astype(dtype)
    kv = rng.normal(size=(4, planes, len(rows), 128)).astype(dtype)
    kv[:, :, rows < 0] = np.nan
    kv[0, 0, 2 * tile + 2] = np.nan  # which must stay in its own row

    expected = cache.reshape(6, planes, -1, 128).copy()
    expected[1:5, :, rows[rows >= 0]] = kv[:, :, rows >= 0]
    with no_races():
        written = np.float32(tpu_write.write(*map(jnp.asarray, (cache, kv, rows, 1)), interpret=True))
    np.testing.assert_array_equal(written.reshape(expected.shape), np.float32(expected))


def test_a_prompts_whole_tiles_are_not_read_and_rejected_nodes_are_not_touched():
    prompt = np.arange(64, 64 + 40)
    tree = [7, -1, -1, 8, -1, -1, -1, -1]
    rows = jnp.array([[*prompt, *[-1] * 8, *tree, *[-1] * 8]])
    lists, whole, patched = tpu_write._sort_into_tiles(rows, 16)
    assert (whole.tolist(), patched.tolist()) == ([2], [2])
    assert lists.whole[0, 0, :2].tolist() == [0, 16] and lists.patched[0, 0, :2].tolist() == [32, 48]


def swiglu(gate, up):
    return jax.nn.silu(gate) * up


def mixed(x, choices, shares, weights, biases=None, groups=1):
    options = {"activate": swiglu, "groups": groups, "interpret": True}
    run = jax.jit(functools.partial(experts.mix_experts, **options))
    return np.float64(run(x, choices, shares, weights=weights, biases=biases))


def stack_of(name, count, outputs, inputs, seed):
    """A stack of experts' matrices as the kernel takes it, and as [E, outputs, inputs] in float64."""
    if name != "bfloat16":
        return random_weight(name, count, outputs, inputs, seed=seed)
    stack = (np.random.default_rng(seed).normal(size=(count, inputs, outputs)) * inputs**-0.5).astype(jnp.bfloat16)
    return stack, np.float64(stack).mT


@pytest.mark.parametrize(
    "names, count, tokens, inner",
    [
        slow(("bfloat16", "bfloat16"), 3, 20, 192),
        exhaustive(("mxfp4", "nvfp4"), 9, 2, 192),
        exhaustive(("int4-zeros", "int4"), 3, 40, 1280),
        exhaustive(("fp8-block", "bfloat16"), 3, 20, 128),
    ],
)
def test_experts_add_each_tokens_own_rows(names, count, tokens, inner, no_races, monkeypatch):
    """Expert 0 takes every token, and so several tiles. The strips overhang, and token 1 is NaN."""
    monkeypatch.setattr(experts, "MOST_ROWS", 16)
    monkeypatch.setattr(experts, "BLOCK_BYTES", 384 * 256 * 2)
    monkeypatch.setattr(experts, "STRIP_BYTES", 32 * 256 * 4)
    rng = np.random.default_rng(0)
    up, up_matrices = stack_of(names[0], count, 2 * inner, 384, seed=1)
    down, down_matrices = stack_of(names[1], count, 384, inner, seed=2)
    biases = [rng.normal(size=(count, size)).astype(jnp.bfloat16) for size in (2 * inner, 384)]
    x = rng.normal(size=(tokens, 384)).astype(jnp.bfloat16)
    x[1, 5] = np.nan
    choices = np.int32([[*rng.choice([-1, *range(1, count + 1)], 2, replace=False), 0] for _ in x])
    shares = rng.random(choices.shape, np.float32)

    expected = np.zeros(x.shape)
    for token, place in zip(*np.nonzero((choices >= 0) & (choices < count)), strict=True):
        expert = choices[token, place]
        gate, values = np.split(up_matrices[expert] @ np.float64(x[token]) + np.float64(biases[0][expert]), 2)
        result = down_matrices[expert] @ (gate / (1 + np.exp(-gate)) * values) + np.float64(biases[1][expert])
        expected[token] += shares[token, place] * result
    with no_races():
        out = mixed(x, choices, shares, (up, down), biases)
    assert np.isnan(out).any(1).nonzero()[0].tolist() == [1]
    assert_close(np.delete(out, 1, 0), np.delete(expected, 1, 0), 1.5e-2)


def test_the_experts_steps_follow_the_choices_that_fall_on_this_device():
    """A device has 2 of 64 experts, and room for all 256 tokens to choose both. A tile has 16 rows."""
    weights = np.ones((2, 128, 256), np.float32), np.ones((2, 128, 128), np.float32)
    visited = []

    def record(token, point, core):
        visited.append(point)
        return token

    options = {"weights": weights, "biases": None, "activate": swiglu, "groups": 32, "interpret": True}
    run = jax.jit(functools.partial(experts.mix_experts, **options))
    for own, tiles in ((0, 1), (16, 1), (64, 4)):
        visited.clear()
        choices = np.tile(np.int32([7, 9]), (256, 1))
        choices[:own, 1] = 1
        with pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(grid_point_recorder=record)):
            out = np.asarray(run(np.ones((256, 128), np.float32), choices, np.ones((256, 2), np.float32)))
        assert np.count_nonzero(out.any(1)) == own
        assert len(visited) == 3 * tiles, "a step of each kernel for a tile"


@pytest.mark.slow
def test_a_packed_product_in_several_tiles(no_races, monkeypatch):
    monkeypatch.setattr(linear, "MOST_ROWS", 16)
    weight, matrix = random_weight("fp8-block", 384, 1280)
    x = np.random.default_rng(0).normal(size=(37, 1280)).astype(jnp.bfloat16)
    with no_races():
        out = np.asarray(linear.product(jnp.asarray(x), weight, gain=None, eps=0.0, interpret=True))
    assert_close(out, np.float64(x) @ matrix.T)


def awkward_scores(columns):
    scores = np.round(np.random.default_rng(0).normal(size=(11, columns)) * 2).astype(np.float32) + 0
    scores[1, 3:] = -np.inf
    scores[2] = 0
    scores[3, [-1, 7]] = np.inf
    return scores


@pytest.mark.parametrize("columns", [40, 2500])
def test_top_k_is_a_stable_sort(columns, no_races):
    scores = awkward_scores(columns)
    top_k = accept.top_k_of_few if columns == 40 else functools.partial(accept.top_k, interpret=True)
    with no_races():
        values, indices = jax.device_get(jax.jit(top_k, static_argnums=1)(scores, 5))
    np.testing.assert_array_equal(indices, np.argsort(-scores, kind="stable")[:, :5])
    np.testing.assert_array_equal(values, -np.sort(-scores)[:, :5])


@pytest.mark.slow
def test_sampling_and_the_walk(no_races):
    rng = np.random.default_rng(0)
    logits = np.float32(rng.normal(size=(16, 300)))
    ones = np.ones(16, np.float32)
    keys = rng.integers(2**31, size=(16, 2), dtype=np.int32)
    trees = np.int32(rng.random((2, 128, 6)) < 0.2)

    def run(kernels):
        bound = kernels.cutoffs(logits, ones, np.full(16, 20, np.int32), 0.8 * ones, 0 * ones)
        chain = np.tile(np.int32([0, 0, 1, 2, 3, 4]), (128, 1))
        return kernels.choose(logits, ones, bound, keys), kernels.walk(*map(jnp.asarray, (*trees, chain)), chain[:, 5])

    with no_races():
        found = jax.device_get(run(accept))
    jax.tree.map(np.testing.assert_array_equal, found, run(accept_reference))

"""The TPU kernels in Pallas's interpreter, on two cores and with race detection on, against NumPy or the reference."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractDevice, AbstractMesh

from kernels_pallas.tree_attention import cache_shape, tpu_write
from kernels_pallas.tree_attention import tpu as attention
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
    "dtype, planes", [("bfloat16", 2), slow("float8_e4m3fn", 1), exhaustive("float32", 2), exhaustive("bfloat16", 1)]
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

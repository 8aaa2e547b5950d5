"""One suite for every backend of acceptance, against NumPy and exact distributions."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from kernels_pallas.accept import choose, cutoffs, gumbel, top_k, walk
from tests.support.marks import long_to_interpret

SHAPES = [(1, 259), (6, 768), (19, 5003), (6, 151936)]


def random_keys(rng, rows):
    return rng.integers(-(2**31), 2**31, (rows, 2)).astype(np.int32)


def kept_by_sorting(logits, temperature, top_k, top_p, min_p):
    if temperature == 0:
        return np.ones(len(logits), bool)
    ordered = np.sort(np.float64(logits))[::-1]
    if top_k > 0:
        ordered = ordered[ordered >= ordered[min(top_k, len(ordered)) - 1]]
    probs = np.exp((ordered - ordered[0]) / temperature)
    before = (np.cumsum(probs) - probs) / probs.sum()
    return logits >= ordered[((before < top_p) | (top_p == 1)) & (probs >= min_p)][-1]


@pytest.mark.parametrize("shape", SHAPES)
def test_cutoffs_keep_what_sorting_keeps(shape, backend):
    logits = np.float32(np.random.default_rng(1).normal(size=shape) * 4 - 9)
    logits[:, 7] = -np.inf
    settings = [
        (0.7, 20, 0.8, 0), (1, 0, 0.6, 0), (1.5, 5, 1, 0), (1, 0, 1, 0.1), (0, 3, 0.5, 0), (1, 0, 1, 0),
        (1, 1, 1, 0), (1, 10**6, 1, 0), (2, 50, 1e-9, 0), (1e-4, 0, 0.9, 1),
    ]  # fmt: skip
    rows = [settings[r % len(settings)] for r in range(shape[0])]
    temperature, top_k, top_p, min_p = np.float32(rows).T
    bound = cutoffs(logits, temperature, np.int32(top_k), top_p, min_p, backend=backend)
    for row, low, setting in zip(logits, np.asarray(bound), rows, strict=True):
        np.testing.assert_array_equal(row >= low, kept_by_sorting(row, *setting), str(setting))


def test_cutoffs_keep_equal_logits_together(backend):
    logits = np.float32(np.round(np.random.default_rng(4).normal(size=(6, 5003)) * 2))
    logits[4:] = np.minimum(logits[4:], 0)  # the largest are zeros of both signs
    rows = [(1, 7, 1, 0), (1, 0, 0.5, 0), (1, 900, 0.9, 0), (1, 2500, 1, 0), (1, 3, 1, 0), (1, 0, 0.1, 0)]
    temperature, top_k, top_p, min_p = np.float32(rows).T
    bound = cutoffs(logits, temperature, np.int32(top_k), top_p, min_p, backend=backend)
    for row, low, setting in zip(logits, np.asarray(bound), rows, strict=True):
        np.testing.assert_array_equal(row >= low, kept_by_sorting(row, *setting), str(setting))


@pytest.mark.parametrize("rows, vocab, k", [(1, 5, 5), (3, 259, 1), (7, 32000, 16), long_to_interpret(140, 151936, 4)])
def test_top_k_is_a_stable_sort(rows, vocab, k, backend):
    scores = np.random.default_rng(5).standard_normal((rows, vocab), np.float32)
    scores[::2] = np.round(scores[::2])
    scores[-1, 2:] = -np.inf
    values, indices = top_k(jnp.asarray(scores), k, backend=backend)
    expected = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    np.testing.assert_array_equal(indices, expected)
    np.testing.assert_array_equal(values, np.take_along_axis(scores, expected, 1))


@pytest.mark.parametrize("shape", [*SHAPES, (512, 4500)])
def test_choose_is_the_argmax_of_the_noisy_logits(shape, backend):
    rng = np.random.default_rng(2)
    rows, vocab = shape
    logits, keys = np.float32(rng.normal(size=shape)), random_keys(rng, rows)
    temperature = np.float32([1, 0, 0.6] * rows)[:rows]
    cutoff = np.float32([-np.inf, 1.5] * rows)[:rows]
    noise = np.asarray(gumbel(keys[:, :1], keys[:, 1:], jnp.arange(vocab)))
    expected = np.where(logits >= cutoff[:, None], logits + temperature[:, None] * noise, -np.inf).argmax(1)
    np.testing.assert_array_equal(choose(logits, temperature, cutoff, keys, backend=backend), expected)


def test_the_lower_id_wins_a_tie_and_nan_marks_only_its_row(backend):
    logits = np.zeros((4, 5003), np.float32)
    logits[0, [4100, 130, 131]] = 3
    logits[2, 5002] = np.nan
    logits[3, 5002] = 1
    chosen = choose(logits, np.zeros(4, "f"), np.full(4, -np.inf, "f"), np.ones((4, 2), "i"), backend=backend)
    np.testing.assert_array_equal(chosen, [130, 0, -1, 5002])


def test_noise_is_gumbel_and_independent_between_ids_and_keys():
    keys = random_keys(np.random.default_rng(3), 400)
    noise = np.asarray(gumbel(keys[:, :1], keys[:, 1:], jnp.arange(1000)))
    assert stats.kstest(noise.ravel(), "gumbel_r").pvalue > 1e-3
    assert abs(np.corrcoef(noise[:, :-1].ravel(), noise[:, 1:].ravel())[0, 1]) < 0.01
    assert abs(np.corrcoef(noise[:-1].ravel(), noise[1:].ravel())[0, 1]) < 0.01


@pytest.mark.parametrize("batch, nodes", [(2, 1), (3, 4), (9, 17), (5, 128)])
def test_walk_follows_matching_children(batch, nodes, backend):
    rng = np.random.default_rng(nodes)
    choices, tokens = np.int32(rng.random((2, batch, nodes)) < 0.2)
    parents = np.int32(np.maximum(np.arange(nodes) - rng.integers(1, 4, (batch, nodes)), 0))
    size = np.int32([nodes, 0, *rng.integers(1, nodes + 1, batch - 2)])
    path, count = walk(choices, tokens, parents, size, backend=backend)
    for b in range(batch):
        expected = [0] if size[b] else []
        while expected and (
            children := [
                n
                for n in range(1, size[b])
                if parents[b, n] == expected[-1] and tokens[b, n] == choices[b, expected[-1]]
            ]
        ):
            expected.append(children[0])
        assert count[b] == len(expected)
        assert path[b].tolist() == expected + [0] * (nodes - len(expected))

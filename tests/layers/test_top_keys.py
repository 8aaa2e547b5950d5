"""The indexer's choice, and attention over the chosen keys, against NumPy."""

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from kernels_pallas.mesh import CP, on_shards
from specjax.layers import top_keys
from specjax.layers.unsorted_top_k import indices_of_largest
from specjax.weights.sharding import make_mesh

COUNT, PAGE, PAGES, DIM = 6, 4, 16, 3
ANCESTORS = np.array([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]], bool)


def run(function, stripes, data, *arguments, **options):
    def local(data, arguments):
        return function(top_keys.Pages(data, 1, stripes), *arguments, **options)

    with jax.set_mesh(make_mesh(cp=stripes)):
        specs = (PartitionSpec(None, None, None, CP), PartitionSpec())
        return np.asarray(jax.jit(on_shards(local, specs, PartitionSpec()))(data, arguments))


@pytest.mark.parametrize(
    "choose, stripes, longest",
    [
        (top_keys.choose, 1, 27),
        (top_keys.choose, 2, 27),
        (top_keys.choose_unsorted, 1, 24),  # which fills the first width
        (top_keys.choose_unsorted, 1, 25),
        (top_keys.choose_unsorted, 2, 27),
    ],
)
def test_a_node_reads_only_its_best_keys_and_the_earlier_wins_a_tie(choose, stripes, longest):
    """Small integers make many ties. Every cached key that must not be read is NaN."""
    lengths = np.array([longest, 3, 0])
    random = np.random.default_rng(0)
    q, keys, weights = (np.float32(random.integers(-1, 2, size)) for size in ((3, 4, 2, DIM), (3, 32, DIM), (3, 4, 2)))
    table = np.int32(random.permutation(PAGES)[:9][np.array([range(8), [7] * 8, [8] * 8])])
    pending = np.stack([own[length : length + 4] for own, length in zip(keys, lengths, strict=True)])
    rows = top_keys.Row(q, pending, np.stack([ANCESTORS] * 3), np.ones((3, 4), np.int32), np.int32(lengths), table)

    def cache_of(slots):
        data = np.full((2, 1, PAGES, PAGE, DIM), np.nan, np.float32)
        for row, own in enumerate(slots):
            cached = np.array([slot for slot in own if 0 <= slot < lengths[row]], int)
            data[1, 0, table[row, cached // PAGE], cached % PAGE] = keys[row, cached]
        return data

    chosen = run(choose, stripes, cache_of([range(1, 32)] * 3), rows, weights, count=COUNT)
    heads = run(top_keys.attend, stripes, cache_of(chosen.reshape(3, -1)), rows, chosen, scale=0.7)
    ties = 0
    for row, node in np.ndindex(3, 4):
        seen = np.array([*range(1, lengths[row]), *(lengths[row] + np.flatnonzero(ANCESTORS[node]))])
        scores = weights[row, node] @ np.maximum(q[row, node] @ keys[row, seen].T, 0)
        order = np.argsort(-scores, kind="stable")
        best = seen[order[:COUNT]]
        ties += len(seen) > COUNT and scores[order[COUNT - 1]] == scores[order[COUNT]]
        listed = best if choose is top_keys.choose else sorted(best)
        assert chosen[row, node].tolist() == [*listed, *[-1] * (COUNT - len(best))]
        odds = np.exp(0.7 * q[row, node] @ keys[row, best].T)
        np.testing.assert_allclose(heads[row, node], odds @ keys[row, best] / odds.sum(1, keepdims=True), atol=1e-5)
    assert ties


@pytest.mark.parametrize("width, count", [(5, 8), (1500, 300), (5000, 2048)])
def test_the_largest_are_found_with_no_sort(width, count):
    random = np.random.default_rng(0)
    normal = random.normal(size=width)
    rows = [
        normal,
        -np.abs(normal) * 1e30,
        random.integers(-2, 3, width),  # ties across many runs
        np.ones(width),  # whole runs are chosen
        np.arange(width),
        1 + random.permutation(width) * np.finfo(np.float32).eps,  # only the last bits differ
        np.where(random.random(width) < 0.9, -np.inf, normal),
        np.full(width, -np.inf),
    ]
    scores = np.float32(rows)
    found = jax.jit(indices_of_largest, static_argnums=1)(scores, count)
    for own, indices in zip(scores, found.tolist(), strict=True):
        best = sorted(index for index in np.argsort(-own, kind="stable")[:count] if own[index] > -np.inf)
        assert indices == best + [-1] * (count - len(best))

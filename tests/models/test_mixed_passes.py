"""Each family's layers in a pass that holds a tree and a prompt's tiles together."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax.layers.batch import ForwardBatch, Packing, join_rows
from specjax.layers.cache import Accepted, CacheConfig
from specjax.weights.sharding import make_mesh
from tests.support.checkpoints import FAMILIES, PROMPT, VOCAB, save_model
from tests.support.families import REFERENCE
from tests.support.marks import each_family

TABLES = np.int32([[3, 0, 7, 5], [1, 6, 2, 4]])
ROWS = 26
SIBLINGS = np.array([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]], bool)  # node 1 is a wrong draft


@jax.jit
def mixed_pass(target, cache, text, *, root, request, counts):
    """A tree of `request` from position `root`, beside three tiles of the other. Commits the tree's right path."""
    tables = jnp.asarray(TABLES)
    positions = root + jnp.array([[0, 1, 1, 2]])
    tree = ForwardBatch(
        positions=positions,
        key_positions=positions,
        mask=SIBLINGS[None],
        page_table=tables[request][None],
        lengths=root[None],
        packing=Packing.of_prefixes(jnp.array([4]), 4, ROWS),
    )
    tiles = ForwardBatch.causal(
        page_table=jnp.tile(tables[1 - request], (3, 1)),
        starts=8 * jnp.arange(3),
        width=8,
        counts=counts,
        packing=Packing.of_prefixes(counts, 8, ROWS, first=4),
    )
    both = ForwardBatch.joined(tiles, tree)
    nodes = (text[positions] + jnp.array([0, 1, 0, 0])) % VOCAB
    tokens = join_rows(both.parts, [tiles.pack(text[tiles.positions]), tree.pack(nodes)])
    output = target(both.unpack(tokens), both, cache)
    kept = Accepted(positions.at[:, 1].set(-1), tree.page_table)
    return target.logits(output.streams[-1]), output.cache.commit(output.pending, kept)


def check_mixed_passes(name, tmp_path, *, page_size, **settings):
    """The tree of the second pass continues the tiles of the first, and later ones the accepted paths."""
    text, wanted = np.int32(PROMPT + REFERENCE[f"{name}/ids"].tolist()), REFERENCE[f"{name}/logits"]
    with jax.set_mesh(make_mesh(tp=2, cp=2)):
        target = specjax.load(save_model(tmp_path, **FAMILIES[name]), dtype="float32", **settings).target
        backend = target.head.backend
        cache = jax.jit(
            lambda: target.stack.init_cache(
                CacheConfig(slots=2, context_length=32, pages=8, page_size=page_size, backend=backend)
            )
        )()
        assert cache.backend == backend
        for request, root in ((0, 0), (1, 18), (1, 21), (1, 24)):
            options = {"root": np.int32(root), "request": np.int32(request), "counts": np.int32([8, 8, 2])}
            logits, cache = mixed_pass(target, cache, text, **options)
            logits = np.asarray(logits)
            np.testing.assert_allclose(logits[4:22:4], wanted[:5], atol=2e-4)
            for node, position in ((0, root), (2, root + 1), (3, root + 2)):
                if position % 4 == 0:
                    np.testing.assert_allclose(logits[node], wanted[position // 4], atol=2e-4)


@pytest.mark.slow
@each_family("glm-5.2", "nemotron-3", among=FAMILIES)
def test_a_tree_beside_tiles_matches_transformers_on_a_mesh(name, tmp_path):
    check_mixed_passes(name, tmp_path, page_size=8)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["deepseek-v3", "gpt-oss", "glm-5.2"])
def test_so_do_the_interpreted_tpu_kernels_with_the_experts_in_groups(name, tmp_path):
    check_mixed_passes(name, tmp_path, page_size=16, kernels="interpret", ep_size=2)

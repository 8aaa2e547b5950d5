"""Vision models against transformers, and their drafters against direct computations."""

from pathlib import Path

import jax
import numpy as np
import pytest

import specjax
from specjax.models.view import View
from specjax.step.seeing import seen_by
from tests.support import exhaustive
from tests.vision_checkpoints import IMAGES, PROMPT, SEEING, save_seeing

REFERENCE = np.load(Path(__file__).parent / "data" / "vision.npz")
BOTH = ["qwen2.5-vl", "qwen3-vl"]


def families(*in_ci, among=SEEING):
    return pytest.mark.parametrize("name", [name if name in in_ci else exhaustive(name) for name in among])


@jax.jit
def _read(pair, state, chunk):
    view = View.causal(chunk.batch.page_table, chunk.starts, None, chunk.tokens.shape[1], chunk.batch.images)
    streams = pair.target(chunk.tokens, view, state.cache, seen=seen_by(pair, state, view)[0]).streams
    return streams, pair.target.logits(streams[-1])


def read(pair, output):
    """The ids, streams and logits of one pass over the prompt, its images and some output."""
    state, _, [chunk] = specjax.start(pair, [PROMPT + list(output)], images=[IMAGES], chunk_size=144, max_new_tokens=1)
    return jax.tree.map(lambda x: np.asarray(x)[: chunk.counts[0]], (chunk.tokens[0], *_read(pair, state, chunk)))


@families(*BOTH)
def test_logits_match_transformers(name, tmp_path):
    pair, wanted = specjax.load(save_seeing(tmp_path, name), dtype="float32"), REFERENCE[f"{name}/logits"]
    ids, _, logits = read(pair, REFERENCE[f"{name}/ids"][:-1])
    assert ids.tolist() == [*REFERENCE[f"{name}/prompt"], *REFERENCE[f"{name}/ids"][:-1]]
    np.testing.assert_allclose(logits[::6], wanted, atol=1e-4 * abs(wanted).max())

"""Gemma 4's assistant against transformers', round by round."""

import numpy as np
import pytest

import specjax
from specjax import ConfigError, Engine, Shape
from tests.support.assistants import NEW_TOKENS, ORDERED, START, STEPS, VOCAB, save_assistant, save_target
from tests.support.checkpoints import save_model
from tests.support.families import GREEDY, TREE, with_tokenizer
from tests.support.marks import each_family
from tests.support.paths import DATA
from tests.support.rounds import run_rounds

REFERENCE = np.load(DATA / "assistants.npz")
# Counts that some round must accept. In transformers, the second assistant's first draft is right at every position.
ACCEPTED = {"gemma4-shared": {0, 1}, "gemma4-unified": {1, STEPS}}


def save_pair(name, folder):
    assistant = save_assistant(name, folder / "assistant", REFERENCE[f"{name}/head"])
    return save_target(name, folder / "target"), assistant


@pytest.mark.slow
@each_family("gemma4-shared", among=ORDERED)
def test_drafts_and_accepted_lengths_match_transformers(name, tmp_path):
    target, assistant = save_pair(name, tmp_path)
    pair = specjax.load(target, speculative_draft_model_path=assistant, dtype="float32")
    sizes = {"max_new_tokens": NEW_TOKENS, "chunk_size": 16, "page_size": 8}
    [output], [rounds], _ = run_rounds(pair, [START], Shape.chain(STEPS), **sizes)
    ids = REFERENCE[f"{name}/ids"]
    assert pair.drafter.name == "FROZEN_KV_MTP" and output == ids[:NEW_TOKENS].tolist()

    first, wanted = rounds[0][0].logits, REFERENCE[f"{name}/first"]
    scored = wanted > wanted.min(1, keepdims=True) if ORDERED[name] else np.ones_like(wanted, bool)
    np.testing.assert_array_equal(first > -1e8, scored)
    np.testing.assert_allclose(first[scored], wanted[scored], atol=2e-4)
    root = 0
    for tree, done in rounds:
        drafts = REFERENCE[f"{name}/drafts"][root]
        assert tree.tokens[1:].tolist() == drafts.tolist()
        np.testing.assert_allclose(tree.logits.max(1), REFERENCE[f"{name}/logits"][root], atol=2e-4)
        assert done.accepted == np.cumprod(drafts == ids[root + 1 : root + 1 + STEPS]).sum()
        root += int(done.counts)
    assert ACCEPTED[name] <= {int(done.accepted) for _, done in rounds}


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("mesh", [{"tp_size": 2, "cp_size": 2}, {"tp_size": 2, "dp_size": 2}], ids=["cp", "dp"])
def test_the_engine_serves_its_trees_on_a_mesh_and_after_a_prefix_hit(mesh, tmp_path):
    target, assistant = save_pair("gemma4-shared", tmp_path)
    pair = specjax.load(target, speculative_draft_model_path=assistant, dtype="float32")
    _, [rounds], _ = run_rounds(pair, [START], Shape(3, 3, 8), max_new_tokens=NEW_TOKENS, chunk_size=16, page_size=8)
    sizes = {"max_running_requests": 1, "chunked_prefill_size": 16, "page_size": 8, "disable_logit_features": True}
    settings = {"speculative_draft_model_path": assistant, "dtype": "float32"} | sizes | mesh | TREE
    with Engine(with_tokenizer(target), **settings) as engine:
        cold, hit = (engine.generate(START, GREEDY | {"max_new_tokens": NEW_TOKENS}) for _ in range(2))
    assert cold["output_ids"] == hit["output_ids"] == REFERENCE["gemma4-shared/ids"][:NEW_TOKENS].tolist()
    assert cold["meta_info"]["spec_verify_ct"] == hit["meta_info"]["spec_verify_ct"] == len(rounds) < NEW_TOKENS - 6
    assert hit["meta_info"]["cached_tokens"] == 16


def test_another_target_is_refused(tmp_path):
    target = save_model(tmp_path / "llama", vocab_size=VOCAB)
    for changes, message in (({}, "no Gemma 4 layer with heads of 16"), ({"backbone_hidden_size": 8}, "backbone")):
        assistant = save_assistant("gemma4-unified", tmp_path / "assistant", **changes)
        with pytest.raises(ConfigError, match=f"another target: .*{message}"):
            specjax.load(target, speculative_draft_model_path=assistant)

"""Every published layout against its authors' own implementation, round by round."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from specjax import Shape
from tests.support import (
    CONFORMANCE,
    EOS,
    draft_path,
    expected,
    load_draft,
    outputs_of,
    paths_of,
    prompts_of,
    run_rounds,
    target_of,
)

DRAFTS = sorted(path.name for path in (CONFORMANCE / "drafts").iterdir())
# All twelve cases run as one batch, and every prompt crosses a chunk's edge.
OPTIONS = {"max_new_tokens": 96, "stop_ids": [EOS], "chunk_size": 16}


def check_accepted(rounds, wanted):
    accepted = [int(done.accepted) for _, done in rounds]
    assert accepted[:-1] == [round["accepted"] for round in wanted[:-1]]
    # The authors differ in whether the last count runs past the stop token.
    assert wanted[-1]["accepted"] in (accepted[-1], rounds[-1][1].counts)


@pytest.mark.parametrize("name", DRAFTS)
def test_chain_matches_every_round(name):
    pair, wanted = load_draft(name), expected(draft_path(name))
    assert pair.drafter.name == wanted["algorithm"]
    shape = Shape.chain(wanted["draft_tokens_per_step"])
    outputs, rounds, _ = run_rounds(pair, prompts_of(draft_path(name)), shape, **OPTIONS)
    assert outputs == outputs_of(target_of(name))
    for mine, case in zip(rounds, wanted["cases"], strict=True):
        assert [tree.tokens[1:].tolist() for tree, _ in mine] == [r["draft_ids"] for r in case["rounds"]]
        check_accepted(mine, case["rounds"])

    first, tree = load_file(f"{draft_path(name)}/first_round.safetensors"), rounds[0][0][0]
    np.testing.assert_allclose(tree.logits, first["draft_logits"], atol=1e-4)
    if "confidences" in first:
        np.testing.assert_allclose(np.exp(np.diff(tree.scores)), first["confidences"], atol=1e-4)


def test_eagle3_tree_matches_every_round():
    name = "eagle3-safeailab"
    wanted = expected(draft_path(name), "expected_tree.json")
    shape = Shape(wanted["steps"], wanted["topk"], wanted["num_draft_tokens"])
    outputs, rounds, _ = run_rounds(load_draft(name), prompts_of(draft_path(name)), shape, **OPTIONS)
    assert outputs == outputs_of(target_of(name))
    for mine, case in zip(rounds, wanted["cases"], strict=True):
        trees = [paths_of(tree.tokens[1:], tree.parents[1:]) for tree, _ in mine]
        assert trees == [paths_of(r["draft_ids"], r["parents"]) for r in case["rounds"]]
        check_accepted(mine, case["rounds"])


@pytest.mark.parametrize("name", ["dflash-zlab", "dspark-deepspec"])
def test_a_block_drafters_tree_saves_passes(name):
    chain_passes = sum(len(case["rounds"]) for case in expected(draft_path(name))["cases"])
    outputs, rounds, _ = run_rounds(load_draft(name), prompts_of(draft_path(name)), Shape(7, 8, 32), **OPTIONS)
    assert outputs == outputs_of(target_of(name))
    assert chain_passes / sum(map(len, rounds)) >= 1.25

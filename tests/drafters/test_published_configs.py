"""Configs that say something other than what their draft was trained with, and a draft that is named as the model."""

import json
import shutil
from pathlib import Path

import pytest

import specjax
from specjax import ConfigError, Shape
from specjax.config.settings import Settings
from specjax.drafters.block_layouts import block_layout
from specjax.drafters.eagle_layouts import eagle3_layout
from specjax.drafters.exports import as_trained, stamped
from specjax.drafters.verifier import as_a_pair
from specjax.layers.attention import AttentionConfig
from specjax.loading import target_model
from specjax.models.registry import read_config
from specjax.training.design import designed
from specjax.training.settings import TrainSettings
from specjax.weights.source import Weights
from tests.support.checkpoints import BASE, FAMILIES
from tests.support.conformance import EOS, QWEN, draft_path, expected, prompts_of, target_of
from tests.support.draft_variants import BLOCKS, ONE_LAYER, TARGET, eagle3, speculators
from tests.support.rounds import run_rounds

DENSE = TARGET | {"num_hidden_layers": 12}
LATENT = BASE | FAMILIES["deepseek-v3"] | {"num_hidden_layers": 12}
PARTIAL = {"partial_rotary_factor": 0.25, "rope_theta": 50.0, "rope_type": "default"}


def nested(ids):
    return {"eagle_config": {"eagle_aux_hidden_state_layer_ids": ids}}


def layout_of(config, target=DENSE, shapes=None):
    weights = Weights("draft", shapes or eagle3("midlayer"), "float32")
    return eagle3_layout(as_trained(config), weights, read_config(target, "target"), parallel=False)


def copy_of(name, folder, changes):
    shutil.copytree(draft_path(name), folder)
    (folder / "config.json").write_text(json.dumps(expected(draft_path(name), "config.json") | changes))
    return str(folder)


@pytest.mark.slow
def test_a_config_copied_from_the_target_drafts_as_its_authors_code_does(tmp_path):
    name = "eagle3-safeailab"
    changes = nested([2, 4, 5]) | {"model_type": "qwen3", "num_hidden_layers": 8, "partial_rotary_factor": 0.25}
    folder = copy_of(name, tmp_path / "draft", changes)
    pair = specjax.load(target_of(name), speculative_draft_model_path=folder, dtype="float32")
    wanted = expected(draft_path(name))
    options = {"max_new_tokens": 96, "stop_token_ids": [EOS], "chunk_size": 16}
    _, rounds, _ = run_rounds(
        pair, prompts_of(draft_path(name)), Shape.chain(wanted["draft_tokens_per_step"]), **options
    )
    for mine, case in zip(rounds, wanted["cases"], strict=True):
        assert [tree.tokens[1:].tolist() for tree, _ in mine] == [r["draft_ids"] for r in case["rounds"]]


@pytest.mark.parametrize(
    "target, ids, taps",
    [
        (DENSE, [1, 5, 8], (2, 6, 9)),
        (DENSE, [2, 5, 8], (3, 6, 9)),
        (DENSE, [2, 6, 9], (2, 6, 9)),
        (DENSE, [4, 8, 12], (4, 8, 12)),
        (LATENT, [1, 5, 8], (2, 6, 9)),
        (LATENT, [2, 5, 8], (2, 5, 8)),
    ],
)
def test_nested_ids_count_outputs_but_for_the_known_exceptions(target, ids, taps):
    config = ONE_LAYER | nested(ids)
    assert layout_of(config, target).taps == layout_of(stamped(config), target).taps == taps
    first_released = config | {"specjax_format_version": 1}
    outputs = tuple(i + (12 not in ids) for i in ids)
    assert layout_of(first_released, target).taps == outputs
    assert layout_of(stamped(as_trained(first_released)), target).taps == outputs


@pytest.mark.parametrize("target", [DENSE, LATENT], ids=["dense", "latent"])
def test_a_new_drafter_taps_the_layers_that_were_asked_for(target):
    settings = TrainSettings(model_path="-", data="-", output="-", method="EAGLE3", taps="3,7,10")
    spec = designed(settings, target, 0)
    assert spec.taps == layout_of(stamped(spec.config), target, spec.shapes).taps == (3, 7, 10)


@pytest.mark.parametrize("family", ["qwen3-moe", "qwen3-next", "gpt-oss", "glm4-moe", "deepseek-v3"])
def test_the_tensors_decide_what_the_layers_are(family):
    borrowed = {key: value for key, value in FAMILIES[family].items() if key in ("model_type", "layer_types")}
    assert layout_of(ONE_LAYER | borrowed).config == layout_of(ONE_LAYER).config
    normed = layout_of(ONE_LAYER | borrowed, shapes=eagle3("midlayer", qk_norm=True))
    assert normed.config.parts(AttentionConfig)[0].qk_norm


def test_a_missing_layer_is_not_taken_for_a_borrowed_depth():
    assert layout_of(ONE_LAYER | {"num_hidden_layers": 12}).config.layers == 1
    assert layout_of(ONE_LAYER | {"num_hidden_layers": 2}).config.layers == 2


def test_an_export_keeps_the_family_that_it_was_trained_as():
    def still_pairs(config):
        return layout_of(config).config.parts(AttentionConfig)[0].rope.still_pairs

    config = ONE_LAYER | FAMILIES["glm4-moe"] | {"num_hidden_layers": 1, "first_k_dense_replace": 1}
    assert still_pairs(config) == still_pairs(stamped(config)) == 0
    assert still_pairs(config | {"specjax_format_version": 1}) > 0


def test_a_block_turns_whole_heads():
    def ropes(options):
        config = BLOCKS["gated-causal"][0] | {"rope_parameters": options}
        return block_layout(config, "draft", read_config(TARGET, "target")).config.ropes

    assert ropes(PARTIAL) == ropes(PARTIAL | {"mrope_section": [1, 1, 0]}) == ropes({"rope_theta": 50.0})
    with pytest.raises(ConfigError, match="rope_dim = 4"):
        ropes({"rope_dim": 4})


def test_a_partial_rope_that_speculators_applied_is_refused():
    config = speculators("eagle3", {"rope_parameters": PARTIAL | {"mrope_section": [1, 1, 0]}})
    with pytest.raises(ConfigError, match="partial_rotary_factor"):
        layout_of(config)


def naming(target):
    return {"speculators_model_type": "eagle3", "speculators_config": {"verifier": {"name_or_path": target}}}


def test_a_speculators_draft_stands_for_its_pair(tmp_path):
    folder = copy_of("eagle3-speculators", tmp_path / "draft", naming(QWEN))
    pair = specjax.load(folder)
    assert (pair.drafter.name, pair.drafter.taps, pair.target.config.layers) == ("EAGLE3", (1, 4, 6), 8)
    with pytest.raises(ConfigError, match=r"is a draft: set model_path to .*tiny-qwen3"):
        target_model(Settings(model_path=folder))


@pytest.mark.slow
def test_an_engine_serves_the_pair_of_a_speculators_draft(tmp_path):
    folder = copy_of("eagle3-speculators", tmp_path / "draft", naming(QWEN))
    wanted = expected(draft_path("eagle3-speculators"))
    case = wanted["cases"][0]
    settings = {"speculative_num_steps": wanted["draft_tokens_per_step"], "disable_logit_features": True}
    with specjax.Engine(folder, max_running_requests=1, chunked_prefill_size=32, **settings) as engine:
        reply = engine.generate(case["prompt_ids"], {"temperature": 0, "max_new_tokens": 96})
    assert (reply["output_ids"], reply["meta_info"]["spec_verify_ct"]) == (case["output_ids"], len(case["rounds"]))


def test_the_revision_is_the_drafts():
    pair = as_a_pair(Settings(model_path="owner/draft", revision="v2"), naming("owner/target"))
    assert (pair.model_path, pair.revision) == ("owner/target", None)
    assert (pair.speculative_draft_model_path, pair.speculative_draft_model_revision) == ("owner/draft", "v2")


@pytest.mark.parametrize(
    "target, settings, message",
    [
        (None, {}, "names no target"),
        (str(Path(QWEN).resolve()), {}, "which is no Hub id"),
        ("gs://bucket/model", {}, "which is no Hub id"),
        ("owner/target", {"speculative_draft_model_path": "other"}, "another drafter is named too"),
        ("owner/target", {"speculative_algorithm": "NGRAM"}, "NGRAM takes no speculative_draft_model_path"),
    ],
)
def test_a_draft_that_cannot_stand_for_a_pair_is_refused(target, settings, message):
    with pytest.raises(ConfigError, match=message):
        as_a_pair(Settings(model_path="owner/draft", **settings), naming(target))

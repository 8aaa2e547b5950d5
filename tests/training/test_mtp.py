"""Fine-tuning a target's MTP layer: its loss against NumPy's, and what it exports against what serves."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy.special import log_softmax, softmax

import specjax
from specjax import ConfigError, Shape, loading
from specjax.config.settings import Settings
from specjax.engine.runner.updates import Update
from specjax.training.folder import RunFolder
from tests.support import direct
from tests.support.checkpoints import PROMPT, draw, model_shapes, save
from tests.support.conformance import QWEN
from tests.support.families import CONFIGS, direct_model, features_of
from tests.support.marks import each_family
from tests.support.rounds import run_rounds

FAMILIES = ("qwen3.5", "qwen3-next", "deepseek-v3", "glm4-moe", "glm4-moe-lite", "nemotron-3")


def saved(name, folder):
    config = CONFIGS[name] | {"rope_scaling": None, "rms_norm_eps": 1e-6}  # as `direct` computes it
    tensors = {key: np.float32(x.astype(jax.numpy.bfloat16)) for key, x in draw(model_shapes(config)).items()}
    return save(folder, config, tensors), config, tensors


def fine_tune(model, output, answer, **options):
    sizes = {"max_length": 32, "anchors": 32, "batch_size": 2, "micro_batch_size": 2, "held_out": 0, "steps": 40}
    data = [{"input_ids": PROMPT, "output_ids": answer}]
    return specjax.train_drafter(model, data=data, output=output, method="mtp", **sizes | options).folder


def first_draft_loss(model, features, text):
    """The cross-entropy of each root's first draft against the target's distribution."""
    roots = range(len(PROMPT), len(text) - 1)
    logprobs = [log_softmax(direct.mtp(model, text[: root + 1], 1, features[:root])[0]) for root in roots]
    return -np.mean(
        [softmax(model.linear("lm_head", features[root])) @ own for root, own in zip(roots, logprobs, strict=True)]
    )


@pytest.mark.slow
@each_family("qwen3.5", among=FAMILIES)
def test_a_fine_tuned_layer_serves_and_is_accepted(name, tmp_path):
    model, *_ = saved(name, tmp_path / "model")
    options = {"max_new_tokens": 9, "chunk_size": 32}
    before = specjax.load(model, speculative_algorithm="NEXTN")
    (answer,), (untuned,), _ = run_rounds(before, [PROMPT], Shape.chain(3), **options)
    folder = fine_tune(model, tmp_path / "out", answer, learning_rate=0.01, steps=80)
    after = specjax.load(model, speculative_algorithm="NEXTN", speculative_draft_model_path=folder)
    (output,), (tuned,), _ = run_rounds(after, [PROMPT], Shape.chain(3), **options)
    assert output == answer
    assert len(tuned) <= 3 and len(untuned) >= 7

    # An engine takes it in place of the target's own layer, and keeps it when the target is updated.
    for draft, update in (
        ({"speculative_algorithm": "NEXTN"}, None),
        ({"speculative_draft_model_path": folder}, model),
    ):
        loaded = loading.load_all(Settings(model_path=model, **draft))
        Update(loaded, target=None, drafter=folder).apply()
        if update:
            Update(loaded, target=update, drafter=None).apply()
        np.testing.assert_equal(*(jax.device_get(jax.tree.leaves(own.drafter)) for own in (loaded.pair, after)))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", FAMILIES)
def test_the_loss_is_numpys_and_a_rate_of_0_exports_the_checkpoints_tensors(name, tmp_path):
    model, config, tensors = saved(name, tmp_path / "model")
    text = PROMPT + PROMPT[:6]
    still = {"learning_rate": 0, "steps": 1, "drafts": 1}
    folder = fine_tune(model, tmp_path / "out", PROMPT[:6], **still)
    features = features_of(specjax.load(model).target, text)
    wanted = first_draft_loss(direct_model(name, config, tensors), features, text)
    assert RunFolder(folder).metrics()[0]["loss"] == pytest.approx(wanted, rel=1e-4)

    exported = load_file(folder / "model.safetensors")
    own = {
        key: x for key, x in tensors.items() if key.startswith(("mtp.", f"model.layers.{config['num_hidden_layers']}."))
    }
    assert all(".experts." in key for key in exported.keys() - own.keys())  # stacks are stored an expert at a time
    assert all(
        ".experts." in key or "embed_tokens" in key or "head.head" in key for key in own.keys() - exported.keys()
    )
    for key in own.keys() & exported.keys():
        np.testing.assert_allclose(np.float32(exported[key]), own[key], atol=1e-6, err_msg=key)

    again = fine_tune(model, tmp_path / "again", PROMPT[:6], draft_model_path=folder, **still)
    assert (again / "model.safetensors").read_bytes() == (folder / "model.safetensors").read_bytes()


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["deepseek-v3", "qwen3-next"])
def test_a_mesh_gives_one_devices_steps(name, tmp_path):
    model, *_ = saved(name, tmp_path / "model")
    runs = []
    for size in (1, 2):
        folder = fine_tune(
            model, tmp_path / str(size), PROMPT[:6], steps=3, learning_rate=0.01, dp_size=size, tp_size=size
        )
        runs.append([[record["loss"], record["gradient_norm"]] for record in RunFolder(folder).metrics()])
    np.testing.assert_allclose(runs[1], runs[0], rtol=1e-3)


def test_a_layer_that_is_missing_or_has_no_gradient_is_named(tmp_path):
    with pytest.raises(ConfigError, match="tiny-qwen3 has no MTP layer"):
        fine_tune(QWEN, tmp_path / "out", [1, 2])
    with pytest.raises(ConfigError, match="the sparse indexer has no gradient"):
        fine_tune(saved("glm-5.2", tmp_path / "model")[0], tmp_path / "out", [1, 2])
    assert not (tmp_path / "out").exists()

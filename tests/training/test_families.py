"""Training takes every family: its features are serving's, and the drafter that it trains is the one that serves."""

import json
from pathlib import Path

import numpy as np
import pytest

import specjax
from specjax.drafters.examples import at
from specjax.layers.attention import AttentionConfig
from specjax.layers.decoder_layer import LayerConfig
from specjax.layers.mlp import MLPConfig
from specjax.layers.packed import weight_format
from specjax.layers.stack import Stack
from specjax.models.registry import read_config, read_model
from specjax.training import design, loop
from specjax.training.attention import check_differentiable
from specjax.training.features import read
from specjax.training.forward import draft_hidden
from specjax.training.losses import draft_logits
from specjax.training.rows import Conversation, Packed
from specjax.training.settings import TrainSettings
from specjax.training.step import Trainer
from specjax.weights.checkpoint import Checkpoint
from specjax.weights.source import RandomWeights
from tests.support.checkpoints import BASE, FAMILIES, OTHERS, PROMPT, VOCAB, save_model
from tests.support.families import CONFIGS, REFERENCE, with_tokenizer
from tests.support.marks import each_family, exhaustive
from tests.support.quantised import save_both
from tests.support.rounds import prefilled

NEW = ("smollm3", "gemma3-text", "mixtral", "phi3")


@pytest.mark.slow
@each_family(*NEW, "gpt-oss", "deepseek-v3", "qwen3.5", among=FAMILIES)
def test_features_equal_the_serving_paths(name, tmp_path):
    """Two conversations share a row. Each is longer than a tile, and the second begins inside one."""
    target = specjax.load(save_model(tmp_path, **FAMILIES[name]), dtype="float32").target
    first, second, third = np.random.default_rng(0).integers(VOCAB, size=(3, 70))
    rows = Packed([Conversation(text, 2) for text in (first, second, third[:30])], 144).take([0, 1])
    features = read(target, rows, [0, 1])
    for text, row, start, length in ((first, 0, 0, 70), (second, 0, 70, 70), (third, 1, 0, 30)):
        streams = target.read(text).streams
        for ours, theirs in ((features.taps, np.hstack(streams[:2])), (features.final, target.norm(streams[-1]))):
            theirs = np.asarray(theirs)[:length]
            np.testing.assert_allclose(ours[row, start : start + length], theirs, atol=1e-4 * abs(theirs).max())


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, method",
    [
        *zip(NEW, ("EAGLE3", "DSPARK", "DFLASH", "EAGLE3"), strict=True),
        exhaustive("gemma3", "EAGLE3"),
        exhaustive("gpt-oss", "DSPARK"),
        exhaustive("deepseek-v3", "EAGLE3"),
        exhaustive("qwen3.5", "DSPARK"),
        exhaustive("nemotron-3", "EAGLE3"),
    ],
)
def test_a_drafter_learns_an_answer_and_serves_it(name, method, tmp_path):
    folder, answer = save_model(tmp_path / "target", **FAMILIES[name]), REFERENCE[f"{name}/ids"][:11].tolist()
    layers = {} if method == "EAGLE3" else {"layers": 1}
    sizes = {"max_length": 32, "anchors": 10, "batch_size": 1, "drafts": 2, "steps": 60, "learning_rate": 0.01}
    settings = TrainSettings(model_path=folder, data="-", output="-", method=method, taps="1", **layers, **sizes)
    config = json.loads((Path(folder) / "config.json").read_text())
    model, spec = read_model(config, ""), design.designed(settings, config, 0)
    own = design.target_tensors(model.adapt(Checkpoint(folder, "bfloat16")), model.config)
    tensors = design.first_tensors(spec, own, np.ones(VOCAB), 0)
    trainer = Trainer(settings, spec, specjax.load(folder, dtype="float32").target, tensors)
    state, packed, losses = trainer.start(tensors), Packed([Conversation(np.array(PROMPT + answer), 21)], 32), []
    for step in range(settings.steps):
        state, metrics = trainer.step(state, *packed.batch(step, 1, 10))
        losses.append(metrics["loss"])
    assert losses[-1] < 0.8 * losses[0]

    (tmp_path / "draft").mkdir()
    spec.export(tmp_path / "draft", tensors | state.params)
    pair = specjax.load(folder, speculative_draft_model_path=tmp_path / "draft", dtype="float32")
    _, tree = specjax.draft(pair, *prefilled(pair, [PROMPT], max_new_tokens=8), specjax.Shape.chain(2))
    assert tree.tokens[0].tolist() == answer[:3]
    rows, root = packed.take([0]), np.array([[21]])
    hidden = draft_hidden(pair.drafter, rows, taps=trainer.features(rows).taps, anchors=root, steps=2)
    logits = draft_logits(pair.drafter, hidden, at(rows.tokens, root[..., None] + np.arange(2)))
    np.testing.assert_allclose(tree.logits[0], logits[0, 0], atol=2e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind, method", [("fp8-tensor", "DSPARK"), ("ct-int4", "EAGLE3")])
def test_a_quantised_target_gives_the_gradient_of_its_values(kind, method, tmp_path):
    """Its head and its embedding are quantised too, and a block drafter's gradient goes through that head."""
    config = BASE | FAMILIES["qwen3-yarn"]
    folders = save_both(tmp_path, kind, config, also=("lm_head", "embed_tokens"))
    layers = {} if method == "EAGLE3" else {"layers": 1}
    sizes = {"max_length": 32, "anchors": 10, "batch_size": 1, "drafts": 2}
    batch = Packed([Conversation(np.array(PROMPT), 8)], 32).batch(0, 1, 10)

    def gradient(folder, **precision):
        settings = TrainSettings(model_path=folder, data="-", output="-", method=method, taps="1", **layers, **sizes)
        keys = json.loads((Path(folder) / "config.json").read_text())
        model, spec = read_model(keys, ""), design.designed(settings, keys, 0)
        assert "quantization_config" not in spec.config
        own = design.target_tensors(model.adapt(Checkpoint(folder, "bfloat16")), model.config)
        tensors = design.first_tensors(spec, own, np.ones(VOCAB), 0)
        trainer = Trainer(settings, spec, specjax.load(folder, dtype="float32", **precision).target, tensors)
        _, parts = trainer.gradient(trainer.start(tensors).params, *batch)
        return np.concatenate([np.ravel(part) for part in parts.values()])

    wanted = gradient(folders[1])
    np.testing.assert_allclose(gradient(folders[0], disable_fp8_activations=True), wanted, atol=1e-5)
    if kind == "fp8-tensor":
        assert 0 < np.linalg.norm(gradient(folders[0]) - wanted) < 0.3 * np.linalg.norm(wanted)


def test_layers_that_have_no_gradient_are_named():
    recurrent = read_config(CONFIGS["qwen3.5"], "").layer_configs[0].mixer
    with_sinks = AttentionConfig(num_heads=2, num_kv_heads=2, head_dim=4, rope=None, sinks=True)
    for mixer, cause in ((recurrent, "GatedDeltaNet layers have no gradient"), (with_sinks, "sinks")):
        layer = LayerConfig(hidden_size=8, norm_eps=1e-6, mixer=mixer, mlp=MLPConfig(width=8))
        with pytest.raises(specjax.ConfigError, match=f"the draft cannot be trained: .*{cause}"):
            check_differentiable(Stack(RandomWeights("", "float32", "reference"), {"layer": layer}), "the draft")


@pytest.mark.parametrize(
    "options, theta",
    [
        ({"model_type": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 8.0}}, 1e6),
        (FAMILIES["gemma3"], 300),
        (FAMILIES["mixtral"], 1e6),
        ({"model_type": "smollm3"}, 2e6),
    ],
)
def test_a_new_drafter_has_the_rope_theta_of_its_targets_family(options, theta):
    settings = TrainSettings(model_path="-", data="-", output="-", method="EAGLE3", taps="1")
    assert design.designed(settings, BASE | options, 0).config["rope_theta"] == theta


class Stopped(Exception):
    """Holds the drafter's spec and the target that a trainer was about to get."""


def prepared(folder, monkeypatch, **options):
    """Runs `train` on the model in `folder` up to its trainer, with answers that need no engine."""

    def stop(settings, spec, target, tensors):
        raise Stopped(spec, target)

    monkeypatch.setattr(loop, "Trainer", stop)
    monkeypatch.setattr(loop.Answerer, "answer", lambda *_: [Conversation(np.array(PROMPT[:12]), 2)])
    data = folder / "prompts.jsonl"
    data.write_text("".join(json.dumps({"prompt": letter}) + "\n" for letter in "abcd"))
    template = folder / "bare.jinja"
    template.write_text("{{ messages[0].content }}")
    paths = {"model_path": with_tokenizer(str(folder / "model")), "data": str(data), "output": str(folder / "out")}
    with pytest.raises(Stopped) as stopped:
        loop.train(
            TrainSettings(
                **paths, chat_template=str(template), method="EAGLE3", taps="1", held_out=1, anchors=4, **options
            )
        )
    return stopped.value.args


@pytest.mark.parametrize("max_length", [16, 32])
def test_max_length_picks_longropes_factors(max_length, tmp_path, monkeypatch):
    save_model(tmp_path / "model", vocab_size=768, **OTHERS["phi3-long"])
    _, target = prepared(tmp_path, monkeypatch, max_length=max_length)
    factors = OTHERS["phi3-long"]["rope_scaling"]["long_factor" if max_length > 16 else "short_factor"]
    (rope,) = target.config.ropes
    np.testing.assert_allclose(rope.frequencies, 100.0 ** -(np.arange(3) / 3) / factors)


@pytest.mark.exhaustive
def test_quantization_makes_another_run(tmp_path, monkeypatch):
    save_model(tmp_path / "model", vocab_size=768)
    _, target = prepared(tmp_path, monkeypatch, max_length=16, quantization="int8")
    assert weight_format(target) == "int8"
    with pytest.raises(specjax.ConfigError, match="quantization"):
        prepared(tmp_path, monkeypatch, max_length=16)


def test_a_run_from_before_the_familys_defaults_counted_keeps_its_design(tmp_path, monkeypatch):
    save_model(tmp_path / "model", vocab_size=768, **FAMILIES["mixtral"])
    begun, _ = prepared(tmp_path, monkeypatch, max_length=16)
    resumed, _ = prepared(tmp_path, monkeypatch, max_length=16)
    assert begun.config["rope_theta"] == resumed.config["rope_theta"] == 1e6
    file = tmp_path / "out" / "run.json"
    stored = json.loads(file.read_text())
    del stored["run"]["family defaults"]
    file.write_text(json.dumps(stored))
    spec, _ = prepared(tmp_path, monkeypatch, max_length=16)
    assert "rope_theta" not in spec.config

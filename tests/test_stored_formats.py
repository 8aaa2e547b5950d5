"""What users stored with a release opens whole in this one. The files under `data/v1` are frozen."""

import dataclasses
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

import specjax
from specjax import ConfigError
from specjax.bench import report
from specjax.bench.suite import read_suite
from specjax.config import cli
from specjax.config.server import ServerSettings
from specjax.config.settings import setting
from specjax.train import parse
from specjax.training import answers, data, design
from specjax.training.folder import RunFolder, claim
from specjax.training.loop import train
from specjax.training.settings import TrainSettings
from specjax.training.step import Trainer, TrainState
from tests.support.conformance import QWEN, expected, prompts_of
from tests.support.paths import DATA
from tests.support.rounds import prefilled

V1 = DATA / "v1"


@pytest.fixture
def run(tmp_path):
    return Path(shutil.copytree(V1 / "run", tmp_path / "run"))


def settings_of(output, *more, start=V1 / "eagle3"):
    files = ["--config", V1 / "train.yaml", "--model-path", QWEN, "--data", V1 / "prompts.jsonl", "--output", output]
    return parse(list(map(str, [*files, *(["--draft-model-path", start] if start else []), *more])))


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def check_values(settings, **wanted):
    assert {name: getattr(settings, name) for name in wanted} == wanted


def test_a_stored_run_resumes_and_finishes(run, monkeypatch):
    states, step = [], Trainer.step

    def watched(self, state, *batch):
        states.append(jax.tree.map(np.array, state))
        return step(self, state, *batch)

    monkeypatch.setattr(Trainer, "step", watched)
    monkeypatch.setattr(answers, "Engine", lambda **_: pytest.fail("the stored answers were not used"))
    train(settings_of(run))

    (params, optimizer), _ = states
    trees = (params, optax.tree.get(optimizer, "mu"), optax.tree.get(optimizer, "nu"))
    sums = [sum(np.abs(x).sum(dtype=float) for x in tree.values()) for tree in trees]
    assert sums == pytest.approx([3037.827290, 15.13138409, 0.09750000362], rel=1e-8)
    assert [count for _, count in optax.tree.get_all_with_path(optimizer, "count")] == [2, 2]
    metrics = RunFolder(run).metrics()
    assert metrics[:2] == RunFolder(V1 / "run").metrics()
    assert [record["step"] for record in metrics] == [1, 2, 3, 4]
    assert expected(run, "config.json") == expected(V1 / "eagle3", "config.json")
    assert load_file(run / "model.safetensors").keys() == load_file(V1 / "eagle3" / "model.safetensors").keys()


def test_a_run_that_is_older_than_a_setting_has_its_default(run):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Later(TrainSettings):
        added: float = setting(0.5, "", low=0)

    later = Later(**dataclasses.asdict(settings_of(run)))
    with claim(run, later.identity(), later.defaults()) as folder:
        assert folder.latest() == 2
    with pytest.raises(ConfigError, match=r"whose added is 0\.5 and not 0\.1"):
        train(dataclasses.replace(later, added=0.1))


def test_the_order_of_prompts_is_fixed():
    assert data.permutation(10, 0) == [4, 6, 2, 7, 3, 5, 9, 0, 8, 1]
    assert sorted(data.permutation(300, 1)) == list(range(300))


@pytest.mark.parametrize(("metadata", "version"), [({"version": 2}, 2), ({}, None)])
def test_a_checkpoint_of_another_version_is_refused(metadata, version, run):
    edit(run / "checkpoints" / "2" / "_CHECKPOINT_METADATA", custom_metadata=metadata)
    with pytest.raises(ConfigError, match=rf"^\S+/2 has version {version}, and this specjax reads version 1"):
        RunFolder(run).restore(2, TrainState({}, ()))


@pytest.mark.parametrize(
    ("name", "tokens", "logits", "scores"),
    [
        ("eagle3", [317, 224, 15], [5.4606, 7.3053, 8.0503], [-1.1662, -1.4233, -1.4536]),
        ("dspark", [66, 66, 66], [6.1878, 7.0207, 6.8904], [-14.1642, -20.3020, -21.0697]),  # calibrated
    ],
)
def test_a_stored_export_drafts_as_it_did(name, tokens, logits, scores):
    pair = specjax.load(QWEN, speculative_draft_model_path=V1 / name, dtype="float32")  # which leaves no tensor unread
    state, batch = prefilled(pair, prompts_of(QWEN)[:1], max_new_tokens=8)
    _, tree = specjax.draft(pair, state, batch, specjax.Shape.chain(3))
    assert tree.tokens[0, 1:].tolist() == tokens
    np.testing.assert_allclose(tree.logits[0].max(-1), logits, atol=1e-3)
    np.testing.assert_allclose(tree.scores[0, 1:], scores, atol=2e-3)


@pytest.mark.parametrize(
    ("name", "flags"), [("eagle3", "--draft-vocab-size 32"), ("dspark", "--layers 1 --markov-rank 2 --mask-token-id 3")]
)
def test_a_new_drafter_is_designed_as_it_was(name, flags):
    """A run from scratch stores no design, so its checkpoint fits only while the same settings give the same one."""
    settings = settings_of("unused", "--method", name, "--taps", 5, "--drafts", 3, *flags.split(), start=None)
    narrow = {"intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
    spec = design.designed(settings, expected(QWEN, "config.json") | narrow, 0)
    stored = {key: x.shape for key, x in load_file(V1 / name / "model.safetensors").items() if spec.trains(key)}
    assert {key: shape for key, shape in spec.shapes.items() if spec.trains(key)} == stored
    added = ("dtype", "torch_dtype", "specjax_format_version", "confidence_temperatures")
    assert {
        k: v for k, v in expected(V1 / name, "config.json").items() if k not in added
    }.items() <= spec.config.items()


@pytest.mark.parametrize("version", [2, "1"])
def test_an_export_of_another_version_is_refused(version, tmp_path):
    draft = Path(shutil.copytree(V1 / "eagle3", tmp_path / "draft"))
    edit(draft / "config.json", specjax_format_version=version)
    message = f"has specjax_format_version {version!r}, and this specjax reads version 1"
    with pytest.raises(ConfigError, match=message):
        specjax.load(QWEN, speculative_draft_model_path=draft)
    with pytest.raises(ConfigError, match=message):
        train(settings_of(tmp_path / "out", start=draft))


def test_stored_configs_keep_their_meaning():
    parser = cli.build_parser("", "", ServerSettings)
    check_values(
        cli.parse_settings(parser, parser.parse_args(["--config", str(V1 / "server.yaml")]), ServerSettings),
        model_path="Qwen/Qwen3-8B", speculative_draft_model_path="my-drafter", speculative_algorithm="EAGLE3",
        speculative_num_steps=3, speculative_eagle_topk=2, speculative_num_draft_tokens=6, dtype="bfloat16",
        context_length=8192, mem_fraction_static=0.8, tp_size=2, disable_radix_cache=True, port=8000,
        served_model_name="qwen",
    )  # fmt: skip
    check_values(
        settings_of("unused"),
        max_length=96, max_new_tokens=16, temperature=0.5, held_out=2, max_running_requests=1, steps=4, batch_size=2,
        micro_batch_size=2, anchors=8, learning_rate=0.002, seed=7, dtype="float32", checkpoint_every=2,
    )  # fmt: skip
    prefill, tree, sampled = read_suite(V1 / "suite.yaml")
    check_values(prefill, name="prefill", shape="qwen3-8b", drafter="none", prefill=True, context=2048)
    check_values(tree, drafter="eagle3", steps=5, topk=4, nodes=16, batch=8, accept=2, context=512)
    check_values(sampled, temperature=0.7, top_k=50, top_p=0.9, batch=1, prefill=False)


def test_a_suite_of_another_version_is_refused_whatever_its_shape(tmp_path):
    (tmp_path / "suite.yaml").write_text("version: 2\ncases: [{name: a}]")
    with pytest.raises(ConfigError, match="has version 2, but this specjax reads version 1"):
        read_suite(tmp_path / "suite.yaml")


def test_results_have_a_version(tmp_path):
    report.write_json(tmp_path / "out.json", {"device": "CPU", "rows": []})
    assert expected(tmp_path, "out.json") == {"version": 1, "device": "CPU", "rows": []}

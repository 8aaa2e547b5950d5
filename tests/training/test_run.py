"""`python -m specjax.train` as users run it: bad input, the folder, a kill, and what it exports."""

import dataclasses
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file
from scipy.special import expit

import specjax
from specjax import ConfigError
from specjax.bench import train as bench
from specjax.bench.shapes import TARGETS
from specjax.models.registry import read_config
from specjax.train import parse
from specjax.training import design, drafter_spec
from specjax.training.folder import RunFolder, claim
from specjax.training.held_out import Rounds, calibrate
from specjax.training.loop import train
from specjax.training.rows import Conversation, Packed
from specjax.training.settings import ARCHITECTURE
from specjax.weights.checkpoint import Checkpoint
from tests.support.conformance import CONFORMANCE, EOS, QWEN, draft_path, expected, outputs_of, prompts_of
from tests.support.paths import ROOT
from tests.support.rounds import run_rounds

CONFIGS, LINES = ROOT / "configs" / "train", (CONFORMANCE / "train_prompts.jsonl").read_text().splitlines()
QWEN_CONFIG = expected(QWEN, "config.json")


def flags(folder, *more, config="tiny-dspark", lines=LINES[:80]):
    (folder / "prompts.jsonl").write_text("\n".join(lines))
    files = ["--model-path", QWEN, "--data", folder / "prompts.jsonl", "--output", folder / "out"]
    return list(map(str, [*(["--config", CONFIGS / f"{config}.yaml"] if config else []), *files, *more]))


def shapes_in(folder):
    return Checkpoint(str(folder), "float32").shapes


@pytest.mark.parametrize(
    ("more", "lines", "message"),
    [
        ([], [*LINES[:2], "{"], r"prompts.jsonl, line 3: not valid JSON"),
        ([], [LINES[0], json.dumps({"prompt": "apples " * 200})], r"line 2: the prompt's \d+ tokens leave no room"),
        (["--skip-long-prompts"], [LINES[0], json.dumps({"prompt": "apples " * 200})], "has 1 usable prompts"),
        (["--held-out", 2], LINES[:2] * 5, "has 2 usable prompts, and held_out is 2"),
        (["--taps", "1,8"], LINES[:80], "the target's layers are 0 to 7"),
        (["--taps", "1;2"], [], "taps must be layer numbers"),
        (["--mask-token-id", 768], LINES[:80], "must be a token id below 768"),
        (["--max-length", 4096], [], "above the model's 2048"),
        (["--draft-vocab-size", 64], [], "draft_vocab_size does not apply to DSPARK"),
        (["--draft-model-path", draft_path("dspark-deepspec")], [], "layers is fixed by the drafter"),
        (["--dp-size", 3], [], "must divide micro_batch_size"),
        (["--tp-size", 64], [], "need 64 devices"),
        (["--tp-size", 3], LINES[:80], "tp_size 3 cannot share out 4 heads"),
        (["--method", "medusa"], [], "choose from EAGLE3, DFLASH, DSPARK"),
        (["--method", "eagle"], [], "EAGLE can only be fine-tuned"),
        (["--keep-best", "--held-out", 0], [], "keep_best needs held_out"),
        (["--export-only"], LINES[:80], "holds no checkpoint"),
        (["--given-answers"], LINES[:80], "line 1: there is no answer"),
        (["--tensorboard-dir", "s3://logs"], LINES[:80], "must be a local folder"),
    ],
)
def test_bad_input_fails_before_anything_is_written(more, lines, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        train(parse(flags(tmp_path, *more, lines=lines)))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("draft", "more", "message"),
    [
        ("../targets/tiny-llama", [], "holds the method STANDALONE, and only EAGLE3, DFLASH, .* can be trained"),
        ("dflash-zlab", ["--method", "dspark"], "method is DSPARK, but .* is a DFLASH draft"),
        ("dflash-zlab", ["--drafts", 5], "drafts is 5, but a block of .* holds 7"),
    ],
)
def test_a_drafter_to_start_from_must_fit(draft, more, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        train(parse(flags(tmp_path, "--max-length", 512, "--draft-model-path", draft_path(draft), *more, config=None)))


@pytest.mark.parametrize(
    ("line", "message"),
    [("stpes: 3", "line 1: unknown setting 'stpes'; did you mean 'steps'"), ("version: 2", "version 2 is not")],
)
def test_a_bad_config_is_named(line, message, tmp_path):
    (tmp_path / "bad.yaml").write_text(line)
    with pytest.raises(ConfigError, match=message):
        parse(["--config", str(tmp_path / "bad.yaml")])


@pytest.mark.parametrize(
    ("config", "shape"), [("qwen3-8b-dspark", "qwen3-8b"), ("smollm2-135m-eagle3", "smollm2-135m")]
)
def test_a_shipped_config_fits_its_target(config, shape, tmp_path):
    spec = design.designed(parse(flags(tmp_path, config=config)), TARGETS[shape], 0)
    assert spec.taps == {"qwen3-8b": (2, 10, 18, 26, 34), "smollm2-135m": (2, 15, 27)}[shape]


@pytest.mark.parametrize("like", ["eagle3-safeailab", "dflash-deepspec", "dspark-deepspec"])
def test_the_export_has_the_tensors_of_the_authors_layout(like, tmp_path):
    spec = design.designed(parse(flags(tmp_path, config="tiny-" + like.split("-")[0])), QWEN_CONFIG, 0)
    checkpoint = Checkpoint(QWEN, "float32")
    target = design.target_tensors(checkpoint, read_config(QWEN_CONFIG, ""))
    tensors = design.first_tensors(spec, target, np.arange(768) % 3, 0)
    spec.export(tmp_path, tensors)
    assert shapes_in(tmp_path) == shapes_in(draft_path(like))
    stored = load_file(tmp_path / "model.safetensors")
    if "d2t" in stored:
        assert (stored["d2t"].dtype, stored["t2d"].dtype) == (np.int64, bool)
        assert (
            (np.arange(256) + stored["d2t"]).tolist() == np.flatnonzero(stored["t2d"]).tolist() == [*range(2, 768, 3)]
        )


@pytest.mark.parametrize("like", ["dflash2-zlab", "domino-specforge", "jetspec-haoailab"])
def test_a_new_successor_of_dflash_has_the_tensors_of_its_authors(like, tmp_path):
    method = like.split("-")[0]
    spec = design.designed(parse(flags(tmp_path, "--method", method, config="tiny-dflash")), QWEN_CONFIG, 0)
    target = design.target_tensors(Checkpoint(QWEN, "float32"), read_config(QWEN_CONFIG, ""))
    spec.export(tmp_path, design.first_tensors(spec, target, np.ones(768), 0))
    assert shapes_in(tmp_path).keys() == shapes_in(draft_path(like)).keys()
    exported = drafter_spec.DrafterSpec.of(
        expected(tmp_path, "config.json"),
        Checkpoint(str(tmp_path), "float32"),
        target=read_config(QWEN_CONFIG, ""),
        drafts=7,
    )
    assert (exported.method, exported.taps) == (method.upper(), (1, 3, 5, 7))


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 8), st.integers(2, 8)), min_size=1, max_size=20), st.integers(1, 16))
def test_an_epoch_holds_each_conversation_once_and_anchors_lie_in_answers(sizes, anchors):
    texts = [Conversation(100 * (i + 1) + np.arange(prompt + new), prompt) for i, (prompt, new) in enumerate(sizes)]
    packed = Packed(texts, 16)
    rows, picked = packed.batch(3, len(packed), anchors)
    assert sorted(rows.tokens[rows.tokens > 0]) == sorted(np.concatenate([text.tokens for text in texts]))
    assert (rows.positions == rows.tokens % 100).all()
    for tokens, following, places in zip(rows.tokens, rows.following, picked, strict=True):
        assert len(set(places)) == anchors
        assert (following[places] > 0).sum() == min(anchors, (following > 0).sum())
        for place in np.flatnonzero(following):
            text, prompt, _ = texts[tokens[place] // 100 - 1]
            assert tokens[place] % 100 >= prompt
            assert tokens[place + following[place]] == text[-1]


def test_calibration_recovers_the_temperatures():
    random, truth = np.random.default_rng(0), np.array([2, 0.5, 1])
    odds = random.normal(1, 2, (40_000, 3))
    accepted = np.cumprod(random.random(odds.shape) < expit(odds / truth), 1).sum(1)
    following = random.integers(1, 9, len(odds))
    temperatures, before, after = calibrate(Rounds(np.minimum(accepted, following), following, odds))
    np.testing.assert_allclose(temperatures, truth, rtol=0.2)
    assert after < 0.01 < 0.03 < before


def test_a_folder_belongs_to_one_run(tmp_path):
    def refused(path, identity, message):
        before = {file: file.read_bytes() for file in path.iterdir()}
        with pytest.raises(ConfigError, match=message), claim(path, identity, {}):
            pass
        assert {file: file.read_bytes() for file in path.iterdir()} == before

    with claim(tmp_path / "run", {"seed": 1}, {}):
        refused(tmp_path / "run", {"seed": 1}, "another process is training")
    refused(tmp_path / "run", {"seed": 2}, "a different run, whose seed is 1 and not 2")
    (tmp_path / "run" / "run.json").write_text('{"version": 2}')
    refused(tmp_path / "run", {"seed": 1}, "has version 2, and this specjax reads version 1")
    refused(Path(shutil.copytree(draft_path("dflash-zlab"), tmp_path / "draft")), {}, "holds no training run")


# Dies when the second checkpoint's arrays are on the disk, but before it has its name.
DYING = """
import os, runpy, signal, sys
def die(event, args):
    if event == "os.rename" and str(args[1]).endswith("checkpoints/20"):
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(die)
runpy.run_module("specjax.train", run_name="__main__")
"""


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_drafter_which_serves(tmp_path):
    short = ["--steps", 30, "--checkpoint-every", 10, "--eval-every", 15, "--held-out", 8]
    args = flags(tmp_path, *short, "--max-running-requests", 1, "--answers", tmp_path / "answers")
    out, whole = tmp_path / "out", tmp_path / "whole"
    killed = subprocess.run(
        [sys.executable, "-c", DYING, *args], capture_output=True, text=True, cwd=ROOT, timeout=1800
    )
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert sorted(file.name[:3] for file in (out / "checkpoints").iterdir()) == ["10", "20."]
    assert not (out / "config.json").exists()
    with (out / "metrics.jsonl").open("a") as file:
        file.write('{"step": 2')
    with pytest.raises(ConfigError, match="a different run, whose data is"):
        train(parse([*args, "--data", str(CONFORMANCE / "train_prompts.jsonl")]))

    shutil.copytree(out, spread := tmp_path / "spread")
    early = (out / "metrics.jsonl").read_text().splitlines()[:10]
    train(parse(args))
    train(parse([*args, "--output", str(whole)]))
    lines = (out / "metrics.jsonl").read_text().splitlines()
    assert lines[:10] == early  # with their speeds, so they did not run again
    assert [file.name for file in (out / "checkpoints").iterdir()] == ["30"]
    for name in ("model.safetensors", "config.json", "confidence.json", "metrics.png"):
        assert (out / name).read_bytes() == (whole / name).read_bytes(), name
    metrics = list(map(json.loads, lines))
    assert [record["step"] for record in metrics] == list(range(1, 31))
    assert metrics[-1]["tokens_a_pass"] > metrics[14]["tokens_a_pass"]

    # The same checkpoint goes on over two devices, with one device's losses.
    train(parse([*args, "--output", str(spread), "--dp-size", "2"]))
    losses = [record["loss"] for record in RunFolder(spread).metrics()]
    assert losses == pytest.approx([record["loss"] for record in metrics], rel=1e-3)

    pair = specjax.load(QWEN, speculative_draft_model_path=out, dtype="float32")
    fitted = expected(out, "confidence.json")["temperatures"]
    np.testing.assert_array_equal(pair.drafter.confidence_temperatures[...], np.float32(fitted))
    outputs, rounds, _ = run_rounds(
        pair, prompts_of(QWEN), specjax.Shape.chain(7), max_new_tokens=96, stop_token_ids=[EOS]
    )
    assert outputs == outputs_of(QWEN)
    assert sum(len(output) - 1 for output in outputs) / sum(map(len, rounds)) > 1.3

    # At a rate of 0, a run that starts from a drafter gives it back.
    fixed = dict.fromkeys(ARCHITECTURE) | {"output": str(tmp_path / "again")}
    train(dataclasses.replace(parse(args), draft_model_path=str(out), learning_rate=0.0, steps=1, **fixed))
    assert (tmp_path / "again" / "model.safetensors").read_bytes() == (out / "model.safetensors").read_bytes()


def test_the_benchmark_counts_about_two_flops_a_target_weight_and_six_a_draft_weight(tmp_path):
    target = read_config(TARGETS["qwen3-8b"], "")
    spec = design.designed(parse(flags(tmp_path, config="qwen3-8b-dspark")), TARGETS["qwen3-8b"], 0)
    flops, attention = bench.row_flops(spec, target, 4096, 512), 2 * 4096 * 4096
    assert flops["target"] / 4096 == pytest.approx(2 * 6.95e9 + 36 * attention, rel=0.01)  # as its model card counts
    assert flops["draft's layers"] / 3584 == pytest.approx(6 * 6.95e9 * 5 / 36 + 15 * attention, rel=0.01)


@pytest.mark.exhaustive
def test_the_benchmark_runs(tmp_path):
    sizes = ["--tokens", "32", "--anchors", "8", "--batch-size", "2", "--steps", "1"]
    bench.main("", "", ["--shape", "tiny", "--method", "eagle3", *sizes, "--json", str(tmp_path / "out.json")])
    result = json.loads((tmp_path / "out.json").read_text())
    flops = sum(result["row_flops"].values()) * result["tokens_per_second"] / 32
    assert result["share"] == pytest.approx(flops / result["matrix_rate"])
    assert result["loss"] > 0

"""`specjax.bench` and `specjax.check`, run as users run them. No speed is asserted."""

import copy
import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from specjax import ConfigError, SamplingParams, Shape, check
from specjax.bench import accept, floor, step, tuner
from specjax.bench.shapes import TARGETS, draft_config, random_drafter, random_target
from specjax.bench.suite import read_suite
from specjax.drafters.detect import load_drafter
from specjax.drafters.tree import PLAIN
from specjax.engine.outputs import OutputProcessor
from specjax.engine.runner.runner import Runner
from specjax.step.state import Pair
from specjax.weights.source import RandomWeights
from tests.support.checkpoints import BASE, FAMILIES
from tests.support.conformance import QWEN, draft_path, expected, load_draft
from tests.support.paths import ROOT

DRAFT = draft_path("dflash-zlab")
# Both tools get the same settings, and so share their compiled programs.
FLAGS = ["--model-path", QWEN, "--dtype", "float32", "--speculative-eagle-topk", "1", "--max-running-requests", "1"]
FLAGS += ["--chunked-prefill-size", "32", "--context-length", "160"]


def test_accept_reports_the_conformance_figures(tmp_path, capsys):
    names, cases = ["$x^{$", "b", "b"], expected(DRAFT)["cases"][:3]
    lines = [
        {"category": name, "turns": [case["question"]]}
        for name, case in zip(names, expected(QWEN)["cases"], strict=False)
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    files = ["--prompts", tmp_path / "in.jsonl", "--json", tmp_path / "out.json", "--plot", tmp_path / "out.png"]
    accept.main("", "", [*FLAGS, "--speculative-draft", DRAFT, "--max-new-tokens", "96", *map(str, files)])
    result = json.loads((tmp_path / "out.json").read_text())
    for row, part in ((result["overall"], cases), (result["categories"]["b"], cases[1:])):
        passes = sum(len(case["rounds"]) for case in part)
        assert row["tokens_a_pass"] == sum(len(case["output_ids"]) - 1 for case in part) / passes
        assert 1 + sum(row["accepted_by_position"]) == pytest.approx(row["tokens_a_pass"])
        assert row["speed_up"] == row["tokens_per_second"] / row["plain_tokens_per_second"]
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    assert names[0] in capsys.readouterr().out


@pytest.mark.parametrize("wrong", [False, True])
def test_check_passes_any_draft_but_warns_of_a_wrong_one(wrong, tmp_path, capsys):
    folder = Path(shutil.copytree(DRAFT, tmp_path / "draft"))
    tensors = load_file(folder / "model.safetensors")
    if wrong:
        save_file({name: tensor[::-1].copy() for name, tensor in tensors.items()}, folder / "model.safetensors")
    check.main([*FLAGS, "--speculative-draft", str(folder), "--json", str(tmp_path / "out.json")])
    result, printed = json.loads((tmp_path / "out.json").read_text()), capsys.readouterr().out
    assert [request["kind"] for request in result["requests"]] == ["same"] * 8
    assert "Lossless" in printed
    assert ("probably made for another target" in printed) == wrong


def test_check_tells_a_near_tie_from_a_fault():
    target, case = load_draft("dflash-zlab").target, expected(QWEN)["cases"][0]
    prompt, output, greedy = case["prompt_ids"], case["output_ids"][:5], SamplingParams(temperature=0)
    other = [*output[:4], 700]
    assert check.judge(target, prompt, greedy, output, output).kind == "same"
    for ours, plain in ((other, other), (other, output), (output, other), (output, output[:4])):
        assert check.judge(target, prompt, greedy, ours, plain)[:2] == ("FAULT", 4)
    tied = copy.copy(target)  # in which token 700 has the right token's logit
    tied.head = target.head.only(np.where(np.arange(768) == 700, output[4], np.arange(768)))
    assert check.judge(tied, prompt, greedy, other, output)[:2] == ("near tie", 4)


def test_step_forces_acceptance_through_the_engine(tmp_path):
    suite = "shape: tiny\ncontext: 90\nrows: [{name: a, drafter: eagle3, steps: 3, topk: 2, nodes: 6, accept: 2}]"
    (tmp_path / "suite.yaml").write_text(suite)
    files = ["--suite", str(tmp_path / "suite.yaml"), "--json", str(tmp_path / "out.json")]
    step.main("", "", [*files, "--rounds", "6", "--no-peer", "--profile"])
    result = json.loads((tmp_path / "out.json").read_text())
    (row,) = result["rows"]
    assert (row["name"], row["forced_tokens_a_pass"]) == ("a", 3)
    assert row["context"] == pytest.approx(90, abs=4)
    floor_seconds = max(row["bytes"] / result["bytes_per_second"], row["flops"] / result["flops_per_second"])
    assert row["floor_ms"] == pytest.approx(1e3 * floor_seconds)
    assert row["profile"]


@pytest.mark.slow
def test_step_has_pages_for_a_recurrent_model(tmp_path, monkeypatch):
    """Its pages are so large that rounding the pool down would leave none."""
    monkeypatch.setitem(TARGETS, "tiny", BASE | FAMILIES["qwen3.5"])
    flags = "--shape tiny --context 24 --rounds 4 --no-peer --json"
    step.main("", "", [*flags.split(), str(tmp_path / "out.json")])
    (row,) = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert row["forced_tokens_a_pass"] == 1 and row["context"] == pytest.approx(24, abs=2)


def test_the_floor_counts_what_a_round_must_read(monkeypatch):
    monkeypatch.setattr("specjax.drafters.head.check_ids", lambda *_: None)  # shapes have no values to check

    def work(method, shape):
        def build():
            target = random_target("qwen3-8b", "bfloat16", "reference")
            return Pair(target, random_drafter(method, "qwen3-8b", target))

        return floor.total(floor.round_work(jax.eval_shape(build), shape, 1, 1024)).bytes / 2

    layer, head, kv = 4096 * (6144 + 4096 + 3 * 12288), 151936 * 4096, 1024 * 2048
    plain = 36 * (layer + kv) + head
    eagle = 5 * (layer + 4096 * 6144 + 32000 * 4096) + 3 * 4096**2 + kv
    dspark = 5 * (layer + kv) + head + 5 * 4096**2 + 7 * 256 * 151936
    measured = [work("none", PLAIN), work("eagle3", Shape(5, 4, 16)), work("dspark", Shape.chain(7))]
    np.testing.assert_allclose(measured, [plain, plain + eagle, plain + dspark], rtol=1e-4)


@pytest.mark.parametrize(
    "architecture, options, extra",
    [
        ("DFlash2DraftModel", {"selector_rank": 16}, 5 * 2 * (4 * 128 + 4 * 128 // 16 * 128) + 128 * 16),
        ("DominoDraftModel", {"gru_hidden_dim": 8, "emb_dim": 16}, 3 * (24 * (128 + 8) + 16 * (128 + 8 + 768))),
    ],
)
def test_the_floor_counts_what_a_method_adds_to_dflash(architecture, options, extra):
    def values_read(changes):
        def build():
            target = random_target("tiny", "bfloat16", "reference")
            weights = RandomWeights("draft", "bfloat16", "reference")
            return Pair(target, load_drafter(draft_config("dflash", "tiny") | changes, weights, target))

        return floor.total(floor.round_work(jax.eval_shape(build), Shape.chain(3), 1, 64)).bytes / 2

    assert values_read({"architectures": [architecture], **options}) - values_read({}) == extra


def test_the_floor_counts_a_window_and_each_step_of_an_assistant(monkeypatch):
    monkeypatch.setitem(TARGETS, "cut", TARGETS["gemma-4-31b"] | {"num_hidden_layers": 2})

    def build():
        target = random_target("cut", "bfloat16", "reference")
        return Pair(target, random_drafter("assistant", "cut", target))

    work = floor.round_work(jax.eval_shape(build), Shape.chain(3), 1, 4096)
    sliding, full = 1024 * 2 * 16 * 256, 4096 * 2 * 4 * 512
    read = [work[part].bytes / 2 for part in ("target KV", "draft KV", "draft head")]
    assert read == [sliding + full, 3 * (3 * sliding + full), 3 * 262144 * 1024]


def test_the_suites_in_configs_are_valid_and_a_bad_one_is_named(tmp_path):
    assert len(read_suite(ROOT / "configs" / "bench" / "qwen3-8b.yaml")) >= 9
    for text, message in (("rows: [{node: 3}]", "did you mean nodes"), ("version: 2\nrows: [{}]", "version 2")):
        (tmp_path / "suite.yaml").write_text(text)
        with pytest.raises(ConfigError, match=message):
            read_suite(tmp_path / "suite.yaml")


@pytest.mark.exhaustive
def test_the_server_benchmark_times_both_sides_and_sizes_the_cache(tmp_path):
    flags = "serve --shape tiny --drafter none --concurrency 2 --max-new-tokens 8 --json"
    subprocess.run([sys.executable, "-m", "specjax.bench", *flags.split(), tmp_path / "out.json"], check=True)
    result = json.loads((tmp_path / "out.json").read_text())
    (row,) = result["tokens_per_second"]
    assert row["concurrency"] == 2 and row["engine"] > 0 and row["http"] > 0
    token = 6 * 2 * 2 * 32 * 4  # layers, keys and values, heads, their size, float32
    assert result["cache_bytes"] == result["settings"]["max_total_tokens"] * token


@pytest.mark.slow
def test_the_tuner_benchmark_compares_every_shape(tmp_path, monkeypatch):
    """Rounds take a made-up time, so that the tuner's choices do not depend on the machine's load."""

    def seconds(program):
        return 0.002 + 0.0002 * program.budget

    count_round = OutputProcessor._count_round
    monkeypatch.setattr(Runner, "_time", lambda _, program: seconds(program))
    monkeypatch.setattr(
        OutputProcessor,
        "_count_round",
        lambda self, step, passes, _, tuner: count_round(self, step, passes, seconds(step.program), tuner),
    )
    flags = "--shape tiny --drafter ngram --concurrency 1 --prompt-tokens 8 --max-new-tokens 64 --seconds 0.1 --json"
    tuner.main("", "", [*flags.split(), str(tmp_path / "out.json")])
    (row,) = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert set(row["tokens_per_second"]) == {"plain", "good", "useless", "chain of 3", "tree of 12 (depth 11, top-10)"}
    assert max(row["rounds"]["useless"], key=row["rounds"]["useless"].get) == "plain"

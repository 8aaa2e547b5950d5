"""`specjax report`: what it finds, and that it tells nothing private."""

import json
import os
import shutil
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest

from kernels_pallas.accept import top_k
from kernels_pallas.self_check import Probe
from specjax.report import kernels, parts
from specjax.report.__main__ import problems
from specjax.report.scrub import cause
from tests.support.conformance import QWEN, draft_path


@pytest.mark.parametrize("fault, result", [(0, "agrees"), (0.5, "DIFFERS"), (np.nan, "DIFFERS")])
def test_a_kernel_that_is_wrong_is_named(fault, result):
    def best(scores, *, backend):
        values, indices = top_k(scores, 2, backend=backend)
        return indices, values if backend == "reference" else values.at[0, 1].add(fault)

    probe = Probe(best, (np.float32(np.random.default_rng(0).normal(size=(1, 3000))),))
    found = kernels.compare(probe, "tpu_interpret")
    assert found["result"] == result
    assert problems({"kernels": {"top-k": found}}) == ([] if result == "agrees" else ["top-k: DIFFERS"])


def test_the_reference_is_not_passed_off_as_a_kernel():
    assert kernels.compare(Probe(lambda x, backend: jnp.exp(x), (1.0,)), "tpu_interpret") == {"result": "no kernel"}


_WITH_FAULTY_KERNELS = """
import os, pathlib, sys
from specjax.report import kernels
def raises(backend): raise ValueError("no layout, at /home/someone/kernel.py")
probes = {"dies": lambda backend: os._exit(9), "raises": raises, "fine": lambda backend: 1}
kernels.probes = lambda: {name: kernels.Probe(function, ()) for name, function in probes.items()}
kernels.main(pathlib.Path(sys.argv[1]), sys.argv[2])
"""


@pytest.mark.exhaustive
def test_a_kernel_that_kills_its_process_costs_only_its_own_line(tmp_path, monkeypatch):
    def run(module, *words):
        return subprocess.run([sys.executable, "-c", _WITH_FAULTY_KERNELS, *words], capture_output=True, text=True)

    monkeypatch.setattr(parts, "_run", run)
    assert parts.kernels(tmp_path, "reference")["kernels"] == {
        "dies": {"result": "CRASHED OR HUNG"},
        "raises": {"result": "RAISED", "cause": "ValueError: no layout, at ..."},
        "fine": {"result": "no kernel"},
    }


def test_a_failure_is_told_without_places_names_or_secrets(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_notARealToken")
    monkeypatch.setenv("USER", "ada")
    monkeypatch.setattr("socket.gethostname", lambda: "lab-7")
    stderr = (
        'KeyError: first\n  File "/home/ada/x.py"\njax.errors.JaxRuntimeError: ada on lab-7 at 10.1.2.3:80 or\n'
        "fe80::1:2 sent hf_notARealToken to gs://bucket/model for ada@example.com: bf16[8,128]\n"
    )
    told = "JaxRuntimeError: ... on ... at ...:80 or ... sent ... to ... for ... bf16[8,128]"
    assert cause(stderr, 1, with_message=True) == told
    assert cause(stderr, 1, with_message=False) == "JaxRuntimeError, exit code 1"
    assert cause("Segmentation fault in /opt/x", -11, with_message=True) == "exit code -11"


@pytest.mark.exhaustive
def test_the_whole_command_on_the_interpreted_kernels_and_a_private_pair(tmp_path):
    target = shutil.copytree(QWEN, tmp_path / "unreleased-model")
    pair = ["--model-path", target, "--speculative-draft-model-path", draft_path("dspark-deepspec")]
    pair += ["--speculative-num-steps", "3", "--max-running-requests", "1", "--chunked-prefill-size", "32"]
    pair += ["--disable-logit-features", "--max-new-tokens", "8", "--kernels", "reference"]
    command = [sys.executable, "-m", "specjax", "report", "--kernels", "interpret", "--skip", "rounds", "--", *pair]
    done = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"}
    )
    assert done.returncode == 0, done.stdout + done.stderr
    text = (tmp_path / "specjax-report.json").read_text()
    assert len(text) < 6000 and "unreleased" not in text and "/" not in text
    found = json.loads(text)
    without = {name for name, own in found["kernels"].items() if own["result"] != "agrees"}
    assert all(
        "product" in name or name in ("the rotation of heads", "the router", "the delta rule") for name in without
    )
    assert all(found["kernels"][name] == {"result": "no kernel"} for name in without) and len(without) == 7
    assert found["pair"]["lossless"] and sum(found["pair"]["requests"].values()) == 8


@pytest.mark.exhaustive
def test_rounds_are_timed_beside_their_floors(tmp_path):
    timed = parts.rounds(tmp_path, "auto", "tiny")
    assert list(timed["rows"]) == ["plain", "ngram"] and set(timed["rows"]["plain"]) == {"ms", "floor_ms"}

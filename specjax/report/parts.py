"""The parts of a report. Each runs in another process, as only one can hold a TPU, and keeps only named fields."""

import json
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from specjax.report.scrub import cause

_DEFAULT_PAIR = (
    *("--model-path", "HuggingFaceTB/SmolLM2-360M-Instruct"),
    *("--speculative-draft-model-path", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    *("--speculative-num-steps", "4", "--speculative-eagle-topk", "4", "--speculative-num-draft-tokens", "16"),
    *("--chunked-prefill-size", "128", "--context-length", "1024", "--disable-logit-features"),
)
_ROOM_FOR_8B = 30e9  # bytes, with its drafter and the caches of all rounds
_ROUNDS = [
    {"name": "plain"},
    {"name": "dspark-chain", "drafter": "dspark"},
    {"name": "plain-b32-sampled", "batch": 32, "temperature": 1, "top_k": 50, "top_p": 0.9},
    {"name": "plain-8k", "context": 8192},
    {"name": "prefill-2k", "prefill": True, "context": 2048},
]
_TINY_ROUNDS = [{"name": "plain", "context": 128}, {"name": "ngram", "drafter": "ngram", "context": 128}]
_SETTINGS = ("dtype", "speculative_algorithm", "weight_format", "kv_cache_dtype", "tp_size", "dp_size", "cp_size")


def _run(module: str, *words: object) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-P", "-m", module, *map(str, words)]
    done = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, errors="replace")
    if done.returncode:  # the whole of it, for the user's own eyes
        sys.stderr.write(done.stderr[-4000:])
    return done


def kernels(scratch: Path, choice: str) -> dict[str, Any]:
    """The machine, and each kernel against its reference. After a crash it goes on with the next kernel."""
    file = scratch / "kernels.json"
    found: dict[str, Any] = {"machine": None, "kernels": {}}
    file.write_text(json.dumps(found))
    while True:
        before = len(found["kernels"])
        done = _run("specjax.report.kernels", file, choice)
        found = json.loads(file.read_text())
        if not done.returncode:
            return found
        if len(found["kernels"]) == before:
            return found | {"failed": cause(done.stderr, done.returncode, with_message=True)}


def pair(scratch: Path, choice: str, flags: Sequence[str]) -> dict[str, Any]:
    """`specjax check`, with the user's flags or on two small public models."""
    file = scratch / "pair.json"
    models = "the user's own" if flags else "SmolLM2-360M, with SmolLM2-135M drafting"
    done = _run("specjax.check", "--kernels", choice, *(flags or _DEFAULT_PAIR), "--json", file)
    if not file.exists():
        return {"models": models, "failed": cause(done.stderr, done.returncode, with_message=not flags)}
    checked = json.loads(file.read_text())
    return {
        "models": models,
        **{name: checked["settings"][name] for name in _SETTINGS},
        "kernels": checked["settings"]["kernel_path"],
        "requests": dict(Counter(request["kind"] for request in checked["requests"])),
        **{name: checked[name] for name in ("lossless", "tokens_a_pass", "first_draft_accepted")},
    }


def shape_for(machine: dict[str, Any]) -> str:
    if machine["platform"] == "cpu":
        return "tiny"
    return "qwen3-8b" if (machine["memory_bytes"] or 0) >= _ROOM_FOR_8B else "qwen3-0.6b"


def rounds(scratch: Path, choice: str, shape: str) -> dict[str, Any]:
    """`specjax bench step`, on one device and with random weights."""
    suite = scratch / "suite.yaml"
    file = scratch / "rounds.json"
    suite.write_text(json.dumps({"shape": shape, "rows": _TINY_ROUNDS if shape == "tiny" else _ROUNDS}))
    done = _run("specjax.bench", "step", "--suite", suite, "--kernels", choice, "--no-peer", "--json", file)
    if done.returncode:
        return {"shape": shape, "failed": cause(done.stderr, done.returncode, with_message=True)}
    timed = json.loads(file.read_text())
    return {
        "shape": shape,
        **{name: round(timed[name]) for name in ("bytes_per_second", "flops_per_second")},
        "kernels": sorted({row["kernels"] for row in timed["rows"]}),
        "rows": {row["name"]: {name: round(row[name], 3) for name in ("ms", "floor_ms")} for row in timed["rows"]},
    }

"""What programs may rely on. Lines may be added to `data/api.txt`, but none that was released may go or change."""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import re
import sys

import pytest

import specjax
from specjax import ConfigError, RequestError, Shape
from specjax.bench.__main__ import COMMANDS
from specjax.config.server import ServerSettings
from specjax.config.settings import Settings
from specjax.drafters.base import Candidates
from specjax.drafters.examples import Examples
from specjax.engine.request import Reply, Request
from specjax.engine.stats import Stats
from specjax.layers.attention import AttentionConfig
from specjax.layers.cache import CacheConfig
from specjax.layers.decoder_layer import LayerConfig
from specjax.layers.mlp import MLPConfig
from specjax.layers.moe import MoEConfig
from specjax.models.config import ModelConfig
from specjax.server.app import create_app
from specjax.step.state import Pair, Round, State
from specjax.training.loop import Trained
from specjax.weights.checkpoint import Checkpoint
from tests.support.conformance import LLAMA
from tests.support.paths import ROOT
from tests.support.scripted_engine import ScriptedEngine

MEMBERS = {
    specjax.Engine: "generate stream chat_prompt prepare prepare_all submit abort abort_request flush_cache stats "
    "failure info max_tokens mesh pair close update_weights pause_generation continue_generation "
    "release_memory_occupation resume_memory_occupation",
    specjax.Drafter: "name taps state_in_pages has_logits ids shapes pin init observe propose loss",
    specjax.Shape: "steps topk nodes chain",
    specjax.Tree: "tokens parents scores size logits chain best ancestors show",
    specjax.Run: "tokens features starts counts slots page_table prefill history continues ends",
    specjax.Context: "history root lengths live slots page_table rank",
    specjax.Family: "model_types defaults expert_width_key overflows_float16 positive model layer attention mlp "
    "activation experts adapt",
    ModelConfig: "hidden_size embedding_scale logit_softcap",
    LayerConfig: "norm_eps input_norm mixer_output_norm mlp_norm mlp_output_norm",
    AttentionConfig: "num_heads num_kv_heads head_dim rope window scale qk_norm qkv_bias out_bias",
    MLPConfig: "width activation bias",
    MoEConfig: "normalise shared_width shared_name shared_gate",
    Checkpoint: "rename cut map_values allow",
    Examples: "tokens positions features anchors labels at target_logits",
    Trained: "folder tokens_a_pass",
    Candidates: "tokens logprobs logits",
    CacheConfig: "slots context_length pages page_size",
    Pair: "target drafter",
    State: "history lengths live draft",
    Round: "tokens counts accepted verified path logprobs logits features",
    Request: "id prompt",
    Reply: "text output_ids meta_info",
    Stats: "prompt_tokens cached_tokens generation_tokens preemptions finished verify_passes draft_tokens "
    "accepted_tokens accept_length running_requests waiting_requests total_pages used_pages",
}
RECORDED_AS = {CacheConfig: "Pool"}  # programs meet it as the argument `pool`, and never name its class
TOOLS = ["serve", "train", "check", "compile.__main__", *(f"bench.{name}" for name in COMMANDS)]


def arguments(name, function):
    yield name
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.name != "self" and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL):
            default = "" if each.default is each.empty else f"={each.default!r}"
            yield f"{name}({each.name}{default})" + f" at {place}" * (each.kind != each.KEYWORD_ONLY)


def python_api():
    for name in specjax.__all__:
        value = getattr(specjax, name)
        built = not inspect.isclass(value) or name in ("Engine", "SamplingParams", "Shape", "Tree")
        yield from arguments(name, value) if built else [name]
    yield from (
        f"Engine({field.name}={field.default!r})" for field in dataclasses.fields(Settings) if field.default != ""
    )
    for kind, names in MEMBERS.items():
        for name in names.split():
            is_field = name in kind.__annotations__ or name in getattr(kind, "__dataclass_fields__", ())
            value = None if is_field else getattr(kind, name)
            full = f"{RECORDED_AS.get(kind, kind.__name__)}.{name}"
            yield from arguments(full, value) if callable(value) else [full]


def flags(tool, monkeypatch):
    found = []

    def note(parser, *_):
        found.extend(re.findall(r"(?:^  |, )(--[\w-]+)", parser.format_help(), re.MULTILINE))
        raise SystemExit

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", note)
    monkeypatch.setattr(sys, "argv", [tool])
    main = importlib.import_module(f"specjax.{tool}").main
    with contextlib.suppress(SystemExit):
        main(tool, "", []) if tool.startswith("bench") else main()
    return found


def test_the_api_is_the_recorded_one(monkeypatch):
    lines = set(python_api())
    shared = set(flags("check", monkeypatch)) & set(flags("serve", monkeypatch))
    lines |= {f"settings {flag}" for flag in shared}
    for tool in TOOLS:
        name, own = tool.removesuffix(".__main__"), set(flags(tool, monkeypatch))
        lines |= {f"{name} {flag}" for flag in ({"SETTINGS", *(own - shared)} if shared <= own else own)}
    routes = create_app(ScriptedEngine(), ServerSettings(model_path="scripted")).routes
    lines |= {f"{method} {route.path}" for route in routes for method in route.methods}
    recorded = set((ROOT / "tests" / "data" / "api.txt").read_text().splitlines())
    assert not sorted(recorded - lines), "programs rely on these"
    assert not sorted(lines - recorded), "record these in data/api.txt, or keep them private"


def test_the_docs_name_every_public_member():
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", (ROOT / "docs" / "python.md").read_text()))))
    assert not {*specjax.__all__, *" ".join(MEMBERS.values()).split()} - words


@pytest.mark.parametrize("sizes", [(-1, 2, 4), (2, 0, 4), (2, 2, 0), (3, 1, 8)])
def test_an_impossible_shape_is_refused(sizes):
    with pytest.raises(ConfigError, match="needs steps from 0"):
        Shape(*sizes)


def test_start_checks_its_options_as_a_request_does():
    pair = specjax.load(LLAMA)
    for options, message in (
        ({"temperature": [1, -1]}, "temperature must be a number from 0"),
        ({"top_p": [1, 1, 1]}, "2 prompts but 3 values of top_p"),
        ({"stop_token_ids": [768]}, "stop_token_ids holds 768"),
    ):
        with pytest.raises(RequestError, match=message):
            specjax.start(pair, [[1], [2]], **options)

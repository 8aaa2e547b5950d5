"""What a card that is too small for Qwen3-8B with DSpark is told, and that following it works."""

import json
import re
import types

import jax
import pytest
import yaml

from specjax import ConfigError, Engine, loading
from specjax.config.settings import Settings
from specjax.engine.runner import memory
from specjax.engine.runner.plan import make_plan
from tests.support.conformance import LLAMA
from tests.support.marks import exhaustive
from tests.support.paths import ROOT

CARD = types.SimpleNamespace(platform="gpu")
FOLLOWED = {
    "set quantization to fp8": {"quantization": "fp8"},
    "set quantization to int4": {"quantization": "int4"},
    "raise mem_fraction_static": {"mem_fraction_static": 0.9},
    memory.SMALLER_STEPS: {"max_running_requests": 8, "chunked_prefill_size": 256},
}


@pytest.fixture
def cached_tokens(tmp_path):
    for name, config in yaml.safe_load((ROOT / "configs" / "qwen3-8b-dspark.yaml").read_text())["shapes"].items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))

    def plan(gib, **options):
        options |= {"load_format": "dummy", "dtype": "bfloat16", "kernels": "reference", "context_length": 8192}
        settings = Settings(
            model_path=str(tmp_path / "target"), speculative_draft_model_path=str(tmp_path / "draft"), **options
        )
        pair = jax.eval_shape(lambda: loading.load_pair(settings))
        pool = make_plan(settings, pair, CARD, memory.Free(int(gib * 2**30), memory.weight_bytes(pair))).pool
        return pool.pages * pool.page_size

    return plan


@pytest.mark.slow
@pytest.mark.parametrize(
    "gib, options, advised",
    [
        (20.9, {}, ["set quantization to fp8"]),  # what JAX may take of an L4's 24 GB
        exhaustive(15.0, {}, ["set quantization to int4"]),
        exhaustive(9.0, {}, []),
        exhaustive(38.0, {"mem_fraction_static": 0.5}, ["raise mem_fraction_static"]),
        exhaustive(24.0, {"max_running_requests": 256}, [memory.SMALLER_STEPS, "set quantization to fp8"]),
    ],
)
def test_a_refusal_gives_only_advice_that_works(gib, options, advised, cached_tokens):
    with pytest.raises(ConfigError, match="memory for 0 cached tokens") as refusal:
        cached_tokens(gib, **options)
    assert re.findall("|".join(FOLLOWED), str(refusal.value)) == advised
    for advice in advised:
        assert cached_tokens(gib, **options | FOLLOWED[advice]) >= 4096


def test_weights_that_do_not_fit_are_refused_with_advice(monkeypatch):
    def load(*_, **__):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1.16GiB.")

    monkeypatch.setattr(loading, "load_all", load)
    with pytest.raises(ConfigError, match="ran out of memory for the weights: set quantization"):
        Engine(LLAMA)

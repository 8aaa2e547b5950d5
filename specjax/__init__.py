"""Speculative decoding for LLMs in JAX. The names below are the public API; all else may change."""

from specjax.drafters.base import Context, Drafter, Run
from specjax.drafters.tree import Shape, Tree
from specjax.engine.engine import Engine
from specjax.engine.params import SamplingParams
from specjax.errors import ConfigError, EngineError, RequestError, SpecjaxError
from specjax.loading import load
from specjax.step.inputs import start
from specjax.step.steps import decode_step, draft, prefill, verify

__all__ = [
    "ConfigError",
    "Context",
    "Drafter",
    "Engine",
    "EngineError",
    "RequestError",
    "Run",
    "SamplingParams",
    "Shape",
    "SpecjaxError",
    "Tree",
    "decode_step",
    "draft",
    "load",
    "prefill",
    "start",
    "verify",
]

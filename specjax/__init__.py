"""Speculative decoding for LLMs in JAX. docs/python.md says what is public; all else may change."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from specjax.attention import tree_attention
    from specjax.drafters.base import Context, Drafter, Run
    from specjax.drafters.tree import Shape, Tree
    from specjax.engine.engine import Engine
    from specjax.errors import ConfigError, EngineError, QueueFullError, RequestError, SpecjaxError
    from specjax.loading import load
    from specjax.models.family import Family
    from specjax.models.registry import register_family
    from specjax.sampling.params import SamplingParams
    from specjax.step.forward import forward
    from specjax.step.inputs import start
    from specjax.step.steps import decode_step, draft, prefill, verify
    from specjax.training.api import train_drafter
    from specjax.weights.sharding import make_mesh

__version__ = "0.2.0"  # the package's metadata, `--version` and `/version` all come from here

__all__ = [
    "ConfigError",
    "Context",
    "Drafter",
    "Engine",
    "EngineError",
    "Family",
    "QueueFullError",
    "RequestError",
    "Run",
    "SamplingParams",
    "Shape",
    "SpecjaxError",
    "Tree",
    "decode_step",
    "draft",
    "forward",
    "load",
    "make_mesh",
    "prefill",
    "register_family",
    "start",
    "train_drafter",
    "tree_attention",
    "verify",
]

# A name is imported on first use, so that `--help` does not wait seconds for JAX. The light modules come first.
_MODULES = (
    "errors",
    "sampling.params",
    "weights.sharding",
    "drafters.tree",
    "drafters.base",
    "models.registry",
    "step.steps",
    "step.inputs",
    "step.forward",
    "loading",
    "attention",
    "engine.engine",
    "training.api",
)


def __getattr__(name: str) -> Any:
    for module in _MODULES if name in __all__ else ():
        found = vars(importlib.import_module(f"specjax.{module}"))
        if name in found:
            return globals().setdefault(name, found[name])
    raise AttributeError(f"module 'specjax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

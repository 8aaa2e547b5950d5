"""Turns settings into weights and a tokenizer."""

from specjax.loading.configs import (
    generation_config,
    load_tokenizer,
    model_of,
    read_config,
    target_config,
    target_json,
    target_model,
    with_its_target,
)
from specjax.loading.devices import mesh_for, prepare_jax, resolve_backend, resolve_dtype
from specjax.loading.pair import InMemory, Loaded, load, load_all, load_pair, with_packed_head

__all__ = [
    "InMemory",
    "Loaded",
    "generation_config",
    "load",
    "load_all",
    "load_pair",
    "load_tokenizer",
    "mesh_for",
    "model_of",
    "prepare_jax",
    "read_config",
    "resolve_backend",
    "resolve_dtype",
    "target_config",
    "target_json",
    "target_model",
    "with_its_target",
    "with_packed_head",
]

"""Checks that the checkpoint layouts of several methods share."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from specjax.errors import ConfigError
from specjax.models.config import ModelConfig


def layer_config(config: Mapping[str, Any], source: str, target: ModelConfig, qwen3: bool = False) -> ModelConfig:
    """The shape of a feature drafter's layers, checked against the target that it is to draft for."""
    layers = {"model_type": "llama", **(config.get("transformer_layer_config") or config)}
    if layers["model_type"] in ("deepseek_v2", "deepseek_v3", "kimi_k2"):  # their dense layers are the same
        layers["model_type"] = "deepseek_v3"
        if layers.get("first_k_dense_replace") is None:
            layers["first_k_dense_replace"] = layers.get("num_hidden_layers")
    draft = ModelConfig.from_dict(layers, source)
    if draft.mixture or draft.recurrence or draft.scale_block or (draft.latent and qwen3):
        raise ConfigError(f"{source}: this method is not implemented for quantised or {layers['model_type']} layers")
    if qwen3:  # whatever family the config borrows its name from
        bias = bool(layers.get("attention_bias"))
        draft = dataclasses.replace(draft, qk_norm=True, qkv_bias=bias, out_bias=bias)
        if not layers.get("layer_types"):
            draft = dataclasses.replace(draft, windows=(None,) * draft.layers)
    expected = {
        "vocab_size": (draft.vocab_size, target.vocab_size),
        "num_target_layers": (config.get("num_target_layers") or target.layers, target.layers),
        "target_hidden_size": (config.get("target_hidden_size") or draft.hidden_size, target.hidden_size),
    }
    for key, (wanted, actual) in expected.items():
        if wanted != actual:
            raise ConfigError(f"{source} was made for another target: its {key} is {wanted}, this one's {actual}")
    return draft


def read_taps(ids: Any, shift: int, source: str, target: ModelConfig) -> tuple[int, ...]:
    """Target streams from a config's layer ids. `shift` is 1 where id i means the output of layer i."""
    if not isinstance(ids, list | tuple) or not ids or not all(type(i) is int for i in ids):
        raise ConfigError(f"{source}: the tapped layers must be a list of integers, got {ids!r}")
    if not all(0 <= i + shift <= target.layers for i in ids):
        raise ConfigError(f"{source} taps layers {list(ids)}, but the target has {target.layers}")
    return tuple(i + shift for i in ids)


def read_mask_token(config: Mapping[str, Any], source: str, vocab_size: int) -> int:
    keys = ("mask_token_id", "pard_token", "ptd_token_id")
    token = next((config[key] for key in keys if config.get(key) is not None), None)
    if type(token) is not int or not 0 <= token < vocab_size:
        raise ConfigError(f"{source}: {' or '.join(keys)} must be a token id below {vocab_size}, got {token!r}")
    return token


def refuse(config: Mapping[str, Any], keys: Iterable[str], source: str) -> None:
    """Fails on the first of these options that is switched on."""
    for key in keys:
        if config.get(key):
            raise ConfigError(f"{source}: the option {key} = {config[key]!r} is not implemented")

"""The shape of a dense decoder, read from a Hugging Face `config.json` in any of its spellings."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from specjax.errors import ConfigError
from specjax.models.rope import Rope

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # for each layer, its sliding window if it has one
    context_length: int
    rope: Rope
    norm_eps: float
    qk_norm: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    tied: bool

    @property
    def layers(self) -> int:
        return len(self.windows)

    @classmethod
    def from_dict(cls, config: Mapping[str, Any], source: str) -> "ModelConfig":
        try:
            return _parse(config)
        except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
            raise ConfigError(f"{source}: config.json: {error}") from error


def positive(config: Mapping[str, Any], key: str, default: int | None = None) -> int:
    value = default if config.get(key) is None else config[key]
    if type(value) is not int or value < 1:
        raise ConfigError(f"{key} must be a positive integer, got {value!r}")
    return value


def _parse(config: Mapping[str, Any]) -> ModelConfig:
    family = config.get("model_type")
    if family not in FAMILIES:
        raise ConfigError(f"model_type {family!r} is not supported ({', '.join(FAMILIES)} are)")
    if config.get("quantization_config"):
        raise ConfigError("quantised checkpoints (quantization_config) are not supported")
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise ConfigError(f"hidden_act {config['hidden_act']!r} is not supported (silu is)")
    hidden, heads = positive(config, "hidden_size"), positive(config, "num_attention_heads")
    kv_heads = positive(config, "num_key_value_heads", heads)
    if heads % kv_heads:
        raise ConfigError(f"num_key_value_heads {kv_heads} does not divide num_attention_heads {heads}")
    head_dim = positive(config, "head_dim", 128 if family == "qwen3" else hidden // heads)
    context = positive(config, "max_position_embeddings", 2048)
    rope = Rope.from_config(config, head_dim, context)
    bias = family in ("llama", "qwen3") and bool(config.get("attention_bias"))
    return ModelConfig(
        vocab_size=positive(config, "vocab_size"),
        hidden_size=hidden,
        mlp_size=positive(config, "intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        windows=_windows(config, family),
        context_length=max(context, rope.reach),
        rope=rope,
        norm_eps=float(config.get("rms_norm_eps", 1e-6)),
        qk_norm=family == "qwen3",
        qkv_bias=bias or family == "qwen2",
        out_bias=bias,
        mlp_bias=family == "llama" and bool(config.get("mlp_bias")),
        tied=bool(config.get("tie_word_embeddings")),
    )


def _windows(config: Mapping[str, Any], family: str) -> tuple[int | None, ...]:
    layers = positive(config, "num_hidden_layers")
    window = None if config.get("sliding_window", 4096) is None else positive(config, "sliding_window", 4096)
    if kinds := config.get("layer_types"):
        if len(kinds) != layers or not set(kinds) <= {"full_attention", "sliding_attention"}:
            raise ConfigError(f"layer_types must list full_attention or sliding_attention {layers} times")
        if window is None and "sliding_attention" in kinds:
            raise ConfigError("layer_types has sliding_attention, but sliding_window is null")
        return tuple(window if kind == "sliding_attention" else None for kind in kinds)
    if family == "mistral":
        return (window,) * layers
    first_sliding = config.get("max_window_layers", 28) if config.get("use_sliding_window") else layers
    return tuple(window if layer >= first_sliding else None for layer in range(layers))

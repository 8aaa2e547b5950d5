"""The shape of a decoder, read from a Hugging Face `config.json` in any of its spellings."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from specjax.errors import ConfigError
from specjax.models.rope import Rope

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "glm4_moe")


@dataclass(frozen=True)
class Mixture:
    """How a sparse layer routes."""

    count: int
    per_token: int
    width: int  # of one expert
    normalise: bool  # whether a token's shares sum to 1, before `scale`
    sigmoid: bool = False  # scores each expert alone, with a bias for choosing; else softmax
    scale: float = 1.0
    groups: int = 1
    groups_kept: int = 1
    shared: int = 0  # experts that every token passes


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
    mixture: Mixture | None
    sparse: tuple[bool, ...]  # for each layer, whether the mixture replaces its MLP
    mtp_layers: int  # that the checkpoint may hold after its last layer
    scale_block: tuple[int, ...]  # of an FP8 checkpoint's matrices

    @property
    def layers(self) -> int:
        return len(self.windows)

    def next_layer(self) -> "ModelConfig":
        """For an MTP head: one more layer like the last."""
        return dataclasses.replace(self, windows=(None,), sparse=self.sparse[-1:], mtp_layers=0)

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
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise ConfigError(f"hidden_act {config['hidden_act']!r} is not supported (silu is)")
    glm = family == "glm4_moe"
    hidden, heads = positive(config, "hidden_size"), positive(config, "num_attention_heads")
    kv_heads = positive(config, "num_key_value_heads", heads)
    if heads % kv_heads:
        raise ConfigError(f"num_key_value_heads {kv_heads} does not divide num_attention_heads {heads}")
    head_dim = positive(config, "head_dim", 128 if family == "qwen3" else hidden // heads)
    context = positive(config, "max_position_embeddings", 2048)
    rope = Rope.from_config(config, head_dim, context, 0.5 if glm else None)
    bias = family not in ("mistral", "qwen2") and bool(config.get("attention_bias"))
    mixture, sparse = _mixture(config, family)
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
        norm_eps=float(config.get("rms_norm_eps", 1e-5 if glm else 1e-6)),
        qk_norm=bool(config.get("use_qk_norm")) if glm else family.startswith("qwen3"),
        qkv_bias=bias or family == "qwen2",
        out_bias=bias and not glm,
        mlp_bias=family == "llama" and bool(config.get("mlp_bias")),
        tied=bool(config.get("tie_word_embeddings")),
        mixture=mixture,
        sparse=sparse,
        mtp_layers=int(config.get("num_nextn_predict_layers", config.get("num_mtp_layers", 1)) or 0) * glm,
        scale_block=_scale_block(config.get("quantization_config")),
    )


def _mixture(config: Mapping[str, Any], family: str) -> tuple[Mixture | None, tuple[bool, ...]]:
    layers = range(positive(config, "num_hidden_layers"))
    if not family.endswith("_moe"):
        return None, (False,) * len(layers)
    count = next((key for key in ("n_routed_experts", "num_local_experts") if key in config), "num_experts")
    sizes = [positive(config, key) for key in (count, "num_experts_per_tok", "moe_intermediate_size")]
    mixture = Mixture(sizes[0], sizes[1], sizes[2], bool(config.get("norm_topk_prob", family == "glm4_moe")))
    if family == "qwen3_moe":
        step, dense = positive(config, "decoder_sparse_step", 1), config.get("mlp_only_layers") or ()
        sparse = tuple((layer + 1) % step == 0 and layer not in dense for layer in layers)
    else:
        mixture = dataclasses.replace(
            mixture,
            sigmoid=True,
            scale=float(config.get("routed_scaling_factor", 1)),
            groups=positive(config, "n_group", 1),
            groups_kept=positive(config, "topk_group", 1),
            shared=int(config.get("n_shared_experts", 1) or 0),
        )
        sparse = tuple(layer >= config.get("first_k_dense_replace", 1) for layer in layers)
    open_to_a_token = mixture.count // mixture.groups * min(mixture.groups_kept, mixture.groups)
    if mixture.count % mixture.groups or mixture.per_token > open_to_a_token:
        raise ConfigError(f"{mixture.count} experts in {mixture.groups} groups cannot give each token {sizes[1]}")
    return mixture, sparse


def _scale_block(quantisation: Mapping[str, Any] | None) -> tuple[int, ...]:
    if not quantisation:
        return ()
    method, block = quantisation.get("quant_method"), quantisation.get("weight_block_size") or ()
    if method != "fp8" or len(block) != 2 or not all(type(side) is int and side > 0 for side in block):
        raise ConfigError(f"of quantised checkpoints only fp8 with a weight_block_size loads; this one is {method}")
    return tuple(block)


def _windows(config: Mapping[str, Any], family: str) -> tuple[int | None, ...]:
    layers = positive(config, "num_hidden_layers")
    window = None if config.get("sliding_window", 4096) is None else positive(config, "sliding_window", 4096)
    if kinds := config.get("layer_types"):
        if len(kinds) != layers or not set(kinds) <= {"full_attention", "sliding_attention"}:
            raise ConfigError(f"layer_types must list full_attention or sliding_attention {layers} times")
        if window is None and "sliding_attention" in kinds:
            raise ConfigError("layer_types has sliding_attention, but sliding_window is null")
        return tuple(window if kind == "sliding_attention" else None for kind in kinds)
    if family == "mistral" or (family == "qwen3_moe" and config.get("use_sliding_window")):
        return (window,) * layers
    first_sliding = config.get("max_window_layers", 28) if config.get("use_sliding_window") else layers
    return tuple(window if layer >= first_sliding else None for layer in range(layers))

"""Nemotron-H: each layer is one of Mamba-2, attention without RoPE, an MLP or experts. Nothing has a gate."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from specjax.errors import ConfigError
from specjax.layers.attention import AttentionConfig
from specjax.layers.decoder_layer import LayerConfig
from specjax.layers.mamba import CONVOLVED, Mamba2Config
from specjax.layers.mixer import MixerConfig
from specjax.layers.no_mixer import NoMixerConfig
from specjax.layers.ungated import UngatedMLPConfig, UngatedMoEConfig
from specjax.models.config import ModelConfig, MTPConfig
from specjax.models.family import Family
from specjax.weights.checkpoint import Checkpoint

_MAMBA, _ATTENTION, _MLP, _EXPERTS = "M*-E"
_MTP = "mtp.both"  # the checkpoint's two MTP layers, as one layer of the usual kind
_MTP_NAMES = {
    "mtp.layers.1.mixer.": f"{_MTP}.mlp.",
    "mtp.layers.1.norm.": f"{_MTP}.mlp_norm.",
    "mtp.layers.0.": f"{_MTP}.",
}
_LETTERS = {
    "mamba": _MAMBA,
    "linear_attention": _MAMBA,
    "attention": _ATTENTION,
    "full_attention": _ATTENTION,
    "mlp": _MLP,
    "moe": _EXPERTS,
}
_OLDER_KEYS = {
    "attention_head_dim": "head_dim",
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
}


def _pattern(config: Mapping[str, Any], prefix: str = "") -> str:
    """A letter for each layer. A config has either those, or a list of names."""
    names = config.get(f"{prefix}layers_block_type") or config.get(f"{prefix}layer_types")
    letters = [_LETTERS.get(name) for name in names] if names else config.get(f"{prefix}hybrid_override_pattern")
    if not letters or not set(letters) <= set(_LETTERS.values()):
        raise ConfigError(
            f"{prefix}hybrid_override_pattern must be made of M, *, - and E, "
            f"or {prefix}layers_block_type of {', '.join(_LETTERS)}"
        )
    return "".join(map(str, letters))


class NemotronH(Family):
    model_types = ("nemotron_h",)
    defaults = {
        "head_dim": 128,
        "num_key_value_heads": 8,
        "layer_norm_epsilon": 1e-5,
        "max_position_embeddings": 4096,
        "norm_topk_prob": True,
        "mtp_hybrid_override_pattern": _ATTENTION + _EXPERTS,
    }
    only_values = {
        "mlp_hidden_act": "relu2",
        "mamba_hidden_act": "silu",
        "use_conv_bias": True,
        "n_shared_experts": 1,
        **dict.fromkeys(("use_bias", "mamba_proj_bias", "mlp_bias", "attention_bias", "residual_in_fp32"), False),
        **dict.fromkeys(("sliding_window", "block_configs", "mtp_block_configs"), None),
    }

    def text_config(self, config: Mapping[str, Any]) -> Mapping[str, Any]:
        renamed = {new: config[old] for old, new in _OLDER_KEYS.items() if config.get(old) is not None}
        pattern = _pattern(config)
        return {**config, **renamed, "hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}

    @property
    def pattern(self) -> str:
        return self.config["hybrid_override_pattern"]

    def model(self) -> ModelConfig:
        if not {_MAMBA, _ATTENTION} <= set(self.pattern):
            raise ConfigError("the layers must include some of Mamba-2 and some of attention")
        model = replace(super().model(), final_norm="norm_f")
        if not self.config.get("num_nextn_predict_layers"):
            return model
        pattern = _pattern(self.config, "mtp_")
        if pattern not in (_ATTENTION + _EXPERTS, _ATTENTION + _MLP):
            raise ConfigError(f"mtp_hybrid_override_pattern {pattern} is not supported (*E and *- are)")
        both = replace(self._layer(pattern[1]), input_norm="norm", mixer=self.attention(0), mlp_norm="mlp_norm")
        mtp = MTPConfig(
            layer=both,
            prefix=_MTP,
            embedding_norm=f"{_MTP}.enorm",
            feature_norm=f"{_MTP}.hnorm",
            projection=f"{_MTP}.eh_proj",
            final_norm="mtp.layers.1.final_layernorm",
        )
        return replace(model, mtp=mtp)

    def layer(self, index: int) -> LayerConfig:
        return self._layer(self.pattern[index])

    def _layer(self, kind: str) -> LayerConfig:
        shared: dict[str, Any] = {
            "hidden_size": self.positive("hidden_size"),
            "norm_eps": float(self.config["layer_norm_epsilon"]),
        }
        if kind in (_MAMBA, _ATTENTION):
            mixer: MixerConfig = self.mamba() if kind == _MAMBA else self.attention(0)
            return LayerConfig(**shared, input_norm="norm", mixer=mixer, mlp=None)
        mlp = self.experts() if kind == _EXPERTS else UngatedMLPConfig(width=self.positive("intermediate_size"))
        return LayerConfig(**shared, input_norm=None, mixer=NoMixerConfig(), mlp_norm="norm", mlp=mlp)

    def attention(self, index: int) -> AttentionConfig:
        return AttentionConfig(
            name="mixer",
            num_heads=self.positive("num_attention_heads"),
            num_kv_heads=self.positive("num_key_value_heads", self.positive("num_attention_heads")),
            head_dim=self.positive("head_dim"),
            rope=None,
        )

    def mamba(self) -> Mamba2Config:
        # transformers writes infinity as {"__float__": "Infinity"}.
        limit = self.config.get("time_step_limit") or (0, math.inf)
        low, high = (float(end["__float__"] if isinstance(end, Mapping) else end) for end in limit)
        return Mamba2Config(
            num_heads=self.positive("mamba_num_heads", 128),
            head_dim=self.positive("mamba_head_dim", 64),
            groups=self.positive("n_groups", 8),
            state_size=self.positive("ssm_state_size", 128),
            conv_kernel_dim=self.positive("conv_kernel", 4),
            time_step_limit=(low, high),
        )

    def experts(self) -> UngatedMoEConfig:
        return UngatedMoEConfig(
            num_experts=self.positive("n_routed_experts"),
            experts_per_token=self.positive("num_experts_per_tok"),
            width=self.positive("moe_intermediate_size"),
            latent_size=self.positive("moe_latent_size") if self.config.get("moe_latent_size") else None,
            shared_width=self.positive("moe_shared_expert_intermediate_size"),
            normalise=bool(self.config["norm_topk_prob"]),
            scale=float(self.config.get("routed_scaling_factor", 1)),
            scoring="sigmoid",
            selection_bias=True,
            groups=self.positive("n_group", 1),
            groups_kept=self.positive("topk_group", 1),
        )

    def mtp_as_stored(self, tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        for stored, adapted in _MTP_NAMES.items():
            tensors = {name.replace(adapted, stored): tensor for name, tensor in tensors.items()}
        return dict(tensors)

    def adapt(self, checkpoint: Checkpoint) -> None:
        checkpoint.allow("mtp.")
        for stored, adapted in _MTP_NAMES.items():
            checkpoint.rename(stored, adapted)
        for index, kind in enumerate(self.pattern):
            if kind in (_MLP, _EXPERTS):
                checkpoint.rename(f"layers.{index}.mixer.", f"layers.{index}.mlp.")
        checkpoint.rename("embeddings.", "embed_tokens.")

        widths = self.mamba().widths
        for name in checkpoint.stems(".in_proj.weight"):
            checkpoint.cut(f"{name}.in_proj.weight", {f"{name}.in_proj_{part}.weight": widths[part] for part in widths})
        for tensor in ("weight", "bias"):
            for name in checkpoint.stems(f".conv1d.{tensor}"):
                parts = {f"{name}.conv1d_{part}.{tensor}": widths[part] for part in CONVOLVED}
                checkpoint.cut(f"{name}.conv1d.{tensor}", parts)

"""Qwen3-Next: Gated DeltaNet in most layers and gated attention in the rest, experts with a shared one, and MTP."""

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from specjax.errors import ConfigError
from specjax.layers.attention import AttentionConfig
from specjax.layers.delta_net import GatedDeltaNetConfig
from specjax.layers.mixer import MixerConfig
from specjax.layers.moe import MoEConfig
from specjax.models.config import ModelConfig, MTPConfig
from specjax.models.qwen3_moe import Qwen3Moe
from specjax.weights.checkpoint import Checkpoint

_KINDS = ("full_attention", "linear_attention")

# All norms but DeltaNet's own store their gains less one.
_GAINS = r"(?!visual\.).*(?<!linear_attn\.)norm\w*\.weight"


class Qwen3Next(Qwen3Moe):
    model_types = ("qwen3_next",)
    defaults = {"head_dim": 256, "norm_topk_prob": True, "partial_rotary_factor": 0.25}
    partial_rope = True

    def model(self) -> ModelConfig:
        model = super().model()
        if len({type(layer.mixer) for layer in model.layer_configs}) < len(_KINDS):
            raise ConfigError("layer_types must have some full_attention and some linear_attention")
        mtp = MTPConfig(
            layer=replace(model.layer_configs[-1], mixer=self.attention(0)),
            prefix="mtp.layers.0",
            embedding_norm="mtp.pre_fc_norm_embedding",
            feature_norm="mtp.pre_fc_norm_hidden",
            projection="mtp.fc",
            final_norm="mtp.norm",
        )
        return replace(model, mtp=mtp)

    def mixer(self, index: int) -> MixerConfig:
        kinds = self.layer_types(*_KINDS)
        if kinds:
            attends = kinds[index] == "full_attention"
        else:
            attends = (index + 1) % self.positive("full_attention_interval", 4) == 0
        return self.attention(index) if attends else self.delta_net()

    def attention(self, index: int) -> AttentionConfig:
        if self.config.get("attention_bias"):
            raise ConfigError(f"attention_bias is not supported for {self.config['model_type']}")
        return replace(super().attention(index), output_gate=True)

    def window(self, index: int) -> None:
        return None

    def delta_net(self) -> GatedDeltaNetConfig:
        gate = self.config.get("output_gate_type")
        if gate not in (None, "silu", "swish"):
            raise ConfigError(f"output_gate_type {gate!r} is not supported (silu and swish are)")
        if self.activation() != "silu":  # which also follows the convolution
            raise ConfigError(
                f"hidden_act {self.config['hidden_act']!r} is not supported in recurrent layers (silu is)"
            )
        return GatedDeltaNetConfig(
            num_value_heads=self.positive("linear_num_value_heads"),
            num_key_heads=self.positive("linear_num_key_heads"),
            key_head_dim=self.positive("linear_key_head_dim"),
            value_head_dim=self.positive("linear_value_head_dim"),
            conv_kernel_dim=self.positive("linear_conv_kernel_dim"),
        )

    def experts(self) -> MoEConfig:
        width = self.positive("shared_expert_intermediate_size")
        return replace(super().experts(), shared_width=width, shared_name="shared_expert", shared_gate=True)

    def mtp_as_stored(self, tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        stored = {name: x - 1 if re.fullmatch(_GAINS, name) else x for name, x in tensors.items()}
        name = "mtp.layers.0.self_attn"
        heads = self.attention(0).num_heads
        parts = [stored.pop(f"{name}.{part}.weight") for part in ("q_proj", "gate_proj")]
        by_head = np.concatenate([part.reshape(heads, -1) for part in parts], 1)
        return stored | {f"{name}.q_proj.weight": by_head.reshape(-1, parts[0].shape[1])}

    def adapt(self, checkpoint: Checkpoint) -> None:
        super().adapt(checkpoint)
        checkpoint.allow("mtp.")
        checkpoint.map_values(_GAINS, lambda gains: gains + 1)

        attention = self.attention(0)
        for name in checkpoint.stems(".q_proj.weight"):  # each head's query, and then its gate
            parts = dict.fromkeys((f"{name}.q_proj.weight", f"{name}.gate_proj.weight"), attention.head_dim)
            checkpoint.cut(f"{name}.q_proj.weight", parts, groups=attention.num_heads)

        delta_net = self.delta_net()
        widths = delta_net.widths
        for name in checkpoint.stems(".conv1d.weight"):
            checkpoint.cut(f"{name}.conv1d.weight", {f"{name}.conv1d_{letter}": widths[letter] for letter in "qkv"})
        # The projections are fused either as `qkv` beside the others, or as two with their rows by key head.
        for letters, groups in (("qkv", 1), ("qkvz", delta_net.num_key_heads), ("ba", delta_net.num_key_heads)):
            for name in checkpoint.stems(f".in_proj_{letters}.weight"):
                parts = {f"{name}.in_proj_{letter}.weight": widths[letter] // groups for letter in letters}
                checkpoint.cut(f"{name}.in_proj_{letters}.weight", parts, groups=groups)

"""Gemma 4: Gemma 3's four norms a layer, with two shapes of attention and, by size, experts, shared keys or a second
embedding. A checkpoint that also has encoders for images and sound is served for text alone.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from specjax.errors import ConfigError
from specjax.layers.attention import AttentionConfig
from specjax.layers.decoder_layer import LayerConfig
from specjax.layers.mlp import FeedForwardConfig, MLPConfig
from specjax.layers.parallel_moe import ParallelMoEConfig
from specjax.layers.per_layer_input import PerLayerInputConfig
from specjax.layers.rope import rope_type
from specjax.layers.value_norm_attention import QueryOnlyAttentionConfig, ValueNormAttentionConfig
from specjax.models.config import ModelConfig
from specjax.models.config_file import positive, with_text_config
from specjax.models.family import Family
from specjax.weights.checkpoint import Checkpoint

SLIDING = "sliding_attention"
FULL = "full_attention"

_FOR_EXPERTS = {".router.proj.": ".mlp.gate.", ".router.scale": ".router.norm.weight", ".experts.": ".mlp.experts."}


class Gemma4(Family):
    model_types: ClassVar[tuple[str, ...]] = ("gemma4",)
    defaults = {
        "vocab_size": 262144,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 30,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "global_head_dim": 512,
        "hidden_activation": "gelu_pytorch_tanh",
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 262144,
        "max_position_embeddings": 131072,
        "sliding_window": 512,
        "tie_word_embeddings": True,
    }
    activation_key = "hidden_activation"
    only_values: ClassVar[Mapping[str, Any]] = {"use_bidirectional_attention": "vision"}  # never among text
    overflows_float16 = True
    partial_rope = True
    unread = ("vision_", "embed_vision.", "audio_tower.", "embed_audio.")

    def text_config(self, config: Mapping[str, Any]) -> Mapping[str, Any]:
        return with_text_config(config)

    def model(self) -> ModelConfig:
        model = super().model()
        if self.config["hidden_size_per_layer_input"] and self.config["vocab_size_per_layer_input"] != model.vocab_size:
            raise ConfigError("vocab_size_per_layer_input must equal vocab_size")
        softcap = self.config.get("final_logit_softcapping")
        return replace(model, embedding_scale=model.hidden_size**0.5, logit_softcap=float(softcap) if softcap else None)

    @property
    def kinds(self) -> list[str]:
        """Each layer's type. The last is full, whatever the config says."""
        layers = self.positive("num_hidden_layers")
        kinds = self.layer_types(FULL, SLIDING) or [SLIDING if (i + 1) % 6 else FULL for i in range(layers)]
        return [*kinds[:-1], FULL]

    @property
    def first_shared(self) -> int:
        """The layers from this one on have only queries."""
        return self.positive("num_hidden_layers") - (self.config.get("num_kv_shared_layers") or 0)

    def keys_from(self, index: int) -> int | None:
        if index < self.first_shared:
            return None
        lenders = [other for other in range(self.first_shared) if self.kinds[other] == self.kinds[index]]
        if not lenders:
            raise ConfigError(f"num_kv_shared_layers leaves no {self.kinds[index]} layer with keys of its own")
        return lenders[-1]

    def layer(self, index: int) -> LayerConfig:
        width = self.config["hidden_size_per_layer_input"]
        return replace(
            super().layer(index),
            mixer_output_norm="post_attention_layernorm",
            mlp_norm="pre_feedforward_layernorm",
            mlp_output_norm="post_feedforward_layernorm",
            keys_from=self.keys_from(index),
            per_layer_input=PerLayerInputConfig(width=width, activation=self.activation()) if width else None,
            output_scale="layer_scalar",
        )

    def attention(self, index: int) -> AttentionConfig:
        heads = self._heads(index)
        head_dim = positive(heads, "head_dim")
        bias = bool(self.config.get("attention_bias"))
        attention = AttentionConfig(
            num_heads=self.positive("num_attention_heads"),
            num_kv_heads=positive(heads, "num_key_value_heads"),
            head_dim=head_dim,
            rope=self.rope(index, head_dim),
            window=self.window(index),
            scale=1.0,
            qk_norm=True,
            qkv_bias=bias,
            out_bias=bias,
        )
        if index >= self.first_shared:
            return QueryOnlyAttentionConfig(**vars(attention))
        return ValueNormAttentionConfig(**vars(attention), values_from_keys=self._values_from_keys(index))

    def _values_from_keys(self, index: int) -> bool:
        return self.kinds[index] == FULL and bool(self.config.get("attention_k_eq_v"))

    def _heads(self, index: int) -> dict[str, Any]:
        """A layer's `head_dim` and `num_key_value_heads`. transformers saves the full layers' as `per_layer_config`."""
        heads = {key: self.config[key] for key in ("head_dim", "num_key_value_heads")}
        if self.config.get("per_layer_config") is not None:
            own = {int(layer): keys for layer, keys in self.config["per_layer_config"].items()}.get(index, {})
            if not set(own) <= set(heads):
                raise ConfigError(f"per_layer_config may set only {' and '.join(heads)}")
            return heads | own
        if self.kinds[index] == FULL:
            heads["head_dim"] = self.config["global_head_dim"]
        if self._values_from_keys(index) and self.config.get("num_global_key_value_heads"):
            heads["num_key_value_heads"] = self.config["num_global_key_value_heads"]
        return heads

    def window(self, index: int) -> int | None:
        return self.positive("sliding_window") if self.kinds[index] == SLIDING else None

    def rope_options(self, index: int) -> dict[str, Any]:
        usual: dict[str, dict[str, Any]] = {
            SLIDING: {"rope_theta": 1e4},
            FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        }
        if self.config.get("rope_scaling") not in (None, {}, self.config.get("rope_parameters")):
            raise ConfigError("rope_scaling is not supported for this model_type: set rope_parameters for a layer type")
        options = (self.config.get("rope_parameters") or usual)[self.kinds[index]]
        if options.get("partial_rotary_factor", 1) != 1 and rope_type(options) != "proportional":
            raise ConfigError("partial_rotary_factor needs rope_type proportional for this model_type")
        return options

    def mlp(self, index: int) -> FeedForwardConfig:
        is_wide = self.config.get("use_double_wide_mlp") and index >= self.first_shared
        dense = MLPConfig(
            width=self.positive("intermediate_size") * (2 if is_wide else 1), activation=self.activation()
        )
        if not self.config.get("enable_moe_block"):
            return dense
        return ParallelMoEConfig(
            num_experts=self.positive("num_experts"),
            experts_per_token=self.positive("top_k_experts"),
            width=self.positive("moe_intermediate_size"),
            activation=self.activation(),
            normalise=True,
            dense=dense,
            norm_eps=float(self.config.get("rms_norm_eps", 1e-6)),
        )

    def adapt(self, checkpoint: Checkpoint) -> None:
        for old, new in _FOR_EXPERTS.items():
            checkpoint.rename(old, new)
        for index in range(self.first_shared, len(self.kinds)):  # some releases store keys that nothing uses
            checkpoint.allow(*(f"layers.{index}.self_attn.{name}." for name in ("k_proj", "v_proj", "k_norm")))
        super().adapt(checkpoint)


class Gemma4Unified(Gemma4):
    model_types = ("gemma4_unified",)
    defaults = {
        **Gemma4.defaults,
        "hidden_size_per_layer_input": 0,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
    }


class Gemma4Assistant(Gemma4):
    """The layers of a draft, which all read the keys of its target."""

    model_types = ("gemma4_assistant", "gemma4_unified_assistant")  # not registered, as it is never a target
    defaults = {**Gemma4.defaults, "hidden_size_per_layer_input": 0}
    only_values = {"hidden_size_per_layer_input": 0, "enable_moe_block": False, "use_double_wide_mlp": False}

    @property
    def first_shared(self) -> int:
        return 0

    def keys_from(self, index: int) -> None:
        return None

"""Mistral's models from Small 3.1 on. Most lie beside an image encoder, as `mistral3`, and serve text alone."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from specjax.errors import ConfigError
from specjax.layers.moe import MoEConfig
from specjax.layers.rope import Rope
from specjax.models.config_file import rope_parameters, with_text_config
from specjax.models.deepseek_v3 import DeepSeekV3
from specjax.models.family import Family
from specjax.models.mistral import Mistral


class Mistral3(Mistral):
    """The wrapper. This class reads it where the language model is a plain `mistral`."""

    model_types = ("mistral3",)
    unread = ("vision_tower.", "multi_modal_projector.")

    @classmethod
    def for_config(cls, config: Mapping[str, Any]) -> type[Family]:
        inside = {"mistral": cls, "ministral3": Ministral3, "mistral4": Mistral4}
        kind = config["text_config"].get("model_type", "mistral")
        if kind not in inside:
            raise ConfigError(f"text_config's model_type {kind!r} is not supported ({', '.join(inside)} are)")
        return inside[kind]

    def text_config(self, config: Mapping[str, Any]) -> Mapping[str, Any]:
        return with_text_config(config)


class _GrowingQueries(Family):
    """Queries grow with the logarithm of their position, past the context that the model was first trained on."""

    unread = Mistral3.unread

    def text_config(self, config: Mapping[str, Any]) -> Mapping[str, Any]:
        return with_text_config(config)

    def rope(self, index: int, head_dim: int) -> Rope:
        options = {key: value for key, value in rope_parameters(self.config).items() if value is not None}
        return replace(
            super().rope(index, head_dim),
            query_growth=float(options["llama_4_scaling_beta"]),
            query_span=options["original_max_position_embeddings"],
        )


class Ministral3(_GrowingQueries, Mistral):
    """Ministral 3, Devstral 2 and Medium 3.5."""

    model_types = ("ministral3",)
    defaults = {"head_dim": 128, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "sliding_window": None}


class Mistral4(_GrowingQueries, DeepSeekV3):
    """Small 4: DeepSeek-V3's layers with a softmax router, and no MTP."""

    model_types = ("mistral4",)
    scoring = "softmax"
    defaults = {
        **DeepSeekV3.defaults,
        "first_k_dense_replace": 0,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.0,
        "q_lora_rank": 1024,
        "num_nextn_predict_layers": 0,
    }

    def rope_options(self, index: int) -> dict[str, Any]:
        # Its factor is the share of a whole head that `qk_rope_head_dim` already states.
        return super().rope_options(index) | {"partial_rotary_factor": 1}

    def routed(self) -> MoEConfig:
        return replace(super().routed(), selection_bias=False)

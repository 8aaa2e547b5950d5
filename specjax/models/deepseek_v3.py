"""DeepSeek-V3: latent attention, experts that are chosen in groups after the first few layers, and MTP."""

import math
from dataclasses import replace
from typing import ClassVar, Literal

from specjax.errors import ConfigError
from specjax.layers.mla import MLAConfig
from specjax.layers.mlp import FeedForwardConfig
from specjax.layers.moe import MoEConfig
from specjax.layers.rope import yarn_mscale
from specjax.models.config import ModelConfig, MTPConfig, replace_mixer
from specjax.models.family import Family
from specjax.weights.checkpoint import Checkpoint


class DeepSeekMoE(Family):
    """The experts and the MTP layer, which other families have taken over."""

    defaults = {"norm_topk_prob": True, "n_shared_experts": 1, "num_nextn_predict_layers": 1}
    reads_mlp_bias = False
    only_values = {"moe_layer_freq": 1}
    scoring: ClassVar[Literal["sigmoid", "softmax"]] = "sigmoid"  # of the router

    def model(self) -> ModelConfig:
        model = super().model()
        if not self.config["num_nextn_predict_layers"]:
            return model
        prefix = f"layers.{model.layers}"
        mtp = MTPConfig(
            layer=replace_mixer(model.layer_configs[-1], window=None),
            prefix=prefix,
            embedding_norm=f"{prefix}.enorm",
            feature_norm=f"{prefix}.hnorm",
            projection=f"{prefix}.eh_proj",
            final_norm=f"{prefix}.shared_head.norm",
        )
        return replace(model, mtp=mtp)

    def mlp(self, index: int) -> FeedForwardConfig:
        return self.routed() if self.is_sparse(index) else super().mlp(index)

    def is_sparse(self, index: int) -> bool:
        kinds = self.config.get("mlp_layer_types")
        if kinds is None:
            return index >= self.config["first_k_dense_replace"]
        if len(kinds) != self.positive("num_hidden_layers") or not set(kinds) <= {"dense", "sparse"}:
            raise ConfigError("mlp_layer_types must list dense or sparse for each layer")
        return kinds[index] == "sparse"

    def routed(self) -> MoEConfig:
        scoring = self.config.get("scoring_func", self.scoring)
        if scoring != self.scoring or self.config.get("topk_method", "noaux_tc") != "noaux_tc":
            raise ConfigError(f"scoring_func must be {self.scoring}, and topk_method noaux_tc")
        experts = self.experts()
        return replace(
            experts,
            scale=float(self.config.get("routed_scaling_factor", 1)),
            scoring=self.scoring,
            selection_bias=True,
            groups=self.positive("n_group", 1),
            groups_kept=self.positive("topk_group", 1),
            shared_width=experts.width * int(self.config["n_shared_experts"] or 0),
        )

    def adapt(self, checkpoint: Checkpoint) -> None:
        super().adapt(checkpoint)
        first = self.positive("num_hidden_layers")
        checkpoint.allow(*(f"layers.{first + i}." for i in range(int(self.config["num_nextn_predict_layers"] or 0))))


class DeepSeekV3(DeepSeekMoE):
    model_types: ClassVar[tuple[str, ...]] = ("deepseek_v3",)
    defaults = {
        **DeepSeekMoE.defaults,
        "first_k_dense_replace": 3,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
        "q_lora_rank": 1536,
    }

    def mixer(self, index: int) -> MLAConfig:
        nope_dim = self.positive("qk_nope_head_dim")
        rope_dim = self.positive("qk_rope_head_dim")
        # YaRN sharpens the whole score here, and not only the part that turns.
        options = self.rope_options(index)
        gain = yarn_mscale(options.get("factor") or 1, options.get("mscale_all_dim") or 0)
        bias = bool(self.config.get("attention_bias"))
        return MLAConfig(
            num_heads=self.positive("num_attention_heads"),
            q_lora_rank=self.positive("q_lora_rank") if self.config["q_lora_rank"] else None,
            kv_lora_rank=self.positive("kv_lora_rank"),
            qk_nope_head_dim=nope_dim,
            qk_rope_head_dim=rope_dim,
            v_head_dim=self.positive("v_head_dim"),
            rope=self.rope(index, rope_dim),
            rope_interleave=bool(self.config.get("rope_interleave", True)),
            scale=gain**2 / math.sqrt(nope_dim + rope_dim),
            window=self.window(index),
            qkv_bias=bias,
            out_bias=bias,
        )

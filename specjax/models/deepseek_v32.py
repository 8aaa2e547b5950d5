"""DeepSeek-V3.2 and GLM-5: DeepSeek-V3's layers, in which an indexer chooses the keys that each query sees."""

from dataclasses import replace
from typing import Any, ClassVar

from specjax.errors import ConfigError
from specjax.layers.sparse_mla import IndexerConfig, SparseMLAConfig
from specjax.models.config import ModelConfig, replace_mixer
from specjax.models.deepseek_v3 import DeepSeekV3
from specjax.weights.checkpoint import Checkpoint

_LETTERS = {"F": "full", "S": "shared"}


class DeepSeekV32(DeepSeekV3):
    model_types: ClassVar[tuple[str, ...]] = ("deepseek_v32",)
    defaults = {
        **DeepSeekV3.defaults,
        "index_topk": 2048,
        "index_head_dim": 128,
        "index_n_heads": 64,
        "indexer_rope_interleave": False,
    }

    def model(self) -> ModelConfig:
        model = super().model()
        if model.mtp is None:
            return model
        mtp = replace(
            model.mtp,
            layer=replace_mixer(model.mtp.layer, indexer=self.indexer()),
            shares_choice=bool(self.config.get("index_share_for_mtp_iteration")),
        )
        return replace(model, mtp=mtp)

    def mixer(self, index: int) -> SparseMLAConfig:
        dense: dict[str, Any] = vars(super().mixer(index)) | {"q_lora_rank": self.positive("q_lora_rank")}
        indexer = self.indexer() if self.indexer_types()[index] == "full" else None
        return SparseMLAConfig(**dense, topk=self.positive("index_topk"), indexer=indexer)

    def indexer(self) -> IndexerConfig:
        return IndexerConfig(
            num_heads=self.positive("index_n_heads"),
            head_dim=self.positive("index_head_dim"),
            rope_interleave=bool(self.config["indexer_rope_interleave"]),
        )

    def indexer_types(self) -> list[str]:
        """For each layer, `full` if it has an indexer, and `shared` if it takes the choice of the layer before."""
        layers = self.positive("num_hidden_layers")
        given = self.config.get("indexer_types") or self.config.get("index_topk_pattern")
        if given:
            kinds = [_LETTERS.get(kind, kind) for kind in given]
        else:
            period = self.positive("index_topk_freq", 1)
            offset = self.config.get("index_skip_topk_offset")
            offset = 2 if offset is None else offset
            kinds = ["shared" if max(index - offset + 1, 0) % period else "full" for index in range(layers)]
        if len(kinds) != layers or kinds[0] != "full" or not set(kinds) <= set(_LETTERS.values()):
            raise ConfigError(
                f"indexer_types (or index_topk_pattern) must list full or shared {layers} times, and begin with full"
            )
        return kinds

    def window(self, index: int) -> None:
        self.layer_types("deepseek_sparse_attention")

    def adapt(self, checkpoint: Checkpoint) -> None:
        super().adapt(checkpoint)
        # A config may share the choice in a model that was trained with an indexer in every layer.
        shared = (index for index, kind in enumerate(self.indexer_types()) if kind == "shared")
        checkpoint.allow(*(f"layers.{index}.self_attn.indexer." for index in shared))


class GlmMoeDsa(DeepSeekV32):
    model_types = ("glm_moe_dsa",)
    defaults = {
        **DeepSeekV32.defaults,
        "n_group": 1,
        "topk_group": 1,
        "q_lora_rank": 2048,
        "rms_norm_eps": 1e-5,
        "index_n_heads": 32,
        "indexer_rope_interleave": True,
    }

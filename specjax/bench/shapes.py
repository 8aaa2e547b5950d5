"""Published model shapes with random weights, built by the same code that loads checkpoints."""

import functools
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from kernels_pallas.backend import Backend
from specjax.drafters.base import Drafter
from specjax.drafters.detect import load_drafter
from specjax.drafters.mtp import Mtp
from specjax.drafters.ngram import Ngram
from specjax.errors import ConfigError
from specjax.layers.moe import MoEConfig
from specjax.loading import with_packed_head
from specjax.models.adapters import add_adapters, layer_matrices
from specjax.models.decoder import Decoder
from specjax.models.registry import read_model
from specjax.weights.peft import Factors
from specjax.weights.quantised import ON_LOAD, Precision
from specjax.weights.source import RandomWeights

_KEYS = (
    "model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "head_dim", "max_position_embeddings",
)  # fmt: skip
TARGETS: dict[str, dict[str, Any]] = {
    name: dict(zip(_KEYS, values, strict=True))
    for name, values in {
        "qwen3-8b": ("qwen3", 151936, 4096, 12288, 36, 32, 8, 128, 40960),
        "qwen3-0.6b": ("qwen3", 151936, 1024, 3072, 28, 16, 8, 128, 40960),
        "llama-3.1-8b": ("llama", 128256, 4096, 14336, 32, 32, 8, 128, 131072),
        "smollm2-135m": ("llama", 49152, 576, 1536, 30, 9, 3, 64, 8192),
        "smollm2-360m": ("llama", 49152, 960, 2560, 32, 15, 5, 64, 8192),
        "tiny": ("qwen3", 768, 128, 256, 6, 4, 2, 32, 2048),
    }.items()
}
TARGETS["qwen3-30b-a3b"] = dict(zip(_KEYS, ("qwen3_moe", 151936, 2048, 6144, 48, 32, 4, 128, 40960), strict=True))
TARGETS["qwen3-30b-a3b"] |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
TARGETS["qwen3-30b-a3b"] |= {"norm_topk_prob": True}
TARGETS["qwen3.5-9b"] = dict(zip(_KEYS, ("qwen3_5", 248320, 4096, 12288, 32, 16, 4, 256, 32768), strict=True))
TARGETS["qwen3.5-9b"] |= {"linear_num_value_heads": 32, "linear_num_key_heads": 16, "linear_conv_kernel_dim": 4}
TARGETS["qwen3.5-9b"] |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
TARGETS["gpt-oss-120b"] = dict(zip(_KEYS, ("gpt_oss", 201088, 2880, 2880, 36, 64, 8, 64, 131072), strict=True))
TARGETS["gpt-oss-120b"] |= {
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "layer_types": ["sliding_attention", "full_attention"] * 18,
    "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False},
    "quantization_config": {"quant_method": "mxfp4"},
}
TARGETS["gemma-4-31b"] = dict(zip(_KEYS, ("gemma4", 262144, 5376, 21504, 60, 32, 16, 256, 262144), strict=True))
TARGETS["gemma-4-31b"] |= {"num_global_key_value_heads": 4, "attention_k_eq_v": True, "sliding_window": 1024}
TARGETS["gemma-4-31b"] |= {"hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0}
DRAFTERS = ("none", "ngram", "eagle3", "dflash", "dspark", "nextn", "assistant")
STORED_AS: dict[str, dict[str, Any]] = {  # formats that only a checkpoint brings
    "fp8-block": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    "awq": {"quant_method": "awq"},
    "gptq": {"quant_method": "gptq"},
}
QUANTIZATIONS = ("none", *ON_LOAD, *STORED_AS)


def random_target(
    shape: str, dtype: DTypeLike, backend: Backend, *, quantization: str = "none", fp8_cache: bool = False
) -> Decoder:
    weights = RandomWeights(shape, dtype, backend)
    weights.precision = Precision(on_load=ON_LOAD.get(quantization), fp8_cache=fp8_cache)
    stored_as = {"quantization_config": STORED_AS[quantization]} if quantization in STORED_AS else {}
    target = read_model(TARGETS[shape] | stored_as, shape).build(weights)
    if target.config.parts(MoEConfig):
        # Random layers make all tokens alike, which would then share their experts and read far fewer weights.
        target.embed.weight.fill(target.embed.weight[...] * (30 * target.config.hidden_size**0.5))
    return target


def random_drafter(
    method: str, shape: str, target: Decoder, *, quantization: str = "none", fp8_cache: bool = False
) -> Drafter:
    """A drafter of the size that its authors publish for such a target."""
    if method in ("none", "ngram"):
        return Ngram() if method == "ngram" else Drafter()
    weights = RandomWeights(method, target.stack.dtype, target.head.backend)
    weights.precision = Precision(on_load=ON_LOAD.get(quantization), head=True, fp8_cache=fp8_cache)
    if method == "nextn" and target.config.mtp is None:
        raise ConfigError(f"the drafter cannot be nextn, as {shape} has no MTP layer")
    drafter = Mtp(weights, target) if method == "nextn" else load_drafter(draft_config(method, shape), weights, target)
    return with_packed_head(drafter, weights.precision)


def with_random_adapter(target: Decoder, rank: int) -> Decoder:
    """A copy that shares the target's weights, with one adapter on every projection of its layers."""
    rng = np.random.default_rng(0)

    @functools.cache
    def factors(outputs: int, inputs: int) -> Factors:
        return Factors(rng.normal(0, inputs**-0.5, (rank, inputs)), rng.normal(0, 0.1 * rank**-0.5, (outputs, rank)))

    modules = {name.removesuffix(".weight"): factors(*own.shape) for name, own in layer_matrices(target).items()}
    copy = jax.tree.map(lambda leaf: leaf, target)
    add_adapters(copy, {"random": modules}, origins={})
    return copy


def draft_config(method: str, shape: str) -> dict[str, Any]:
    if method == "assistant":
        return _assistant_config(shape)
    base = {key: TARGETS[shape][key] for key in _KEYS}
    vocab = base["vocab_size"]
    layers = base["num_hidden_layers"]
    block = {
        "num_hidden_layers": 5,
        "mask_token_id": vocab - 1,
        "target_layer_ids": [1 + i * (layers - 4) // 4 for i in range(5)],
    }
    options: dict[str, dict[str, Any]] = {
        "eagle3": {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "num_hidden_layers": 1,
            "draft_vocab_size": min(vocab, 32000),
        },
        "dflash": {**block, "architectures": ["DFlashDraftModel"], "block_size": 16},
        "dspark": {
            **block,
            "architectures": ["Qwen3DSparkModel"],
            "block_size": 7,
            "markov_rank": 256,
            "enable_confidence_head": True,
            "confidence_head_with_markov": True,
        },
    }
    return base | {"model_type": "llama" if base["model_type"] == "llama" else "qwen3"} | options[method]


def _assistant_config(shape: str) -> dict[str, Any]:
    target = TARGETS[shape]
    if target["model_type"] != "gemma4":
        raise ConfigError(f"the drafter cannot be assistant, as {shape} is not a Gemma 4")
    own = {"hidden_size": 1024, "intermediate_size": 8192, "num_hidden_layers": 4, "final_logit_softcapping": None}
    return {
        "model_type": "gemma4_assistant",
        "backbone_hidden_size": target["hidden_size"],
        "text_config": target | own,
    }

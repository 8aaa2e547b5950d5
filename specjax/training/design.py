"""A new drafter for a target: its config in a published layout, and its first tensors."""

import math
import zlib
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from specjax.drafters import exports
from specjax.drafters.block_layouts import is_deepspec, spread_layers
from specjax.errors import ConfigError
from specjax.layers.attention import AttentionConfig
from specjax.models.config import ModelConfig
from specjax.models.config_file import with_text_config
from specjax.models.registry import read_model
from specjax.training.drafter_spec import DRAFTS, EMBEDDING, HEAD, DrafterSpec
from specjax.training.settings import TrainSettings
from specjax.weights.files import Shape
from specjax.weights.source import Weights

# Terms that start at nothing, as a low-rank adapter does: one factor is drawn from N(0, 1), and the other is 0.
_UNIT_FACTORS = ("markov_w1", "predecessor_codebook")
_ZERO_FACTORS = ("markov_w2", "successor_codebook", "embed_proj.2", "kernel_projection")


def designed(
    settings: TrainSettings, target_json: Mapping[str, Any], mask_token: int, *, with_defaults: bool = True
) -> DrafterSpec:
    """A new drafter with the target's layer shape: EAGLE-3 in SpecForge's layout, or a block drafter.

    `with_defaults` says whether the target's family fills in the keys that its config leaves out.
    """
    family, target, _ = read_model(target_json, settings.model_path)
    if any(tap >= target.layers for tap in settings.tap_list):
        raise ConfigError(f"taps are {settings.taps}, but the target's layers are 0 to {target.layers - 1}")
    config = _layer_shape(target, family.config if with_defaults else with_text_config(target_json))
    drafts = settings.drafts or DRAFTS
    present: dict[str, Shape] = {}
    ids = [tap - 1 for tap in settings.tap_list]  # all these layouts count layers' outputs
    if settings.method == "EAGLE3":
        size = settings.draft_vocab_size or min(32000, target.vocab_size)
        if size > target.vocab_size:
            raise ConfigError(f"draft_vocab_size is {size}, but the target has only {target.vocab_size} tokens")
        config |= {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", "num_hidden_layers": 1}
        config |= {"draft_vocab_size": size, "ttt_length": drafts}
        if ids:
            config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": ids, "use_aux_hidden_state": True}
            config = exports.literal(config)
        present = {"midlayer.hidden_norm.weight": (), HEAD: (), "d2t": (), "t2d": (target.vocab_size,)}
    else:
        layers = settings.layers or 5
        config |= {
            "model_type": "qwen3",
            "num_hidden_layers": layers,
            "layer_types": ["full_attention"] * layers,
            "num_target_layers": target.layers,
        }
        inputs = {
            "target_layer_ids": ids or spread_layers(layers, target.layers),
            "mask_token_id": mask_token if settings.mask_token_id is None else settings.mask_token_id,
        }
        if settings.method in ("DFLASH", "DSPARK"):
            config |= inputs | _as_deepspec(settings, drafts)
        else:
            config |= _as_its_authors(str(settings.method), inputs, drafts=drafts, target=target)
    return DrafterSpec.of(config, Weights("the new drafter", present, jnp.float32), target=target, drafts=drafts)


def _as_deepspec(settings: TrainSettings, drafts: int) -> dict[str, Any]:
    is_dspark = settings.method == "DSPARK"
    config = {
        "architectures": ["Qwen3DSparkModel"],
        "block_size": drafts,
        "num_anchors": settings.anchors,
        "markov_rank": (settings.markov_rank or 256) if is_dspark else 0,
        "enable_confidence_head": is_dspark,
    }
    if is_dspark:
        config |= {"markov_head_type": "vanilla", "confidence_head_with_markov": True}
    return config


def _as_its_authors(method: str, inputs: Mapping[str, Any], *, drafts: int, target: ModelConfig) -> dict[str, Any]:
    """DFlash2, Domino or JetSpec. The heads have the published sizes, but are no wider than the target."""
    hidden = target.hidden_size
    rank = min(256, hidden)
    if method == "DFLASH2":
        convolutions = {"conv_kernel_size": 2, "conv_group_size": math.gcd(16, hidden)}
        selector = {"selector_rank": rank, "selector_top_k": min(16, target.vocab_size)}
        options = {**inputs, **convolutions, **selector, "block_size": drafts + 1}
        return {"architectures": ["DFlash2DraftModel"], "dflash_config": options}
    if method == "DOMINO":
        head = {"projector_type": "domino", "gru_hidden_dim": min(1024, hidden), "emb_dim": rank}
        options = {**inputs, **head, "pure_draft_prefix_len": 1, "shift_label": False}
        return {"architectures": ["DominoDraftModel"], "block_size": drafts + 1, "dflash_config": options}
    options = {**inputs, "causal_head": True}
    return {"architectures": ["DFlashDraftModel"], "block_size": drafts + 1, "dflash_config": options}


def _layer_shape(target: ModelConfig, keys: Mapping[str, Any]) -> dict[str, Any]:
    """The config of grouped-query layers that are as wide as the target's. `keys` is the target's own config."""
    attentions = target.parts(AttentionConfig)
    if attentions:
        heads = attentions[0].num_heads
        kv_heads = attentions[0].num_kv_heads
        head_dim = attentions[0].head_dim
    else:  # heads of the usual size, in the usual groups
        head_dim = min(128, target.hidden_size // 4 * 2)
        heads = target.hidden_size // head_dim
        kv_heads = math.gcd(heads, 8)
    ends = {key: keys[key] for key in ("bos_token_id", "eos_token_id") if key in keys}
    return {
        **_drafter_rope(keys),
        **ends,
        "vocab_size": target.vocab_size,
        "hidden_size": target.hidden_size,
        "intermediate_size": target.intermediate_size,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": target.norm_eps,
        "max_position_embeddings": keys.get("max_position_embeddings", target.context_length),
        "attention_bias": False,
        "tie_word_embeddings": False,
    }


def _drafter_rope(keys: Mapping[str, Any]) -> dict[str, Any]:
    """The RoPE of the target's layers that see the whole context, but over a whole head and with one set of factors."""
    rope = {key: keys[key] for key in ("rope_theta", "rope_scaling", "rope_parameters") if key in keys}
    for key in ("rope_scaling", "rope_parameters"):
        options = rope.get(key)
        if not options:
            continue
        options = options.get("full_attention") or options
        if "short_factor" in options:  # LongRoPE's factors are fitted to the target's own heads
            options = {"rope_type": "default", "rope_theta": options.get("rope_theta") or keys.get("rope_theta")}
        share = options.get("partial_rotary_factor") or keys.get("partial_rotary_factor") or 1
        rope[key] = options if share == 1 else options | {"partial_rotary_factor": 1}
        if "rope_theta" in rope and options.get("rope_theta"):  # a default beside it would mislead older readers
            rope["rope_theta"] = options["rope_theta"]
    return rope


def target_tensors(weights: Weights, config: ModelConfig) -> dict[str, np.ndarray]:
    """The target's embedding, head and final norm, from a source that its family has adapted."""
    shape = (config.vocab_size, config.hidden_size)
    embedding = np.asarray(weights.take(EMBEDDING, *shape))
    head = embedding if config.tie_word_embeddings and HEAD not in weights else np.asarray(weights.take(HEAD, *shape))
    gains = np.asarray(weights.take(f"{config.final_norm}.weight", config.hidden_size))
    return {EMBEDDING: embedding, HEAD: head, "norm.weight": gains}


def first_tensors(
    spec: DrafterSpec, target: Mapping[str, np.ndarray], counts: np.ndarray, seed: int
) -> dict[str, np.ndarray]:
    """Random layers under the target's own final norm and head. `counts` says how often answers hold each token."""

    def draw(name: str, shape: Shape) -> np.ndarray:
        if len(shape) == 1:
            is_gain = name.endswith(".weight")
            return np.ones(shape, np.float32) if is_gain else np.zeros(shape, np.float32)
        if name.endswith(".base_kernel"):  # filters that change nothing
            return (np.arange(shape[1]) == 0)[:, None] * np.ones(shape, np.float32)
        noise = np.random.default_rng([seed, zlib.crc32(name.encode())]).standard_normal(shape, np.float32)
        if any(factor in name for factor in _UNIT_FACTORS):
            return noise
        if any(factor in name for factor in _ZERO_FACTORS):
            return np.zeros_like(noise)
        return noise * np.float32((3 * shape[1]) ** -0.5)

    given: dict[str, np.ndarray] = {"norm.weight": target["norm.weight"].astype(np.float32)}
    if "d2t" in spec.shapes:
        ids = np.sort(np.argsort(-counts, kind="stable")[: spec.shapes["d2t"][0]])
        given |= {HEAD: target[HEAD][ids].astype(np.float32), "d2t": (ids - np.arange(len(ids))).astype(np.int32)}
        given["t2d"] = np.isin(np.arange(len(counts)), ids)
    elif is_deepspec(spec.config):  # that layout stores copies
        given |= {name: target[name] for name in (EMBEDDING, HEAD)}
    return given | {name: draw(name, shape) for name, shape in spec.shapes.items() if name not in given}

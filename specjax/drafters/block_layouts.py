"""The published checkpoints of block drafters: z-lab, SpecForge, DeepSpec, speculators and JetSpec."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from specjax.config.settings import MAX_NODES
from specjax.drafters.block import BlockLayout
from specjax.drafters.options import draft_config, layer_keys, read_mask_token, read_taps, refuse, unsupported_layers
from specjax.errors import ConfigError
from specjax.layers.attention import AttentionConfig
from specjax.layers.decoder_layer import LayerConfig
from specjax.models.config import ModelConfig, replace_mixer
from specjax.models.config_file import positive
from specjax.models.decoder import FINAL
from specjax.weights.hub import read_json

CALIBRATION = "confidence_temperatures"  # the key under which `specjax.train` adds them to a config
SOFTCAP = "final_logit_softcapping"
_KNOWN_DFLASH_OPTIONS = {
    "target_layer_ids", "mask_token_id", "block_size", "sample_from_anchor", "causal", "is_neox_style", "logit_scale",
    "markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_with_markov", "confidence_head_alpha",
    "causal_head", "target_hidden_size", "input_embedding_scale", "output_multiplier",
}  # fmt: skip
_OPTIONS_OF = {
    "DFLASH2": {"conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"},
    "DOMINO": {"projector_type", "gru_hidden_dim", "emb_dim", "pure_draft_prefix_len", "shift_label"},
}
# SpecForge's and SGLang's words for what is built here.
_AS_BUILT = {"projector_type": "dspark", "attention_mode": "gqa", "conditional_head": "gru"}


def block_options(config: Mapping[str, Any]) -> dict[str, Any]:
    """z-lab and SpecForge keep inside `dflash_config` what the others have beside it."""
    return {**config, **(config.get("dflash_config") or {})}


def has_dspark_heads(config: Mapping[str, Any]) -> bool:
    options = block_options(config)
    return bool(options.get("markov_rank") or options.get("enable_confidence_head"))


def has_causal_head(config: Mapping[str, Any]) -> bool:
    return bool((config.get("dflash_config") or {}).get("causal_head"))


def block_method(config: Mapping[str, Any]) -> str:
    """Most of these drafts call themselves `DFlashDraftModel`, so their options have a say."""
    options = block_options(config)
    names = " ".join(map(str, config.get("architectures") or ()))
    if config.get("speculators_model_type") == "dflash2" or "DFlash2" in names:
        return "DFLASH2"
    if options.get("projector_type") == "domino" or "Domino" in names:
        return "DOMINO"
    if has_dspark_heads(config) or config.get("speculators_model_type") == "dspark":
        return "DSPARK"
    return "JETSPEC" if has_causal_head(config) else "DFLASH"


def is_deepspec(config: Mapping[str, Any]) -> bool:
    return any(name.endswith("DSparkModel") for name in config.get("architectures") or ())


def drafts_from_root(config: Mapping[str, Any]) -> bool:
    """Whether the root's own slot gives the first draft."""
    stated = block_options(config).get("shift_label" if block_method(config) == "DOMINO" else "sample_from_anchor")
    if stated is not None:
        return bool(stated)
    return "speculators_model_type" not in config and (is_deepspec(config) or has_dspark_heads(config))


def block_layout(
    config: Mapping[str, Any],
    source: str,
    target: ModelConfig,
    *,
    drafts: int | None = None,
    calibration: str | None = None,
) -> BlockLayout:
    """`drafts` replaces the checkpoint's number; `calibration` is a JSON file of confidence temperatures."""
    nested = config.get("dflash_config") or {}
    method = block_method(config)
    known = _KNOWN_DFLASH_OPTIONS | _OPTIONS_OF.get(method, set())
    refuse(nested, sorted(key for key in nested if key not in known and _AS_BUILT.get(key) != nested[key]), source)
    refuse(config, sorted(key for key in config if key.startswith("dspark_")), source)
    options = block_options(config)
    if method in _OPTIONS_OF:
        refuse(options, ["markov_rank", "enable_confidence_head"], source)
    if method in _OPTIONS_OF or options.get("markov_rank"):
        refuse(options, [SOFTCAP], source)  # it would change how their terms and the logits weigh against each other
    softcap = options.get(SOFTCAP) or None
    if softcap is not None and (type(softcap) not in (int, float) or not 0 < softcap < float("inf")):
        raise ConfigError(f"{source}: {SOFTCAP} must be a positive number, got {softcap!r}")
    draft = _block_layers(config, source, target)
    taps_of = functools.partial(read_taps, source=source, target=target)

    if "speculators_model_type" in config:
        taps = taps_of(config.get("aux_hidden_state_layer_ids"), shift=0)
    elif is_deepspec(config):
        taps = taps_of(config.get("target_layer_ids"), shift=1)
        if target.layers in taps:
            raise ConfigError(f"{source} taps the target's last layer, which its layout leaves undefined")
    else:  # z-lab and SpecForge, whose last tap comes from Hugging Face, after the final norm
        taps = taps_of(options.get("target_layer_ids") or spread_layers(draft.layers, target.layers), shift=1)
        taps = tuple(FINAL if tap == target.layers else tap for tap in taps)

    from_root = drafts_from_root(config)
    own_drafts = positive(options, "block_size", 7) if from_root else positive(options, "block_size", 16) - 1
    drafts = drafts or own_drafts
    if not 1 <= drafts < MAX_NODES:
        raise ConfigError(f"{source}: a block must give 1 to {MAX_NODES - 1} drafts, not {drafts}")
    rank = positive(options, "markov_rank") if options.get("markov_rank") else 0
    kind = options.get("markov_head_type") or "vanilla"
    if kind not in ("vanilla", "gated", "rnn"):
        raise ConfigError(f"{source}: markov_head_type {kind!r} is not implemented (vanilla, gated and rnn are)")
    confidence = bool(options.get("enable_confidence_head"))
    if calibration and not confidence:
        raise ConfigError(f"speculative_dspark_confidence_sts_path needs a confidence head, and {source} has none")
    temperatures: tuple[float, ...] = ()
    if calibration:
        stored = read_json(Path(calibration).expanduser())
        temperatures = _temperatures(stored, "temperatures", path=calibration, drafts=drafts)
    elif config.get(CALIBRATION) and drafts == own_drafts:  # another block size changes every logit
        temperatures = _temperatures(config, CALIBRATION, path=source, drafts=drafts)
    return BlockLayout(
        config=draft,
        taps=taps,
        draft_vocab=positive(config, "draft_vocab_size", target.vocab_size),
        mask_token=read_mask_token(options, source, target.vocab_size),
        drafts=drafts,
        from_root=from_root,
        causal_head=has_causal_head(config),
        # z-lab's and SpecForge's decoding call the target's own module, which applies the scale.
        scales_embedding="speculators_model_type" not in config and not is_deepspec(config),
        logit_softcap=softcap,
        markov_rank=rank,
        markov_type=kind,
        confidence=confidence,
        confidence_with_markov=bool(rank and options.get("confidence_head_with_markov")),
        confidence_temperatures=temperatures,
    )


def _block_layers(config: Mapping[str, Any], source: str, target: ModelConfig) -> ModelConfig:
    """A block's layers norm their queries and keys and share one RoPE, whatever family the config is named after."""
    draft = draft_config(config, source, target)
    nested = config.get("dflash_config") or {}
    if nested.get("target_hidden_size") != draft.hidden_size:  # JetSpec would put an untrained adapter between them
        refuse(nested, ["target_hidden_size"], source)
    # Only speculators' DFlash2 has this default.
    non_causal_windows = config.get("sliding_window_non_causal", config.get("speculators_model_type") == "dflash2")
    attentions = draft.parts(AttentionConfig)
    if len(attentions) < draft.layers or len({attention.rope for attention in attentions}) > 1:
        raise unsupported_layers(config, source)
    keys = layer_keys(config)
    bias = bool(keys.get("attention_bias"))

    def as_trained(_: int, layer: LayerConfig) -> LayerConfig:
        window = layer.mixer.window if keys.get("layer_types") else None
        causal = config.get("is_causal")  # inside the block
        if not isinstance(causal, bool):
            causal = nested.get("causal")
        if not isinstance(causal, bool):
            causal = nested.get("causal_head")
        if not isinstance(causal, bool):
            causal = window is not None and not non_causal_windows
        return replace_mixer(layer, qk_norm=True, qkv_bias=bias, out_bias=bias, window=window, causal=causal)

    return draft.with_layers(as_trained)


def spread_layers(draft_layers: int, target_layers: int) -> list[int]:
    """The layers whose output a drafter reads, by default."""
    if draft_layers == 1:
        return [target_layers // 2]
    return [round(1 + j * (target_layers - 4) / (draft_layers - 1)) for j in range(draft_layers)]


def _temperatures(holder: Mapping[str, Any], key: str, *, path: str, drafts: int) -> tuple[float, ...]:
    values = holder.get(key)
    numbers = isinstance(values, list) and all(type(t) in (int, float) and 0 < t < float("inf") for t in values)
    if not numbers or not values or len(values) != drafts:
        raise ConfigError(f'{path} must hold {{"{key}": [...]}} with {drafts} positive numbers')
    return tuple(map(float, values))

"""Reads the method from a draft checkpoint, and builds its drafter."""

from collections.abc import Callable, Mapping
from typing import Any

from specjax.drafters.assistant import Assistant, is_assistant
from specjax.drafters.base import Drafter
from specjax.drafters.block import BlockDrafter
from specjax.drafters.block_layouts import block_layout, block_method, block_options
from specjax.drafters.dflash2 import DFlash2
from specjax.drafters.domino import Domino
from specjax.drafters.eagle import Eagle
from specjax.drafters.eagle_layouts import eagle3_layout, eagle_layout
from specjax.drafters.exports import OWN_KEY, as_trained, check_version, is_mtp_layer
from specjax.drafters.mtp import Mtp
from specjax.drafters.options import read_mask_token
from specjax.drafters.standalone import Standalone
from specjax.errors import ConfigError
from specjax.models.decoder import Decoder
from specjax.models.registry import Model, format_of, read_model
from specjax.weights.source import Weights

# The other names under which SGLang and vLLM users launch a method.
_ALSO_KNOWN_AS = {
    "PEAGLE": "EAGLE3",
    "NEXTN": "EAGLE",
    "PARD": "STANDALONE",
    "DFLASH": "DSPARK",
    "DFLASH2": "DFLASH",
    "DOMINO": "DFLASH",
    "JETSPEC": "DFLASH",
}


def detect(config: Mapping[str, Any], weights: Weights) -> str:
    """The method's name. Most drafts call themselves `LlamaForCausalLM`, so the tensors have a say."""
    check_version(config, weights.source)
    if OWN_KEY in config:
        raise ConfigError(
            f"{weights.source} holds the weights of {config[OWN_KEY]}, a drafter from outside specjax: "
            "name its class too, with speculative_drafter or, in training, drafter"
        )
    if is_mtp_layer(config):
        return "NEXTN"
    if is_assistant(config):
        return "FROZEN_KV_MTP"
    architectures = " ".join(map(str, config.get("architectures") or ()))
    kind = config.get("speculators_model_type")
    if kind:
        if kind not in ("eagle3", "peagle", "dflash", "dflash2", "dspark"):
            raise ConfigError(f"{weights.source}: speculators_model_type {kind!r} is not implemented")
        return kind.upper() if "eagle" in kind else block_method(config)
    if any(name in architectures for name in ("DSpark", "DFlash", "Domino")):
        return block_method(config)
    if (
        "Eagle3" in architectures
        or "draft_vocab_size" in config
        or any(name.endswith(".hidden_norm.weight") for name in weights.shapes)
    ):
        return "PEAGLE" if "mask_hidden" in weights else "EAGLE3"
    if "fc.weight" in weights and "layers.0.input_layernorm.weight" not in weights:
        return "EAGLE"
    return "PARD" if config.get("pard_token") is not None or config.get("spec_type") == "pard" else "STANDALONE"


def load_drafter(
    config: Mapping[str, Any],
    weights: Weights,
    target: Decoder,
    *,
    algorithm: str | None = None,
    block_drafts: int | None = None,
    calibration: str | None = None,
    read_language_model: Callable[[Mapping[str, Any], str], Model] = read_model,
) -> Drafter:
    """Builds the checkpoint's drafter for this target, or says why it does not fit.

    `read_language_model` reads the config of a draft that is one, and may give it an image encoder.
    """
    source = weights.source
    stored_as = format_of(config, source)
    if stored_as:
        stored_as.present(weights)
    method = detect(config, weights)
    config = as_trained(config)
    if (algorithm, method) == ("PARD", "STANDALONE"):
        method = "PARD"  # only a mask token in its config tells it from any language model
    if not weights.shapes and method == "STANDALONE":  # random weights have no tensors to tell EAGLE's by
        if not algorithm and config.get("num_hidden_layers") == 1:
            raise ConfigError(f"the config of {source} does not name its method: set speculative_algorithm")
        method = algorithm if algorithm in ("EAGLE", "EAGLE3", "PEAGLE") else method
    if algorithm not in (None, method, _ALSO_KNOWN_AS.get(method)):
        raise ConfigError(f"speculative_algorithm is {algorithm}, but {source} is a {method} draft")

    drafter: Drafter
    if method in ("DFLASH", "DFLASH2", "DOMINO", "DSPARK", "JETSPEC"):
        layout = block_layout(config, source, target.config, drafts=block_drafts, calibration=calibration)
        if method == "DFLASH2":
            drafter = DFlash2(weights, layout, target, block_options(config))
        elif method == "DOMINO":
            drafter = Domino(weights, layout, target, block_options(config))
        else:
            drafter = BlockDrafter(weights, layout, target)
    elif block_drafts or calibration:
        option = "speculative_dspark_confidence_sts_path" if calibration else "a block size"
        raise ConfigError(f"{option} applies to block drafters, but {source} is a {method} draft")
    elif method == "FROZEN_KV_MTP":
        drafter = Assistant(weights, config, target)
    elif method == "NEXTN":
        drafter = Mtp(read_model(config, source).adapt(weights), target)
    elif method == "EAGLE":
        drafter = Eagle(weights, eagle_layout(config, weights, target.config), target)
    elif method in ("EAGLE3", "PEAGLE"):
        drafter = Eagle(weights, eagle3_layout(config, weights, target.config, parallel=method == "PEAGLE"), target)
    else:
        draft = read_language_model(config, source)
        mask = read_mask_token(config, source, draft.config.vocab_size) if method == "PARD" else None
        drafter = Standalone(draft.build(weights), target.config.vocab_size, mask)
    weights.finish()
    return drafter

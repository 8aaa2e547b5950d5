"""The version of a drafter that specjax exported, and how an earlier export's config is read."""

from collections.abc import Mapping
from typing import Any

from specjax.drafters.block_layouts import SOFTCAP, drafts_from_root, is_deepspec
from specjax.drafters.eagle_layouts import LIKE_LLAMA
from specjax.drafters.options import LITERAL, ONLY_VALUES, layer_keys
from specjax.errors import ConfigError

# In the config of a drafter that specjax exported. Those of others have none.
FORMAT_KEY = "specjax_format_version"
FORMAT_VERSION = 1
_HONOURED_KEY = "specjax_options_honoured"  # it was trained with options that release 0.1.0 ignored
OWN_KEY = "specjax_drafter"  # the class of a user's drafter. It is only shown, and never imported
_MTP_KEY = "specjax_mtp_layer"  # the rest of such a config is the target's


def of_mtp_layer(target: Mapping[str, Any]) -> dict[str, Any]:
    """The config of a target's MTP layer in a folder of its own, where it is not quantised."""
    config = {key: value for key, value in target.items() if key not in ("auto_map", "quantization_config")}
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = {k: v for k, v in config["text_config"].items() if k != "quantization_config"}
    return config | {_MTP_KEY: True, FORMAT_KEY: FORMAT_VERSION, _HONOURED_KEY: True}


def is_mtp_layer(config: Mapping[str, Any]) -> bool:
    return bool(config.get(_MTP_KEY))


def check_version(config: Mapping[str, Any], source: str) -> None:
    version = config.get(FORMAT_KEY, FORMAT_VERSION)
    if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
        raise ConfigError(f"{source} has {FORMAT_KEY} {version!r}, and this specjax reads version {FORMAT_VERSION}")


def as_trained(config: Mapping[str, Any]) -> dict[str, Any]:
    """A fine-tuned draft keeps its source's config, and so may name options that its training ignored."""
    if FORMAT_KEY in config and not config.get(_HONOURED_KEY):
        return as_first_released(config)
    return dict(config)


def as_first_released(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config that means today what this one meant to release 0.1.0."""
    kept = _without_arithmetic(config)
    if kept.get(SOFTCAP):
        del kept[SOFTCAP]
    if isinstance(config.get("transformer_layer_config"), dict):
        kept["transformer_layer_config"] = _without_arithmetic(config["transformer_layer_config"])
    if isinstance(config.get("dflash_config"), dict):
        nested = _without_arithmetic(config["dflash_config"])
        ignored = ("causal", "sample_from_anchor", "causal_head")
        kept["dflash_config"] = {key: nested[key] for key in nested if key not in ignored}
    if "speculators_model_type" not in config and drafts_from_root(kept) != is_deepspec(config):
        kept["sample_from_anchor"] = is_deepspec(config)
    return literal(kept)


def literal(config: Mapping[str, Any]) -> dict[str, Any]:
    """Marked, if need be, so that none of the corrections for other publishers' configs applies to it."""
    nested = (config.get("eagle_config") or {}).get("eagle_aux_hidden_state_layer_ids")
    could_count_inputs = isinstance(nested, list) and nested[:1] != [1]
    if could_count_inputs or layer_keys(config)["model_type"] not in LIKE_LLAMA:
        return {**config, LITERAL: True}
    return dict(config)


def stamped(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config of an export."""
    if as_first_released(config) != config:
        return {**config, FORMAT_KEY: FORMAT_VERSION, _HONOURED_KEY: True}
    implied = (LITERAL,)  # `as_trained` brings it back
    return {key: value for key, value in config.items() if key not in implied} | {FORMAT_KEY: FORMAT_VERSION}


def _without_arithmetic(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if ONLY_VALUES.get(key, value) == value}

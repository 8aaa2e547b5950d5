"""Reads the small files of a target and its draft: their configs and the tokenizer. No weights are fetched."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specjax.config.settings import Settings
from specjax.drafters import verifier
from specjax.drafters.options import refuse_mask_embedding
from specjax.errors import ConfigError
from specjax.layers.moe import MoEConfig
from specjax.models.config import ModelConfig
from specjax.models.config_file import overridden
from specjax.models.registry import Model, import_family, read_model
from specjax.models.vision.config import VisionConfig, read_processor
from specjax.weights import peft
from specjax.weights.formats import detect
from specjax.weights.hub import model_folder, read_json
from specjax.weights.tokenizer import check_same_tokens, has_tokenizer, read_tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast as Tokenizer

log = logging.getLogger(__name__)


def with_its_target(settings: Settings) -> Settings:
    """The settings, or those of the pair if the model is a speculators draft."""
    return verifier.as_a_pair(settings, target_json(settings))


def _target_folder(settings: Settings) -> Path:
    return model_folder(settings.model_path, settings.revision, cache_dir=settings.download_dir)


def _draft_folder(settings: Settings) -> Path:
    path = str(settings.speculative_draft_model_path)
    return model_folder(path, settings.speculative_draft_model_revision, cache_dir=settings.download_dir)


def read_config(folder: Path, source: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
    if (folder / peft.CONFIG).is_file():
        raise ConfigError(f"{source} holds a LoRA adapter ({peft.CONFIG}): give it as lora_paths, beside its model")
    config = read_json(folder / "config.json")
    if not config.get(detect.KEY) and (folder / detect.MODELOPT_FILE).is_file():
        config[detect.KEY] = {"quant_method": "modelopt", **read_json(folder / detect.MODELOPT_FILE)}
    return overridden(config, overrides)


def target_json(settings: Settings) -> dict[str, Any]:
    """The target's `config.json`, with the user's overrides."""
    return read_config(_target_folder(settings), settings.model_path, settings.model_overrides)


def draft_json(settings: Settings) -> dict[str, Any]:
    folder = _draft_folder(settings)
    source = str(settings.speculative_draft_model_path)
    config = read_config(folder, source, settings.draft_overrides)
    refuse_mask_embedding(folder, source)
    if has_tokenizer(folder):
        check_same_tokens(load_tokenizer(settings), read_tokenizer(folder), source)
    return config


def model_of(config: Mapping[str, Any], source: str, settings: Settings) -> Model:
    model = read_model(config, source, context_length=settings.context_length)
    if settings.dtype == "float16" and model.family.overflows_float16:
        raise ConfigError(
            f"{source} is a {config['model_type']} model, which overflows in float16: set dtype to bfloat16 or float32"
        )
    return model


def target_model(settings: Settings, *, context_setting: str = "context_length") -> Model:
    """The target as its family reads it, checked against the settings.

    `context_setting` is the name under which the user gave the context.
    """
    source = settings.model_path
    if settings.model_family:
        import_family(settings.model_family)
    keys = target_json(settings)
    its_target = verifier.verifier_of(keys, source)
    if its_target:
        raise ConfigError(f"{source} is a draft: {verifier.advice(its_target)}")
    model = model_of(keys, source, settings)
    config = model.config
    if (settings.context_length or 0) > config.context_length:
        raise ConfigError(f"{context_setting} {settings.context_length} is above the model's {config.context_length}")
    if settings.ep_size > 1 and not config.parts(MoEConfig):
        raise ConfigError(f"ep_size is {settings.ep_size}, but {source} has no experts")
    if settings.drafts_with_mtp and config.mtp is None:
        raise ConfigError(
            f"speculative_algorithm {settings.speculative_algorithm} needs speculative_draft_model_path: "
            f"{source} has no MTP layer"
        )
    if settings.max_images != 0:
        model = _with_vision(model, _target_folder(settings), source=source, settings=settings)
    for name in ("max_images", "max_image_tokens"):
        if getattr(settings, name) and model.config.vision is None:
            raise ConfigError(f"{name} is set, but {source} is served without an image encoder")
    return model


def target_config(settings: Settings) -> ModelConfig:
    return target_model(settings).config


def draft_model(config: Mapping[str, Any], source: str, *, settings: Settings, target: VisionConfig | None) -> Model:
    """A draft that is a language model. It has its own image encoder if that takes images cut as the target's are."""
    model = model_of(config, source, settings)
    if target is None:
        return model
    seeing = _with_vision(model, _draft_folder(settings), source=source, settings=settings)
    own = seeing.config.vision
    if own is not None and (own.patch, own.merge) == (target.patch, target.merge):
        return seeing
    log.warning("%s cannot see the target's images, so fewer of its drafts about them will be accepted", source)
    return model


def _with_vision(model: Model, folder: Path, *, source: str, settings: Settings) -> Model:
    if not model.family.takes_images:
        return model
    return model.with_vision(read_processor(folder, source, required=settings.load_format != "dummy"), source)


def generation_config(settings: Settings) -> dict[str, Any]:
    """The model's `generation_config.json`, with `eos_token_id` as a list of the end ids of both its configs."""
    file = _target_folder(settings) / "generation_config.json"
    generation = read_json(file) if file.is_file() else {}
    model = target_json(settings)
    ends = set()
    for config in (generation, model, model.get("text_config") or {}):
        ids = config.get("eos_token_id")
        if ids is not None:
            ends.update(ids if isinstance(ids, list) else [ids])
    return {**generation, "eos_token_id": sorted(ends)}


def load_tokenizer(settings: Settings) -> "Tokenizer":
    own = settings.tokenizer_path
    folder = model_folder(own, cache_dir=settings.download_dir) if own else _target_folder(settings)
    tokenizer = read_tokenizer(folder)
    file = folder / "chat_template.json"  # a processor's, which also knows images
    if file.is_file():
        tokenizer.chat_template = read_json(file).get("chat_template") or tokenizer.chat_template
    if settings.chat_template:
        try:
            tokenizer.chat_template = Path(settings.chat_template).expanduser().read_text("utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise ConfigError(f"cannot read chat_template: {error}") from error
    return tokenizer

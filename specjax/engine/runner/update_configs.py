"""Checks that a folder of new weights describes the model or the draft that is served."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from specjax.drafters.block_layouts import CALIBRATION, block_layout
from specjax.drafters.exports import as_trained, check_version
from specjax.errors import ConfigError
from specjax.loading import Loaded, model_of, read_config
from specjax.models.registry import format_of
from specjax.weights.formats import detect
from specjax.weights.formats.base import Format

# Keys of a draft's config that say who wrote its files and how, or that each training run fits anew.
_OF_THE_FILES = frozenset(
    ("_name_or_path", "transformers_version", "dtype", "torch_dtype", "use_cache", "auto_map", detect.KEY, CALIBRATION)
)


def check_target_folder(loaded: Loaded, folder: Path) -> None:
    """Only tensors can be replaced, so a config among them must describe the model that is served."""
    if not _has_config(folder):
        return
    source = str(folder)
    model = model_of(read_config(folder, source, loaded.settings.model_overrides), source, loaded.settings)
    _check_same_format(model.format, loaded.model.format, source)
    served = loaded.model.config
    # Trainers leave the MTP layer out.
    difference = _first_difference(dataclasses.replace(model.config, vision=served.vision, mtp=served.mtp), served)
    if difference:
        raise ConfigError(f"{source}: config.json describes another model than the one served, with {difference}")


def check_draft_folder(loaded: Loaded, folder: Path) -> None:
    if not _has_config(folder):
        return
    source = str(folder)
    config = read_config(folder, source, loaded.settings.draft_overrides)
    check_version(config, source)
    if loaded.draft_config is None:
        return
    _check_same_format(format_of(config, source), format_of(loaded.draft_config, source), source)
    for key in sorted(config.keys() & loaded.draft_config.keys() - _OF_THE_FILES):
        if config[key] != loaded.draft_config[key]:
            raise ConfigError(
                f"{source}: config.json describes another draft than the one served, "
                f"with {key} {config[key]!r} and not {loaded.draft_config[key]!r}"
            )


def draft_temperatures(loaded: Loaded, folder: Path) -> Float[np.ndarray, "drafts"] | None:
    """Those that a fresh engine would give a block drafter's confidence head. None if the folder has no config."""
    if loaded.draft_config is None or not _has_config(folder):
        return None
    settings = loaded.settings
    source = str(folder)
    config = {**loaded.draft_config, CALIBRATION: None, **read_config(folder, source, settings.draft_overrides)}
    layout = block_layout(
        as_trained(config),
        source,
        loaded.pair.target.config,
        drafts=settings.block_drafts,
        calibration=settings.speculative_dspark_confidence_sts_path,
    )
    return layout.temperatures


def _has_config(folder: Path) -> bool:
    return (folder / "config.json").is_file() or (folder / "adapter_config.json").is_file()


def _check_same_format(new: Format | None, served: Format | None, source: str) -> None:
    """Unquantised tensors will do for any model, as they are rounded while they are read."""
    if new is not None and (served is None or new.name != served.name):
        served_as = f"as {served.name}" if served else "not"
        raise ConfigError(f"{source} is quantised as {new.name}, but the served checkpoint is {served_as}")


def _first_difference(new: Any, served: Any, name: str = "") -> str | None:
    """Of two descriptions of a model, in words."""
    if new == served:
        return None
    if dataclasses.is_dataclass(new) and type(new) is type(served):
        parts = [(vars(new)[field.name], vars(served)[field.name], field.name) for field in dataclasses.fields(new)]
    elif isinstance(new, tuple) and isinstance(served, tuple) and len(new) == len(served):
        parts = [(*both, name) for both in zip(new, served, strict=True)]
    else:
        return f"other {name}" if isinstance(new, tuple) or name == "frequencies" else f"{name} {new} and not {served}"
    return next(filter(None, (_first_difference(*part) for part in parts)), None)

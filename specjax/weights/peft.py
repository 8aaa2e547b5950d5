"""Reads a LoRA adapter as PEFT saves it. An option is honoured, cannot change a result, or is refused by name."""

import math
import re
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from specjax.errors import ConfigError
from specjax.weights.files import Read, Shape, tensors
from specjax.weights.hub import download, model_folder, read_json

CONFIG = "adapter_config.json"
_FILES = ("adapter_model.safetensors", "adapter_model.bin")  # in order of preference
_FACTOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<side>[AB])\.weight")

_HONOURED = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")
# Labels, options of training, and those that chose the modules, which the tensors' names then tell.
_HARMLESS = (
    "auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode", "runtime_config",
    "lora_dropout", "eva_config", "megatron_core", "qalora_group_size", "fan_in_fan_out", "ensure_weight_tying",
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern",
)  # fmt: skip
_ONLY_AS = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),  # the others change the base weights too
}


class Factors(NamedTuple):
    """A matrix gains `up @ down`. The adapter's scale is in `up`."""

    down: Float[np.ndarray, "rank inputs"]
    up: Float[np.ndarray, "outputs rank"]


def _read_config(path: str, cache_dir: str | None) -> dict[str, Any]:
    config = read_json(model_folder(path, cache_dir=cache_dir) / CONFIG)
    for key, value in config.items():
        is_set = value not in (None, False, "", [], {})
        if is_set and key not in (*_HONOURED, *_HARMLESS) and value not in _ONLY_AS.get(key, ()):
            raise ConfigError(f"{path}: {key} {value!r} in {CONFIG} is not supported; merge the adapter instead")
    if not isinstance(config.get("use_rslora") or False, bool):
        raise ConfigError(f"{path}: use_rslora must be true or false")
    return config


def read_adapter(path: str, cache_dir: str | None) -> dict[str, Factors]:
    """From a folder, a Hub id or a bucket: the factors of each module, under transformers' name for that."""
    config = _read_config(path, cache_dir)
    sides: dict[str, dict[str, np.ndarray]] = {}
    for name, shape, read in tensors(_file(path, cache_dir)):
        found = _FACTOR.fullmatch(name)
        if not found:
            raise ConfigError(f"{path}: tensor {name} is no factor of a linear layer; merge the adapter instead")
        sides.setdefault(found["module"], {})[found["side"]] = _matrix(f"{path}: tensor {name}", shape, read)
    if not sides:
        raise ConfigError(f"{path} holds no tensors")

    factors = {}
    for module, own in sides.items():
        rank = _option(config, module, "r", "rank_pattern", path)
        if len(own) < 2 or not len(own["A"]) == own["B"].shape[1] == rank > 0:
            raise ConfigError(f"{path}: {module} needs a lora_A and a lora_B of rank {rank}")
        alpha = _option(config, module, "lora_alpha", "alpha_pattern", path)
        factors[module] = Factors(
            own["A"], own["B"] * (alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))
        )
    return factors


def _file(path: str, cache_dir: str | None) -> Path:
    local = Path(path).expanduser()
    for name in _FILES:
        file = (local if local.is_dir() else download(path, [name], cache_dir=cache_dir)) / name
        if file.is_file():
            return file
    raise ConfigError(f"{path} holds no {' or '.join(_FILES)}")


def _matrix(what: str, shape: Shape, read: Read) -> np.ndarray:
    stored = read(())
    if len(shape) != 2 or not jnp.issubdtype(stored.dtype, jnp.floating) or stored.itemsize < 2:
        raise ConfigError(f"{what} is {stored.dtype}{list(shape)}, and not a matrix of floats")
    matrix = stored.astype(np.float32)
    if not np.isfinite(matrix).all():  # it would reach the requests of other adapters too
        raise ConfigError(f"{what} holds NaN or infinity")
    return matrix


def _option(config: Mapping[str, Any], module: str, name: str, patterns: str, path: str) -> float:
    """The value under the first of the patterns that matches the end of the module's name, or else the general one."""
    try:
        by_pattern = (config.get(patterns) or {}).items()
        matching = [value for pattern, value in by_pattern if re.fullmatch(rf"(.*\.)?({pattern})", module)]
    except (AttributeError, re.error) as error:
        raise ConfigError(f"{path}: {patterns} must map regular expressions to numbers: {error}") from error
    value = matching[0] if matching else config.get(name)
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise ConfigError(f"{path}: {patterns if matching else name} must give a number, got {value!r}")
    return value  # type: ignore[return-value]

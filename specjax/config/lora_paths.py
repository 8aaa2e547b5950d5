"""The ways in which SGLang's `--lora-paths` and vLLM's `--lora-modules` name an adapter."""

import json
from collections.abc import Mapping
from os import PathLike, fspath
from typing import Any

from specjax.errors import ConfigError

_KEYS = (("lora_name", "lora_path"), ("name", "path"))
_LABELS = ("pinned", "base_model_name")  # every adapter stays on the device, and there is one base model


def as_texts(value: Any) -> Any:
    """A mapping from names to paths, or a list of paths, texts and objects, as the texts of a command line."""
    if isinstance(value, Mapping):
        value = [{"name": name, "path": path} for name, path in value.items()]
    if not isinstance(value, list | tuple):
        return value
    paths = [fspath(entry) if isinstance(entry, PathLike) else entry for entry in value]
    return [json.dumps(dict(entry), default=str) if isinstance(entry, Mapping) else entry for entry in paths] or None


def by_name(texts: str | tuple[str, ...] | None) -> dict[str, str]:
    """Each text is `PATH`, which is then its own name, `NAME=PATH`, or a JSON object."""
    paths: dict[str, str] = {}
    for text in (texts,) if isinstance(texts, str) else texts or ():
        name, path = _from_json(text) if text.lstrip().startswith("{") else (text.split("=", 1) * 2)[:2]
        if not (isinstance(name, str) and isinstance(path, str) and name and path):
            raise ConfigError(f"lora_paths needs a name and a path in {text}")
        if name in paths:
            raise ConfigError(f"lora_paths names the adapter {name} twice")
        paths[name] = path
    return paths


def _from_json(text: str) -> list[Any]:
    try:
        entry = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"lora_paths holds invalid JSON: {error}") from None
    keys = _KEYS[0] if _KEYS[0][0] in entry else _KEYS[1]
    for key in entry:
        if key not in (*keys, *_LABELS):
            raise ConfigError(f"lora_paths: the key {key} is not supported; give {' and '.join(keys)}")
    return [entry.get(key) for key in keys]

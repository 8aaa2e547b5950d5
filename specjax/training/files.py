"""Writes files whole or not at all, and tells files apart by their contents."""

import contextlib
import hashlib
import json
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from specjax.errors import ConfigError
from specjax.weights.hub import model_folder, read_json, weight_files

PARTIAL = ".partial"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write to. When the block ends, that file is synced and renamed to `path`."""
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(value, indent=2) + "\n")


def write_drafter(folder: Path, config: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> None:
    """Writes the config last, so that a folder which has one is whole."""
    contiguous = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    with replacing(folder / "model.safetensors") as partial:
        partial.write_bytes(safetensors.numpy.save(contiguous, metadata={"format": "pt"}))
    write_json(folder / "config.json", config)


def digest(values: Iterable[Any]) -> str:
    """A short hash of some values, each of which must have a stable `repr`."""
    total = hashlib.sha256()
    for value in values:
        total.update(repr(value).encode())
    return total.hexdigest()[:32]


def fingerprint(path: str, revision: str | None) -> str:
    """A hash of a model's config and 256 samples of each weight file. It survives a move, but not fine-tuning."""

    def parts() -> Iterator[Any]:
        yield json.dumps(read_json(model_folder(path, revision) / "config.json"), sort_keys=True)
        for shard in weight_files(path, revision):
            size = shard.stat().st_size
            with shard.open("rb") as file:
                for i in range(256):
                    file.seek(size * i // 256)
                    yield size, file.read(1024)

    return digest(parts())

"""Finds a model's files, in a folder, in a bucket or on the Hugging Face Hub."""

import functools
import glob
import json
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import GatedRepoError

from specjax.errors import ConfigError
from specjax.weights import buckets

MASK_EMBEDDING = "mask_embedding.pt"  # of some block drafts

_METADATA = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", MASK_EMBEDDING]
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin", "*.safetensors")  # in order of preference


def download(repo: str, patterns: list[str], revision: str | None = None, *, cache_dir: str | None = None) -> Path:
    """The folder that holds the repository's top-level files of these patterns, in `cache_dir` or the Hub's cache."""
    return _download(repo, tuple(patterns), revision=revision, cache_dir=cache_dir)


@functools.cache  # one start needs the same folder several times, and should see one commit of it
def _download(repo: str, patterns: tuple[str, ...], *, revision: str | None, cache_dir: str | None) -> Path:
    if buckets.is_bucket(repo):
        if revision:
            raise ConfigError(f"revision {revision} applies to Hub ids, but {repo} is in a bucket")
        return buckets.local_copy(repo, patterns, cache_dir)
    if "://" in repo:
        raise ConfigError(f"{repo} is not a folder, a Hub id, or an address at gs:// or s3://")
    if repo.startswith((".", "/", "~")):
        raise ConfigError(f"{repo} is not a folder")
    try:
        folder = huggingface_hub.snapshot_download(
            repo,
            revision=revision,
            cache_dir=Path(cache_dir).expanduser() if cache_dir else None,
            allow_patterns=list(patterns),
            ignore_patterns=["*/*"],
        )
    except GatedRepoError as error:
        advice = "accept its terms on its page, and set HF_TOKEN to a token of that account"
        raise ConfigError(f"{repo} is gated on the Hub: {advice}") from error
    except Exception as error:  # the Hub client raises its own errors and those of its HTTP library
        cause = " ".join(str(error).split())[:300]
        raise ConfigError(f"{repo} is not a folder, and the Hub did not provide it: {cause}") from error
    return Path(folder)


def model_folder(path: str, revision: str | None = None, *, cache_dir: str | None = None) -> Path:
    """The folder with the model's configuration and tokenizer. Weights are fetched by `weight_files`."""
    local = Path(path).expanduser()
    if not local.is_dir():
        return download(path, _METADATA, revision, cache_dir=cache_dir)
    if revision:
        raise ConfigError(f"revision {revision} applies to Hub ids, but {path} is a folder")
    return local


def weight_files(path: str, revision: str | None = None, *, cache_dir: str | None = None) -> list[Path]:
    """The model's shards: those that its index lists, or else all that are there."""
    local = Path(path).expanduser()

    def folder_with(patterns: list[str]) -> Path:
        return local if local.is_dir() else download(path, patterns, revision, cache_dir=cache_dir)

    for pattern in _WEIGHTS:
        index = folder_with(_METADATA) / (pattern.replace("*", "") + ".index.json")
        shards = read_json(index).get("weight_map", {}) if index.is_file() else {}
        if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
            raise ConfigError(f"{index}: weight_map must map tensors' names to files' names")
        names = sorted(set(shards.values()))
        if names:
            folder = folder_with([glob.escape(name) for name in names])
            missing = [name for name in names if not (folder / name).is_file()]
            if not missing:
                return [folder / name for name in names]
        files = sorted(folder_with([pattern]).glob(pattern))
        if names and (files or missing != names):  # with none of its shards, an index is only left over
            raise ConfigError(f"{index} lists the shard {missing[0]}, which is missing")
        if files:
            return files
    raise ConfigError(f"{path} holds no weights (*.safetensors or pytorch_model.bin)")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from error
    if not isinstance(value, dict):
        raise ConfigError(f"{path} must hold a JSON object")
    return value

"""The rows of the step benchmark, from flags or from a YAML file."""

from dataclasses import dataclass
from pathlib import Path

import yaml

from specjax.bench.shapes import DRAFTERS, QUANTIZATIONS, TARGETS
from specjax.config.settings import Checked, setting
from specjax.errors import ConfigError
from specjax.weights.quantised import ON_LOAD

VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Row(Checked):
    name: str = setting("round", "the row's label")
    shape: str = setting("qwen3-8b", "the target's shape", choices=tuple(TARGETS))
    drafter: str = setting("none", "the drafter, at its published size", choices=DRAFTERS)
    quantization: str = setting("none", "of the target's layers", choices=QUANTIZATIONS)
    draft_quantization: str = setting("none", "of the drafter and its head", choices=("none", *ON_LOAD))
    kv_cache_dtype: str = setting("auto", "of both caches", choices=("auto", "fp8"))
    lora_rank: int | None = setting(None, "of an adapter on every projection, which all requests use", high=512)
    steps: int | None = setting(None, "draft depth")
    topk: int | None = setting(None, "children of a node")
    nodes: int | None = setting(None, "nodes verified for a request, counting the root")
    batch: int = setting(1, "requests")
    context: int = setting(1024, "tokens in each request, on average over the timed rounds")
    prefill: bool = setting(False, "time reading a prompt of that length, and not decoding")
    accept: int = setting(3, "the drafts that each round is forced to accept", low=0)
    temperature: float = setting(0.0, "0 is greedy", low=0)
    top_k: int = setting(-1, "-1 is off", low=-1)
    top_p: float = setting(1.0, "1 is off", low=0, high=1)


def read_suite(path: Path) -> list[Row]:
    """The file's `rows`. Its other keys, `version` aside, are defaults for all of them."""
    try:
        suite = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from error
    if not isinstance(suite, dict):
        suite = {}  # which is refused below, for having no rows
    version = suite.pop("version", VERSION)
    if version != VERSION:
        raise ConfigError(f"{path} has version {version!r}, but this specjax reads version {VERSION}")
    rows = suite.pop("rows", None)
    if not isinstance(rows, list) or not rows or not all(isinstance(row, dict) for row in rows):
        raise ConfigError(f"{path} must hold `rows`, a list of mappings")
    try:
        return [Row.from_dict(suite | row) for row in rows]
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from error

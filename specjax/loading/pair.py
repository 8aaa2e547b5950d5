"""Builds a target and its drafter from their weights."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
from flax import nnx
from jaxtyping import Array, Int

from kernels_pallas import mesh
from specjax.config.settings import Settings
from specjax.drafters.base import Drafter
from specjax.drafters.default_format import pays_in_fp8
from specjax.drafters.detect import load_drafter
from specjax.drafters.eagle import Eagle
from specjax.drafters.exports import as_trained
from specjax.drafters.head import Head, read_token_map
from specjax.drafters.mtp import Mtp
from specjax.drafters.ngram import Ngram
from specjax.drafters.own import OwnDrafter, build_drafter, check_export, fill_parameters, import_drafter
from specjax.drafters.standalone import Standalone
from specjax.errors import ConfigError
from specjax.loading.configs import draft_json, draft_model, model_of, target_model, with_its_target
from specjax.loading.devices import resolve_backend, resolve_dtype
from specjax.models.adapters import add_adapters
from specjax.models.decoder import Decoder
from specjax.models.registry import Model, format_of, read_model
from specjax.step.state import Pair
from specjax.weights import peft
from specjax.weights.arrays import Arrays
from specjax.weights.checkpoint import Checkpoint
from specjax.weights.precision import draft_precision, target_precision
from specjax.weights.quantised import ON_LOAD, Precision
from specjax.weights.replacement import Reading
from specjax.weights.source import RandomWeights, Weights

log = logging.getLogger(__name__)

_OF_WEIGHTS = (  # the settings that start so
    "tokenizer_path", "revision", "download_dir", "model_family", "json_model_override_args", "dtype", "load_format",
    "kernels", "context_length", "max_images", "ep_size", "speculative_algorithm", "speculative_draft",
    "speculative_token_map", "speculative_dflash", "speculative_dspark", "speculative_ngram", "quantization",
    "disable_fp8_activations", "kv_cache_dtype", "lora_paths", "enable_lora",
)  # fmt: skip
_MESH = ("tp_size", "dp_size", "cp_size", "nnodes", "node_rank", "dist_init_addr", "distributed")


class InMemory(NamedTuple):
    """Tensors that the user gives in place of the files of the target or the draft."""

    target: Arrays | None = None
    draft: Arrays | None = None


class Loaded(NamedTuple):
    """A pair, and what it takes to fill it again."""

    pair: Pair
    settings: Settings
    model: Model
    target_reading: Reading
    draft_reading: Reading | None = None  # None if the drafter is the user's own, or has no weights
    draft_config: Mapping[str, Any] | None = None


def load(
    model_path: str,
    *,
    drafter: OwnDrafter | None = None,
    target_weights: Arrays | None = None,
    draft_weights: Arrays | None = None,
    **settings: Any,
) -> Pair:
    """The target and its drafter, for the jitted steps. Takes those keywords of `Engine` that concern weights."""
    checked = Settings.from_dict({"model_path": model_path, **settings})
    for name in settings:
        if name in _MESH:
            raise ConfigError(f"{name} is a setting of Engine: load and run the steps under jax.set_mesh")
        if not name.startswith(_OF_WEIGHTS):
            raise ConfigError(f"{name} is a setting of Engine: the steps take their sizes and options as arguments")
    if jax.sharding.get_abstract_mesh().explicit_axes:
        raise ConfigError("the mesh in context has explicit axes: make it with specjax.make_mesh")
    return load_all(with_its_target(checked), drafter, in_memory=InMemory(target_weights, draft_weights)).pair


def load_pair(
    settings: Settings, own: OwnDrafter | None = None, progress: bool = False, chip: jax.Device | None = None
) -> Pair:
    """Under a mesh, the weights are split over it. `chip` is the device to lay them out for, if not this machine's."""
    return load_all(settings, own, progress=progress, chip=chip).pair


def load_all(
    settings: Settings,
    own: OwnDrafter | None = None,
    *,
    progress: bool = False,
    chip: jax.Device | None = None,
    in_memory: InMemory | None = None,
    may_quantise_draft: bool = False,
) -> Loaded:
    """With `may_quantise_draft`, that is done unasked where it pays."""
    in_memory = _checked_arrays(in_memory or InMemory(), settings)
    draft = settings.speculative_draft_model_path
    if own is not None and (settings.speculative_algorithm or settings.speculative_drafter):
        raise ConfigError(
            "a drafter was passed in, so speculative_algorithm and speculative_drafter must be left unset"
        )
    if settings.speculative_drafter:
        own = import_drafter(settings.speculative_drafter)
    # Everything small is read first, so that a mistake shows before gigabytes are downloaded.
    model = target_model(settings)
    _check_expert_groups(settings)
    draft_config = draft_json(settings) if draft and not settings.drafts_with_mtp else None
    if own is not None and draft_config is not None:
        settings.check_draft_of_own()
        check_export(draft_config, str(draft))
    token_map = settings.speculative_token_map
    ids = read_token_map(token_map, settings.download_dir) if token_map else None
    adapters = {name: peft.read_adapter(path, settings.download_dir) for name, path in settings.adapters.items()}
    dtype = resolve_dtype(settings.dtype)
    precision = target_precision(settings, model.format, dtype)
    draft_format = model.format if draft_config is None else format_of(draft_config, str(draft))
    of_the_draft = draft_precision(settings, draft_format, dtype, target=precision)

    backend, _ = resolve_backend(settings.kernels, chip)
    is_dummy = settings.load_format == "dummy"
    log.info("Loading %s in %s%s", settings.model_path, dtype, ", with RANDOM weights" if is_dummy else "")
    if model.config.rope_limit and not settings.context_length:
        log.info(
            "The context is %d tokens; a larger --context-length takes RoPE's long factors", model.config.rope_limit
        )

    def open_weights(path: str, revision: str | None, arrays: Arrays | None, keyword: str) -> Weights:
        if arrays is not None:
            return Checkpoint(keyword, dtype, backend, arrays=arrays, progress=progress)
        if is_dummy:
            return RandomWeights(path, dtype, backend)
        return Checkpoint(path, dtype, backend, revision=revision, cache_dir=settings.download_dir, progress=progress)

    def open_draft() -> Weights:
        return open_weights(str(draft), settings.speculative_draft_model_revision, in_memory.draft, "draft_weights")

    weights = open_weights(settings.model_path, settings.revision, in_memory.target, "target_weights")
    weights.expert_groups = settings.ep_size
    weights.precision = precision
    if isinstance(weights, Checkpoint) and in_memory.target is not None and model.config.tie_word_embeddings:
        weights.drop_copy("lm_head.weight", of="embed_tokens.weight")
    target = model.build(weights)
    add_adapters(target, adapters, weights.origins if isinstance(weights, Checkpoint) else {})
    target_reading = Reading.of(weights, model.adapt)

    def loaded(drafter: Drafter, reading: Reading | None = None) -> Loaded:
        return Loaded(Pair(target, drafter), settings, model, target_reading, reading, draft_config)

    weights.precision = of_the_draft
    mtp = _load_mtp(settings, weights, target) if settings.drafts_with_mtp else None
    weights.finish()
    _warn_of_widening(weights)
    if mtp is not None:
        return loaded(with_packed_head(_restricted(mtp, ids), of_the_draft), Reading.of(weights, model.adapt))
    if own is not None:
        drafter = build_drafter(own, target)
        if draft and not is_dummy:
            drafter = nnx.clone(drafter) if drafter is own else drafter  # one that was passed in stays as it is
            fill_parameters(drafter, open_draft())
        return loaded(drafter)
    if settings.speculative_algorithm == "NGRAM":
        ngram = Ngram(settings.speculative_ngram_max_trie_depth, settings.speculative_ngram_max_bfs_breadth)
        return loaded(ngram)
    if draft is None or draft_config is None:
        return loaded(Drafter())
    log.info("Loading %s", draft)
    weights = open_draft()
    is_free = may_quantise_draft and draft_format is None
    if is_free and pays_in_fp8(settings, draft_config, weights=weights, target=target):
        log.info("The drafter runs in FP8; --speculative-draft-model-quantization unquant keeps it as it is stored")
        of_the_draft = dataclasses.replace(of_the_draft, on_load=ON_LOAD["fp8"], head=True)
    weights.precision = of_the_draft
    drafter = _load_draft(settings, draft_config, weights=weights, target=target)
    _warn_of_widening(weights)
    adapt: Callable[[Weights], object] = draft_format.present if draft_format else lambda _: None
    if isinstance(drafter, Standalone):
        adapt = model_of(as_trained(draft_config), draft, settings).adapt
    elif isinstance(drafter, Mtp):
        adapt = read_model(draft_config, draft).adapt
    return loaded(with_packed_head(_restricted(drafter, ids), of_the_draft), Reading.of(weights, adapt))


def _checked_arrays(in_memory: InMemory, settings: Settings) -> InMemory:
    for keyword, arrays in (("target_weights", in_memory.target), ("draft_weights", in_memory.draft)):
        if arrays is None:
            continue
        if not isinstance(arrays, Mapping) or not arrays:
            raise ConfigError(f"{keyword} must be a mapping from tensors' names to arrays, and not empty")
        if settings.load_format == "dummy":
            raise ConfigError(f"{keyword} was given, so load_format cannot be dummy")
        if jax.process_count() > 1:
            raise ConfigError(f"{keyword} needs a single host: with nnodes or distributed, load from files")
    if in_memory.draft is not None and (settings.drafts_with_mtp or not settings.speculative_draft_model_path):
        raise ConfigError("draft_weights needs speculative_draft_model_path, for the config of a draft that is no MTP")
    return in_memory


def _warn_of_widening(weights: Weights) -> None:
    if weights.widened:
        log.warning(
            "%s: %d weights cannot be kept packed, and take the memory of %s. The first is %s",
            weights.source,
            len(weights.widened),
            weights.dtype,
            weights.widened[0],
        )


def with_packed_head(drafter: Any, precision: Precision) -> Drafter:
    """A quantised drafter that borrows a 16-bit head gets a packed copy of it."""
    scheme = precision.scheme("lm_head.weight")
    if scheme and isinstance(getattr(drafter, "head", None), Head):
        drafter.head = drafter.head.quantised(scheme)
    return drafter


def _check_expert_groups(settings: Settings) -> None:
    shards = mesh.size(mesh.TP)
    devices = shards * mesh.size(mesh.DP)
    if (shards if settings.ep_size <= shards else devices) % settings.ep_size:
        raise ConfigError(
            f"ep_size {settings.ep_size} must divide tp_size ({shards}) or, if it is larger, "
            f"tp_size times dp_size ({devices})"
        )


def _load_draft(settings: Settings, config: dict[str, Any], *, weights: Weights, target: Decoder) -> Drafter:
    if settings.load_format == "dummy" and "DSparkModel" in str(config.get("architectures")):
        weights.shapes = {"embed_tokens.weight": (), "lm_head.weight": ()}  # that layout stores its own copies
    _split_as_a_draft(settings, weights)
    return load_drafter(
        config,
        weights,
        target,
        algorithm=settings.speculative_algorithm,
        block_drafts=settings.block_drafts,
        calibration=settings.speculative_dspark_confidence_sts_path,
        read_language_model=functools.partial(draft_model, settings=settings, target=target.config.vision),
    )


def _split_as_a_draft(settings: Settings, weights: Weights) -> None:
    weights.shards = settings.speculative_draft_tp_size or weights.shards
    # Only MTP's experts may span the ranks. Another draft's passes follow its own rank's requests, and not in step.
    spans = settings.drafts_with_mtp and settings.speculative_draft_tp_size != 1
    weights.expert_groups = settings.ep_size if spans else math.gcd(settings.ep_size, weights.shards)


def _load_mtp(settings: Settings, weights: Weights, target: Decoder) -> Mtp:
    _split_as_a_draft(settings, weights)
    return Mtp(weights, target)


def _restricted(drafter: Drafter, ids: Int[Array, "Vd"] | None) -> Drafter:
    """With a head for only the ids of a token map."""
    if ids is not None:
        if not isinstance(drafter, Eagle | Standalone):
            raise ConfigError(f"speculative_token_map does not apply to {drafter.name}")
        drafter.head = drafter.head.restrict(ids)
    return drafter

"""New values for the weights that are served. They are read twice: to check them all, and then to put them in place.

Either reading holds one weight at a time, so the model is never in memory twice. Call all of this under the mesh.
"""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from specjax.drafters.base import Drafter
from specjax.drafters.block import BlockDrafter
from specjax.drafters.head import Head, check_ids
from specjax.drafters.mtp import Mtp
from specjax.drafters.own import build_drafter, parameters
from specjax.drafters.standalone import Standalone
from specjax.engine.runner.update_configs import check_draft_folder, check_target_folder, draft_temperatures
from specjax.errors import ConfigError
from specjax.layers.kv_cache import CacheScales
from specjax.layers.packed import weight_format
from specjax.loading import Loaded
from specjax.models.decoder import Decoder
from specjax.step.state import Pair
from specjax.weights.arrays import DELETED, Arrays, is_finite
from specjax.weights.checkpoint import short_name
from specjax.weights.refill import refresh, stored_weights
from specjax.weights.replacement import Reading, Replacement
from specjax.weights.sharding import put
from specjax.weights.weight import Values, Weight, weights_in

Folder = str | os.PathLike[str]
NewTarget = Folder | Arrays | Decoder
NewDrafter = Folder | Arrays | Drafter

_EMBEDDING = "embed_tokens.weight"
_HEAD = "lm_head.weight"


class _Change(NamedTuple):
    weight: Weight
    values: Values
    source: str  # its name in messages


class Update:
    """Of `loaded.pair`, whose `Weight`s it fills in place."""

    def __init__(self, loaded: Loaded, *, target: NewTarget | None, drafter: NewDrafter | None) -> None:
        if target is None and drafter is None:
            raise ConfigError("give new weights for the target, the drafter or both")
        if drafter is not None and not jax.tree.leaves(loaded.pair.drafter):
            raise ConfigError(f"the drafter ({loaded.pair.drafter.name}) has no weights to update")
        self._loaded = loaded
        self._target = _checked_kind("target", target, Decoder)
        self._drafter = _checked_kind("drafter", drafter, Drafter)
        if isinstance(self._target, Path):
            check_target_folder(loaded, self._target)
        if isinstance(self._drafter, Path):
            check_draft_folder(loaded, self._drafter)

    def check(self) -> None:
        """Raises `ConfigError` for anything that would stop `apply`, and changes nothing."""
        pair = self._loaded.pair
        ids = {id(head.target_ids) for head in _parts(pair.drafter, Head)}
        scales = {id(weight) for weight in weights_in(_parts(pair, CacheScales))}
        for weight, values, source in self._changes(self._boxed()):
            try:
                weight.check_fits(values)
            except ValueError as error:
                raise ConfigError(f"{source}: {error}") from error
            if id(weight) in ids:
                check_ids(jnp.asarray(values), pair.target.config.vocab_size, f"{source}: d2t")
            if id(weight) in scales and not (np.asarray(values) > 0).all():
                raise ConfigError(f"{source}: the scales of the FP8 cache must be positive")
            jax.block_until_ready(values)
            del values  # before the next is read

    def apply(self) -> Pair:
        """Nothing else may refer to the old arrays, or they stay in memory beside the new."""
        target = self._loaded.pair.target
        boxed = self._boxed()
        for change in self._changes(boxed):
            change.weight.fill(jax.block_until_ready(change.values))
            # A copy takes the place that the old values have just left. Otherwise each update would scatter the weights
            # further over the memory that the steps, or a released cache, need in one piece.
            change.weight.fill(jax.block_until_ready(jax.device_put(change.values, may_alias=False)))
        drafter = boxed.unboxed()
        if self._target is not None:
            refresh(target)
        refresh(drafter)
        return jax.block_until_ready(Pair(target, drafter))

    def _boxed(self) -> "_BoxedDrafter":
        return _BoxedDrafter(self._loaded, is_changing=self._drafter is not None)

    def _changes(self, boxed: "_BoxedDrafter") -> Iterator[_Change]:
        target = self._loaded.pair.target
        if isinstance(self._target, Decoder):
            _check_alike("target", self._target, target)
            yield from _copies("target", new=_boxes_of(self._target), old=_boxes_of(target), lender=None)
        elif self._target is not None:
            yield from self._read_target(self._target)

        if isinstance(self._drafter, Drafter):
            _check_alike("drafter", build_drafter(self._drafter, target), self._loaded.pair.drafter)
            yield from _copies("drafter", new=_boxes_of(self._drafter), old=boxed.boxes, lender=target)
        elif self._drafter is not None and self._loaded.draft_reading:
            yield from self._read_drafter(self._drafter, self._loaded.draft_reading)
        elif self._drafter is not None:
            yield from _read_own_drafter(self._drafter, boxed, target)

    def _read_target(self, given: Path | Arrays) -> Iterator[_Change]:
        target, drafter = self._loaded.pair
        source = _opened("target", given, self._loaded.target_reading)
        _present_head(source, target)
        yield from _read(target, source)
        # An MTP layer's tensors are among the target's, if at all, unless a fine-tuned one serves from its own folder.
        if self._loaded.settings.drafts_with_mtp and self._loaded.draft_reading:
            source.lay_out_as(self._loaded.draft_reading)
            if any(own.has_any_of(recipe) for _, recipe, own in stored_weights(drafter, source, lender=target)):
                yield from _read(drafter, source, lender=target)
        source.finish()

    def _read_drafter(self, given: Path | Arrays, reading: Reading) -> Iterator[_Change]:
        target, drafter = self._loaded.pair
        source = _opened("drafter", given, reading)
        if isinstance(drafter, Standalone):
            _present_head(source, drafter.model)
        yield from _read(drafter, source, lender=target)
        if isinstance(drafter, BlockDrafter) and drafter.confidence is not None and isinstance(given, Path):
            temperatures = draft_temperatures(self._loaded, given)
            if temperatures is not None:
                weight = drafter.confidence_temperatures
                yield _Change(weight, put(weight.shape, weight.spec, temperatures.__getitem__), source.source)
        if isinstance(drafter, Mtp) and isinstance(given, Path):
            source.allow("")  # the rest of the target
        source.finish()


class _BoxedDrafter:
    """A drafter's arrays, each as a `Weight`, by the path of its attributes. One of the user's own is left as it is."""

    def __init__(self, loaded: Loaded, *, is_changing: bool) -> None:
        self.drafter = loaded.pair.drafter
        self._is_own = is_changing and loaded.draft_reading is None
        self.boxes = _boxes_of(self.drafter)
        if self._is_own:
            borrowed = {id(weight) for weight in weights_in(loaded.pair.target)}
            copies = {id(box): dataclasses.replace(box) for box in self.boxes.values() if id(box) not in borrowed}
            self.boxes = {path: copies.get(id(box), box) for path, box in self.boxes.items()}

    def unboxed(self) -> Drafter:
        if not self._is_own:
            return self.drafter
        parts, structure = jax.tree.flatten(self.drafter, is_leaf=_holds_an_array)
        made: dict[int, Any] = {}  # by box, so that what was shared still is
        for part, box in zip(parts, self.boxes.values(), strict=True):
            if isinstance(part, nnx.Variable):
                made[id(box)] = part.replace(box.values)
            else:
                made[id(box)] = box if isinstance(part, Weight) else box.values
        return jax.tree.unflatten(structure, [made[id(box)] for box in self.boxes.values()])


def _holds_an_array(part: object) -> bool:
    return isinstance(part, Weight | nnx.Variable)


def _parts(modules: Any, kind: type) -> list[Any]:
    parts = jax.tree.leaves(modules, is_leaf=lambda part: isinstance(part, kind))
    return [part for part in parts if isinstance(part, kind)]


def _boxes_of(module: Any) -> dict[str, Weight]:
    boxes = {}
    of_variables: dict[int, Weight] = {}
    for path, part in jax.tree.leaves_with_path(module, is_leaf=_holds_an_array):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if isinstance(part, nnx.Variable):
            boxes[name] = of_variables.setdefault(id(part), Weight(part.get_value()))
        else:
            boxes[name] = part if isinstance(part, Weight) else Weight(part)
    return boxes


def _checked_kind(name: str, given: Any, module: type) -> Any:
    """A folder as a `Path`, and a mapping as it is now."""
    if isinstance(given, str | os.PathLike):
        folder = Path(given).expanduser()
        if not folder.is_dir():
            raise ConfigError(f"{given} is not a folder")
        return folder
    if isinstance(given, Mapping):
        if not given:
            raise ConfigError(f"{name} holds no tensors")
        return dict(given)
    if given is not None and not isinstance(given, module):
        raise ConfigError(
            f"{name} must be a folder, a mapping from tensors' names to arrays, or a module like pair.{name}, "
            f"but it is a {type(given).__name__}"
        )
    return given


def _opened(name: str, given: Path | Arrays, reading: Reading) -> Replacement:
    return Replacement(str(given), reading) if isinstance(given, Path) else Replacement(name, reading, given)


def _present_head(source: Replacement, model: Decoder) -> None:
    """Where the head is tied to the embedding, some checkpoints and every state dict hold it all the same."""
    if model.tied:
        source.drop_copy(_HEAD, of=_EMBEDDING)
        if source.is_unread(_HEAD):
            raise ConfigError(
                f"{source.source}: the served model's head is tied, so tensor {_HEAD} must be left out, "
                f"or equal {_EMBEDDING} and hold no NaN"
            )
    elif model.config.tie_word_embeddings and not source.is_unread(_HEAD) and source.is_unread(_EMBEDDING):
        source.repeat(_EMBEDDING, _HEAD)


def _read(module: Decoder | Drafter, source: Replacement, lender: Decoder | None = None) -> Iterator[_Change]:
    for weight, _, scoped in stored_weights(module, source, lender=lender):
        values = scoped.values_for(weight)
        if values is not None:
            yield _Change(weight, values, source.source)
        del values


def _read_own_drafter(given: Path | Arrays, boxed: _BoxedDrafter, target: Decoder) -> Iterator[_Change]:
    """Its arrays are named by the path of their attributes, as in `heads.0.kernel`. A folder has every parameter."""
    source = Replacement(
        str(given) if isinstance(given, Path) else "drafter",
        Reading(dtype=np.dtype(np.float32), shards=1, expert_groups=1, skipped=frozenset(), adapt=lambda _: None),
        None if isinstance(given, Path) else given,
    )
    borrowed = {id(weight) for weight in weights_in(target)}
    required = () if source.is_partial else parameters(boxed.drafter)
    for name, box in boxed.boxes.items():
        if id(box) not in borrowed and (source.is_unread(short_name(name)) or name in required):
            read = source.open(short_name(name), box.shape, box.dtype)
            yield _Change(box, put(box.shape, box.spec, read), source.source)
    source.finish()


def _check_alike(name: str, new: Any, old: Any) -> None:
    structures: list[object] = [jax.tree.structure(new), jax.tree.structure(old)]
    if name == "drafter" and weight_format(old) and not weight_format(new):
        raise ConfigError(
            f"the engine keeps its drafter in {weight_format(old)}, but this one is not quantised: pass its tensors "
            "by name, or start the engine with speculative_draft_model_quantization unquant"
        )
    if structures[0] != structures[1]:
        raise ConfigError(
            f"{name} is not built as pair.{name} is: load it with the engine's settings and under its mesh, "
            "or pass its tensors by name"
        )


def _copies(
    source: str, *, new: Mapping[str, Weight], old: Mapping[str, Weight], lender: Decoder | None
) -> Iterator[_Change]:
    """From a module of the same structure, less what is borrowed from `lender`."""
    done = {id(weight) for weight in weights_in(lender)}
    for name, weight in old.items():
        if id(weight) not in done:
            done.add(id(weight))
            arrays, structure = jax.tree.flatten(new[name].values)
            both = zip(arrays, jax.tree.leaves(weight.values), strict=True)
            copies = (_copy(array, like=served, source=source, name=name) for array, served in both)
            yield _Change(weight, jax.tree.unflatten(structure, copies), source)


def _copy(array: Any, *, like: Any, source: str, name: str) -> Array:
    """In the served array's dtype, and on its devices."""
    if np.shape(array) != like.shape:
        raise ConfigError(f"{source}: {name} has shape {list(np.shape(array))}, expected {list(like.shape)}")
    if not isinstance(array, jax.Array):
        array = np.array(array)
    elif array.is_deleted():
        raise ConfigError(f"{source}: {name} {DELETED}")
    is_placed = any(getattr(each, "committed", False) for each in (array, like))
    copy = jax.device_put(array, getattr(like, "sharding", None) if is_placed else None, may_alias=False)
    if jnp.issubdtype(copy.dtype, jnp.floating) and jnp.issubdtype(like.dtype, jnp.floating):
        copy = copy.astype(like.dtype)
    if not is_finite(copy):
        raise ConfigError(f"{source}: {name} holds NaN, or is infinite in {copy.dtype}")
    return copy

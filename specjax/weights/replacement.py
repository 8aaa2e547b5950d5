"""A checkpoint whose tensors replace those of a model that is built: all of them, or some."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from kernels_pallas.quantised import Quantised
from specjax.errors import ConfigError
from specjax.weights.arrays import Arrays, is_finite
from specjax.weights.checkpoint import Checkpoint, rows_of
from specjax.weights.files import Read, Shape
from specjax.weights.sharding import Split
from specjax.weights.source import Weights
from specjax.weights.weight import Computed, Recipe, Stored, StoredExperts, Values, Weight


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How a module's first source was read. One that is to fill it again must be read alike."""

    dtype: np.dtype
    shards: int
    expert_groups: int
    skipped: frozenset[str]  # tensors that the module has no use for
    adapt: Callable[[Weights], object]  # presents a checkpoint under the names that the recipes read

    @classmethod
    def of(cls, weights: Weights, adapt: Callable[[Weights], object]) -> Self:
        """Once the module is built from these."""
        return cls(
            dtype=weights.dtype,
            shards=weights.shards,
            expert_groups=weights.expert_groups,
            skipped=frozenset(weights.skipped),
            adapt=adapt,
        )


class _Tensor(NamedTuple):
    name: str
    shape: Shape


class Replacement(Checkpoint):
    """Every value that is read must be finite. A folder must be whole, and arrays may be any of the tensors."""

    def __init__(self, source: str, reading: Reading, arrays: Arrays | None = None) -> None:
        super().__init__(source, reading.dtype, arrays=arrays)
        self.is_partial = arrays is not None
        self.lay_out_as(reading)
        reading.adapt(self)

    def lay_out_as(self, reading: Reading) -> None:
        self.shards = reading.shards
        self.expert_groups = reading.expert_groups
        self.allow(*reading.skipped)

    def open(self, name: str, shape: Shape, dtype: DTypeLike = np.float32) -> Read:
        return self._finite(self._find(name).stored_name, super().open(name, shape, dtype))

    def open_as_stored(self, name: str, shape: Shape, dtype: DTypeLike | None = None) -> Read:
        return self._finite(self._find(name).stored_name, super().open_as_stored(name, shape, dtype))

    def _finite(self, stored_name: str, read: Read) -> Read:
        def checked(index: tuple[slice, ...]) -> np.ndarray:
            with np.errstate(over="ignore"):
                values = read(index)
            if not is_finite(values):
                raise ConfigError(f"{self.source}: tensor {stored_name} holds NaN, or is infinite in {values.dtype}")
            return values

        return checked

    def cut(self, name: str, parts: Any, groups: int = 1) -> None:
        if self.is_unread(name) or not self.is_partial:
            super().cut(name, parts, groups)

    def has_any_of(self, recipe: Recipe) -> bool:
        return any(self.is_unread(tensor.name) for tensor in _tensors_of(recipe, self.prefix))

    def values_for(self, weight: Weight) -> Values | None:
        """None if it has nothing for this weight. If it has only some of its tensors, the others stay as they are."""
        assert weight.recipe
        wanted = _tensors_of(weight.recipe, self.prefix)
        given = [tensor for tensor in wanted if self.is_unread(tensor.name)]
        if not self.is_partial or len(given) == len(wanted):
            return weight.recipe.read(self)
        if not given:
            return None

        marks = _Marks(self)
        for tensor in wanted:
            is_given = self.is_unread(tensor.name)
            marks.define(tensor.name, tensor.shape, _constant(is_given, tensor.shape, self.dtype))
            if not is_given:
                self._define_stand_in(tensor, like=given[0].name)
        new = weight.recipe.read(self)
        is_new: Any = weight.recipe.read(marks)
        return jax.tree.map(functools.partial(_merged, is_new, by_row=isinstance(new, Quantised)), new, weight.values)

    def _define_stand_in(self, tensor: _Tensor, *, like: str) -> None:
        """For a tensor that is left out. It is stored like those that it is joined with, and its values are dropped."""
        codes = self.codes_of(like)
        if codes:
            rows = tensor.shape[0]
            self.define_codes(tensor.name, codes.select(rows, functools.partial(rows_of, rows=np.zeros(rows, int))))
        else:
            self.define(tensor.name, tensor.shape, _constant(0, tensor.shape, self.dtype))


class _Marks(Checkpoint):
    """Tensors of ones or zeros, which a recipe moves as it does the real ones. So they show where those go."""

    def __init__(self, like: Replacement) -> None:
        super().__init__(like.source, like.dtype, arrays={})
        self.prefix = like.prefix
        self.shards = like.shards
        self.expert_groups = like.expert_groups

    def take_packed(self, name: str, split: Split | None, scheme: object, shape: Shape) -> Any:
        return self.take_split(name, split, *shape)

    def take_packed_stack(self, pattern: str, scheme: object, shape: Shape, axis: int, count: int) -> Any:
        return self.take_stack(pattern, shape, axis, count)


def _constant(value: float, shape: Shape, dtype: np.dtype) -> Read:
    def read(index: tuple[slice, ...]) -> Any:
        return jnp.full(np.broadcast_to(0, shape)[index].shape, value, dtype)

    return read


def _merged(is_new: Array, new: Array, old: Array, *, by_row: bool) -> Array:
    """Each array of a packed matrix has that matrix's rows, and columns of its own."""
    merged = _select(is_new, new, old, by_row=by_row)
    return merged if merged.sharding == old.sharding else jax.device_put(merged, old.sharding)


@functools.partial(jax.jit, static_argnames="by_row")
def _select(is_new: Array, new: Array, old: Array, *, by_row: bool) -> Array:
    return jnp.where(is_new.any(-1, keepdims=True) if by_row else is_new != 0, new, old)


def _tensors_of(recipe: Recipe, prefix: str) -> list[_Tensor]:
    if isinstance(recipe, Stored):
        return [_Tensor(prefix + recipe.name, recipe.shape)]
    if isinstance(recipe, StoredExperts):
        return [_Tensor(prefix + recipe.pattern.replace("*", str(i)), recipe.shape) for i in range(recipe.count)]
    assert isinstance(recipe, Computed)
    return [tensor for part in recipe.inputs for tensor in _tensors_of(part, prefix)]

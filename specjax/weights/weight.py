"""A weight: its values, perhaps packed, where they lie on the mesh, and which tensors of a checkpoint fill them.

What fills a weight is its recipe. A recipe is static data, so layers that are built alike are traced once.
"""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Protocol

import jax
import numpy as np
from flax import nnx
from jax.sharding import PartitionSpec
from jaxtyping import Array

from kernels_pallas.quantised import Quantised, dequantise
from specjax.weights.files import Shape
from specjax.weights.quantised import Scheme
from specjax.weights.sharding import Split
from specjax.weights.source import Weights

Values = Array | Quantised


class Recipe(Protocol):
    @property
    def split(self) -> Split | None:
        """How the result lies on the mesh. None is whole on every device."""

    def read(self, source: Weights) -> Values: ...


@dataclass(frozen=True)
class Stored:
    """One tensor, as the checkpoint holds it."""

    name: str
    shape: Shape
    split: Split | None = None
    float32: bool = False  # whatever the model's dtype
    scheme: Scheme | None = None  # of a matrix that is kept packed

    def read(self, source: Weights) -> Values:
        name = source.prefix + self.name
        if self.scheme:
            return source.take_packed(name, self.split, self.scheme, self.shape)
        if self.float32:
            return source.take_exact(name, *self.shape)
        return source.take_split(name, self.split, *self.shape)


@dataclass(frozen=True, kw_only=True)
class StoredExperts:
    """A tensor of each expert, stacked. Their names have the expert's number in place of `*`."""

    pattern: str
    shape: Shape  # of one
    count: int
    inner_axis: int  # which the devices of a group split
    split: Split
    scheme: Scheme | None = None

    def read(self, source: Weights) -> Values:
        pattern = source.prefix + self.pattern
        if self.scheme:
            return source.take_packed_stack(pattern, self.scheme, self.shape, self.inner_axis, self.count)
        return source.take_stack(pattern, self.shape, self.inner_axis, self.count)


@dataclass(frozen=True)
class Computed:
    """`function(*options, *arrays)` for the arrays of other recipes. The function must be a module's own.

    Of packed matrices it gets the codes, and then the scales and so on. So it may only move whole rows of those.
    """

    function: Callable[..., Array]
    inputs: tuple[Recipe, ...]
    options: tuple[Hashable, ...] = ()
    split: Split | None = None

    def read(self, source: Weights) -> Values:
        inputs = (recipe.read(source) for recipe in self.inputs)
        return jax.tree.map(functools.partial(self.function, *self.options), *inputs)


@nnx.register_data_type
@jax.tree_util.register_dataclass
@dataclass(eq=False, repr=False)
class Weight:
    """`weight[...]` is the array that it stands for. Packed values stand for `[*stack, outputs, inputs]`."""

    values: Values
    split: Split | None = field(default=None, metadata={"static": True})
    shards: int = field(default=1, metadata={"static": True})
    # None if it is derived from other weights. The module that derives it then also refreshes it.
    recipe: Recipe | None = field(default=None, metadata={"static": True})
    scheme: Scheme | None = field(default=None, metadata={"static": True})  # of packed values
    widens_to: np.dtype | None = field(default=None, metadata={"static": True})  # the dtype that those stand for

    @classmethod
    def load(cls, source: Weights, recipe: Recipe, scheme: Scheme | None = None) -> "Weight":
        """`scheme` is that of the matrices in the recipe."""
        return cls(
            recipe.read(source),
            split=recipe.split,
            shards=source.shards,
            recipe=recipe,
            scheme=scheme,
            widens_to=source.dtype if scheme else None,
        )

    @property
    def shape(self) -> Shape:
        if isinstance(self.values, Quantised):
            return (*self.values.codes.shape[:-1], self.values.inputs)
        return self.values.shape

    @property
    def dtype(self) -> np.dtype:
        """Of the array that it stands for."""
        return np.dtype(self.widens_to) if isinstance(self.values, Quantised) else self.values.dtype

    @property
    def spec(self) -> PartitionSpec:
        """Where its arrays lie, on the mesh in context."""
        return self.split.spec(self.shards) if self.split else PartitionSpec()

    def __getitem__(self, index: Any) -> Array:
        array = dequantise(self.values, self.dtype) if isinstance(self.values, Quantised) else self.values
        return array if index is Ellipsis else array[index]

    def __repr__(self) -> str:
        return f"Weight(scheme={self.scheme}, split={self.split}, shards={self.shards})"

    def fill(self, values: Values) -> None:
        """Replaces the values in place, so every module that shares this weight has the new ones."""
        self.check_fits(values)
        self.values = values

    def check_fits(self, values: Values) -> None:
        new, old = (jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", x) for x in (values, self.values))
        if jax.tree.flatten(new) != jax.tree.flatten(old):
            raise ValueError(f"{new} cannot fill a weight of {old}")


def weight_specs(modules: Any) -> list[PartitionSpec]:
    """Where each leaf of some modules lies. An array that is no `Weight` is whole on every device."""
    specs = []
    for part in jax.tree.leaves(modules, is_leaf=lambda part: isinstance(part, Weight)):
        spec = part.spec if isinstance(part, Weight) else PartitionSpec()
        specs += [spec] * len(jax.tree.leaves(part))
    return specs


def weights_in(modules: Any) -> list[Weight]:
    parts = jax.tree.leaves(modules, is_leaf=lambda part: isinstance(part, Weight))
    return [part for part in parts if isinstance(part, Weight)]


def specs_of(module: nnx.Module) -> Any:
    """The module with where each array lies in place of that array, as `on_shards` takes it."""
    return jax.tree.unflatten(jax.tree.structure(module), weight_specs(module))

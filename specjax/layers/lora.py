"""Gives a model's products the factors of LoRA adapters, and tells them each token's adapter for a pass."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from specjax.layers.batch import ForwardBatch
from specjax.layers.linear import Adapters, Linear
from specjax.weights.peft import Factors
from specjax.weights.sharding import Split, constrain, whole
from specjax.weights.source import Weights
from specjax.weights.weight import Computed, Recipe, Stored, Weight

Modules = TypeVar("Modules")


def projections_in(layer: Any) -> Iterator[tuple[Linear, list[Stored]]]:
    """Each product of a layer, with the matrices that it joins."""
    for part in jax.tree.leaves(layer, is_leaf=lambda part: isinstance(part, Linear)):
        if isinstance(part, Linear) and isinstance(part.weight.recipe, Computed):
            yield part, [_stored(recipe) for recipe in part.weight.recipe.inputs]


def _stored(recipe: Recipe) -> Stored:
    return recipe if isinstance(recipe, Stored) else _stored(recipe.inputs[0])  # type: ignore[attr-defined]


def attach(layer: Any, prefix: str, adapters: Sequence[Mapping[str, Factors]]) -> None:
    """Each adapter has its factors under the full names of the matrices that they change."""
    for linear, matrices in projections_in(layer):
        found = [[adapter.get(prefix + matrix.name) for matrix in matrices] for adapter in adapters]
        if any(factors for own in found for factors in own):
            linear.adapters = _stacked(linear, matrices, found)


def _stacked(linear: Linear, matrices: list[Stored], found: list[list[Factors | None]]) -> Adapters:
    """Zeros fill up the smaller ranks, and the place of an adapter that leaves a matrix alone."""
    dtype = linear.weight.dtype
    rank = max(len(factors.down) for own in found for factors in own if factors)
    downs = np.zeros((len(found), len(matrices), rank, matrices[0].shape[1]), dtype)
    ups = [np.zeros((matrix.shape[0], len(found), rank), dtype) for matrix in matrices]
    for adapter, own in enumerate(found):
        for part, factors in enumerate(own):
            if factors:
                downs[adapter, part, : len(factors.down)] = factors.down
                ups[part][:, adapter, : len(factors.down)] = factors.up

    layout = linear.layout
    shards = layout.shards
    down_split = dataclasses.replace(layout.split, axis=3) if layout.split and layout.input_axis else None
    up_split = dataclasses.replace(layout.split, axis=2) if layout.split and layout.output_axis else None
    assert isinstance(linear.weight.recipe, Computed)
    parts = [recipe.read(_Up(up, shards)) for recipe, up in zip(linear.weight.recipe.inputs, ups, strict=True)]
    return Adapters(
        down=Weight(_placed(downs, down_split, shards), split=down_split, shards=shards),
        up=Weight(_joined(parts, up_split, shards), split=up_split, shards=shards),
        widths=tuple(len(part) // (shards if up_split else 1) for part in jax.tree.leaves(parts)),
    )


@functools.partial(jax.jit, static_argnums=(1, 2))
def _placed(array: Array, split: Split | None, shards: int) -> Array:
    return split.apply(array, shards) if split else whole(array)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _joined(parts: list[Float[Array, "_ S rank"]], split: Split | None, shards: int) -> Float[Array, "S rank columns"]:
    """As the weight's are joined: each device has its own columns of each projection in turn."""
    by_shard = [part.reshape(shards if split else 1, -1, *part.shape[1:]) for part in parts]
    up = jnp.concatenate(by_shard, 1).reshape(-1, *parts[0].shape[1:]).transpose(1, 2, 0)
    return constrain(up, split.spec(shards)) if split else whole(up)


class _Up(Weights):
    """Stands in for a matrix, so that its recipe pads, repeats and reorders the rows of `up` as it did its own."""

    def __init__(self, up: np.ndarray, shards: int) -> None:
        super().__init__("an adapter", {}, up.dtype)
        self.up = up
        self.shards = shards

    def take_split(self, name: str, split: Split | None, *shape: int) -> Array:
        return _placed(self.up, split if split and split.axis == 0 else None, self.shards)

    def take_packed(self, name: str, split: Split | None, scheme: Any, shape: Any) -> Any:
        return self.take_split(name, split)


def for_batch(modules: Modules, batch: ForwardBatch) -> Modules:
    """If the batch has adapters, a copy whose products add to each row that of its own."""
    if batch.adapters is None:
        return modules
    ids = batch.adapter_ids

    def told(part: Any) -> Any:
        return dataclasses.replace(part, ids=ids) if isinstance(part, Adapters) else part

    return jax.tree.map(told, modules, is_leaf=lambda part: isinstance(part, Adapters))

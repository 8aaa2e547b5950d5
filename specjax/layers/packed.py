"""What start-up and the tools need to know of a quantised model."""

import dataclasses
from typing import Any, TypeVar

import jax

from kernels_pallas.quantised import Quantised
from specjax.layers.attention import CachedAttention
from specjax.weights.weight import Weight, weights_in

Modules = TypeVar("Modules")


def weight_format(modules: Any) -> str | None:
    """Such as "int4", or "fp8+nvfp4" for a mixture. None if no weight is packed."""
    return "+".join(sorted({str(weight.scheme) for weight in weights_in(modules) if weight.scheme})) or None


def without_fp8_rounding(modules: Modules) -> Modules:
    """With the same weights, but no activations or keys rounded to FP8. It is `modules` itself if none are."""

    def unrounded(part: Any) -> Any:
        return dataclasses.replace(part, fp8_activations=False) if isinstance(part, Quantised) else part

    copy = jax.tree.map(unrounded, modules, is_leaf=lambda part: isinstance(part, Quantised))
    for part in jax.tree.leaves(copy, is_leaf=lambda part: isinstance(part, CachedAttention)):
        if isinstance(part, CachedAttention):
            part.fp8_cache = False
    is_unchanged = len({jax.tree.structure(copy), jax.tree.structure(modules)}) == 1
    return modules if is_unchanged else copy


def shard_of(weight: Weight) -> Any:
    """The shapes that one device has."""

    def own(leaf: jax.Array) -> jax.ShapeDtypeStruct:
        shape = list(leaf.shape)
        if weight.split:
            shape[weight.split.axis] //= weight.shards * weight.split.ranks
        return jax.ShapeDtypeStruct(tuple(shape), leaf.dtype)

    return jax.tree.map(own, weight.values)

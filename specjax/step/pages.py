"""Copies all that the target and the drafter keep under one page number to another."""

import dataclasses

import jax
from jax import lax
from jaxtyping import Array, Int

from specjax.layers.cache import CacheConfig
from specjax.step.state import Pair, State, init_state

PageAxes = tuple[int | None, ...]  # for each array of a `State`; None where it has none


def page_axes(pair: Pair, pool: CacheConfig) -> PageAxes | None:
    """The axis that one more page makes one longer. None if some array grows in another way, as a user's own may."""

    def shapes(pages: int) -> list[tuple[int, ...]]:
        state = jax.eval_shape(lambda weights: init_state(weights, dataclasses.replace(pool, pages=pages)), pair)
        return [leaf.shape for leaf in jax.tree.leaves(state)]

    axes = []
    for before, after in zip(shapes(pool.pages), shapes(pool.pages + 1), strict=True):
        grown = [axis for axis in range(len(before)) if before[axis] != after[axis]]
        if len(grown) > 1 or any(before[axis] != pool.pages for axis in grown):
            return None
        axes.append(grown[0] if grown else None)
    return tuple(axes)


def copy_page(state: State, axes: PageAxes, *, source: Int[Array, ""], destination: Int[Array, ""]) -> State:
    def copied(array: Array, axis: int | None) -> Array:
        if axis is None:
            return array
        # If XLA fused the read with the write, it would have to copy the whole array first.
        page = lax.optimization_barrier(lax.dynamic_slice_in_dim(array, source, 1, axis))
        return lax.dynamic_update_slice_in_dim(array, page, destination, axis)

    arrays, structure = jax.tree.flatten(state)
    return jax.tree.unflatten(structure, [copied(array, axis) for array, axis in zip(arrays, axes, strict=True)])

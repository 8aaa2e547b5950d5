"""Fills a built module's weights again, in place, from another source. No shape changes, so nothing compiles."""

from collections.abc import Iterator, Mapping
from typing import Any, Generic, TypeVar

import jax
from flax import nnx

from specjax.weights.source import Weights
from specjax.weights.weight import Recipe, Weight, weights_in

Module = TypeVar("Module", bound=nnx.Module)
Source = TypeVar("Source", bound=Weights)


class Prefixed(nnx.Module, Generic[Module]):
    """A list of modules, each of which was built from `source.under(prefix)`.

    The prefixes are kept here and not in the modules, which are then alike and share one trace.
    """

    def __init__(self, modules: Mapping[str, Module]):
        self.prefixes = tuple(modules)
        self.modules = nnx.List(modules.values())

    def __len__(self) -> int:
        return len(self.prefixes)

    def __iter__(self) -> Iterator[Module]:
        return iter(self.modules)

    def __getitem__(self, index: int) -> Module:
        return self.modules[index]


class Deriving(nnx.Module):
    """A module with weights that are computed from other weights, and not read from a checkpoint."""

    def refresh(self) -> None:
        """Computes them again."""
        raise NotImplementedError


def refill(module: nnx.Module, source: Weights, *, lender: nnx.Module | None = None) -> None:
    """Reads each weight's recipe from `source`, one weight at a time, and then refreshes what is derived from them.

    The source must be prepared as the first one was. Weights that the module borrows from `lender` are left alone.
    """
    for weight, recipe, scoped in stored_weights(module, source, lender=lender):
        weight.fill(recipe.read(scoped))
    refresh(module)


def stored_weights(
    module: nnx.Module, source: Source, *, lender: nnx.Module | None = None
) -> Iterator[tuple[Weight, Recipe, Source]]:
    """Once each, the weights that are neither derived nor borrowed, with the source as their recipes must see it."""
    done = {id(weight) for weight in weights_in(lender)}
    for weight, scoped in _weights(module, source):
        if weight.recipe is not None and id(weight) not in done:
            done.add(id(weight))
            yield weight, weight.recipe, scoped


def refresh(module: nnx.Module) -> None:
    """Brings derived weights up to date, the innermost first. A drafter needs this once its target is refilled."""
    for child in _children(module):
        if isinstance(child, nnx.Module):
            refresh(child)
    if isinstance(module, Deriving):
        module.refresh()


def _weights(node: Any, source: Source) -> Iterator[tuple[Weight, Source]]:
    if isinstance(node, Weight):
        yield node, source
    elif isinstance(node, Prefixed):
        for prefix, module in zip(node.prefixes, node, strict=True):
            yield from _weights(module, source.under(prefix))
    elif isinstance(node, nnx.Module):
        for child in _children(node):
            yield from _weights(child, source)


def _children(module: nnx.Module) -> list[Any]:
    return jax.tree.leaves(module, is_leaf=lambda part: part is not module and isinstance(part, nnx.Module | Weight))

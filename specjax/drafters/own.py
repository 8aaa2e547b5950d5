"""Finds, builds and checks a drafter that is defined outside the package."""

import functools
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int

from specjax.drafters.base import Drafter
from specjax.drafters.exports import OWN_KEY, check_version
from specjax.drafters.tree import Shape, Tree
from specjax.errors import ConfigError
from specjax.models.decoder import FINAL, Decoder
from specjax.weights.checkpoint import short_name
from specjax.weights.source import Weights

# A drafter, or a class or function that makes one: from the loaded target, if it needs an argument.
OwnDrafter = Drafter | Callable[[Decoder], Drafter] | Callable[[], Drafter]


def import_drafter(name: str, setting: str = "speculative_drafter") -> OwnDrafter:
    """What `module:name` stands for. This runs the module, so the name must come from the operator."""
    if ":" not in name or "/" in name or ".py:" in name:
        raise ConfigError(f"{setting} must be module:name, as in my_drafter:Repeat, got {name!r}")
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, SyntaxError, ValueError) as error:
        raise ConfigError(f"{setting} {name} cannot be imported: {error}") from error


def build_drafter(own: OwnDrafter, target: Decoder) -> Drafter:
    drafter: object = own
    if not isinstance(own, Drafter) and callable(own):
        make: Callable[..., object] = own
        drafter = make(target) if _wants_target(own) else make()
    if not isinstance(drafter, Drafter):
        raise ConfigError(f"a drafter must be a specjax.Drafter, or make one, but its type is {type(drafter).__name__}")
    layers = target.config.layers
    kind = type(drafter)
    if not all(tap == FINAL or 0 <= tap <= layers for tap in drafter.taps):
        raise ConfigError(f"{kind.__name__} taps {list(drafter.taps)}, but the target has -1 to {layers}")
    if _is_foreign(drafter):
        if kind.shapes is Drafter.shapes:
            raise ConfigError(f"{kind.__name__} must define shapes(), or it would never be asked to draft")
        if drafter.name == Drafter.name:
            drafter.name = kind.__name__.upper()
    return drafter


def parameters(drafter: Drafter) -> dict[str, nnx.Param]:
    """What training changes, under the names that an export gives them, such as `blocks.0.kernel`."""
    flat = nnx.to_flat_state(nnx.variables(drafter, nnx.Param))
    return {".".join(map(str, path)): parameter for path, parameter in flat}


def check_export(config: Mapping[str, Any], source: str) -> None:
    """Fails unless this is the config of a drafter from outside the package."""
    check_version(config, source)
    if OWN_KEY not in config:
        raise ConfigError(f"{source} was not trained as a drafter of your own, so it cannot fill one")


def fill_parameters(drafter: Drafter, weights: Weights) -> None:
    """Each keeps its dtype."""
    named = parameters(drafter)
    for name in named:
        if short_name(name) not in weights:  # which would guess the name's prefix from its other tensors
            raise ConfigError(f"{weights.source}: tensor {name} is missing")
    values = {name: weights.take_exact(short_name(name), *parameter.shape) for name, parameter in named.items()}
    weights.finish()
    for name, parameter in named.items():
        parameter.set_value(values[name].astype(parameter.dtype))


def vetted(drafter: Drafter, tree: Tree, *, root: Int[Array, "B"], shape: Shape, vocab: int) -> Tree:
    """A proposal that cannot change the output, whatever mistake made it. The package's own need no mending."""
    if not _is_foreign(drafter):
        return tree
    grid = (len(root), shape.nodes)
    if not isinstance(tree, Tree) or [jnp.shape(x) for x in tree[:4]] != [grid, grid, grid, grid[:1]]:
        raise ConfigError(
            f"{type(drafter).__name__}.propose must return a Tree and its state. For a {shape}, "
            f"its tokens, parents and scores must be {list(grid)}, which counts the root, and its size [{grid[0]}]"
        )
    tokens, parents, size = (jnp.asarray(x, jnp.int32) for x in (tree.tokens, tree.parents, tree.size))
    earlier = jnp.maximum(jnp.arange(shape.nodes) - 1, 0)
    tokens = tokens.clip(0, vocab - 1).at[:, 0].set(root)
    tree = tree._replace(tokens=tokens, parents=parents.clip(0, earlier))
    is_too_deep = tree.ancestors().sum(-1) > shape.steps + 1  # pages are reserved only for the shape's depth
    within_depth = jnp.where(is_too_deep, jnp.arange(shape.nodes), shape.nodes).min(1)
    return tree._replace(size=size.clip(1, within_depth))


def _is_foreign(drafter: Drafter) -> bool:
    return not type(drafter).__module__.startswith("specjax.")


def _wants_target(make: Callable[..., object]) -> bool:
    # A module class hides its signature behind its metaclass's.
    function = functools.partial(make.__init__, None) if isinstance(make, type) else make  # type: ignore[misc]
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    return False

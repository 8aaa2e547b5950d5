"""Turns one rank's steps into programs for a whole mesh. The ranks' states lie side by side on the leading axis."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from kernels_pallas.mesh import DP
from specjax.engine.runner.traces import sketch
from specjax.layers.cache import Cache, CacheConfig
from specjax.step.held import HeldPending
from specjax.step.state import Pair, State, init_state
from specjax.weights.sharding import per_rank
from specjax.weights.weight import weight_specs

_SHARED = PartitionSpec()
_OWN = PartitionSpec(DP)


def abstract_state(pair: Pair, pool: CacheConfig) -> State:
    return sketch(jax.eval_shape(lambda weights: init_state(weights, pool), pair))


def state_specs(state: State) -> list[PartitionSpec]:
    """For each leaf. Within a rank, the caches and pending tokens are split, and all else is on every device."""
    split = (Cache, HeldPending)
    parts = jax.tree.leaves(state, is_leaf=lambda part: isinstance(part, split))
    return jax.tree.leaves([part.specs() if isinstance(part, split) else _SHARED for part in parts])


def state_shardings(state: State, mesh: Mesh) -> list[NamedSharding]:
    return [NamedSharding(mesh, PartitionSpec(DP, *spec[1:])) for spec in state_specs(state)]


def _among_ranks(pair: Pair) -> list[PartitionSpec]:
    """Every rank has every weight, unless the experts are shared out among them."""
    return [_OWN if spec and DP in jax.tree.leaves(spec[0]) else _SHARED for spec in weight_specs(pair)]


def on_mesh(weights: list[Array], mesh: Mesh) -> list[Array]:
    """Replicates those weights that were made apart from the mesh, as a drafter of the user's own may be."""
    everywhere = NamedSharding(mesh, _SHARED)
    return [
        x if getattr(getattr(x, "sharding", 0), "mesh", 0) == mesh else jax.device_put(x, everywhere) for x in weights
    ]


def initial_state(pair: Pair, pool: CacheConfig, mesh: Mesh) -> Any:
    """A jitted function from the weights to the leaves of every rank's empty state."""
    structure = jax.tree.structure(pair)

    def init(weights: list[Array]) -> list[Array]:
        state = init_state(jax.tree.unflatten(structure, weights), pool)
        return [jnp.atleast_1d(leaf) for leaf in jax.tree.leaves(state)]

    shardings = state_shardings(abstract_state(pair, pool), mesh)
    return jax.jit(per_rank(init, (_among_ranks(pair),), _OWN), out_shardings=shardings)


def program(step: Callable[..., Any], sketches: tuple[Pair, State], mesh: Mesh) -> Any:
    """`step`, jitted. Every host gives it all ranks' rows, and gets all ranks' results."""
    pair, state = sketches
    specs = (_among_ranks(pair), _OWN, _OWN)

    def one_rank(weights: list[Array], leaves: list[Array], inputs: tuple[Array, ...]) -> tuple[list[Array], Any]:
        leaves = [leaf.reshape(own.shape) for leaf, own in zip(leaves, jax.tree.leaves(state), strict=True)]
        leaves, results = step(weights, leaves, *inputs)
        return [jnp.atleast_1d(leaf) for leaf in leaves], results

    def run(weights: list[Array], leaves: list[Array], *inputs: Array) -> tuple[list[Array], Any]:
        inputs = jax.lax.with_sharding_constraint(inputs, _SHARED)
        return per_rank(one_rank, specs, _OWN)(weights, leaves, inputs)

    return jax.jit(run, donate_argnums=1, out_shardings=(state_shardings(state, mesh), NamedSharding(mesh, _SHARED)))

"""How training lies on the serving mesh: rows over the data-parallel ranks, master weights over each rank's devices."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from kernels_pallas import mesh
from specjax.weights.sharding import per_rank, put


def by_rows(function: Callable[..., Any], summed: bool = False) -> Callable[..., Any]:
    """Runs `function(weights, *rows)` on each rank's share of the rows.

    Its results are rows too. With `summed`, they are added up over the ranks instead.
    """
    if mesh.size(mesh.DP) == 1:
        return function

    def local(weights: Any, rows: tuple) -> Any:
        result = function(weights, *rows)
        return jax.lax.psum(result, mesh.DP) if summed else result

    whole = PartitionSpec()
    split = PartitionSpec(mesh.DP)
    result_spec = whole if summed else split
    return lambda weights, *rows: per_rank(local, (whole, split), result_spec)(weights, rows)


def _where(x: Any) -> PartitionSpec:
    """Matrices are split by rows over the tensor axis, and stacks by matrices, if they divide. All else is whole."""
    shards = mesh.size(mesh.TP)
    if shards > 1 and x.ndim >= 2 and len(x) % shards == 0:
        return PartitionSpec(mesh.TP)
    return PartitionSpec()


def from_host(x: np.ndarray) -> jax.Array:
    return put(x.shape, _where(x), lambda index: x[index])


def in_place(tree: Any) -> Any:
    """Keeps a program's weights, gradients and moments where `from_host` puts them."""
    if jax.sharding.get_abstract_mesh().empty:
        return tree
    return jax.tree.map(lambda x: jax.lax.with_sharding_constraint(x, _where(x)), tree)

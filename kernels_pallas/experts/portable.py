"""The grouped products for any GPU from Ampere on. `kernels_pallas.portable_product` has the kernel."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import tree
from jaxtyping import Array, Float, Int

from kernels_pallas import portable_product
from kernels_pallas.experts.tiles import tiles_for_load, whole_tiles
from kernels_pallas.gpu_lanes import SPAN, TILE_ROWS
from kernels_pallas.gpu_mma import WARP_ROWS
from kernels_pallas.portable_product import Routing, product
from kernels_pallas.quantised import Matrix, sides


def unsupported(up: Matrix, down: Matrix, dtype: np.dtype) -> str | None:
    reason = portable_product.unsupported(down, dtype) or portable_product.unsupported(up, dtype)
    if reason and sides(down)[0] % SPAN:
        reason += "; a larger ep_size may leave a device's part of each wide enough"
    return reason


def through_experts(
    x: Float[Array, "T hidden"],
    choices: Int[Array, "T K"],
    weights: Sequence[Matrix],
    biases: Sequence[Float[Array, "E outputs"]] | None,
    activate: Callable[..., Array],
) -> Float[Array, "T K hidden"]:
    count = len(tree.leaves(weights)[0])
    if len(x) <= WARP_ROWS:
        routing = Routing(*whole_tiles(choices, count))
    else:
        tiles, owners = tiles_for_load(choices, count, fewest_rows=WARP_ROWS, most_rows=TILE_ROWS)
        routing = Routing(owners, places=tiles.choices)
    experts = choices.reshape(-1)

    def layer(index: int, rows: Array, name: str) -> Array:
        y = product(rows, weights[index], name=name, routing=routing, experts=experts)
        return y if biases is None else y + biases[index].take(experts, 0, mode="clip")

    first = layer(0, x, "portable_experts_up")
    width, _ = sides(weights[1])
    inner = activate(*jnp.split(first, first.shape[1] // width, axis=1))
    out = layer(1, inner.astype(x.dtype), "portable_experts_down").astype(x.dtype)
    is_local = (choices >= 0) & (choices < count)
    return jnp.where(is_local[..., None], out.reshape(*choices.shape, -1), 0)

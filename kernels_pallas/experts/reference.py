"""The grouped products in plain XLA. It defines the result, and runs on any device."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from kernels_pallas.experts.tiles import most_tiles, sort_into_tiles
from kernels_pallas.quantised import Matrix, Quantised, widened_for
from kernels_pallas.rounding import cdiv

_AT_ONCE = 32  # tiles, each of which takes a copy of its expert


def through_experts(
    x: Float[Array, "T hidden"],
    choices: Int[Array, "T K"],
    weights: Sequence[Matrix],
    biases: Sequence[Float[Array, "E outputs"]] | None,
    activate: Callable[..., Array],
    every_tile: bool = False,
) -> Float[Array, "T K hidden"]:
    tokens, per_token = choices.shape
    experts = len(jax.tree.leaves(weights)[0])
    down = weights[1]
    inner = down.inputs if isinstance(down, Quantised) else down.shape[1]
    above_mean_load = 1 << (choices.size // experts).bit_length()  # the next power of two
    tile = min(tokens, max(32, above_mean_load))
    count = most_tiles(choices, experts, tile)
    step = min(count, _AT_ONCE)
    count += -count % step
    tiles = sort_into_tiles(choices, experts=experts, count=count, rows=tile)
    precision = "highest" if x.dtype == jnp.float32 else None
    options: dict = {"precision": precision, "preferred_element_type": x.dtype}

    def mlp(rows: Array, owners: Array) -> Array:
        def layer(index: int, rows: Array) -> Array:
            chosen = jax.tree.map(lambda leaf: leaf.take(owners, 0, mode="clip"), weights[index])
            y = jnp.matmul(rows, widened_for(rows, chosen), **options)
            if biases is not None:
                y += biases[index].take(owners, 0, mode="clip")[:, None]
            return y

        first = layer(0, rows).astype(jnp.float32)
        return layer(1, activate(*jnp.split(first, first.shape[-1] // inner, -1)).astype(x.dtype))

    def some_tiles(index: int | Array, rows: Array) -> Array:
        return rows.at[index].set(mlp(rows[index], owners[index]))

    owners = tiles.owners().reshape(-1, step)
    rows = x.take(tiles.choices // per_token, 0, mode="clip").reshape(-1, step, tile, x.shape[1])
    if count == step:
        rows = some_tiles(0, rows)
    elif every_tile:  # a loop of unknown length has no gradient
        rows = lax.map(jax.checkpoint(lambda both: mlp(*both)), (rows, owners))
    else:
        tiles_in_use = tiles.ends[-1]
        rows = lax.fori_loop(0, cdiv(tiles_in_use, step), some_tiles, rows)
    rows = rows.reshape(count * tile, -1)
    return rows.take(tiles.places.reshape(choices.shape), 0, mode="fill", fill_value=0)

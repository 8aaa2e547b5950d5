"""Grouped products: each token through its chosen experts, reading no other expert's weights."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from kernels_pallas.backend import Backend

_AT_ONCE = 32  # tiles, each of which takes a copy of its expert


def through_experts(
    x: Float[Array, "T hidden"],
    choices: Int[Array, "T K"],
    weights: Sequence[Float[Array, "E inputs outputs"]],
    biases: Sequence[Float[Array, "E outputs"]] | None,
    activate: Callable[[Array, Array], Array],
    backend: Backend,
) -> Float[Array, "T K hidden"]:
    """An expert is two products. The first gives a gate and then as many values, which `activate` joins.

    A token's choices are distinct. One outside [0, E) is another device's, and gives zeros.
    """
    (tokens, per_token), experts = choices.shape, len(weights[0])
    ragged = backend in ("tpu", "tpu_interpret")  # elsewhere XLA's ragged product multiplies by every expert
    tile = 1 if ragged else min(tokens, max(32, 1 << (choices.size // experts).bit_length()))
    # Each expert's rows fill whole tiles, of which there can be this many.
    count = choices.size if ragged else min(experts, choices.size) + (choices.size // tile) * (tile < tokens)
    step = count if ragged else min(count, _AT_ONCE)
    count += -count % step

    chosen = choices.reshape(-1, 1) == jnp.arange(experts)
    tiles = -(-chosen.sum(0) // tile)
    ends = jnp.cumsum(tiles)
    places = (chosen * ((ends - tiles) * tile + jnp.cumsum(chosen, 0) - 1)).sum(1)
    places = jnp.where(chosen.any(1), places, count * tile)
    sources = jnp.zeros(count * tile, jnp.int32).at[places].set(jnp.arange(choices.size) // per_token, mode="drop")
    rows = x.take(sources, 0, mode="clip")

    options: dict = {"precision": "highest" if x.dtype == jnp.float32 else None, "preferred_element_type": x.dtype}

    def mlp(rows: Array, owners: Array) -> Array:
        def layer(index: int, rows: Array) -> Array:
            if ragged:
                y = lax.ragged_dot(rows[:, 0], weights[index], tiles, **options)[:, None]
            else:
                y = jnp.matmul(rows, weights[index].take(owners, 0, mode="clip"), **options)
            return y if biases is None else y + biases[index].take(owners, 0, mode="clip")[:, None]

        return layer(1, activate(*jnp.split(layer(0, rows).astype(jnp.float32), 2, -1)).astype(x.dtype))

    def some_tiles(index: int | Array, rows: Array) -> Array:
        return rows.at[index].set(mlp(rows[index], (index * step + jnp.arange(step)[:, None] >= ends).sum(1)))

    rows = rows.reshape(count // step, step, tile, -1)
    rows = some_tiles(0, rows) if count == step else lax.fori_loop(0, -(-ends[-1] // step), some_tiles, rows)
    return rows.reshape(count * tile, -1).take(places, 0, mode="fill", fill_value=0).reshape(tokens, per_token, -1)

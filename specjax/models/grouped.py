"""Grouped products: each token through its chosen experts, reading no other expert's weights."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from kernels_pallas.backend import Backend

_AT_ONCE = 32  # tiles, each of which takes a copy of its expert


def through_experts(
    x: Float[Array, "T hidden"],
    choices: Int[Array, "T K"],
    gate_up: Float[Array, "E hidden 2*inner"],
    down: Float[Array, "E inner hidden"],
    backend: Backend,
) -> Float[Array, "T K hidden"]:
    """A token's choices are distinct. One outside [0, E) is another device's, and gives zeros."""
    (tokens, per_token), experts = choices.shape, len(down)
    ragged = backend in ("tpu", "tpu_interpret")  # elsewhere XLA's ragged product multiplies by every expert
    tile = 1 if ragged else min(tokens, max(32, 1 << (choices.size // experts).bit_length()))
    # Each expert's rows fill whole tiles, of which there can be this many.
    count = choices.size if ragged else min(experts, choices.size) + (choices.size // tile) * (tile < tokens)
    step = min(count, _AT_ONCE)
    count += 0 if ragged else -count % step

    chosen = choices.reshape(-1, 1) == jnp.arange(experts)
    tiles = -(-chosen.sum(0) // tile)
    ends = jnp.cumsum(tiles)
    places = (chosen * ((ends - tiles) * tile + jnp.cumsum(chosen, 0) - 1)).sum(1)
    places = jnp.where(chosen.any(1), places, count * tile)
    sources = jnp.zeros(count * tile, jnp.int32).at[places].set(jnp.arange(choices.size) // per_token, mode="drop")
    rows = x.take(sources, 0, mode="clip")

    options = {"precision": "highest" if x.dtype == jnp.float32 else None, "preferred_element_type": x.dtype}

    def mlp(product: functools.partial, rows: Array, gate_up: Array, down: Array) -> Array:
        gate, up = jnp.split(product(rows, gate_up, **options).astype(jnp.float32), 2, -1)
        return product((jax.nn.silu(gate) * up).astype(x.dtype), down, **options)

    def some_tiles(index: int | Array, rows: Array) -> Array:
        owners = (index * step + jnp.arange(step)[:, None] >= ends).sum(1)
        weights = (weight.take(owners, 0, mode="clip") for weight in (gate_up, down))
        return rows.at[index].set(mlp(functools.partial(jnp.matmul), rows[index], *weights))

    if ragged:
        rows = mlp(functools.partial(lax.ragged_dot, group_sizes=tiles), rows, gate_up, down)
    else:
        rows = rows.reshape(count // step, step, tile, -1)
        rows = some_tiles(0, rows) if count == step else lax.fori_loop(0, -(-ends[-1] // step), some_tiles, rows)
    return rows.reshape(count * tile, -1).take(places, 0, mode="fill", fill_value=0).reshape(tokens, per_token, -1)

"""The delta rule in plain XLA, a token at a time. It defines the result, and is too slow to serve with."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

FROM_ZERO = -1
FROM_ABOVE = -2  # the matrix after the last token of the tile above


class Tokens(NamedTuple):
    """B tiles of Q consecutive tokens. Neighbours among the H heads share one of the G queries and keys."""

    q: Float[Array, "B Q G Dk"]  # no longer than 1
    k: Float[Array, "B Q G Dk"]  # likewise
    v: Float[Array, "B Q H Dv"]
    beta: Float[Array, "B Q H"]  # from 0 to 1
    decay: Float[Array, "B Q H"]  # its logarithm


class Places(NamedTuple):
    sources: Int[Array, "B"]  # the page that a tile starts from, `FROM_ZERO` or `FROM_ABOVE`
    pages: Int[Array, "B W"]  # where it stores a matrix, or -1
    ends: Int[Array, "B W"]  # after which of its tokens


def through_tiles(
    tokens: Tokens, matrices: Float[Array, "pages H Dk Dv"], places: Places
) -> tuple[Float[Array, "B Q H Dv"], Float[Array, "pages H Dk Dv"]]:
    def token(matrix: Array, own: Tokens) -> tuple[Array, Any]:
        q, k = (x.repeat(len(matrix) // len(x), 0)[..., None] for x in (own.q, own.k))
        matrix *= jnp.exp(own.decay)[:, None, None]
        update = own.beta[:, None] * (own.v - (k * matrix).sum(1))
        matrix += k * update[:, None]
        return matrix, ((q * matrix).sum(1), matrix)

    def tile(carried: tuple[Array, Array], row: tuple[Tokens, Places]) -> tuple[tuple[Array, Array], Array]:
        above, matrices = carried
        own, (source, pages, ends) = row
        start = jnp.where(source == FROM_ABOVE, above, jnp.where(source == FROM_ZERO, 0, matrices[source]))
        last, (out, after_each) = lax.scan(token, start, own)
        pages = jnp.where(pages < 0, len(matrices), pages)
        return (last, matrices.at[pages].set(after_each[ends], mode="drop")), out

    (_, matrices), out = lax.scan(tile, (jnp.zeros_like(matrices[0]), matrices), (tokens, places))
    return out, matrices

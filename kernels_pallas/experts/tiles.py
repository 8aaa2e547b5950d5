"""Sorts the tokens' choices by expert, into tiles of rows that each have one expert."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int


class Tiles(NamedTuple):
    """Choice k of token t has the number t * K + k."""

    ends: Int[Array, "E"]  # the tiles of each expert and those before it
    places: Int[Array, "TK"]  # each choice's row, or the row past the last if its expert is not here
    choices: Int[Array, "tiles rows"]  # each row's choice, or -1

    def owners(self) -> Int[Array, "tiles"]:
        """Each tile's expert, or E for one that is not used."""
        return (jnp.arange(len(self.choices))[:, None] >= self.ends).sum(1)


def most_tiles(choices: Int[Array, "T K"], experts: int, rows: int) -> int:
    return min(experts + (choices.size // rows) * (rows < len(choices)), choices.size)


def sort_into_tiles(choices: Int[Array, "T K"], experts: int, count: int, rows: int) -> Tiles:
    chosen = choices.reshape(-1, 1) == jnp.arange(experts)
    tiles = -(-chosen.sum(0) // rows)
    ends = jnp.cumsum(tiles)
    places = (chosen * ((ends - tiles) * rows + jnp.cumsum(chosen, 0) - 1)).sum(1)
    places = jnp.where(chosen.any(1), places, count * rows)
    numbers = jnp.full(count * rows, -1).at[places].set(jnp.arange(choices.size), mode="drop")
    return Tiles(ends, places, numbers.reshape(count, rows))

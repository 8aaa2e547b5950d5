"""What the trainer hands to a drafter's loss."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def at(values: Array, places: Int[Array, "R *picked"]) -> Array:
    """Each row's values [R, T, ...] at its places."""
    return jax.vmap(lambda row, index: row.take(index, 0, mode="clip"))(values, places)


@dataclass(frozen=True)
class Examples:
    """R rows of T tokens, each packed with whole conversations, and in each row A roots that S drafts follow.

    In serving, a drafter knows the tokens up to the root, and the features of those before it.
    """

    tokens: Int[Array, "R T"]
    positions: Int[Array, "R T"]  # in the token's own conversation
    features: Float[Array, "R T features"]  # the drafter's taps
    anchors: Int[Array, "R A"]  # the roots' places in their rows
    drafts: int
    final: Float[Array, "R T hidden"]  # the target's stream after its final norm
    target_head: Callable[[Array], Array]

    def at(self, values: Array, offset: int | Int[Array, "S"] = 0) -> Array:
        """Values [R, T, ...] at this distance from each root. Several distances add an axis after [R, A]."""
        return at(values, jnp.add.outer(self.anchors, jnp.asarray(offset)))

    @property
    def labels(self) -> Int[Array, "R A S"]:
        """The token that each draft should be."""
        return self.at(self.tokens, 1 + jnp.arange(self.drafts))

    def target_logits(self) -> Float[Array, "R A S V"]:
        """Those with which the target predicts each label."""
        return self.target_head(self.at(self.final, jnp.arange(self.drafts)))

"""The penalties on tokens that a request's text already holds. The target's logits take them, and so do a drafter's."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.rounding import cdiv

IN_OUTPUT = 2  # a token's tally is this times its count in the output, plus 1 if it is in the prompt
_BLOCK = 256  # tokens of history counted at a time


class Penalties(NamedTuple):
    prompt_lengths: Int[Array, "B"]
    frequency: Float[Array, "B"]
    presence: Float[Array, "B"]
    repetition: Float[Array, "B"]

    def tally(
        self,
        history: Int[Array, "B context"],
        ends: Int[Array, "B"],
        *,
        width: int,
        column_of: Callable[[Array], Array] = lambda tokens: tokens,
    ) -> Int[Array, "B width"]:
        """Of the tokens before `ends`, for the requests that have a penalty. A negative column is not counted."""
        ends = jnp.where((self.frequency != 0) | (self.presence != 0) | (self.repetition != 1), ends, 0)
        requests = jnp.arange(len(ends))[:, None]

        def count(positions: Array, counts: Array) -> Array:
            tokens = column_of(history.take(positions, 1, mode="clip"))
            tokens = jnp.where((positions < ends[:, None]) & (tokens >= 0), tokens, width)
            in_prompt = positions < self.prompt_lengths[:, None]  # these come first, so no count is overwritten
            counts = counts.at[requests, jnp.where(in_prompt, tokens, width)].set(1, mode="drop")
            return counts.at[requests, jnp.where(in_prompt, width, tokens)].add(IN_OUTPUT, mode="drop")

        def count_block(block: Array, counts: Array) -> Array:
            return count(block * _BLOCK + jnp.arange(_BLOCK), counts)

        # For a GPU the host runs the loop, and so would wait for all that has been launched.
        return jax.lax.platform_dependent(
            jnp.zeros((len(ends), width), jnp.int32),
            cuda=lambda zeros: count(jnp.arange(history.shape[1]), zeros),
            default=lambda zeros: jax.lax.fori_loop(0, cdiv(ends.max(), _BLOCK), count_block, zeros),
        )

    def apply(self, logits: Float[Array, "B *rest"], tally: Int[Array, "B *#rest"]) -> Float[Array, "B *rest"]:
        """`tally` is that of each logit's token."""
        _, frequency, presence, repetition = (jnp.expand_dims(own, range(1, logits.ndim)) for own in self)
        in_output = tally // IN_OUTPUT
        repetition = jnp.where(tally > 0, repetition, 1)
        lowered = frequency * in_output + jnp.where(in_output > 0, presence, 0)
        return jnp.where(logits > 0, logits / repetition, logits * repetition) - lowered


class Tallied(NamedTuple):
    """Penalties, with the tally of each request's text up to its root."""

    penalties: Penalties
    tally: Int[Array, "B V"]

    def apply(self, logits: Float[Array, "B W C"], ids: Int[Array, "*#BW C"] | None) -> Float[Array, "B W C"]:
        """`ids` is the token of each logit, unless logit i is id i."""
        if ids is None:
            tally = self.tally[:, None, : logits.shape[2]]
        else:
            tally = jnp.take_along_axis(self.tally[:, None], jnp.array(ids, ndmin=3), 2, mode="clip")
        return self.penalties.apply(logits, tally)

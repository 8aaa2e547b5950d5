"""The online softmax and the masks that the GPU kernels of attention share. A mask has one bit for each key."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float, Int

from kernels_pallas import gpu_lanes as lanes
from kernels_pallas.gpu_lanes import TILE, TILE_ROWS

WORD = 32  # keys in one word of a mask
_LOWEST = -1e30  # finite, so that a query that has seen nothing yet subtracts no infinities


class Softmax(NamedTuple):
    peak: Float[Array, "64"]  # of the unscaled scores
    total: Float[Array, "64"]
    sums: list[Float[Array, "64 _"]]  # of weighted values, side by side

    @staticmethod
    def empty(widths: Sequence[int]) -> "Softmax":
        zeros = lanes.per_row(0, jnp.float32)
        return Softmax(peak=zeros + _LOWEST, total=zeros, sums=[lanes.widen(zeros, width) for width in widths])

    def weigh(
        self, scores: Float[Array, "64 keys"], log2_scale: float
    ) -> tuple[Float[Array, "64 keys"], Float[Array, "64"], "Softmax"]:
        """The weights of more keys, the factors by which the sums so far must fade, and the softmax with those sums."""
        peak = jnp.maximum(self.peak, scores.max(1))
        fade = jnp.exp2((self.peak - peak) * log2_scale)
        weights = jnp.exp2(scores * log2_scale - lanes.widen(peak * log2_scale, scores.shape[1]))
        return weights, fade, Softmax(peak, total=self.total * fade + weights.sum(1), sums=self.sums)

    def admit(self, scores: Float[Array, "64 keys"], log2_scale: float) -> tuple[Float[Array, "64 keys"], "Softmax"]:
        """The weights of more keys, and the softmax to whose sums their weighted values must be added."""
        weights, fade, softmax = self.weigh(scores, log2_scale)
        return weights, softmax._replace(sums=[part * lanes.widen(fade, part.shape[1]) for part in self.sums])

    def denominator(self, log2_scale: float) -> tuple[Float[Array, "64"], Float[Array, "64"]]:
        """The factors that turn the sums into means, and the base-2 logarithm of the denominator."""
        total = jnp.where(self.total == 0, 1, self.total)
        return 1 / total, self.peak * log2_scale + jnp.log2(total)

    def result(self, log2_scale: float) -> tuple[Float[Array, "64 width"], Float[Array, "64"]]:
        """The mean of the values, and the base-2 logarithm of the denominator."""
        factors, log2_total = self.denominator(log2_scale)
        sums = jnp.concatenate(self.sums, axis=1)
        return sums * lanes.widen(factors, sums.shape[1]), log2_total


def pack_mask(mask: Bool[Array, "B Q M"]) -> Int[Array, "B Q words"]:
    """Padded to a multiple of 64 keys."""
    bits = jnp.pad(mask, [(0, 0), (0, 0), (0, -mask.shape[2] % (2 * WORD))]).reshape(*mask.shape[:2], -1, WORD)
    return (bits.astype(jnp.int32) << jnp.arange(WORD, dtype=jnp.int32)).sum(-1, dtype=jnp.int32)


def span_bits(start: Int[Array, "64"], end: Int[Array, ""]) -> Int[Array, "64"]:
    """A word with the bits from `start` up to `end` set. Either may be negative, or larger than a word."""

    def below(count: Array) -> Array:
        return jnp.where(count >= WORD, -1, (1 << jnp.clip(count, 0, WORD - 1)) - 1)

    return below(end) & ~below(start)


def hide(scores: Float[Array, "64 keys"], words: Sequence[Int[Array, "64"]]) -> Float[Array, "64 keys"]:
    """Sets the scores whose bits are clear to -inf."""
    width = min(scores.shape[1], WORD)
    bit = 1 << plgpu.broadcasted_iota(jnp.int32, (TILE_ROWS, width), 1, layout=TILE)
    parts = []
    for index, word in enumerate(words):
        own = scores[:, index * width : (index + 1) * width]
        parts.append(jnp.where(lanes.widen(word, width) & bit != 0, own, -jnp.inf))
    return jnp.concatenate(parts, axis=1)

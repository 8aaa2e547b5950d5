"""The table of token embeddings, whole or split by vocabulary."""

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from kernels_pallas.mesh import TP, on_shards
from specjax.weights.sharding import VOCAB
from specjax.weights.source import Weights
from specjax.weights.weight import Stored, Weight


class Embedding(nnx.Module):
    def __init__(self, weights: Weights, name: str, *, vocab_size: int, width: int):
        self.weight = Weight.load(weights, Stored(f"{name}.weight", (vocab_size, width), VOCAB))
        self.vocab_size = vocab_size

    def __call__(self, tokens: Int[Array, "*T"]) -> Float[Array, "*T width"]:
        # Ids are clipped, as a target that is padded to a larger vocabulary may hand a drafter one past its table.
        if self.weight.shards == 1:
            return self.weight[...].take(tokens, axis=0, mode="clip")

        def local(table: Array, tokens: Array) -> Array:
            owner, row = jnp.divmod(tokens.clip(0, self.vocab_size - 1), len(table))
            is_mine = owner[..., None] == lax.axis_index(TP)
            return lax.psum(jnp.where(is_mine, table.take(row, 0, mode="clip"), 0), TP)

        return on_shards(local, (self.weight.spec, PartitionSpec()), PartitionSpec())(self.weight[...], tokens)

    def scaled(self, tokens: Int[Array, "*T"], scale: float) -> Float[Array, "*T width"]:
        """The scale is first rounded to the table's dtype, as Gemma's own code does."""
        x = self(tokens)
        return x if scale == 1 else x * jnp.asarray(scale, x.dtype)

"""Domino: DFlash, with each position's logits corrected by a GRU that has read the root and the drafts before it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from specjax.drafters.base import Context
from specjax.drafters.block import BlockDrafter, BlockLayout
from specjax.drafters.tree import Shape, Tree
from specjax.errors import ConfigError
from specjax.layers.linear import Linear, Projection
from specjax.models.config_file import positive
from specjax.models.decoder import Decoder
from specjax.weights.sharding import VOCAB
from specjax.weights.source import Weights


class GRU(nnx.Module):
    """One step of torch's GRU, without biases."""

    def __init__(self, weights: Weights, name: str, *, inputs: int, width: int):
        def gates(tensor: str, columns: int) -> Linear:
            def named(stored: Any) -> Any:  # these tensors' names do not end in `.weight`
                return dataclasses.replace(stored, name=f"{name}.{tensor}")

            return Linear.load_joined(weights, [Projection(name, 3 * width, adapt=named)], inputs=columns)

        self.width = width
        self.of_input = gates("weight_ih_l0", inputs)
        self.of_memory = gates("weight_hh_l0", width)

    def __call__(self, memory: Float[Array, "*T width"], x: Float[Array, "*T inputs"]) -> Float[Array, "*T width"]:
        input_reset, input_keep, input_new = jnp.split(self.of_input(x, dtype=jnp.float32), 3, -1)
        memory_reset, memory_keep, memory_new = jnp.split(self.of_memory(memory, dtype=jnp.float32), 3, -1)
        keep = jax.nn.sigmoid(input_keep + memory_keep)
        new = jnp.tanh(input_new + jax.nn.sigmoid(input_reset + memory_reset) * memory_new)
        return (keep * memory + (1 - keep) * new).astype(memory.dtype)


class Domino(BlockDrafter):
    def __init__(self, weights: Weights, layout: BlockLayout, target: Decoder, options: Mapping[str, Any]):
        super().__init__(weights, layout, target)
        self.name = "DOMINO"
        source = weights.source
        if options.get("projector_type") not in (None, "domino"):
            raise ConfigError(f"{source}: a Domino draft cannot have projector_type {options['projector_type']!r}")
        self.uncorrected = options.get("pure_draft_prefix_len", 0)  # the first drafts, which get no term
        if type(self.uncorrected) is not int or self.uncorrected < 0:
            raise ConfigError(f"{source}: pure_draft_prefix_len must be a count of drafts, got {self.uncorrected!r}")
        hidden = layout.config.hidden_size
        width = positive(options, "gru_hidden_dim")
        rank = positive(options, "emb_dim")
        under = "logit_head." if "logit_head.embed_proj.0.weight" in weights else ""  # in SpecForge's early ones
        self.gru = GRU(weights, f"{under}prefix_gru", inputs=hidden, width=width)
        self.narrow = Linear.load(weights, f"{under}embed_proj.0", inputs=hidden + width, outputs=rank)
        self.out = Linear.load(weights, f"{under}embed_proj.2", inputs=rank, outputs=layout.draft_vocab, split=VOCAB)

    def correct(self, memory: Array, tokens: Array, row: Array, depth: int | Array) -> tuple[Array, Array]:
        """A `block.Correction`."""
        memory = self.gru(memory, self.embedded(tokens))
        code = jax.nn.silu(self.narrow(jnp.concatenate([row, memory], -1)))
        return memory, self.out(jnp.where(depth < self.uncorrected, 0, code), dtype=jnp.float32)

    def _tree(self, context: Context, shape: Shape, hidden: Float[Array, "B S hidden"]) -> Tree:
        return self._in_order(context, shape, hidden, correct=self.correct, memory_width=self.gru.width)

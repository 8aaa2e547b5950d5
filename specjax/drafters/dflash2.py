"""DFlash2: DFlash, with a short convolution around each attention and MLP, and a selector that picks the path.

Each position keeps the head's best few tokens. The selector scores each of them after each of those one position
earlier, all at once, so a chain or a tree then takes only look-ups.
"""

from collections.abc import Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from kernels_pallas.accept import top_k
from kernels_pallas.backend import GPU_BACKENDS
from specjax.drafters.base import Candidates, Context
from specjax.drafters.block import BlockDrafter, BlockLayout
from specjax.drafters.grow import Frontier, exact_width, grow
from specjax.drafters.tree import Shape, Tree
from specjax.errors import ConfigError
from specjax.layers.batch import ForwardBatch
from specjax.layers.cache import Cache, LayerState
from specjax.layers.decoder_layer import DecoderLayer
from specjax.layers.embedding import Embedding
from specjax.layers.linear import Linear
from specjax.layers.mlp import MLP
from specjax.layers.norm import normed
from specjax.models.config_file import positive
from specjax.models.decoder import Decoder
from specjax.weights.sharding import VOCAB, whole
from specjax.weights.source import Weights
from specjax.weights.weight import Stored, Weight


class Convolution(nnx.Module):
    """Two causal filters along the block: one for a branch's input, and one for its output."""

    def __init__(self, weights: Weights, name: str, *, hidden: int, lags: int, group: int):
        self.group = group  # channels that share a correction
        self.base = Weight.load(weights, Stored(f"{name}.base_kernel", (2, lags, hidden)))
        outputs = 2 * lags * hidden // group
        self.corrections = Linear.load(weights, f"{name}.kernel_projection", inputs=hidden, outputs=outputs)

    def filters(self, x: Float[Array, "T hidden"]) -> Float[Array, "2 T lags hidden"]:
        """Both filters of each slot, given the branch's normed input."""
        base = self.base[...].astype(jnp.float32)
        corrections = self.corrections(x).reshape(len(x), *base.shape[:2], -1)
        return (base + corrections.repeat(self.group, -1)).swapaxes(0, 1)


def convolve(
    x: Float[Array, "T hidden"], weights: Float[Array, "T lags hidden"], slots: int
) -> Float[Array, "T hidden"]:
    """Along each request's block of `slots` rows. What lies before a block's first slot counts as zero."""
    lags = weights.shape[1]
    blocks = jnp.pad(x.reshape(-1, slots, x.shape[-1]), [(0, 0), (lags - 1, 0), (0, 0)])
    earlier = [blocks[:, lags - 1 - lag :][:, :slots].reshape(x.shape) for lag in range(lags)]
    return (weights * jnp.stack(earlier, 1)).sum(1).astype(x.dtype)


class LayerConvolutions(nnx.Module):
    def __init__(self, weights: Weights, name: str, *, hidden: int, lags: int, group: int):
        self.attention = Convolution(weights, f"{name}.attention_conv", hidden=hidden, lags=lags, group=group)
        self.mlp = Convolution(weights, f"{name}.mlp_conv", hidden=hidden, lags=lags, group=group)

    @jax.jit  # as a decoder layer's own call, so that all layers are traced once
    def around(
        self, layer: DecoderLayer, x: Float[Array, "T hidden"], batch: ForwardBatch, state: LayerState, place: Array
    ) -> Float[Array, "T hidden"]:
        """Runs the layer over whole blocks. `place` is its number among the layers of `state`."""
        slots = batch.positions.shape[1]
        y = normed(x, layer.input_norm)
        before, after = self.attention.filters(y)
        mixed = layer.mixer(convolve(y, before, slots), None, batch, state=state, layer=place, pending=None)
        x += convolve(layer.mixer.out(mixed.y), after, slots)

        y = normed(x, layer.mlp_norm)
        before, after = self.mlp.filters(y)
        mlp = cast(MLP, layer.mlp)  # a draft's layers are dense
        y = mlp.down(mlp.gate_up(convolve(y, before, slots), gated=True, activation=mlp.activation))
        return x + convolve(y, after, slots)


class Codebook(Embedding):
    """A table whose tensor is published without `.weight`, though the authors' class saves it with that."""

    def __init__(self, weights: Weights, name: str, *, vocab_size: int, width: int):
        stored = f"{name}.weight" if f"{name}.weight" in weights else name
        self.weight = Weight.load(weights, Stored(stored, (vocab_size, width), VOCAB))
        self.vocab_size = vocab_size


class Selector(nnx.Module):
    def __init__(self, weights: Weights, *, vocab: int, hidden: int, rank: int):
        name = "candidate_selector"
        self.before = Codebook(weights, f"{name}.predecessor_codebook", vocab_size=vocab, width=rank)
        self.after = Codebook(weights, f"{name}.successor_codebook", vocab_size=vocab, width=rank)
        self.project = Linear.load(weights, f"{name}.hidden_projection", inputs=hidden, outputs=rank)

    def __call__(
        self, hidden: Float[Array, "B S hidden"], previous: Int[Array, "B S P"], tokens: Int[Array, "B S C"]
    ) -> Float[Array, "B S P C"]:
        """What each token's logit gains after each previous one."""
        queries = self.before(previous) * self.project(hidden)[:, :, None]
        return jnp.einsum("bspr,bscr->bspc", queries, self.after(tokens), preferred_element_type=jnp.float32)


class DFlash2(BlockDrafter):
    def __init__(self, weights: Weights, layout: BlockLayout, target: Decoder, options: Mapping[str, Any]):
        source = weights.source
        hidden = layout.config.hidden_size
        vocab = layout.config.vocab_size
        group = positive(options, "conv_group_size", 16)
        self.kept = positive(options, "selector_top_k", 16)  # tokens of each position
        if hidden % group:
            raise ConfigError(f"{source}: conv_group_size {group} does not divide hidden_size {hidden}")
        if self.kept > vocab:
            raise ConfigError(f"{source}: selector_top_k {self.kept} is above vocab_size {vocab}")
        if layout.draft_vocab != vocab or "d2t" in weights:
            raise ConfigError(f"{source}: a reduced vocabulary (draft_vocab_size) is not implemented for DFLASH2")
        super().__init__(weights, layout, target)
        self.name = "DFLASH2"
        lags = positive(options, "conv_kernel_size", 2)
        self.convolutions = nnx.List(
            LayerConvolutions(weights, f"layers.{number}", hidden=hidden, lags=lags, group=group)
            for number in range(layout.config.layers)
        )
        self.selector = Selector(weights, vocab=vocab, hidden=hidden, rank=positive(options, "selector_rank", 256))

    def shapes(self) -> tuple[Shape, ...]:
        tree, *chains = super().shapes()
        if self.kept == 1:
            return tuple(chains)
        return (Shape(steps=tree.steps, topk=min(tree.topk, self.kept), nodes=tree.nodes), *chains)

    def pin(self, steps: int | None, topk: int | None, nodes: int | None) -> Shape:
        if (topk or 1) > self.kept:
            raise ConfigError(f"speculative_eagle_topk is {topk}, but the selector keeps {self.kept} tokens a position")
        return super().pin(steps, topk, nodes)

    def _layers(self, x: Float[Array, "T hidden"], batch: ForwardBatch, cache: Cache) -> Float[Array, "T hidden"]:
        x = whole(x)
        for convolutions, layer, place in zip(self.convolutions, self.stack.layers, cache.places, strict=True):
            x = convolutions.around(layer, x, batch, cache.states[place.kind], jnp.asarray(place.layer))
        return x

    def _tree(self, context: Context, shape: Shape, hidden: Float[Array, "B S hidden"]) -> Tree:
        if shape.topk > self.kept:
            raise ValueError(f"the selector keeps {self.kept} tokens a position, too few for a {shape}")
        requests, steps, _ = hidden.shape
        logits, tokens = top_k(jnp.nan_to_num(self.head(hidden)), self.kept, backend=context.backend)
        root = jnp.broadcast_to(context.root[:, None, None], (requests, 1, self.kept))
        previous = jnp.concatenate([root, tokens[:, :-1]], 1)
        logits = logits[:, :, None] + self.selector(hidden, previous, tokens)

        # A row for each position and each token that may stand before it.
        depths = jnp.arange(1, steps + 1).repeat(self.kept)
        rows = logits.reshape(requests, -1, self.kept)
        ranked = context.rank_among(rows, depths, shape.topk, tokens.repeat(self.kept, 1))

        def children(nodes: Int[Array, "B W"], depth: int | Array) -> Candidates:
            among = jax.lax.dynamic_slice_in_dim(previous, depth, 1, axis=1)
            row = depth * self.kept + (nodes[..., None] == among).argmax(-1)
            return Candidates(*(jnp.take_along_axis(x, row[..., None], 1, mode="clip") for x in ranked))

        def expand(_: None, nodes: Frontier) -> tuple[None, Candidates]:
            return None, children(nodes.tokens, nodes.depth)

        first = children(context.root[:, None], 0)
        unroll = context.backend in GPU_BACKENDS
        tree = grow(context, shape, first=first, expand=expand, carry=None, width=exact_width(shape), unroll=unroll)
        if tree.logits is None:
            return tree
        never = jnp.full((requests, steps, self.head.size), -jnp.inf)
        return tree._replace(logits=jnp.put_along_axis(never, tokens, tree.logits, -1, inplace=False, mode="drop"))

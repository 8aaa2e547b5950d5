"""EAGLE, EAGLE-3 and P-EAGLE: a layer or a few that read each token beside the target's feature before it.

The papers' row t joins feature t with token t + 1. Here that row is stored at position t + 1, so that a page
depends on no later token. Position 0 then holds nothing, and RoPE, being relative, does not notice the shift.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from kernels_pallas.backend import GPU_BACKENDS
from specjax.drafters.base import Candidates, Context, Drafter, Run
from specjax.drafters.batches import batch_from_root, batch_of_run
from specjax.drafters.grow import Frontier, from_positions, grow
from specjax.drafters.head import Head, load_embedding
from specjax.drafters.tree import Shape, Tree
from specjax.layers.batch import ForwardBatch
from specjax.layers.cache import Cache, CacheConfig, Pending
from specjax.layers.decoder_layer import LayerConfig
from specjax.layers.image_table import START, ImageEmbeddings
from specjax.layers.linear import Linear
from specjax.layers.norm import RMSNorm, normed
from specjax.layers.stack import Stack, StackOutput
from specjax.models.config import ModelConfig
from specjax.models.decoder import Decoder
from specjax.weights.sharding import FEATURES
from specjax.weights.source import Weights
from specjax.weights.weight import Stored, Weight


@dataclass(frozen=True, kw_only=True)
class EagleLayout:
    """What `eagle_layouts` reads from a checkpoint. Strings are tensor names."""

    config: ModelConfig
    taps: tuple[int, ...]
    draft_vocab: int
    first_layer: str
    is_eagle3: bool  # EAGLE-3 feeds token and feature to attention side by side; EAGLE mixes them with `fc`
    fc: bool = True
    fc_bias: bool = False
    tap_norms: tuple[str, ...] = ()
    norm_before_fc: bool = False
    norm_before_residual: bool = False
    final_norm: bool = False
    norm_output: bool = False  # whether a row hands its children its normed stream
    mask_token: int | None = None  # P-EAGLE's
    shares_choice: bool = False  # whether nodes see only the keys that an indexer chose for the root
    depth: int = 5  # of the largest shape

    @property
    def method(self) -> str:
        if self.mask_token is not None:
            return "PEAGLE"
        return "EAGLE3" if self.is_eagle3 else "EAGLE"


class EagleState(NamedTuple):
    cache: Cache
    features: Float[Array, "pages hidden"]  # of the newest token in each page


class Eagle(Drafter):
    has_logits = True
    state_in_pages = True

    def __init__(self, weights: Weights, layout: EagleLayout, target: Decoder):
        self.layout = layout
        self.name = layout.method
        self.taps = layout.taps
        hidden = layout.config.hidden_size
        tap_width = target.config.hidden_size
        taps_width = tap_width * len(layout.taps)
        norm = functools.partial(RMSNorm, weights, eps=layout.config.norm_eps)

        self.embed = load_embedding(weights, target, hidden)
        self.tap_norms = nnx.List([norm(name, width=tap_width) for name in layout.tap_norms])
        self.fc_norm = nnx.data(norm("input_norm", width=taps_width) if layout.norm_before_fc else None)
        self.fc: Any = nnx.data(None)
        if layout.fc:
            inputs = taps_width if layout.is_eagle3 else 2 * hidden
            self.fc = Linear.load(weights, "fc", inputs=inputs, outputs=hidden, bias=layout.fc_bias, split=FEATURES)
        self.embedding_norm: RMSNorm | None = nnx.data(None)
        self.feature_norm: RMSNorm | None = nnx.data(None)
        if layout.is_eagle3:
            self.embedding_norm = norm(f"{layout.first_layer}.input_layernorm", width=hidden)
            self.feature_norm = norm(f"{layout.first_layer}.hidden_norm", width=hidden)
        self.stack = Stack(weights, _layers(weights, layout))
        self.norm = nnx.data(norm("norm", width=hidden) if layout.final_norm else None)
        self.head = Head.load(weights, target, hidden=hidden, size=layout.draft_vocab)
        self.mask_hidden: Weight | None = nnx.data(None)
        if layout.mask_token is not None:
            stored = weights.shapes.get("mask_hidden", ())  # layouts differ in its axes, but not in its size
            shape = stored if math.prod(stored) == taps_width else (taps_width,)
            self.mask_hidden = Weight.load(weights, Stored("mask_hidden", shape))

    @property
    def ids(self) -> Int[Array, "Vd"] | None:
        return self.head.ids

    def shapes(self) -> tuple[Shape, ...]:
        depth = self.layout.depth
        tree = Shape(steps=depth, topk=4, nodes=4 * depth - 4)
        if self.mask_hidden is not None:
            return (tree, Shape.chain(depth), Shape.chain(3))
        return (tree, Shape.chain(3), Shape.chain(1))

    def init(self, pool: CacheConfig) -> EagleState:
        features = jnp.zeros((pool.pages, self.layout.config.hidden_size), self.stack.dtype)
        return EagleState(self.stack.init_cache(pool), features)

    def observe(self, state: EagleState, run: Run) -> EagleState:
        batch = batch_of_run(run)
        features = self.reduce(run.features)
        last = jnp.take_along_axis(features, run.counts[:, None, None] - 1, 1, mode="clip")
        before = self._feature_before(state, run.page_table, run.starts)
        before = jnp.where(run.continues[:, None, None], jnp.roll(last, 1, 0), before)
        shifted = jnp.concatenate([before, features[:, :-1]], 1)
        # Only the cache is kept, so the compiler drops the last layer's attention and MLP.
        cache = self.forward(run.tokens, shifted, batch, cache=state.cache, image_embeddings=run.image_embeddings).cache

        ends = (run.starts + run.counts)[:, None]
        fills_page = batch.positions % cache.page_size == cache.page_size - 1
        ends_request = (batch.positions == ends - 1) & run.ends[:, None]
        is_newest = (fills_page | ends_request) & (batch.positions < ends)
        pages = jnp.take_along_axis(run.page_table, batch.positions // cache.page_size, 1, mode="clip")
        pages = jnp.where(is_newest, pages, len(state.features))
        return EagleState(cache, state.features.at[pages].set(features, mode="drop"))

    def propose(self, state: EagleState, context: Context, shape: Shape) -> tuple[Tree, EagleState]:
        feature = self._feature_before(state, context.page_table, context.lengths)
        if self.mask_hidden is not None:
            return self._in_parallel(state.cache, context, shape, feature), state

        batch = batch_from_root(context, width=1).replace(stored=context.live[:, None])
        output = self.forward(context.root[:, None], feature, batch, cache=state.cache)
        cache = output.cache
        feature, logits = self._read(output, batch)
        chosen = output.chosen if self.layout.shares_choice else None

        def expand(carry: tuple[Array, Any], nodes: Frontier) -> tuple[tuple[Array, Any], Candidates]:
            features, pending = carry
            batch = nodes.batch
            if chosen is not None:  # so a node sees no draft, not even itself
                batch = batch.replace(chosen=chosen.repeat(shape.topk, 1), mask=jnp.zeros_like(batch.mask))
            output = self.forward(nodes.tokens, nodes.inherit(features), batch, cache=cache, pending=pending)
            features, logits = self._read(output, nodes.batch)
            return (features, output.pending), context.rank(logits, nodes.depth + 1, shape.topk, self.ids)

        pending = self.stack.empty_pending(len(feature), (shape.steps - 1) * shape.topk)
        tree = grow(
            context,
            shape,
            first=context.rank(logits, 1, shape.topk, self.ids),
            expand=expand,
            carry=(feature.repeat(shape.topk, 1), pending),
            unroll=cache.backend in GPU_BACKENDS,
        )
        return tree, state._replace(cache=cache)

    def masked_rows(
        self, roots: Int[Array, "B"], feature: Float[Array, "B 1 hidden"], steps: int
    ) -> tuple[Int[Array, "B S"], Float[Array, "B S hidden"]]:
        """P-EAGLE's tokens and features: the root's, and a mask's for each further draft."""
        assert self.mask_hidden is not None
        mask_feature = self.reduce(self.mask_hidden[...].reshape(-1))
        is_root = jnp.arange(steps) == 0
        tokens = jnp.where(is_root, roots[:, None], self.layout.mask_token or 0)
        return tokens, jnp.where(is_root[:, None], feature, mask_feature)

    def _in_parallel(self, cache: Cache, context: Context, shape: Shape, feature: Float[Array, "B 1 hidden"]) -> Tree:
        """All drafts in one causal pass."""
        tokens, features = self.masked_rows(context.root, feature, shape.steps)
        batch = batch_from_root(context, width=shape.steps)
        _, logits = self._read(self.forward(tokens, features, batch, cache=cache), batch)
        return from_positions(context, shape, logits=logits, ids=self.ids)

    def reduce(self, taps: Float[Array, "*T features"]) -> Float[Array, "*T hidden"]:
        """The target's tapped streams as one feature."""
        if self.tap_norms:
            parts = jnp.split(taps, len(self.tap_norms), -1)
            taps = jnp.concatenate([norm(part) for norm, part in zip(self.tap_norms, parts, strict=True)], -1)
        taps = normed(taps, self.fc_norm)
        return self.fc(taps) if self.layout.is_eagle3 and self.fc is not None else taps

    def forward(
        self,
        tokens: Int[Array, "B Q"],
        features: Float[Array, "B Q hidden"],
        batch: ForwardBatch,
        *,
        cache: Cache,
        pending: Sequence[Pending] | None = None,
        image_embeddings: ImageEmbeddings | None = None,
    ) -> StackOutput:
        """The layers, over tokens and the features before them."""
        tokens, features, images = jax.tree.map(batch.pack, (tokens, features, image_embeddings))
        embedded = self.embed(tokens)
        if images is not None and images.vectors.shape[-1] == embedded.shape[-1]:  # the target's, if they fit
            embedded = images.embed(embedded)
        pair = jnp.concatenate([normed(embedded, self.embedding_norm), normed(features, self.feature_norm)], -1)

        batch = batch.replace(first=1)
        if batch.images is not None:  # a row has the coordinates of its feature, which is one position back
            batch = batch.replace(images=batch.images.at[..., START].add(1))
        if not self.layout.is_eagle3:
            return self.stack(self.fc(pair), batch, cache, pending=pending)
        residual = normed(features, self.feature_norm) if self.layout.norm_before_residual else features
        return self.stack(residual, batch, cache, pending=pending, mixer_input=pair)

    def next_features(self, stream: Float[Array, "*T hidden"]) -> Float[Array, "*T hidden"]:
        """What rows hand to their children, given the stream that leaves the layers."""
        return normed(stream, self.norm) if self.layout.norm_output else stream

    def _read(
        self, output: StackOutput, batch: ForwardBatch
    ) -> tuple[Float[Array, "B Q hidden"], Float[Array, "B Q Vd"]]:
        stream = output.streams[-1]
        return batch.unpack(self.next_features(stream)), batch.unpack(self.head(stream, self.norm))

    def _feature_before(
        self, state: EagleState, page_table: Int[Array, "B W"], positions: Int[Array, "B"]
    ) -> Float[Array, "B 1 hidden"]:
        pages = jnp.take_along_axis(page_table, (positions[:, None] - 1) // state.cache.page_size, 1, mode="clip")
        return jnp.where(positions[:, None, None] > 0, state.features[pages], 0)


def _layers(weights: Weights, layout: EagleLayout) -> dict[str, LayerConfig]:
    """The first layer's input is normed before it, or not at all."""
    first, *later = layout.config.layer_configs
    inputs = 2 * first.hidden_size if layout.is_eagle3 else None
    layers = {layout.first_layer: dataclasses.replace(first, input_norm=None, mixer_inputs=inputs)}
    for number, layer in enumerate(later, 1):
        name = f"layers.{number}"
        if f"{name}.hidden_norm.weight" in weights:  # SGLang's, which may also store an unused input_layernorm
            weights.skip(f"{name}.input_layernorm.weight")
            layer = dataclasses.replace(layer, input_norm="hidden_norm")
        layers[name] = layer
    return layers

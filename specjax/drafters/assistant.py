"""Gemma 4's assistant: narrow layers that have only queries, and read the target's cache.

Every step stands at the root's position and sees no other draft. So it caches nothing, and a tree costs no mask.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from kernels_pallas.backend import GPU_BACKENDS
from specjax.drafters.base import Candidates, Context, Drafter, Run
from specjax.drafters.grow import Frontier, grow
from specjax.drafters.tree import Shape, Tree
from specjax.errors import ConfigError
from specjax.layers.batch import ForwardBatch
from specjax.layers.cache import CacheConfig
from specjax.layers.decoder_layer import DecoderLayer, LayerConfig
from specjax.layers.linear import Linear
from specjax.layers.norm import RMSNorm
from specjax.layers.value_norm_attention import (
    QueryOnlyAttentionConfig,
    ValueNormAttentionConfig,
    WithKeys,
    share_cache_scales,
)
from specjax.models.config import ModelConfig, replace_mixer
from specjax.models.config_file import positive
from specjax.models.decoder import FINAL, Decoder
from specjax.models.gemma4 import Gemma4Assistant
from specjax.models.registry import naming
from specjax.weights.refill import Prefixed
from specjax.weights.sharding import FEATURES, VOCAB, whole
from specjax.weights.source import Weights
from specjax.weights.weight import Computed, Stored, Weight

_UNSCORED = -1e9  # the logit of a token outside the chosen clusters


def is_assistant(config: Mapping[str, Any]) -> bool:
    return config.get("model_type") in Gemma4Assistant.model_types


class Clusters(nnx.Module):
    """The vocabulary in clusters of equal size, of which only the best few may be drafted from."""

    def __init__(self, weights: Weights, config: Mapping[str, Any], *, vocab_size: int, hidden: int):
        count = positive(config, "num_centroids", 2048)
        self.kept = positive(config, "centroid_intermediate_top_k", 32)
        if vocab_size % count or self.kept > count:
            raise ConfigError(
                f"{weights.source}: num_centroids must divide vocab_size, and be centroid_intermediate_top_k or more"
            )
        self.centroids = Linear.load(weights, "masked_embedding.centroids", inputs=hidden, outputs=count)
        ordering = Stored("masked_embedding.token_ordering", (vocab_size,))
        self.of_token = Weight.load(weights, Computed(_clusters_of_tokens, (ordering,), (vocab_size // count,)))

    def __call__(self, x: Float[Array, "T hidden"]) -> Bool[Array, "T V"]:
        scores = self.centroids(x, dtype=jnp.float32)
        _, best = jax.lax.top_k(scores, self.kept)
        return (self.of_token[...] == best[..., None]).any(1)


def _clusters_of_tokens(size: int, ordering: Int[Array, "V"]) -> Int[Array, "V"]:
    return jnp.argsort(ordering) // size


class Assistant(Drafter):
    """Its state is the target's last feature, for each slot."""

    has_logits = True
    state_in_pages = True  # prefill always computes a prompt's last token, so a prefix hit hides nothing from it

    def __init__(self, weights: Weights, config: Mapping[str, Any], target: Decoder):
        self.name = "FROZEN_KV_MTP"
        self.taps = (FINAL,)
        with naming(f"{weights.source}: config.json"):
            own = Gemma4Assistant(config).model()
        wide = target.config.hidden_size
        made_for = (config.get("backbone_hidden_size"), own.vocab_size)
        if made_for != (wide, target.config.vocab_size):
            raise ConfigError(
                f"{weights.source} was made for another target: its backbone_hidden_size and vocab_size are {made_for}"
            )
        if weights.shards != target.stack.shards:
            raise ConfigError(f"{weights.source} reads the target's cache: leave out speculative_draft_tp_size")

        self.lenders = tuple(_lender(layer, target.config, weights.source) for layer in own.layer_configs)
        layers = {}
        for number, (layer, lender) in enumerate(zip(own.layer_configs, self.lenders, strict=True)):
            lent: Any = target.config.layer_configs[lender].mixer
            layer = replace_mixer(layer, num_kv_heads=lent.num_kv_heads)
            layers[f"layers.{number}"] = DecoderLayer(weights.under(f"layers.{number}"), layer)
        self.layers = Prefixed(layers)
        for built, lender in zip(self.layers, self.lenders, strict=True):
            share_cache_scales(built.mixer, target.stack.layers[lender].mixer)

        hidden = own.hidden_size
        self.embed = target.embed
        self.embedding_scale = target.config.embedding_scale
        self.narrow = Linear.load(weights, "pre_projection", inputs=2 * wide, outputs=hidden, split=FEATURES)
        self.norm = RMSNorm(weights, "norm", width=hidden, eps=own.norm_eps)
        self.widen = Linear.load(weights, "post_projection", inputs=hidden, outputs=wide)
        head = "lm_head" if "lm_head.weight" in weights else "embed_tokens"
        self.head = Linear.load(weights, head, inputs=hidden, outputs=own.vocab_size, split=VOCAB)
        weights.skip("embed_tokens.weight")  # it is only ever a head
        self.clusters: Clusters | None = nnx.data(None)
        if config.get("use_ordered_embeddings"):
            self.clusters = Clusters(weights, config, vocab_size=own.vocab_size, hidden=hidden)

    def shapes(self) -> tuple[Shape, ...]:
        return (Shape(steps=5, topk=4, nodes=16), Shape.chain(4), Shape.chain(2))

    def init(self, pool: CacheConfig) -> Float[Array, "slots wide"]:
        return jnp.zeros((pool.slots, self.widen.outputs), self.norm.weight.dtype)

    def observe(self, state: Float[Array, "slots wide"], run: Run) -> Float[Array, "slots wide"]:
        last = jnp.take_along_axis(run.features, run.counts[:, None, None] - 1, 1, mode="clip")[:, 0]
        return state.at[jnp.where(run.ends, run.slots, len(state))].set(last, mode="drop")

    def propose(self, state: Float[Array, "slots wide"], context: Context, shape: Shape) -> tuple[Tree, Array]:
        def expand(features: Array, nodes: Frontier) -> tuple[Array, Candidates]:
            features, logits = self._step(nodes.tokens, nodes.inherit(features), context)
            return features, context.rank(logits, nodes.depth + 1, shape.topk)

        feature, logits = self._step(context.root[:, None], state[context.slots, None], context)
        tree = grow(
            context,
            shape,
            first=context.rank(logits, 1, shape.topk),
            expand=expand,
            carry=feature.repeat(shape.topk, 1),
            unroll=context.backend in GPU_BACKENDS,
        )
        return tree, state

    def _step(
        self, tokens: Int[Array, "B W"], features: Float[Array, "B W wide"], context: Context
    ) -> tuple[Float[Array, "B W wide"], Float[Array, "B W V"]]:
        """What these nodes hand to their children, and the children's logits."""
        cache = context.target_cache
        assert cache is not None
        positions = jnp.broadcast_to(context.lengths[:, None], tokens.shape)
        batch = ForwardBatch(
            positions=positions,
            key_positions=positions,
            mask=jnp.zeros((*tokens.shape, tokens.shape[1]), bool),
            page_table=context.page_table,
            window_table=context.window_table,
            lengths=context.lengths,
        )
        embedded = self.embed.scaled(batch.pack(tokens), self.embedding_scale)
        x = whole(self.narrow(jnp.concatenate([embedded, batch.pack(features)], -1)))
        for layer, lender in zip(self.layers, self.lenders, strict=True):
            place = cache.places[lender]
            unseen = jax.tree.map(batch.pack, layer.mixer.empty_pending(*tokens.shape))
            x = layer(x, batch, cache.states[place.kind], layer=place.layer, mixer_input=WithKeys(x, unseen)).y

        x = self.norm(x)
        logits = self.head(x, dtype=jnp.float32)
        if self.clusters is not None:
            logits = jnp.where(self.clusters(x), logits, _UNSCORED)
        return batch.unpack(self.widen(x)), batch.unpack(logits)


def _lender(layer: LayerConfig, target: ModelConfig, source: str) -> int:
    """The target's last layer with keys of its own, and with this layer's window and size of head."""
    own = layer.mixer
    assert isinstance(own, QueryOnlyAttentionConfig)
    for number in reversed(range(target.layers)):
        other = target.layer_configs[number].mixer
        if isinstance(other, ValueNormAttentionConfig) and (other.window, other.head_dim) == (own.window, own.head_dim):
            return number
    raise ConfigError(
        f"{source} was made for another target: this one has no Gemma 4 layer with "
        f"heads of {own.head_dim} and a window of {own.window}"
    )

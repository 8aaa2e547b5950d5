"""Decoder layers one after another, with one cache: a language model's, or a drafter's."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from specjax.layers import lora
from specjax.layers.batch import ForwardBatch
from specjax.layers.cache import Cache, CacheConfig, Pending, StateOf
from specjax.layers.decoder_layer import DecoderLayer, LayerConfig
from specjax.layers.image_table import ImageEmbeddings
from specjax.layers.norm import RMSNorm
from specjax.layers.sparse_mla import Indexer, SparseMLA
from specjax.layers.value_norm_attention import ValueNormAttention, WithKeys, share_cache_scales
from specjax.weights.refill import Prefixed
from specjax.weights.sharding import whole
from specjax.weights.source import Weights


class StackOutput(NamedTuple):
    streams: list[Float[Array, "T hidden"]]  # entering each layer, and then leaving the last
    pending: list[Pending]  # for each of the cache's places
    cache: Cache
    chosen: Int[Array, "B Q K"] | None = None  # by the last indexer


class Stack(nnx.Module):
    def __init__(self, weights: Weights, configs: Mapping[str, LayerConfig]):
        """`configs` has each layer under the prefix of its tensors' names."""
        self.layers = Prefixed({name: DecoderLayer(weights.under(name), config) for name, config in configs.items()})
        self.keys_from = tuple(config.keys_from for config in configs.values())
        for layer, lender in zip(self.layers, self.keys_from, strict=True):
            if lender is not None:
                share_cache_scales(layer.mixer, self.layers[lender].mixer)

    @property
    def dtype(self) -> np.dtype:
        first = self.layers[0]
        return cast(RMSNorm, first.mlp_norm or first.input_norm).weight.dtype

    @property
    def shards(self) -> int:
        return self.layers[0].shards

    @property
    def indexers(self) -> dict[int, Indexer]:
        """By their layers' numbers. Their places in the cache come after those of all layers."""
        mixers = enumerate(layer.mixer for layer in self.layers)
        return {number: mixer.indexer for number, mixer in mixers if isinstance(mixer, SparseMLA) and mixer.indexer}

    def init_cache(self, config: CacheConfig, *, window_pool: bool = False) -> Cache:
        """`window_pool` gives the sliding layers the config's window pages. Only the target's may have them."""
        if not window_pool:
            config = dataclasses.replace(config, window_pages=0)
        specs = [
            layer.mixer.state_spec(config) if lender is None else StateOf(lender)
            for layer, lender in zip(self.layers, self.keys_from, strict=True)
        ]
        return Cache.create([*specs, *(indexer.state_spec() for indexer in self.indexers.values())], config)

    def empty_pending(self, rows: int, tokens: int) -> list[Pending]:
        holders: list[Any] = [*(layer.mixer for layer in self.layers), *self.indexers.values()]
        return [holder.empty_pending(rows, tokens) for holder in holders]

    def __call__(
        self,
        x: Float[Array, "T hidden"],
        batch: ForwardBatch,
        cache: Cache,
        *,
        pending: Sequence[Pending] | None = None,
        mixer_input: Float[Array, "T inputs"] | None = None,
        image_embeddings: ImageEmbeddings | None = None,
        per_layer_inputs: Float[Array, "T layers width"] | None = None,
    ) -> StackOutput:
        """Runs the layers. The first one's mixer reads `mixer_input` in place of `x`, if given.

        `image_embeddings` is for a language model, whose `x` are embeddings: images take the place of their tokens'.
        If the batch comes with its keys `chosen`, no indexer runs.
        """
        images = jax.tree.map(batch.pack, image_embeddings)
        x = whole(x if images is None else images.embed(x))
        mixer_input = jax.tree.map(whole, mixer_input)
        streams = [x]
        states = list(cache.states)
        now_pending = [None] * len(cache.places) if pending is None else list(pending)
        indexers = self.indexers if batch.chosen is None else {}
        indexer_entries = {number: entry for entry, number in enumerate(indexers, len(self.layers))}
        lent_keys: dict[int | None, tuple[Array, ...]] = {}
        for number, layer in enumerate(lora.for_batch(self.layers, batch)):
            source: Any = mixer_input if number == 0 else None
            if number in indexer_entries:
                entry = indexer_entries[number]
                place = cache.places[entry]
                batch, states[place.kind], now_pending[entry] = cast(SparseMLA, layer.mixer).choose(
                    x if source is None else source,
                    layer.input_norm,
                    batch,
                    state=states[place.kind],
                    layer=place.layer,
                    pending=now_pending[entry],
                )
            if number in self.keys_from:
                lent_keys[number] = cast(ValueNormAttention, layer.mixer).lend(x, layer.input_norm, batch)
            if self.keys_from[number] in lent_keys:
                source = WithKeys(x, lent_keys[self.keys_from[number]])
            place = cache.places[number]
            output = layer(
                x,
                batch,
                states[place.kind],
                layer=place.layer,
                pending=now_pending[number],
                mixer_input=source,
                per_layer_input=None if per_layer_inputs is None else per_layer_inputs[:, number],
                # The last layer takes the first's, so that it need not be traced apart from the others.
                ahead=self.layers[(number + 1) % len(self.layers)].mixer.ahead,
            )
            x = output.y if images is None else images.deepen(output.y, number)
            streams.append(whole(x))  # gathered only if it is read
            states[place.kind] = output.state
            now_pending[number] = output.pending
        return StackOutput(streams, now_pending, cache.with_states(states), batch.chosen)

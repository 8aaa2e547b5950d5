"""Latent attention in which a query sees only its best keys, and the indexer that chooses them.

An indexer has small keys of its own, and so its own place in the cache. Its choice travels in the batch, to its layer
and to the following layers that have no indexer. `top_keys` has the mathematics.
"""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float, Int

from kernels_pallas.backend import TPU_BACKENDS
from kernels_pallas.mesh import TP, on_shards
from specjax.errors import ConfigError
from specjax.layers import top_keys
from specjax.layers.batch import ForwardBatch
from specjax.layers.cache import CacheConfig
from specjax.layers.kv_cache import KV, KVShape, PagedKV, PagedKVSpec, Visible
from specjax.layers.linear import Linear, stream_spec
from specjax.layers.mla import MLA, MLAConfig
from specjax.layers.norm import RMSNorm, unit_rms
from specjax.layers.rope import turned
from specjax.weights.sharding import spec
from specjax.weights.source import Weights
from specjax.weights.weight import Stored, Weight, specs_of

_KEY_EPS = 1e-6
_WHOLE = PartitionSpec()


@dataclass(frozen=True, kw_only=True)
class IndexerConfig:
    num_heads: int
    head_dim: int
    rope_interleave: bool  # whether RoPE pairs neighbours, and not the two halves


@dataclass(frozen=True, kw_only=True)
class SparseMLAConfig(MLAConfig):
    q_lora_rank: int
    topk: int  # the keys that a query sees
    indexer: IndexerConfig | None  # None takes the choice of the layer before

    def __post_init__(self) -> None:
        if self.indexer and self.indexer.head_dim < self.qk_rope_head_dim:
            raise ConfigError(f"index_head_dim {self.indexer.head_dim} is below qk_rope_head_dim")

    def build(self, weights: Weights, *, inputs: int, hidden: int, eps: float) -> "SparseMLA":
        return SparseMLA(weights, self, inputs=inputs, hidden=hidden)


@dataclass(frozen=True, kw_only=True)
class IndexKeysSpec(PagedKVSpec):
    """No kernel reads these pages, so they need not suit one."""

    def init(self, config: CacheConfig, layers: int) -> PagedKV:
        if config.backend in TPU_BACKENDS and self.shape.head_dim % 128 == 0:  # a TPU's can write them unpadded
            return super().init(config, layers)
        return super().init(dataclasses.replace(config, backend="reference"), layers)


class Indexed(NamedTuple):
    """What an indexer makes of each token."""

    q: Float[Array, "*T H D"]
    weights: Float[Array, "*T H"]
    key: Float[Array, "*T 1 D"]


class Choice(NamedTuple):
    batch: ForwardBatch  # with its `chosen` keys
    state: PagedKV
    pending: KV


class Indexer(nnx.Module):
    """Every device of a rank has all of it. Split by heads, it would send a score for each key of the context."""

    def __init__(self, weights: Weights, name: str, config: IndexerConfig, *, inputs: int, query_rank: int):
        self.config = config
        self.query = Linear.load(weights, f"{name}.wq_b", inputs=query_rank, outputs=config.num_heads * config.head_dim)
        self.key = Linear.load(weights, f"{name}.wk", inputs=inputs, outputs=config.head_dim)
        self.key_gain = Weight.load(weights, Stored(f"{name}.k_norm.weight", (config.head_dim,), float32=True))
        self.key_bias = Weight.load(weights, Stored(f"{name}.k_norm.bias", (config.head_dim,), float32=True))
        self.head_weights = Linear.load(weights, f"{name}.weights_proj", inputs=inputs, outputs=config.num_heads)

    def state_spec(self) -> IndexKeysSpec:
        shape = KVShape(planes=1, heads=1, head_dim=self.config.head_dim)
        return IndexKeysSpec(shape=shape, dtype=self.key.weight.dtype, shards=1, in_window_pool=False)

    def empty_pending(self, rows: int, tokens: int) -> KV:
        return (jnp.zeros((rows, tokens, 1, self.config.head_dim), self.key.weight.dtype),)

    def project(
        self,
        x: Float[Array, "T inputs"],
        norm: RMSNorm | None,
        query_latent: Float[Array, "T rank"],
        rope: Float[Array, "2 T half"],
    ) -> Indexed:
        """Inside `on_shards`. The scores' positive constants are left out, as they change no choice."""
        q = self.query.local(query_latent).reshape(len(x), self.config.num_heads, -1)
        key = self.key.local(x, norm).astype(jnp.float32)
        key = unit_rms(key - key.mean(-1, keepdims=True), _KEY_EPS) * self.key_gain[...] + self.key_bias[...]
        return Indexed(
            q=self._turn(q, rope),
            weights=self.head_weights.local(x, norm, dtype=jnp.float32),
            key=self._turn(key[:, None], rope).astype(x.dtype),
        )

    def _turn(self, x: Float[Array, "T H D"], rope: Float[Array, "2 T half"]) -> Float[Array, "T H D"]:
        turning, still = jnp.split(x, [2 * rope.shape[-1]], -1)
        return jnp.concatenate([turned(turning, rope, interleaved=self.config.rope_interleave), still], -1)


class SparseMLA(MLA):
    config: SparseMLAConfig

    def __init__(self, weights: Weights, config: SparseMLAConfig, *, inputs: int, hidden: int):
        super().__init__(weights, config, inputs=inputs, hidden=hidden)
        self.backend = weights.backend
        self.indexer: Indexer | None = nnx.data(None)
        if config.indexer:
            name = f"{config.name}.indexer"
            self.indexer = Indexer(weights, name, config.indexer, inputs=inputs, query_rank=config.q_lora_rank)

    @jax.jit
    def choose(
        self,
        x: Float[Array, "T inputs"],
        norm: RMSNorm | None,
        batch: ForwardBatch,
        *,
        state: PagedKV,
        layer: int | Int[Array, ""],
        pending: KV | None,
    ) -> Choice:
        """Runs the indexer. The arguments are as in `Mixer.__call__`, with the indexer's state and pending keys."""
        indexed = lax.stop_gradient(self._index(x, norm, batch))  # a choice has none
        if not batch.parts:
            return self._choose(indexed, batch, state=state, layer=jnp.asarray(layer), pending=pending)
        parts = []
        for part in batch.parts:
            part, state, keys = self._choose(indexed, part, state=state, layer=jnp.asarray(layer), pending=None)
            parts.append(part)
        return Choice(batch.replace(parts=tuple(parts)), state, keys)

    def _index(self, x: Float[Array, "T inputs"], norm: RMSNorm | None, batch: ForwardBatch) -> Indexed:
        """The compiler shares the product for the query's latent with the layer's own pass."""
        sequence_parallel = batch.sequence_parallel(self.out.shards)

        def local(own: SparseMLA, x: Array, norm: RMSNorm | None, rope: Array) -> Indexed:
            assert own.indexer is not None and own.q_norm is not None
            latent = own.q_norm(own.down.local(x, norm)[:, : own.config.q_lora_rank])
            indexed = own.indexer.project(x, norm, latent, rope)
            return lax.all_gather(indexed, TP, tiled=True) if sequence_parallel else indexed

        rows = stream_spec(self.out.shards, sequence_parallel)
        specs = (specs_of(self), rows, _WHOLE, PartitionSpec(None, *rows))
        return on_shards(local, specs, _WHOLE)(self, x, norm, batch.rope_table(self.rope))

    def _choose(
        self, indexed: Indexed, batch: ForwardBatch, *, state: PagedKV, layer: Int[Array, ""], pending: KV | None
    ) -> Choice:
        q, weights, keys = map(batch.unpack, indexed)
        if batch.stored is not None:
            state = state.store((keys,), batch, layer)
        if pending is not None:
            keys = batch.among_pending(pending[0], keys)
        visible = self._visible(batch)
        best_keys = top_keys.choose_unsorted if self.backend in TPU_BACKENDS else top_keys.choose

        def local(data: Array, replicated: tuple) -> Array:
            q, weights, keys, visible, table, layer = replicated
            pages = top_keys.Pages(data, layer, state.cp_size)
            return best_keys(pages, _rows(q, keys, visible, table), weights, count=self.config.topk)

        choose = on_shards(local, (*state.specs(), _WHOLE), _WHOLE)
        chosen = lax.cond(
            self._sees_all(visible),
            lambda: jnp.full((*q.shape[:2], self.config.topk), -1, jnp.int32),  # which is never read
            lambda: choose(state.data, (q, weights, keys, visible, batch.page_table, layer)),
        )
        return Choice(batch.replace(chosen=chosen), state, (keys,))

    def _sees_all(self, visible: Visible) -> Bool[Array, ""]:
        """Whether no query of the batch has more than `topk` keys to choose from."""
        return (visible.ends[:, None] - visible.starts + visible.mask.sum(-1)).max() <= self.config.topk

    def _heads_over(
        self, q: Float[Array, "B Q H D"], kv: KV, batch: ForwardBatch, *, state: Any, layer: Int[Array, ""]
    ) -> Float[Array, "B Q H D"]:
        """While there is nothing to choose, the dense kernel gives the same result and gathers no keys."""
        visible = self._visible(batch)

        def local(data: Array, q: Array, keys: Array, replicated: tuple) -> Array:
            visible, table, chosen, layer = replicated
            pages = top_keys.Pages(data, layer, state.cp_size)
            return top_keys.attend(pages, _rows(q, keys, visible, table), chosen, scale=self.config.scale)

        heads = spec(None, None, "heads", shards=self.out.shards)
        attend = on_shards(local, (*state.specs(), heads, heads, _WHOLE), heads)
        return lax.cond(
            self._sees_all(visible),
            functools.partial(super()._heads_over, q, kv, batch, state=state, layer=layer),
            lambda: attend(state.data, q, state.as_held(kv[0]), (visible, batch.page_table, batch.chosen, layer)),
        )


def _rows(
    q: Float[Array, "B Q H D"], keys: Float[Array, "B M 1 D"], visible: Visible, table: Int[Array, "B W"]
) -> top_keys.Row:
    return top_keys.Row(
        q=q, pending=keys[:, :, 0], mask=visible.mask, starts=visible.starts, length=visible.ends, table=table
    )

"""The decoder layer that targets and drafters share. Activations are [T, width]: one row a token."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from kernels_pallas.linear import project_qkv
from specjax.errors import ConfigError
from specjax.models.cache import KVCache
from specjax.models.config import ModelConfig
from specjax.models.experts import Experts
from specjax.models.linear import MLP, Linear, RMSNorm
from specjax.models.sharding import Split
from specjax.models.view import View
from specjax.models.weights import Weights

KV = tuple[Float[Array, "B M G D"], Float[Array, "B M G D"]]

_TILE = 16  # rows this wide are prefill's; narrower ones are too few to pay for a second collective


class Attention(nnx.Module):
    def __init__(self, weights: Weights, name: str, config: ModelConfig, inputs: int, window: int | None, causal: bool):
        self.heads, self.eps, self.window, self.causal = config.heads, config.norm_eps, window, causal
        shards, heads, size = weights.shards, config.heads, config.head_dim
        if heads % shards or max(config.kv_heads, shards) % min(config.kv_heads, shards):
            raise ConfigError(
                f"{weights.source}: tp_size {shards} cannot share out {heads} heads and {config.kv_heads} key/value "
                "heads evenly; for a draft, set speculative_draft_tp_size to 1"
            )
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        sizes = {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
        splits = [Split("heads", 0, size), *[Split("kv_heads", 0, size, repeat=True)] * 2]

        def in_rope_order(parts: list[Array]) -> list[Array]:
            return [*map(config.rope.reorder, parts[:2]), *parts[2:]]

        self.qkv = Linear.load(weights, sizes, inputs, config.qkv_bias, splits, in_rope_order)
        out = {f"{name}.o_proj": config.hidden_size}
        self.out = Linear.load(weights, out, queries, config.out_bias, [Split("heads", 1, size)])
        gains = (weights.take(f"{name}.{x}_norm.weight", config.head_dim) for x in "qk" if config.qk_norm)
        self.head_gains = nnx.List([nnx.Param(config.rope.reorder(gain)) for gain in gains])

    def project(
        self,
        x: Float[Array, "T inputs"],
        norm: RMSNorm | None,
        view: View,
        rope: Float[Array, "2 T half"],
        spread: bool = False,
    ) -> tuple[Float[Array, "B Q H D"], KV]:
        """The queries of `norm(x)`, and its keys and values."""

        def local(x: Array, operands: dict[str, Any], rope: Array, gains: Any) -> tuple[Array, ...]:
            heads = self.heads // self.qkv.shards
            return project_qkv(x, **operands | {"eps": self.eps}, rope=rope, heads=heads, head_gains=gains)

        gains = tuple(gain[...] for gain in self.head_gains) or None
        q, k, v = map(view.unpack, self.qkv.by_columns(local, x, norm, spread, rope, gains))
        return q, (k, v)

    def __call__(
        self, q: Float[Array, "B Q H D"], kv: KV, view: View, cache: KVCache, layer: Int[Array, ""]
    ) -> Float[Array, "T width"]:
        # A window follows positions, not places in the tree.
        starts = jnp.full_like(view.positions, view.first)
        if self.window is not None:
            starts = jnp.maximum(starts, view.positions - self.window + 1)
        mask = view.mask & (view.key_positions[:, None] >= starts[..., None])
        if self.causal:
            mask &= view.key_positions[:, None] <= view.positions[..., None]
        out = cache.attend(q, kv, mask, layer, view.page_table, starts, view.lengths)
        return view.pack(out.reshape(*out.shape[:2], -1))


class Block(nnx.Module):
    """A pre-norm decoder layer. With no `input_norm`, attention reads a separate input, `inputs` wide."""

    def __init__(
        self,
        weights: Weights,
        name: str,
        config: ModelConfig,
        window: int | None,
        *,
        input_norm: str | None = "input_layernorm",
        inputs: int | None = None,
        causal: bool = True,
        sparse: bool = False,
    ):
        norm = functools.partial(RMSNorm, weights, width=config.hidden_size, eps=config.norm_eps)
        self.input_norm = nnx.data(norm(f"{name}.{input_norm}") if input_norm else None)
        self.attention = Attention(weights, f"{name}.self_attn", config, inputs or config.hidden_size, window, causal)
        self.mlp_norm = norm(f"{name}.post_attention_layernorm")
        self.mlp: MLP | Experts = (
            Experts(weights, f"{name}.mlp", config)
            if sparse
            else MLP(weights, f"{name}.mlp", config.hidden_size, config.mlp_size, config.mlp_bias)
        )

    # Its own jit, with the layer's number as data, so that a deep model is traced and lowered once.
    @jax.jit
    def __call__(
        self,
        x: Float[Array, "T hidden"],
        attended: Float[Array, "T inputs"],
        view: View,
        rope: Float[Array, "2 T half"],
        cache: KVCache,
        layer: Int[Array, ""],
        scratch: KV | None,
    ) -> tuple[Float[Array, "T hidden"], KV, KVCache]:
        shards, prefill = cache.shards, view.stored is not None and view.positions.shape[1] >= _TILE
        spread = prefill and shards > 1 and len(x) % shards == 0  # sequence parallelism
        q, kv = self.attention.project(attended, self.input_norm, view, rope, spread)
        if view.stored is not None:
            cache = cache.write([kv], view.page_table, jnp.where(view.stored, view.positions, -1), layer)
        if scratch is not None:
            kv = jax.tree.map(
                lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, view.offset, 1), scratch, kv
            )
        x = self.attention.out(self.attention(q, kv, view, cache, layer), residual=x, spread=spread)
        return self.mlp(x, self.mlp_norm, spread), kv, cache

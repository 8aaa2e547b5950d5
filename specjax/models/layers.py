"""The layers that targets and drafters share. Activations are [T, width]: one row a token."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from kernels_pallas.tree_attention import tree_attention
from specjax.models.cache import KVCache
from specjax.models.config import ModelConfig
from specjax.models.rope import rotate
from specjax.models.view import View
from specjax.models.weights import Weights


@jax.jit
def _fuse(*matrices: Float[Array, "_ inputs"]) -> Float[Array, "inputs outputs"]:
    return jnp.concatenate(matrices).T


class Linear(nnx.Module):
    """x @ weight + bias. The weight is kept [in, out], which GPUs stream faster than a checkpoint's order."""

    def __init__(self, weight: Float[Array, "inputs outputs"], bias: Float[Array, "outputs"] | None = None):
        self.weight = nnx.Param(weight)
        self.bias = nnx.data(None if bias is None else nnx.Param(bias))

    @classmethod
    def load(cls, weights: Weights, outputs: Mapping[str, int], inputs: int, bias: bool = False) -> "Linear":
        """Joins the named projections of one input into one matrix."""
        weight = _fuse(*(weights.take(f"{name}.weight", size, inputs) for name, size in outputs.items()))
        biases = [weights.take(f"{name}.bias", size) for name, size in outputs.items() if bias]
        return cls(weight, jnp.concatenate(biases) if bias else None)

    def __call__(self, x: Float[Array, "*T inputs"], dtype: DTypeLike | None = None) -> Float[Array, "*T outputs"]:
        # Accelerators would otherwise round float32 operands to fewer bits.
        precision = "highest" if x.dtype == jnp.float32 else None
        y = jnp.matmul(x, self.weight[...], precision=precision, preferred_element_type=dtype)
        return y if self.bias is None else y + self.bias[...]


class Embedding(nnx.Module):
    def __init__(self, weights: Weights, name: str, vocab_size: int, width: int):
        self.weight = nnx.Param(weights.take(f"{name}.weight", vocab_size, width))

    def __call__(self, tokens: Int[Array, "*T"]) -> Float[Array, "*T width"]:
        # A target padded to a larger vocabulary may hand a drafter an id past its table.
        return self.weight[...].take(tokens, axis=0, mode="clip")


class RMSNorm(nnx.Module):
    def __init__(self, weights: Weights, name: str, width: int, eps: float):
        self.weight = nnx.Param(weights.take(f"{name}.weight", width))
        self.eps = eps

    def __call__(self, x: Float[Array, "*T width"]) -> Float[Array, "*T width"]:
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.eps)
        return (wide * self.weight[...]).astype(x.dtype)


class MLP(nnx.Module):
    def __init__(self, weights: Weights, name: str, config: ModelConfig):
        hidden, inner = config.hidden_size, config.mlp_size
        both = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
        self.gate_up = Linear.load(weights, both, hidden, config.mlp_bias)
        self.down = Linear.load(weights, {f"{name}.down_proj": hidden}, inner, config.mlp_bias)

    def __call__(self, x: Float[Array, "T hidden"]) -> Float[Array, "T hidden"]:
        gate, up = jnp.split(self.gate_up(x).astype(jnp.float32), 2, axis=-1)
        return self.down((jax.nn.silu(gate) * up).astype(x.dtype))


class Attention(nnx.Module):
    def __init__(self, weights: Weights, name: str, config: ModelConfig, inputs: int, window: int | None, causal: bool):
        self.heads, self.head_dim, self.window, self.causal = config.heads, config.head_dim, window, causal
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        sizes = {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
        self.qkv = Linear.load(weights, sizes, inputs, config.qkv_bias)
        self.out = Linear.load(weights, {f"{name}.o_proj": config.hidden_size}, queries, config.out_bias)
        norm = functools.partial(RMSNorm, weights, width=config.head_dim, eps=config.norm_eps)
        self.q_norm = nnx.data(norm(f"{name}.q_norm") if config.qk_norm else None)
        self.k_norm = nnx.data(norm(f"{name}.k_norm") if config.qk_norm else None)

    def project(
        self, x: Float[Array, "T inputs"], view: View, rope: Float[Array, "2 B Q half"]
    ) -> tuple[Float[Array, "B Q H D"], Float[Array, "2 B Q G D"]]:
        """The tokens' queries, and their keys and values."""
        heads = view.unpack(self.qkv(x)).reshape(*view.positions.shape, -1, self.head_dim)
        q, (k, v) = heads[:, :, : self.heads], jnp.split(heads[:, :, self.heads :], 2, axis=2)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        return rotate(q, rope), jnp.stack([rotate(k, rope), v])

    def __call__(
        self,
        x: Float[Array, "T inputs"],
        view: View,
        rope: Float[Array, "2 B Q half"],
        cache: KVCache,
        layer: Int[Array, ""],
        scratch: Float[Array, "2 B M G D"] | None,
    ) -> tuple[Float[Array, "T hidden"], Float[Array, "2 B M G D"], KVCache]:
        q, kv = self.project(x, view, rope)
        if view.stored is not None:
            cache = cache.write(kv[None], view.page_table, jnp.where(view.stored, view.positions, -1), layer)
        if scratch is not None:
            kv = jax.lax.dynamic_update_slice_in_dim(scratch, kv, view.offset, axis=2)

        # A window follows positions, not places in the tree.
        starts = jnp.full_like(view.positions, view.first)
        if self.window is not None:
            starts = jnp.maximum(starts, view.positions - self.window + 1)
        mask = view.mask & (view.key_positions[:, None] >= starts[..., None])
        if self.causal:
            mask &= view.key_positions[:, None] <= view.positions[..., None]
        out = tree_attention(
            q, *kv, mask, cache.data, layer, view.page_table, starts, view.lengths,
            scale=self.head_dim**-0.5, backend=cache.backend,
        )  # fmt: skip
        return self.out(view.pack(out.reshape(*out.shape[:2], -1))), kv, cache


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
    ):
        norm = functools.partial(RMSNorm, weights, width=config.hidden_size, eps=config.norm_eps)
        self.input_norm = nnx.data(norm(f"{name}.{input_norm}") if input_norm else None)
        inputs = inputs or config.hidden_size
        self.attention = Attention(weights, f"{name}.self_attn", config, inputs, window, causal)
        self.mlp_norm = norm(f"{name}.post_attention_layernorm")
        self.mlp = MLP(weights, f"{name}.mlp", config)

    # Its own jit, with the layer's number as data, so that a deep model is traced and lowered once.
    @jax.jit
    def __call__(
        self,
        x: Float[Array, "T hidden"],
        attended: Float[Array, "T inputs"],
        view: View,
        rope: Float[Array, "2 B Q half"],
        cache: KVCache,
        layer: Int[Array, ""],
        scratch: Float[Array, "2 B M G D"] | None,
    ) -> tuple[Float[Array, "T hidden"], Float[Array, "2 B M G D"], KVCache]:
        if self.input_norm is not None:
            attended = self.input_norm(attended)
        update, kv, cache = self.attention(attended, view, rope, cache, layer, scratch)
        x += update
        return x + self.mlp(self.mlp_norm(x)), kv, cache

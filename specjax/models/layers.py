"""The layers that targets and drafters share. Activations are [T, width]: one row a token.

A product takes the norm before it and the activation or residual after it, so that a GPU runs each as one kernel.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from kernels_pallas.backend import Backend
from kernels_pallas.linear import linear, project_qkv
from kernels_pallas.tree_attention import tree_attention
from specjax.models.cache import KVCache
from specjax.models.config import ModelConfig
from specjax.models.view import View
from specjax.models.weights import Weights

KV = tuple[Float[Array, "B M G D"], Float[Array, "B M G D"]]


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


@functools.partial(jax.jit, static_argnums=0)
def _join(transpose: bool, *matrices: Float[Array, "_ inputs"]) -> Float[Array, "_ _"]:
    return jnp.concatenate(matrices).T if transpose else jnp.concatenate(matrices)


class Linear(nnx.Module):
    """x @ weight + bias. A CPU streams the weight fastest as checkpoints store it, [out, in]; others as [in, out]."""

    def __init__(
        self, matrices: Sequence[Float[Array, "_ inputs"]], bias: Float[Array, "outputs"] | None, backend: Backend
    ):
        """Joins projections of one input, each [out, in]."""
        self.backend = backend
        self.outputs_first = backend in ("reference", "tpu_interpret") and jax.default_backend() == "cpu"
        as_given = self.outputs_first and len(matrices) == 1  # so a tied head shares the embedding's memory
        self.weight = nnx.Param(matrices[0] if as_given else _join(not self.outputs_first, *matrices))
        self.bias = nnx.data(None if bias is None else nnx.Param(bias))

    @classmethod
    def load(cls, weights: Weights, outputs: Mapping[str, int], inputs: int, bias: bool = False) -> "Linear":
        matrices = [weights.take(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        biases = [weights.take(f"{name}.bias", size) for name, size in outputs.items() if bias]
        return cls(matrices, jnp.concatenate(biases) if bias else None, weights.backend)

    @property
    def outputs(self) -> int:
        return self.weight.shape[0 if self.outputs_first else 1]

    def only(self, outputs: slice | Int[Array, "outputs"], *others: "Linear") -> "Linear":
        """A copy with these of its outputs, followed by the same outputs of the others."""
        layers = (self, *others)
        rows = [x.weight[...][outputs] if self.outputs_first else x.weight[...][:, outputs].T for x in layers]
        biases = [x.bias[...][outputs] for x in layers if x.bias is not None]
        return Linear(rows, jnp.concatenate(biases) if biases else None, self.backend)

    def operands(self, norm: RMSNorm | None) -> dict[str, Any]:
        """Keywords for the ops of `kernels_pallas.linear`."""
        weight = self.weight[...].T if self.outputs_first else self.weight[...]
        own = {"weight": weight, "bias": None if self.bias is None else self.bias[...], "backend": self.backend}
        return own | ({} if norm is None else {"gain": norm.weight[...], "eps": norm.eps})

    def __call__(
        self, x: Float[Array, "*T inputs"], norm: RMSNorm | None = None, **options: Any
    ) -> Float[Array, "*T outputs"]:
        """The product of `norm(x)`. The options are `dtype`, `gated` and `residual`."""
        return linear(x.reshape(-1, x.shape[-1]), **self.operands(norm), **options).reshape(*x.shape[:-1], -1)


class MLP(nnx.Module):
    def __init__(self, weights: Weights, name: str, config: ModelConfig):
        hidden, inner = config.hidden_size, config.mlp_size
        both = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
        self.gate_up = Linear.load(weights, both, hidden, config.mlp_bias)
        self.down = Linear.load(weights, {f"{name}.down_proj": hidden}, inner, config.mlp_bias)

    def __call__(self, x: Float[Array, "T hidden"], norm: RMSNorm) -> Float[Array, "T hidden"]:
        """x plus the MLP of its norm."""
        return self.down(self.gate_up(x, norm, gated=True), residual=x)


class Attention(nnx.Module):
    def __init__(self, weights: Weights, name: str, config: ModelConfig, inputs: int, window: int | None, causal: bool):
        self.heads, self.eps, self.window, self.causal = config.heads, config.norm_eps, window, causal
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        sizes = {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
        self.qkv = Linear.load(weights, sizes, inputs, config.qkv_bias)
        self.out = Linear.load(weights, {f"{name}.o_proj": config.hidden_size}, queries, config.out_bias)
        gains = (weights.take(f"{name}.{x}_norm.weight", config.head_dim) for x in "qk" if config.qk_norm)
        self.head_gains = nnx.List([nnx.Param(gain) for gain in gains])

    def project(
        self, x: Float[Array, "T inputs"], norm: RMSNorm | None, view: View, rope: Float[Array, "2 T half"]
    ) -> tuple[Float[Array, "B Q H D"], KV]:
        """The queries of `norm(x)`, and its keys and values."""
        gains = tuple(gain[...] for gain in self.head_gains) or None
        options = self.qkv.operands(norm) | {"eps": self.eps, "heads": self.heads, "head_gains": gains}
        q, k, v = map(view.unpack, project_qkv(x, rope=rope, **options))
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
        out = tree_attention(
            q, *kv, mask, cache.data, layer, view.page_table, starts, view.lengths,
            scale=q.shape[-1] ** -0.5, backend=cache.backend,
        )  # fmt: skip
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
    ):
        norm = functools.partial(RMSNorm, weights, width=config.hidden_size, eps=config.norm_eps)
        self.input_norm = nnx.data(norm(f"{name}.{input_norm}") if input_norm else None)
        self.attention = Attention(weights, f"{name}.self_attn", config, inputs or config.hidden_size, window, causal)
        self.mlp_norm = norm(f"{name}.post_attention_layernorm")
        self.mlp = MLP(weights, f"{name}.mlp", config)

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
        q, kv = self.attention.project(attended, self.input_norm, view, rope)
        if view.stored is not None:
            cache = cache.write([kv], view.page_table, jnp.where(view.stored, view.positions, -1), layer)
        if scratch is not None:
            kv = jax.tree.map(
                lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, view.offset, 1), scratch, kv
            )
        x = self.attention.out(self.attention(q, kv, view, cache, layer), residual=x)
        return self.mlp(x, self.mlp_norm), kv, cache

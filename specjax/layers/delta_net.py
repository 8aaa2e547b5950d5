"""Gated DeltaNet: a recurrent layer in place of attention. `delta_rule` has the mathematics."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from kernels_pallas.backend import Backend
from kernels_pallas.delta_rule import FROM_ABOVE, FROM_ZERO, Places, Tokens, through_tiles, uses_kernel
from specjax.errors import ConfigError
from specjax.layers import delta_rule
from specjax.layers.batch import ForwardBatch
from specjax.layers.delta_rule import Memory, Steps
from specjax.layers.linear import Linear, Projection
from specjax.layers.norm import RMSNorm
from specjax.layers.recurrent import Advanced, Projected, Recurrent, RecurrentConfig, Tiles
from specjax.weights.sharding import Split
from specjax.weights.source import Weights
from specjax.weights.weight import Stored, Weight


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNetConfig(RecurrentConfig):
    name: str = "linear_attn"
    num_value_heads: int
    num_key_heads: int
    key_head_dim: int
    value_head_dim: int

    def __post_init__(self) -> None:
        if self.num_value_heads % self.num_key_heads or self.conv_kernel_dim < 2:
            raise ConfigError("linear_num_key_heads must divide the value heads, and linear_conv_kernel_dim exceed 1")

    @property
    def widths(self) -> dict[str, int]:
        """Of the input projections, by their letters: z gates the result, b gives the update's share, a the decay."""
        keys = self.num_key_heads * self.key_head_dim
        values = self.num_value_heads * self.value_head_dim
        return {"q": keys, "k": keys, "v": values, "z": values, "b": self.num_value_heads, "a": self.num_value_heads}

    @property
    def channels(self) -> int:
        return sum(self.widths[letter] for letter in "qkv")

    @property
    def matrix_shape(self) -> tuple[int, int, int]:
        return (self.num_value_heads, self.key_head_dim, self.value_head_dim)

    def has_kernel(self, backend: Backend, *, tile: int, dtype: DTypeLike) -> bool:
        """Its products have too few bits for a float32 model."""
        suits = uses_kernel(backend, width=tile, key_dim=self.key_head_dim, value_dim=self.value_head_dim)
        return suits and dtype != jnp.float32

    def build(self, weights: Weights, *, inputs: int, hidden: int, eps: float) -> "GatedDeltaNet":
        return GatedDeltaNet(weights, self, inputs=inputs, hidden=hidden, eps=eps)


class GatedDeltaNet(Recurrent):
    config: GatedDeltaNetConfig

    def __init__(self, weights: Weights, config: GatedDeltaNetConfig, *, inputs: int, hidden: int, eps: float):
        if config.num_key_heads % weights.shards:
            raise ConfigError(
                f"{weights.source}: tp_size {weights.shards} must divide {config.num_key_heads} key heads"
            )
        self.config = config
        name = config.name
        widths = config.widths

        def projection(letters: str) -> Linear:
            parts = [Projection(f"{name}.in_proj_{letter}", widths[letter], Split("heads")) for letter in letters]
            return Linear.load_joined(weights, parts, inputs=inputs)

        def kernel(letter: str) -> Weight:
            shape = (widths[letter], 1, config.conv_kernel_dim)
            return Weight.load(weights, Stored(f"{name}.conv1d_{letter}", shape, Split("heads")))

        self.qkvz = projection("qkvz")
        self.ba = projection("ba")
        self.conv = nnx.List([kernel(letter) for letter in "qkv"])
        self.log_rate = Weight.load(weights, Stored(f"{name}.A_log", (config.num_value_heads,), float32=True))
        self.dt_bias = Weight.load(weights, Stored(f"{name}.dt_bias", (config.num_value_heads,), float32=True))
        self.norm = RMSNorm(weights, f"{name}.norm", width=config.value_head_dim, eps=eps)
        self.out = Linear.load(weights, f"{name}.out_proj", inputs=widths["v"], outputs=hidden, split=Split("heads", 1))

    def _project(self, x: Float[Array, "T inputs"]) -> Projected:
        inputs, z = jnp.split(self.qkvz.local(x), [self.config.channels // self.out.shards], 1)
        return Projected(inputs=inputs, gate=z, rates=self.ba.local(x, dtype=jnp.float32))

    def _advance(
        self,
        convolved: Float[Array, "B Q C"],
        rates: Float[Array, "B Q _"],
        batch: ForwardBatch,
        *,
        inputs: Float[Array, "B M C"],
        matrix: Float[Array, "B H Dk Dv"],
        pending: Steps | None,
        continues: Bool[Array, "B"] | None,
    ) -> Advanced:
        tokens = self._tokens(convolved, rates)
        q, k = (x.repeat(self.config.num_value_heads // self.config.num_key_heads, 2) for x in (tokens.q, tokens.k))
        steps = Steps(inputs=inputs, keys=k, updates=tokens.v, decay=tokens.decay, total=tokens.decay)
        results = delta_rule.advance(
            matrix,
            q=q,
            v=tokens.v,
            beta=tokens.beta,
            steps=steps.among(pending, batch),
            mask=batch.mask,
            offset=batch.offset,
            continues=continues,
        )
        return Advanced(*results)

    def _through_tiles(
        self,
        inputs: Float[Array, "B Q C"],
        rates: Float[Array, "B Q _"],
        batch: ForwardBatch,
        *,
        tiles: Tiles,
        memory: Memory,
        layer: Int[Array, ""],
    ) -> tuple[Float[Array, "B Q H Dv"], Memory]:
        backend = self.out.backend
        if not self.config.has_kernel(backend, tile=inputs.shape[1], dtype=inputs.dtype):
            return super()._through_tiles(inputs, rates, batch, tiles=tiles, memory=memory, layer=layer)

        pages = memory.matrix.shape[1]  # of a layer. The kernel numbers those of all layers through
        sources = jnp.where(batch.lengths > 0, layer * pages + tiles.last_pages, FROM_ZERO)
        stops = tiles.stops
        places = Places(
            sources=sources if tiles.continues is None else jnp.where(tiles.continues, FROM_ABOVE, sources),
            pages=jnp.where(stops.pages < pages, layer * pages + stops.pages, -1),
            ends=stops.ends - batch.lengths[:, None],
        )
        tokens = self._tokens(self._convolve_tiles(inputs, tiles.before.tail), rates)
        heads, matrices = through_tiles(tokens, memory.matrix.reshape(-1, *memory.matrix.shape[2:]), places, backend)
        memory = memory._replace(matrix=matrices.reshape(memory.matrix.shape))
        return heads, delta_rule.store_tails(memory, layer, before=tiles.before.tail, inputs=inputs, stops=stops)

    def _finish(self, heads: Float[Array, "T H Dv"], gate: Float[Array, "T values"]) -> Float[Array, "T values"]:
        return self.norm(heads).reshape(gate.shape) * jax.nn.silu(gate)

    def _tokens(self, convolved: Float[Array, "B Q C"], rates: Float[Array, "B Q _"]) -> Tokens:
        config = self.config
        keys = config.widths["k"] // self.out.shards
        q, k, v = jnp.split(jax.nn.silu(convolved), [keys, 2 * keys], -1)
        b, a = jnp.split(rates, 2, -1)

        def unit_heads(x: Array) -> Array:
            heads = x.reshape(*x.shape[:2], -1, config.key_head_dim)
            return heads * lax.rsqrt((heads * heads).sum(-1, keepdims=True) + 1e-6)

        return Tokens(
            q=unit_heads(q) * config.key_head_dim**-0.5,
            k=unit_heads(k),
            v=v.reshape(*v.shape[:2], -1, config.value_head_dim),
            beta=jax.nn.sigmoid(b),
            decay=-jnp.exp(self._own_heads(self.log_rate)) * jax.nn.softplus(a + self._own_heads(self.dt_bias)),
        )

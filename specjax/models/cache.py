"""Paged K/V: the state that attention layers own."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from kernels_pallas import tree_attention as kernel
from kernels_pallas.backend import Backend
from specjax.models.config import ModelConfig
from specjax.models.sharding import spec


@dataclass(frozen=True)
class Pool:
    """The sizes of all device state. Target and drafter share page numbers, so one table serves both."""

    slots: int  # requests that can run at once
    context_length: int  # tokens in a request, prompt and output together
    pages: int
    page_size: int
    backend: Backend = "reference"

    @property
    def table_width(self) -> int:
        return -(-self.context_length // self.page_size)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KVCache:
    data: Float[Array, "L 2 pages P GD"]
    backend: Backend = field(metadata={"static": True})
    # Why this cache uses the reference although the pool asked for kernels. Start-up reports it.
    fallback: str | None = field(metadata={"static": True})
    shards: int = field(default=1, metadata={"static": True})  # devices that share its heads
    stripes: int = field(default=1, metadata={"static": True})  # devices that share each page's tokens

    @classmethod
    def create(cls, config: ModelConfig, pool: Pool, dtype: DTypeLike) -> "KVCache":
        reason = kernel.unsupported(pool.backend, dtype=dtype, head_dim=config.head_dim, page_size=pool.page_size)
        backend: Backend = "reference" if reason else pool.backend
        head_dim = kernel.padded_head_dim(backend, config.head_dim, config.kv_heads)
        shape = kernel.cache_shape(config.layers, pool.pages, pool.page_size, config.kv_heads, head_dim)
        return cls(jnp.zeros(shape, dtype), backend, reason)

    @property
    def page_size(self) -> int:
        return self.data.shape[3]

    @property
    def spec(self) -> PartitionSpec:
        return spec(None, None, None, "page_tokens", "kv_heads", shards=self.shards)

    def write(
        self,
        layers: Sequence[tuple[Float[Array, "B Q G D"], Float[Array, "B Q G D"]]],
        page_table: Int[Array, "B W"],
        positions: Int[Array, "B Q"],
        first_layer: int | Int[Array, ""] = 0,
    ) -> "KVCache":
        """Stores the keys and values of consecutive layers at each token's position, unless that is negative."""
        pages = jnp.take_along_axis(page_table, positions // self.page_size, axis=1, mode="clip")
        rows = jnp.where(positions >= 0, pages * self.page_size + positions % self.page_size, -1)
        kv = jnp.stack([x for keys_and_values in layers for x in keys_and_values])
        kv = kv.reshape(len(layers), 2, -1, *kv.shape[3:])
        return dataclasses.replace(self, data=kernel.write_cache(self.data, kv, rows.reshape(-1), first_layer))

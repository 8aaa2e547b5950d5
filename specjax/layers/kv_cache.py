"""The state of attention layers: keys and values in pages, or latents that are both."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float, Int

from kernels_pallas import mesh
from kernels_pallas import tree_attention as kernel
from kernels_pallas.backend import Backend
from kernels_pallas.mesh import CP
from specjax.errors import ConfigError
from specjax.layers.batch import ForwardBatch
from specjax.layers.cache import Accepted, CacheConfig, LayerState
from specjax.weights.sharding import constrain, spec
from specjax.weights.source import Weights
from specjax.weights.weight import Stored, Weight

KV = tuple[Float[Array, "B M G D"], ...]  # a plane of keys and one of values, or one plane of latents
FP8 = jnp.float8_e4m3fn


class KVShape(NamedTuple):
    """What one layer keeps of one token."""

    planes: int
    heads: int
    head_dim: int


def rounded_to_fp8(x: Float[Array, "*s"]) -> Float[Array, "*s"]:
    """The nearest FP8 value, in x's dtype. It is arithmetic, since XLA may drop a conversion there and back."""
    fp8 = jnp.finfo(FP8)
    wide = x.astype(jnp.float32).clip(float(fp8.min), float(fp8.max))
    step = float(fp8.smallest_subnormal)
    normal = lax.reduce_precision(wide, 8, fp8.nmant)
    return jnp.where(abs(wide) < float(fp8.smallest_normal), jnp.round(wide / step) * step, normal).astype(x.dtype)


class CacheScales(nnx.Module):
    """The units in which an FP8 cache holds one layer's keys and values. Without them it holds them as they are.

    They are folded into the queries and the result, so neither the cache nor a kernel knows of them.
    """

    def __init__(self, weights: Weights, name: str, shape: KVShape):
        self.planes = nnx.List[Weight]()  # each with one scale, or one for each key/value head
        names = [f"{name}.{letter}_scale" for letter in "kv"[: shape.planes]]
        if weights.precision.fp8_cache and weights.precision.cache_scales and weights.prefix + names[0] in weights:
            for own in names:
                sides = (1,) if weights.shapes.get(weights.prefix + own) == (1,) else (shape.heads,)
                self.planes.append(Weight.load(weights, Stored(own, sides, float32=True)))
                if not (np.asarray(self.planes[-1][...]) > 0).all():
                    raise ConfigError(f"{weights.source}: tensor {weights.prefix}{own} must be positive")

    def into_units(self, q: Float[Array, "*T H D"], kv: KV) -> tuple[Float[Array, "*T H D"], KV]:
        if not len(self.planes):
            return q, kv
        planes = tuple((x / _by_head(scale, x)).astype(x.dtype) for x, scale in zip(kv, self.planes, strict=True))
        return (q * _by_head(self.planes[0], q)).astype(q.dtype), planes

    def out_of_units(self, heads: Float[Array, "*T H D"]) -> Float[Array, "*T H D"]:
        return (heads * _by_head(self.planes[-1], heads)).astype(heads.dtype) if len(self.planes) else heads


def _by_head(scales: Weight, x: Float[Array, "*T heads D"]) -> Float[Array, "heads 1"]:
    return scales[...].repeat(x.shape[-2] // scales.shape[0])[:, None]


class Visible(NamedTuple):
    """The keys that each query sees."""

    starts: Int[Array, "B Q"]  # the cached positions from this one
    ends: Int[Array, "B"]  # to before this one
    mask: Bool[Array, "B Q M"]  # and these pending keys


class KVState(LayerState):
    """What an attention layer needs of its state. Training passes in one whose `attend` has a gradient."""

    def store(self, kv: KV, batch: ForwardBatch, layer: Int[Array, ""]) -> Self:
        """Writes the batch's `stored` tokens."""
        raise NotImplementedError

    def attend(
        self,
        q: Float[Array, "B Q H D"],
        kv: KV,
        *,
        visible: Visible,
        batch: ForwardBatch,
        layer: Int[Array, ""],
        scale: float,
        sinks: Float[Array, "H"] | None,
    ) -> Float[Array, "B Q H D"]:
        """Softmax attention over the stored keys and the pending `kv`. A sink is a logit with no value."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class PagedKVSpec:
    shape: KVShape  # with at least one head for each shard
    dtype: np.dtype
    shards: int  # devices that share the heads
    in_window_pool: bool  # whether its pages are those of the sliding layers' own pool
    fp8: bool = False  # whether the pages hold FP8 in place of `dtype`

    def init(self, config: CacheConfig, layers: int) -> "PagedKV":
        planes, heads, head_dim = self.shape
        cp_size = mesh.size(CP)
        if config.page_size % cp_size:
            raise ConfigError(f"page_size {config.page_size} must be a multiple of cp_size {cp_size}")
        cache_dtype = FP8 if self.fp8 else self.dtype
        backend, reason = kernel.kernel_for(
            config.backend,
            dtype=self.dtype,
            head_dim=head_dim,
            page_size=config.page_size // cp_size,
            planes=planes,
            cache_dtype=cache_dtype,
        )
        shape = kernel.cache_shape(
            layers=layers,
            pages=config.window_pages if self.in_window_pool else config.pages,
            page_size=config.page_size,
            kv_heads=heads,
            head_dim=kernel.padded_head_dim(backend, head_dim, heads // self.shards),
            planes=planes,
        )
        return PagedKV(
            data=constrain(jnp.zeros(shape, cache_dtype), _data_spec(self.shards)),
            backend=backend,
            unsupported=reason,
            shards=self.shards,
            cp_size=cp_size,
            in_window_pool=self.in_window_pool,
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class PagedKV(KVState):
    data: Float[Array, "L planes pages P GD"]
    backend: Backend = field(metadata={"static": True})
    unsupported: str | None = field(metadata={"static": True})  # why that is not the backend asked for
    shards: int = field(metadata={"static": True})  # devices that share its heads
    cp_size: int = field(metadata={"static": True})  # devices that each hold a stripe of every page
    in_window_pool: bool = field(metadata={"static": True})

    @property
    def page_size(self) -> int:
        return self.data.shape[3]

    def specs(self) -> list[PartitionSpec]:
        return [_data_spec(self.shards)]

    def pending_spec(self) -> PartitionSpec:
        return self._kv_spec

    def commit(self, pending: Sequence[KV], accepted: Accepted) -> Self:
        return self._write(pending, self._table(accepted), accepted.positions, first_layer=0)

    def commit_stacked(self, pending: KV, accepted: Accepted, *, layers: int) -> Self:
        """To cut the layers apart and join them again would cost the compiler seconds."""
        return self.commit([tuple(plane.reshape(-1, *plane.shape[2:]) for plane in pending)], accepted)

    def store(self, kv: KV, batch: ForwardBatch, layer: Int[Array, ""]) -> Self:
        return self._write([kv], self._table(batch), batch.stored_positions, first_layer=layer)

    def attend(
        self,
        q: Float[Array, "B Q H D"],
        kv: KV,
        *,
        visible: Visible,
        batch: ForwardBatch,
        layer: Int[Array, ""],
        scale: float,
        sinks: Float[Array, "H"] | None,
    ) -> Float[Array, "B Q H D"]:
        def local(data: Array, q: Array, kv: KV, sinks: Array | None, replicated: tuple) -> Array:
            visible, layer, table = replicated
            kv = tuple(map(self.as_held, kv))  # or a token would depend on which of its ancestors were drafts
            stripe: Array | int = 0
            if self.cp_size > 1:
                stripe = lax.axis_index(CP)
                visible = self._within_stripe(visible, stripe)
            attention = functools.partial(
                kernel.tree_attention,
                q,
                kv[0],
                kv[-1],
                mask=visible.mask,
                cache=data,
                layer=layer,
                page_table=table,
                starts=visible.starts,
                lengths=visible.ends,
                scale=scale,
                backend=self.backend,
            )
            if self.cp_size == 1 and sinks is None:
                return attention()
            out, log_total = attention(partial=True)
            return self._merge(out, log_total, stripe=stripe, sinks=sinks).astype(q.dtype)

        heads = spec(None, None, "heads", shards=self.shards)
        specs = (_data_spec(self.shards), heads, self._kv_spec, spec("heads", shards=self.shards), PartitionSpec())
        return mesh.on_shards(local, specs, heads)(self.data, q, kv, sinks, (visible, layer, self._table(batch)))

    def _within_stripe(self, visible: Visible, stripe: Int[Array, ""] | int) -> Visible:
        """A device's own tokens make a context of their own, in order. The first device also takes the pending keys."""
        size = self.page_size // self.cp_size

        def own_tokens_before(position: Array) -> Array:
            return position // self.page_size * size + jnp.clip(position % self.page_size - stripe * size, 0, size)

        return Visible(own_tokens_before(visible.starts), own_tokens_before(visible.ends), visible.mask & (stripe == 0))

    def _merge(
        self,
        out: Float[Array, "B Q H D"],
        log_total: Float[Array, "B Q H 1"],
        *,
        stripe: Int[Array, ""] | int,
        sinks: Float[Array, "H"] | None,
    ) -> Float[Array, "B Q H D"]:
        """One softmax from each stripe's own, and the sinks."""
        totals = lax.all_gather(log_total, CP) if self.cp_size > 1 else log_total[None]
        if sinks is not None:
            totals = jnp.concatenate([totals, jnp.broadcast_to(sinks[:, None], totals[:1].shape)])
        out = out * jax.nn.softmax(totals, 0)[stripe]
        return lax.psum(out, CP) if self.cp_size > 1 else out

    def _write(
        self,
        layers: Sequence[KV],
        table: Int[Array, "B W"],
        positions: Int[Array, "B Q"],
        *,
        first_layer: int | Int[Array, ""],
    ) -> Self:
        """Stores the keys and values of consecutive layers at each token's position, unless that is negative.

        An entry of `layers` may hold several layers, each with its B rows.
        """
        size = self.page_size // self.cp_size

        def local(data: Array, layers: Sequence[KV], replicated: tuple) -> Array:
            table, positions, first_layer = replicated
            pages = jnp.take_along_axis(table, positions // self.page_size, axis=1, mode="clip")
            offsets = positions % self.page_size
            kept = positions >= 0
            if self.cp_size > 1:
                kept &= offsets // size == lax.axis_index(CP)
                offsets %= size
            kv = jnp.stack([plane for planes in layers for plane in planes])
            by_layer = (data.shape[1], positions.size, *kv.shape[3:])
            kv = kv.reshape(len(layers), by_layer[0], -1, *by_layer[1:]).swapaxes(1, 2).reshape(-1, *by_layer)
            rows = jnp.where(kept, pages * size + offsets, -1).reshape(-1)
            return kernel.write_cache(data, self.as_held(kv), rows, first_layer, backend=self.backend)

        where = _data_spec(self.shards)
        write = mesh.on_shards(local, (where, self._kv_spec, PartitionSpec()), where)
        return dataclasses.replace(self, data=write(self.data, layers, (table, positions, first_layer)))

    def as_held(self, x: Float[Array, "*s"]) -> Float[Array, "*s"]:
        return rounded_to_fp8(x) if self.data.dtype == FP8 else x

    @property
    def _kv_spec(self) -> PartitionSpec:
        return spec(None, None, "kv_heads", shards=self.shards)

    def _table(self, tables: ForwardBatch | Accepted) -> Int[Array, "B W"]:
        table = tables.window_table if self.in_window_pool else tables.page_table
        assert table is not None
        return table


def _data_spec(shards: int) -> PartitionSpec:
    return spec(None, None, None, "page_tokens", "kv_heads", shards=shards)

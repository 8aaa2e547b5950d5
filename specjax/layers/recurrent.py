"""What recurrent layers have in common: a short convolution, a matrix for each head, and their state in pages."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from kernels_pallas.backend import Backend
from kernels_pallas.mesh import TP, on_shards
from specjax.layers import delta_rule
from specjax.layers.batch import ForwardBatch
from specjax.layers.cache import Accepted, CacheConfig, LayerState
from specjax.layers.delta_rule import Memory, Steps, Stops
from specjax.layers.linear import stream_spec
from specjax.layers.mixer import LayerOutput, Mixer, MixerConfig
from specjax.layers.norm import RMSNorm, normed
from specjax.weights.sharding import constrain, spec
from specjax.weights.weight import Weight, specs_of


@dataclass(frozen=True, kw_only=True)
class RecurrentConfig(MixerConfig):
    conv_kernel_dim: int

    @property
    def page_size(self) -> int:
        """Each page holds a state, which is as large as the keys and values of thousands of tokens."""
        return 1024

    @property
    def lags(self) -> int:
        """The earlier tokens that the convolution reads."""
        return self.conv_kernel_dim - 1

    @property
    def channels(self) -> int:
        """Of the convolution."""
        raise NotImplementedError

    @property
    def matrix_shape(self) -> tuple[int, int, int]:
        """Heads, a key's size and a value's."""
        raise NotImplementedError

    @property
    def key_heads(self) -> int:
        """In its `Steps`. Where they are fewer than the matrices, neighbours share one."""
        return self.matrix_shape[0]

    def has_kernel(self, backend: Backend, *, tile: int, dtype: DTypeLike) -> bool:
        """Whether one reads prompts, in tiles of this many tokens."""
        return False


@dataclass(frozen=True, kw_only=True)
class RecurrentSpec:
    layer: RecurrentConfig
    dtype: np.dtype
    shards: int

    def init(self, config: CacheConfig, layers: int) -> "RecurrentState":
        where = _memory_specs(self.shards)
        matrix = jnp.zeros((layers, config.pages, *self.layer.matrix_shape), jnp.float32)
        tail = jnp.zeros((layers, config.pages, self.layer.lags, self.layer.channels), self.dtype)
        memory = Memory(constrain(matrix, where.matrix), constrain(tail, where.tail))
        return RecurrentState(memory=memory, page_size=config.page_size, shards=self.shards)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class RecurrentState(LayerState):
    memory: Memory  # [layers, pages, ...]: the state after each page's newest token
    page_size: int = field(metadata={"static": True})
    shards: int = field(metadata={"static": True})

    def specs(self) -> list[PartitionSpec]:
        return list(_memory_specs(self.shards))

    def pending_spec(self) -> PartitionSpec:
        return _steps_spec(self.shards)

    def commit(self, pending: Sequence[Steps], accepted: Accepted) -> Self:
        def local(memory: Memory, pending: Sequence[Steps], accepted: Accepted) -> Memory:
            return delta_rule.commit(
                memory, pending, table=accepted.page_table, positions=accepted.positions, page_size=self.page_size
            )

        where = _memory_specs(self.shards)
        commit = on_shards(local, (where, _steps_spec(self.shards), PartitionSpec()), where)
        return dataclasses.replace(self, memory=commit(self.memory, pending, accepted))


def _memory_specs(shards: int) -> Any:
    matrix: Any = spec(None, None, "heads", shards=shards)
    tail: Any = spec(None, None, None, "heads", shards=shards)
    return Memory(matrix, tail)


def _steps_spec(shards: int) -> PartitionSpec:
    return spec(None, None, "heads", shards=shards)


class Projected(NamedTuple):
    inputs: Float[Array, "T C"]  # of the convolution
    gate: Float[Array, "T values"]
    rates: Float[Array, "T _"]  # float32, from which each head's decay and update follow


class Advanced(NamedTuple):
    heads: Float[Array, "B Q H Dv"]
    steps: Steps
    matrix: Float[Array, "B H Dk Dv"]  # from which each row started


class Tiles(NamedTuple):
    """Rows of consecutive tokens that are stored at once, and where their states come from and go."""

    before: Memory  # but for the matrix of a row that `continues`
    last_pages: Int[Array, "B"]  # from which that is recalled
    continues: Bool[Array, "B"] | None
    stops: Stops


class Recurrent(Mixer):
    """A subclass says how tokens are projected, how they change the matrix, and how the heads' results become a row.

    Those methods see one device's heads.
    """

    config: RecurrentConfig
    conv: nnx.List[Weight]  # kernels [channels, 1, taps], in the order of the inputs

    def state_spec(self, config: CacheConfig) -> RecurrentSpec:
        return RecurrentSpec(layer=self.config, dtype=self.out.weight.dtype, shards=self.out.shards)

    def empty_pending(self, rows: int, tokens: int) -> Steps:
        heads, key_dim, value_dim = self.config.matrix_shape
        return Steps(
            inputs=jnp.zeros((rows, tokens, self.config.channels), self.out.weight.dtype),
            keys=jnp.zeros((rows, tokens, self.config.key_heads, key_dim), jnp.float32),
            updates=jnp.zeros((rows, tokens, heads, value_dim), jnp.float32),
            decay=jnp.zeros((rows, tokens, heads), jnp.float32),
            total=jnp.zeros((rows, tokens, heads), jnp.float32),
        )

    def __call__(
        self,
        x: Float[Array, "T inputs"],
        norm: RMSNorm | None,
        batch: ForwardBatch,
        *,
        state: RecurrentState,
        layer: Int[Array, ""],
        pending: Steps | None,
    ) -> LayerOutput:
        shards = self.out.shards
        sequence_parallel = batch.sequence_parallel(shards)

        def local(own: Recurrent, x: Array, memory: Memory, pending: Steps | None, replicated: tuple) -> tuple:
            norm, batch, layer = replicated
            x = normed(x, norm)
            if sequence_parallel:
                x = lax.all_gather(x, TP, tiled=True)
            return own._mix(x, batch, memory=memory, layer=layer, pending=pending, page_size=state.page_size)

        memory_specs = _memory_specs(shards)
        steps_spec = _steps_spec(shards)
        in_specs = (specs_of(self), stream_spec(shards, sequence_parallel), memory_specs, steps_spec, PartitionSpec())
        run = on_shards(local, in_specs, (spec(None, "heads", shards=shards), memory_specs, steps_spec))
        y, memory, steps = run(self, x, state.memory, pending, (norm, batch, layer))
        return LayerOutput(y, dataclasses.replace(state, memory=memory), steps)

    def _mix(
        self,
        x: Float[Array, "T inputs"],
        batch: ForwardBatch,
        *,
        memory: Memory,
        layer: Int[Array, ""],
        pending: Steps | None,
        page_size: int,
    ) -> tuple[Float[Array, "T values"], Memory, Steps | None]:
        """One device's heads. Stored tokens leave nothing pending."""
        projected = self._project(x)
        inputs = batch.unpack(projected.inputs)
        rates = batch.unpack(projected.rates)
        before = delta_rule.recall(memory, layer, table=batch.page_table, lengths=batch.lengths, page_size=page_size)
        if batch.stored is None:
            if pending is not None:
                inputs = batch.among_pending(pending.inputs, inputs)
            convolved = self._convolve(inputs, before.tail, batch)
            heads, pending, _ = self._advance(
                convolved, rates, batch, inputs=inputs, matrix=before.matrix, pending=pending, continues=None
            )
        else:
            assert pending is None
            tiles = self._tiles(inputs, batch, memory=memory, before=before, page_size=page_size)
            heads, memory = self._through_tiles(inputs, rates, batch, tiles=tiles, memory=memory, layer=layer)
        y = self._finish(batch.pack(heads), projected.gate.astype(jnp.float32))
        return y.astype(x.dtype), memory, pending

    def _tiles(
        self, inputs: Float[Array, "B Q C"], batch: ForwardBatch, *, memory: Memory, before: Memory, page_size: int
    ) -> Tiles:
        continues = self._continues(batch, page_size)
        if continues is not None:
            tail_above = jnp.roll(inputs[:, -self.config.lags :], 1, 0)
            before = before._replace(tail=jnp.where(continues[:, None, None], tail_above, before.tail))
        continued = False if continues is None else jnp.roll(continues, -1)
        table = batch.page_table
        return Tiles(
            before=before,
            last_pages=delta_rule.last_pages(table, batch.lengths, page_size),
            continues=continues,
            stops=Stops.of(memory, batch.stored_positions, table=table, page_size=page_size, continued=continued),
        )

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
        before = tiles.before
        convolved = self._convolve_tiles(inputs, before.tail)
        heads, steps, matrix = self._advance(
            convolved, rates, batch, inputs=inputs, matrix=before.matrix, pending=None, continues=tiles.continues
        )
        before = before._replace(matrix=matrix)
        return heads, delta_rule.store(memory, layer, before=before, steps=steps, stops=tiles.stops)

    def _own_heads(self, weight: Weight) -> Float[Array, "H"]:
        shards = self.out.shards
        return weight[...].reshape(shards, -1)[lax.axis_index(TP) if shards > 1 else 0]

    def _continues(self, batch: ForwardBatch, page_size: int) -> Bool[Array, "B"] | None:
        """Whether each row goes on where the row above it ends, as the tiles of a prompt do. None if no row can."""
        rows, width = batch.positions.shape
        if batch.stored is None or rows == 1 or width < self.config.lags:
            return None
        edges = batch.lengths[:, None] - 1 + jnp.array([0, width])  # the token before a row, and the row's last
        page_before, last_page = jnp.take_along_axis(batch.page_table, edges // page_size, 1, mode="clip").T
        adjacent = (edges[:, 0] == jnp.roll(edges[:, 1], 1)) & (page_before == jnp.roll(last_page, 1))
        both_real = batch.stored[:, 0] & jnp.roll(batch.stored[:, -1], 1)
        return adjacent & both_real & (jnp.arange(rows) > 0)

    def _convolve(
        self, inputs: Float[Array, "B M C"], tail: Float[Array, "B lags C"], batch: ForwardBatch
    ) -> Float[Array, "B Q C"]:
        """Over each token's inputs and those of its nearest ancestors."""
        window = delta_rule.inputs_at(
            batch.positions[..., None] + jnp.arange(-self.config.lags, 1),
            visible=batch.mask,
            positions=batch.key_positions,
            inputs=inputs,
            tail=tail,
            lengths=batch.lengths,
        )
        return (window.astype(jnp.float32) * self._taps()).sum(2)

    def _convolve_tiles(self, inputs: Float[Array, "B Q C"], tail: Float[Array, "B lags C"]) -> Float[Array, "B Q C"]:
        """`_convolve` for consecutive tokens, whose windows need no gather."""
        width = inputs.shape[1]

        def moved(x: Array, first: int) -> Array:
            """Its tokens from place `first` on, with zeros around them. XLA would store a concatenation."""
            return lax.pad(x, x.dtype.type(0), [(0, 0, 0), (first, width - first - x.shape[1], 0), (0, 0, 0)])

        lags = self.config.lags
        earlier = (moved(inputs, lag) + moved(tail, lag - lags) for lag in range(lags, 0, -1))
        terms = (x.astype(jnp.float32) * tap for x, tap in zip((*earlier, inputs), self._taps(), strict=True))
        return functools.reduce(jnp.add, terms)

    def _taps(self) -> Float[Array, "taps C"]:
        return jnp.concatenate([part[:, 0] for part in self.conv]).T

    def _project(self, x: Float[Array, "T inputs"]) -> Projected:
        raise NotImplementedError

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
        """A row that `continues` the one above starts from that one's last matrix, and not from its own `matrix`."""
        raise NotImplementedError

    def _finish(self, heads: Float[Array, "T H Dv"], gate: Float[Array, "T values"]) -> Float[Array, "T values"]:
        raise NotImplementedError

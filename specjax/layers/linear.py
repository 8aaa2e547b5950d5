"""The product of activations and a weight, whole or split over a mesh.

A product takes the norm before it and the activation or residual after it, so that a GPU runs all as one kernel.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from kernels_pallas.backend import Backend
from kernels_pallas.linear import LowRank, linear
from kernels_pallas.mesh import TP, on_shards
from kernels_pallas.quantised import Matrix, Quantised, dequantise
from specjax.layers.norm import RMSNorm, normed
from specjax.weights.quantised import Scheme, quantise
from specjax.weights.sharding import FEATURES, VOCAB, Split, spec, whole
from specjax.weights.source import Weights
from specjax.weights.weight import Computed, Recipe, Stored, Values, Weight, specs_of

_WHOLE = PartitionSpec()


class Projection(NamedTuple):
    """A matrix [outputs, inputs] of a checkpoint, with its bias if it has one."""

    name: str
    outputs: int
    split: Split | None = None
    adapt: Callable[[Recipe], Recipe] | None = None  # reorders the rows of the matrix and the bias as they load


@nnx.register_data_type
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Adapters:
    """The factors of all LoRA adapters for one product, as in `LowRank`, split as its weight is."""

    down: Weight
    up: Weight
    widths: tuple[int, ...] = dataclasses.field(metadata={"static": True})  # of each projection, on one device
    ids: Int[Array, "T"] | None = None  # only within a pass that uses adapters

    def for_rows(self, rows: int) -> LowRank:
        """Inside `on_shards`, where a device may have only its share of the pass's rows."""
        assert self.ids is not None
        ids = self.ids if rows == len(self.ids) else self.ids.reshape(-1, rows)[lax.axis_index(TP)]
        return LowRank(down=self.down[...], up=self.up[...], ids=ids, widths=self.widths)


class _Layout(NamedTuple):
    """How a `Linear` keeps its weight."""

    backend: Backend
    split: Split | None  # of the matrix as checkpoints store it: axis 0 is its outputs, and axis 1 its inputs
    shards: int
    outputs_first: bool  # if it is packed or on a CPU. Other devices stream it fastest as [inputs, outputs]

    @classmethod
    def of(cls, backend: Backend, split: Split | None, shards: int, *, packed: bool) -> "_Layout":
        on_cpu = backend in ("reference", "tpu_interpret") and jax.default_backend() == "cpu"
        return cls(backend, split, shards if split else 1, outputs_first=on_cpu or packed)

    @property
    def output_axis(self) -> str | None:
        return self.split.name if self.split and self.split.axis == 0 else None

    @property
    def input_axis(self) -> str | None:
        return self.split.name if self.split and self.split.axis == 1 else None

    @property
    def weight_split(self) -> Split | None:
        if self.split is None or self.outputs_first:
            return self.split
        return dataclasses.replace(self.split, axis=1 - self.split.axis)

    @property
    def bias_split(self) -> Split | None:
        return self.split if self.output_axis else None

    def spec(self, *axes: str | None) -> PartitionSpec:
        return spec(*axes, shards=self.shards)


def _join_matrices(layout: _Layout, *matrices: Float[Array, "_ inputs"]) -> Array:
    if layout.outputs_first and len(matrices) == 1:
        return matrices[0]  # so a tied head shares the embedding's memory
    return _join(not layout.outputs_first, layout.spec(layout.output_axis, layout.input_axis), *matrices)


def _join_biases(layout: _Layout, *biases: Float[Array, "_"]) -> Array:
    return _join(False, layout.spec(layout.output_axis), *biases)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _join(transpose: bool, where: PartitionSpec, *parts: Array) -> Array:
    """Each device joins its own shards, so that it holds its heads' queries, then their keys, then their values."""

    def local(*parts: Array) -> Array:
        joined = jnp.concatenate(parts)
        return joined.T if transpose else joined

    return on_shards(local, where, PartitionSpec(*reversed(where)) if transpose else where)(*parts)


class Linear(nnx.Module):
    """x @ weight + bias. Split by outputs, it gives each device its own columns. Split by inputs, it sums theirs."""

    def __init__(self, weight: Weight, bias: Weight | None, *, layout: _Layout, outputs: int | None):
        self.weight = weight
        self.bias = nnx.data(bias)
        self.adapters: Adapters | None = nnx.data(None)
        self.layout = layout
        columns = weight.shape[0 if layout.outputs_first else 1]
        self.outputs = outputs or columns  # any further columns are padding

    @classmethod
    def load(
        cls, weights: Weights, name: str, *, inputs: int, outputs: int, bias: bool = False, split: Split | None = None
    ) -> "Linear":
        return cls.load_joined(weights, [Projection(name, outputs, split)], inputs=inputs, bias=bias)

    @classmethod
    def load_joined(
        cls, weights: Weights, projections: Sequence[Projection], *, inputs: int, bias: bool = False
    ) -> "Linear":
        """Several projections of one input, as one product."""
        first = projections[0].split
        own_inputs = first.shard_length(inputs, weights.shards) if first and first.axis == 1 else inputs
        scheme = weights.scheme_for([f"{projection.name}.weight" for projection in projections], own_inputs)
        layout = _Layout.of(weights.backend, first, weights.shards, packed=scheme is not None)
        matrices: list[Recipe] = []
        biases: list[Recipe] = []
        for name, outputs, split, adapt in projections:
            matrix = Stored(f"{name}.weight", (outputs, inputs), split, scheme=scheme)
            vector = Stored(f"{name}.bias", (outputs,), split if layout.output_axis else None)
            matrices.append(adapt(matrix) if adapt else matrix)
            biases.append(adapt(vector) if adapt else vector)
        weight = Computed(_join_matrices, tuple(matrices), (layout,), split=layout.weight_split)
        joined_bias = Computed(_join_biases, tuple(biases), (layout,), split=layout.bias_split)
        return cls(
            Weight.load(weights, weight, scheme),
            Weight.load(weights, joined_bias) if bias else None,
            layout=layout,
            outputs=projections[0].outputs if len(projections) == 1 else None,
        )

    @classmethod
    def derived(
        cls,
        matrices: Sequence[Values],
        biases: Sequence[Float[Array, "_"]] = (),
        *,
        backend: Backend,
        split: Split,
        shards: int,
        outputs: int | None = None,
        packed_as: Weight | None = None,
    ) -> "Linear":
        """From matrices [_, inputs] that are on the device, and split already. Packed ones come from `packed_as`."""
        packed = isinstance(matrices[0], Quantised)
        layout = _Layout.of(backend, split, shards, packed=packed)
        values = jax.tree.map(functools.partial(_join_matrices, layout), *matrices)
        weight = Weight(values, split=layout.weight_split, shards=shards)
        if packed_as is not None and packed:
            weight = dataclasses.replace(weight, scheme=packed_as.scheme, widens_to=packed_as.dtype)
        bias = Weight(_join_biases(layout, *biases), split=layout.bias_split, shards=shards) if biases else None
        return cls(weight, bias, layout=layout, outputs=outputs)

    @property
    def backend(self) -> Backend:
        return self.layout.backend

    @property
    def shards(self) -> int:
        return self.layout.shards

    def only(self, ids: slice | Int[Array, "outputs"]) -> "Linear":
        """A copy of a head with these of its outputs."""
        rows = self._rows(ids)
        matrix, *bias = jax.tree.map(lambda x: VOCAB.apply(x, self.shards), rows)
        outputs = len(jax.tree.leaves(rows)[0])
        return Linear.derived(
            [matrix],
            bias,
            backend=self.backend,
            split=VOCAB,
            shards=self.shards,
            outputs=outputs,
            packed_as=self.weight,
        )

    def quantised(self, scheme: Scheme | None) -> "Linear":
        """A packed copy of a head. It is the head itself if that is packed already, or cannot be."""
        if scheme is None or self.weight.scheme:
            return self
        matrix = self.weight[...] if self.layout.outputs_first else self.weight[...].T
        if not scheme.holds(matrix.shape[1]):
            return self
        layout = self.layout._replace(outputs_first=True)
        values = quantise(matrix, scheme=scheme, where=layout.spec(layout.output_axis))
        weight = Weight(values, split=layout.weight_split, shards=self.shards, scheme=scheme, widens_to=matrix.dtype)
        return Linear(weight, self.bias, layout=layout, outputs=self.outputs)

    @staticmethod
    def join_tails(layers: Sequence["Linear"], skipped: int) -> "Linear":
        """One layer of all these layers' outputs, less the first `skipped` of each. It is packed if all are alike."""
        first = layers[0]
        tail = slice(skipped // first.shards, None)
        where = first.layout.spec(first.layout.output_axis)
        parts = [on_shards(lambda own: own._rows(tail), (specs_of(layer),), where)(layer) for layer in layers]
        matrices = [part[0] for part in parts]
        if len({layer.weight.scheme for layer in layers}) > 1:
            matrices = [dequantise(x, first.weight.dtype) if isinstance(x, Quantised) else x for x in matrices]
        return Linear.derived(
            matrices,
            [] if first.bias is None else [part[1] for part in parts],
            backend=first.backend,
            split=Split("kv_heads"),
            shards=first.shards,
            packed_as=first.weight,
        )

    def _rows(self, outputs: slice | Int[Array, "outputs"]) -> list[Any]:
        """These rows of the matrix as checkpoints store it, and then of the bias if there is one."""
        if self.layout.outputs_first:
            matrix = jax.tree.map(lambda leaf: leaf[outputs], self.weight.values)
        else:
            matrix = self.weight[:, outputs].T
        return [matrix] if self.bias is None else [matrix, self.bias[outputs]]

    @property
    def ahead(self) -> Matrix | None:
        """What the product before this one may take as its `ahead`. It is None where that would gain nothing."""
        return self.weight.values if self.backend == "gpu" and self.shards == 1 else None

    def local(
        self, x: Float[Array, "T inputs"], norm: RMSNorm | None = None, op: Callable[..., Any] = linear, **options: Any
    ) -> Any:
        """The product with one device's shard, inside `on_shards`. Every product of a `Linear` is made here.

        `op` is one of `kernels_pallas.linear`'s, and `options` are its keywords.
        """
        operands: dict[str, Any] = {"bias": None if self.bias is None else self.bias[...]}
        if norm is not None:
            operands |= {"gain": norm.weight[...], "eps": norm.eps}
        if self.adapters is not None and self.adapters.ids is not None:
            operands["low_rank"] = self.adapters.for_rows(len(x))
        weight = self.weight.values
        if self.layout.outputs_first and not isinstance(weight, Quantised):
            weight = weight.T
        return op(x, weight, backend=self.backend, **(operands | options))

    def by_columns(
        self,
        function: Callable[..., Any],
        x: Float[Array, "T inputs"],
        norm: RMSNorm | None,
        *others: Any,
        sequence_parallel: bool = False,
    ) -> Any:
        """`function(shard, x, norm, *others)` on each device. Its results' second axis is split as the outputs are."""

        def local(shard: Linear, x: Array, norm: RMSNorm | None, others: tuple) -> Any:
            if sequence_parallel:
                return function(shard, lax.all_gather(normed(x, norm), TP, tiled=True), None, *others)
            return function(shard, x, norm, *others)

        specs = (specs_of(self), stream_spec(self.shards, sequence_parallel), _WHOLE, _WHOLE)
        return on_shards(local, specs, self.layout.spec(None, self.layout.output_axis))(self, x, norm, others)

    def __call__(
        self,
        x: Float[Array, "*T inputs"],
        norm: RMSNorm | None = None,
        *,
        residual: Float[Array, "T outputs"] | None = None,
        sequence_parallel: bool = False,
        ahead: Matrix | None = None,
        **options: Any,
    ) -> Float[Array, "*T outputs"]:
        """The product of `norm(x)`, plus any residual. The other options are `dtype`, `gated` and `activation`."""

        def product(shard: Linear, x: Array, norm: RMSNorm | None, residual: Array | None, ahead: Any) -> Array:
            return shard.local(x, norm, residual=residual, ahead=ahead, **options)

        rows = x.reshape(-1, x.shape[-1])
        if self.shards > 1 and self.layout.input_axis:
            y = self._summed(normed(rows, norm), residual, sequence_parallel=sequence_parallel, **options)
        else:
            y = self.by_columns(product, rows, norm, residual, ahead, sequence_parallel=sequence_parallel)
        return y[:, : self.outputs].reshape(*x.shape[:-1], -1)

    def _summed(
        self,
        x: Float[Array, "T inputs"],
        residual: Float[Array, "T outputs"] | None,
        *,
        sequence_parallel: bool,
        **options: Any,
    ) -> Float[Array, "T outputs"]:
        def local(shard: Linear, x: Array, residual: Array | None) -> Array:
            y = sum_over_shards(shard.local(x, bias=None, **options), sequence_parallel)
            if shard.bias is not None:
                y += shard.bias[...]
            return y if residual is None else y + residual

        x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % self.shards)])
        if self.layout.input_axis == FEATURES.name:
            x = whole(x)
        rows = stream_spec(self.shards, sequence_parallel)
        specs = (specs_of(self), self.layout.spec(None, self.layout.input_axis), rows)
        return on_shards(local, specs, rows)(self, x, residual)


def stream_spec(shards: int, sequence_parallel: bool) -> PartitionSpec:
    """Where the residual stream lies. Under sequence parallelism each device holds only its share of the rows."""
    return spec("tokens", shards=shards) if sequence_parallel else _WHOLE


def sum_over_shards(y: Float[Array, "T hidden"], sequence_parallel: bool) -> Float[Array, "rows hidden"]:
    """Inside `on_shards`: the sum of every device's part, laid out as the residual stream is."""
    return lax.psum_scatter(y, TP, tiled=True) if sequence_parallel else lax.psum(y, TP)

"""Sources of weights. A module takes each tensor by name and shape as it is built, so loading is strict."""

import copy
import functools
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array

from kernels_pallas import mesh
from kernels_pallas.backend import Backend
from kernels_pallas.quantised import Quantised
from specjax.errors import ConfigError
from specjax.weights.files import Shape
from specjax.weights.quantised import Precision, Scheme, draw_packed, quantise, quantise_pieces
from specjax.weights.sharding import Split


class Weights:
    """Named tensors. `shapes` lists those that exist, so that a loader can recognise a layout."""

    def __init__(
        self, source: str, shapes: Mapping[str, Shape], dtype: DTypeLike, backend: Backend = "reference"
    ) -> None:
        self.source = source  # its name in messages
        self.shapes = dict(shapes)
        self.dtype = jnp.dtype(dtype)
        self.backend = backend  # for the products of the layers that are built from these
        self.shards = mesh.size(mesh.TP)  # of those layers; 1 keeps them whole on every device
        self.expert_groups = 1  # of devices, which share out the experts: more than `shards` span all ranks
        self.prefix = ""  # what a recipe puts before the names that it reads

        self.stored_as: str | None = None  # the name of a quantised checkpoint's format
        self.precision = Precision()
        self.widened: list[str] = []  # matrices that were to be packed, but cannot be
        self.skipped: set[str] = set()  # names that a module has no use for

    def __contains__(self, name: str) -> bool:
        return name in self.shapes

    def under(self, name: str) -> Self:
        """The same source, for a module whose tensors' names all start with `name` and a dot."""
        scoped = copy.copy(self)
        scoped.prefix = f"{self.prefix}{name}."
        return scoped

    @property
    def expert_split(self) -> Split:
        spans_ranks = self.expert_groups > self.shards
        return Split("experts", ranks=mesh.size(mesh.DP) if spans_ranks else 1)

    @property
    def expert_pieces(self) -> int:
        """The devices of a group, which split each of its experts."""
        return self.expert_split.ranks * self.shards // self.expert_groups

    def take(self, name: str, *shape: int) -> Array:
        """The tensor, on the device. Floats are converted to `dtype`, and integers to int32."""
        raise NotImplementedError

    def take_split(self, name: str, split: Split | None, *shape: int) -> Array:
        """The tensor in `shards` parts, one on each device of the mesh's tensor axis."""
        tensor = self.take(name, *shape)
        return split.apply(tensor, self.shards) if split else tensor

    def take_exact(self, name: str, *shape: int) -> Array:
        """The tensor in float32."""
        return self.take(name, *shape).astype(jnp.float32)

    def take_stack(self, pattern: str, shape: Shape, axis: int, count: int) -> Array:
        """The tensors with a number in place of `*`: each device's experts, and its part of any `axis` of them."""
        return self.take_split(pattern, self.expert_split, *self._stacked_shape(count, axis, shape))

    def stored_scheme(self, name: str) -> Scheme | None:
        """How a matrix is quantised in the source, if it is."""
        return None

    def scheme_for(self, names: Sequence[str], inputs: int, *, stacked: bool = False) -> Scheme | None:
        """How to keep matrices that become one weight, of which a device has so many inputs. None is unpacked."""
        names = [self.prefix + name for name in names]
        scheme, *others = {self.precision.scheme(name, self.stored_scheme(name)) for name in names}
        if others or (scheme and not scheme.holds(inputs)):
            self.widened.append(names[0])
            return None
        return scheme.without_fp8_activations() if scheme and stacked else scheme

    def take_packed(self, name: str, split: Split | None, scheme: Scheme, shape: Shape) -> Quantised:
        """`take_split` for a matrix, in what `scheme_for` gave."""
        self._check_quantisable(name, scheme)
        matrix = self.take_split(name, split, *shape)
        packed = quantise(matrix, scheme=scheme, where=self._where(split), input_shards=self._input_shards(split))
        return jax.block_until_ready(packed)

    def take_packed_stack(self, pattern: str, scheme: Scheme, shape: Shape, axis: int, count: int) -> Quantised:
        """`take_stack` for matrices, in what `scheme_for` gave."""
        self._check_quantisable(pattern, scheme)
        stack = self.take_stack(pattern, shape, axis, count)
        where = self._where(self.expert_split)
        if axis == 0:
            return jax.block_until_ready(quantise(stack, scheme=scheme, where=where))
        packed = quantise_pieces(
            stack, scheme=scheme, where=where, groups=self.expert_groups, pieces=self.expert_pieces
        )
        return jax.block_until_ready(packed)

    def _check_quantisable(self, name: str, scheme: Scheme) -> None:
        if not scheme.can_be_made:
            raise ConfigError(f"{self.source}: tensor {name} must come quantised, as specjax cannot round to {scheme}")

    def _where(self, split: Split | None) -> PartitionSpec:
        return split.spec(self.shards) if split else PartitionSpec()

    def _input_shards(self, split: Split | None) -> int:
        return self.shards if split and split.axis == 1 else 1

    def _stacked_shape(self, count: int, axis: int, shape: Shape) -> Shape:
        pieces = self.expert_pieces
        piece = (side // pieces if i == axis else side for i, side in enumerate(shape))
        return (count * pieces, *piece)

    def skip(self, *names: str) -> None:
        """Declares that these tensors, if present, are left unused on purpose."""
        self.skipped.update(names)

    def finish(self) -> None:
        """Fails if a tensor was neither taken nor skipped."""


class RandomWeights(Weights):
    """Any tensor asked for, drawn on the device from its name. For timing shapes without their checkpoints."""

    def __init__(self, source: str, dtype: DTypeLike, backend: Backend) -> None:
        super().__init__(source, {}, dtype, backend)
        self.scheme_in_files: Callable[[str], Scheme | None] = lambda name: None  # of the checkpoint that it stands for

    def take(self, name: str, *shape: int) -> Array:
        return self.take_split(name, None, *shape)

    def take_split(self, name: str, split: Split | None, *shape: int) -> Array:
        if name == "d2t":
            return jnp.zeros(shape, jnp.int32)
        if split and self.shards * split.ranks == 1:
            split = None  # one program then draws every tensor of this shape
        return _draw(self._seed(name), shape=shape, dtype=self.dtype, split=split, shards=self.shards)

    def stored_scheme(self, name: str) -> Scheme | None:
        return self.scheme_in_files(name)

    def take_packed(self, name: str, split: Split | None, scheme: Scheme, shape: Shape) -> Quantised:
        if not self.stored_scheme(name):
            return super().take_packed(name, split, scheme, shape)
        if split:
            shape = tuple(len(split.sources(n, self.shards)) if i == split.axis else n for i, n in enumerate(shape))
        where, shards = self._where(split), self._input_shards(split)
        return draw_packed(self._seed(name), shape=shape, scheme=scheme, where=where, input_shards=shards)

    def take_packed_stack(self, pattern: str, scheme: Scheme, shape: Shape, axis: int, count: int) -> Quantised:
        if not self.stored_scheme(pattern.replace("*", "0")):
            return super().take_packed_stack(pattern, scheme, shape, axis, count)
        stacked = self._stacked_shape(count, axis, shape)
        packed = draw_packed(self._seed(pattern), shape=stacked, scheme=scheme, where=self._where(self.expert_split))
        return jax.block_until_ready(packed)

    def _seed(self, name: str) -> np.uint32:
        return np.uint32(zlib.crc32(f"{self.source}/{name}".encode()))


@functools.partial(jax.jit, static_argnames=("shape", "dtype", "split", "shards"))
def _draw(seed: Array, *, shape: Shape, dtype: np.dtype, split: Split | None, shards: int) -> Array:
    noise = jax.random.normal(jax.random.key(seed, impl="rbg"), shape)
    is_gain = len(shape) == 1
    tensor = (1 + 0.1 * noise if is_gain else noise * shape[-1] ** -0.5).astype(dtype)
    return split.apply(tensor, shards) if split else tensor

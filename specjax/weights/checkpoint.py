"""A checkpoint's tensors, which a family may rename and take apart before its layers read them."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array
from tqdm.auto import tqdm

from kernels_pallas.backend import Backend
from kernels_pallas.quantised import Quantised
from specjax.errors import ConfigError
from specjax.rounding import cdiv
from specjax.weights.arrays import Arrays, as_dtype, tensors_in
from specjax.weights.files import Read, Shape, tensors
from specjax.weights.hub import weight_files
from specjax.weights.quantised import Scheme
from specjax.weights.sharding import Split, put
from specjax.weights.source import Weights
from specjax.weights.stored_codes import StoredCodes, pack_parts

_NAMED_IN_AN_ERROR = 5  # unexpected tensors


class _Unread(NamedTuple):
    stored_name: str
    read: Read
    codes: StoredCodes | None = None  # of a quantised matrix, which `read` widens


class Origin(NamedTuple):
    """The rows of a stored tensor that a renamed or cut one has."""

    name: str  # as `short_name` gives it
    rows: np.ndarray
    height: int  # of the stored tensor


def short_name(stored_name: str) -> str:
    name = stored_name.removeprefix("model.").removeprefix("language_model.").removeprefix("model.")
    return name.removeprefix("backbone.")


class Checkpoint(Weights):
    """Safetensors or torch shards, or `arrays` in their place, read one tensor at a time.

    A leading `model.`, `language_model.` or `backbone.` is dropped from each name. Nothing is read until it is taken.
    """

    def __init__(
        self,
        path: str,
        dtype: DTypeLike,
        backend: Backend = "reference",
        *,
        revision: str | None = None,
        cache_dir: str | None = None,
        progress: bool = False,
        arrays: Arrays | None = None,
    ) -> None:
        super().__init__(path, {}, dtype, backend)
        self._unread: dict[str, _Unread] = {}
        self.origins: dict[str, Origin | None] = {}  # of those that have moved; None if their values were changed
        self._optional: list[str] = []
        self._renames: list[tuple[str, str]] = []
        if arrays is None:
            for file in weight_files(path, revision, cache_dir=cache_dir):
                self._list(tensors(file), file.name)
        else:
            self._list(tensors_in(arrays, path), "the mapping")
        dropped = (tensor.stored_name.removesuffix(name) for name, tensor in self._unread.items())
        self._dropped = max(dropped, default="")
        self._bar = tqdm(total=len(self.shapes), desc="Loading", unit="tensor", disable=not progress)

    def _list(self, listed: Iterable[tuple[str, Shape, Read]], where: str) -> None:
        for stored_name, shape, read in listed:
            name = short_name(stored_name)
            if name in self.shapes:
                raise ConfigError(f"{self.source}: tensor {stored_name} is stored twice, the second time in {where}")
            if not name.endswith("rotary_emb.inv_freq"):  # old exports saved this derived table
                self.shapes[name] = shape
                self._unread[name] = _Unread(stored_name, read)

    def take(self, name: str, *shape: int) -> Array:
        return self.take_split(name, None, *shape)

    def take_exact(self, name: str, *shape: int) -> Array:
        return put(shape, PartitionSpec(), self.open(name, shape))

    def take_split(self, name: str, split: Split | None, *shape: int) -> Array:
        return self._put(self.open(name, shape, self.dtype), shape, split)

    def take_stack(self, pattern: str, shape: Shape, axis: int, count: int) -> Array:
        return self._put_stack([self.open(name, shape, self.dtype) for name in _numbered(pattern, count)], shape, axis)

    def stored_scheme(self, name: str) -> Scheme | None:
        codes = self.codes_of(name)
        return codes.scheme if codes else None

    def take_packed(self, name: str, split: Split | None, scheme: Scheme, shape: Shape) -> Quantised:
        if not self.codes_of(name):
            return super().take_packed(name, split, scheme, shape)
        codes = self._open_codes(name, shape, scheme)
        outputs, inputs = shape
        own_inputs = split.shard_length(inputs, self.shards) if split and split.axis == 1 else inputs
        parts = {}
        for key, part in codes.parts(own_inputs).items():
            own = dataclasses.replace(split, unit=own_inputs // part.inputs) if split and split.axis == 1 else split
            parts[key] = self._put(part.read, (outputs, cdiv(inputs, part.inputs)), own)
        return jax.block_until_ready(pack_parts(parts, scheme=scheme, where=self._where(split)))

    def take_packed_stack(self, pattern: str, scheme: Scheme, shape: Shape, axis: int, count: int) -> Quantised:
        names = _numbered(pattern, count)
        if not self.codes_of(names[0]):
            return super().take_packed_stack(pattern, scheme, shape, axis, count)
        outputs, inputs = shape
        own_inputs = self._stacked_shape(count, axis, shape)[-1]
        experts = [self._open_codes(name, shape, scheme).parts(own_inputs) for name in names]
        parts = {
            key: self._put_stack([expert[key].read for expert in experts], (outputs, inputs // part.inputs), axis)
            for key, part in experts[0].items()
        }
        return jax.block_until_ready(pack_parts(parts, scheme=scheme, where=self._where(self.expert_split)))

    def _put(self, read: Read, shape: Shape, split: Split | None) -> Array:
        # Waiting keeps the host from reading ahead of the transfer, and so holds one tensor in its memory.
        if split and self.shards > 1:
            return split.put(shape, self.shards, read).block_until_ready()
        return put(shape, PartitionSpec(), read).block_until_ready()

    def _put_stack(self, reads: list[Read], shape: Shape, axis: int) -> Array:
        count = len(reads)
        stacked = self._stacked_shape(count, axis, shape)
        per_group = count // self.expert_groups
        pieces = self.expert_pieces  # which asks the mesh, and none is set while a shard is read

        def read_shard(index: tuple[slice, ...]) -> np.ndarray:
            device = (index[0].start or 0) // per_group
            group, piece = divmod(device, pieces)
            sides = enumerate(stacked[1:])
            part = tuple(slice(piece * side, (piece + 1) * side) if i == axis else slice(None) for i, side in sides)
            experts = [read(part) for read in reads[group * per_group : (group + 1) * per_group]]
            return (jnp if any(isinstance(expert, jax.Array) for expert in experts) else np).stack(experts)

        return put(stacked, self.expert_split.spec(self.shards), read_shard).block_until_ready()

    def open(self, name: str, shape: Shape, dtype: DTypeLike = np.float32) -> Read:
        """Takes a tensor, to be read later."""
        stored_name, read, _ = self._take(name, shape)

        def converted(index: tuple[slice, ...]) -> np.ndarray:
            tensor = read(index)
            is_float = jnp.issubdtype(tensor.dtype, jnp.floating)
            is_quantised = tensor.itemsize < 2 if is_float else name.endswith((".weight", "_proj"))
            if is_quantised:
                raise ConfigError(
                    f"{self.source}: tensor {stored_name} is quantised ({tensor.dtype}), and has no scales"
                )
            return as_dtype(tensor, dtype if is_float else np.int32)

        return converted

    def open_as_stored(self, name: str, shape: Shape, dtype: DTypeLike | None = None) -> Read:
        """`open` without conversion, for a format's reader. If `dtype` is given, the tensor must have it."""
        if dtype is not None and self.dtype_of(name) != dtype:
            raise ConfigError(f"{self.source}: tensor {name} is {self.dtype_of(name)}, expected {np.dtype(dtype)}")
        return functools.partial(_on_the_host, self._take(name, shape).read)

    def dtype_of(self, name: str) -> np.dtype:
        return self._find(name).read((slice(0, 0),)[: len(self.shapes[name])]).dtype

    def codes_of(self, name: str) -> StoredCodes | None:
        """Those of a quantised matrix that is not yet taken."""
        return self._unread[name].codes if name in self._unread else None

    def _open_codes(self, name: str, shape: Shape, scheme: Scheme) -> StoredCodes:
        stored_name, _, codes = self._take(name, shape)
        if codes is None or codes.scheme.without_fp8_activations() != scheme.without_fp8_activations():
            raise ConfigError(f"{self.source}: tensor {stored_name} is not quantised as the weight that it is to fill")
        return codes

    def _find(self, name: str) -> _Unread:
        if name not in self._unread:
            raise ConfigError(f"{self.source}: tensor {self._as_stored(name)} is missing")
        return self._unread[name]

    def _take(self, name: str, shape: Shape) -> _Unread:
        tensor = self._find(name)
        if self.shapes[name] != shape:
            raise ConfigError(
                f"{self.source}: tensor {tensor.stored_name} has shape {list(self.shapes[name])}, "
                f"expected {list(shape)}"
            )
        self._bar.update()
        return self._unread.pop(name)

    def _as_stored(self, name: str) -> str:
        """The name under which the files would hold a tensor that they lack."""
        for old, new in reversed(self._renames):
            name = name.replace(new, old)
        return name if name.startswith(("lm_head", "mtp.")) else self._dropped + name

    def stems(self, suffix: str) -> list[str]:
        """Of each tensor whose name ends so, the rest of its name."""
        return [name.removesuffix(suffix) for name in self.shapes if name.endswith(suffix)]

    def define(self, name: str, shape: Shape, read: Read) -> None:
        """Adds a tensor that is made from opened ones."""
        self.shapes[name] = shape
        self._unread[name] = _Unread(name, read)
        self._bar.total = (self._bar.total or 0) + 1

    def define_codes(self, name: str, codes: StoredCodes) -> None:
        """Adds a quantised matrix. Projections and experts take it packed, and all else takes it widened."""
        self.define(name, codes.shape, codes.widened)
        self._unread[name] = _Unread(self._as_stored(name), codes.widened, codes)

    def wrap(self, name: str, change: Callable[[Read], Read]) -> None:
        """Changes how a tensor is read. A quantised one is then widened."""
        tensor = self._unread[name]
        self.origins[name] = None
        if tensor.codes:
            self.widened.append(name)
        self._unread[name] = _Unread(tensor.stored_name, change(tensor.read))

    def map_values(self, pattern: str, function: Callable[[np.ndarray], np.ndarray]) -> None:
        """Changes the tensors whose whole names match a regular expression.

        `function` gets any part of such a tensor in float32, so it must treat each value by itself.
        """

        def mapped(read: Read) -> Read:
            return lambda index: function(_on_the_host(read, index).astype(np.float32))

        for name in [name for name in self._unread if re.fullmatch(pattern, name)]:
            self.wrap(name, mapped)

    def rename(self, old: str, new: str) -> None:
        """Replaces `old` with `new` in every name that holds it."""
        names = [name for name in self._unread if old in name]
        for name in names:
            renamed = name.replace(old, new)
            if renamed in self._unread:
                raise ConfigError(f"{self.source}: tensor {renamed} is stored twice, the second time as {name}")
            self.origins[renamed] = self._origin(name)
            self._unread[renamed] = self._unread.pop(name)
            self.shapes[renamed] = self.shapes.pop(name)
        if names:
            self._renames.append((old, new))
            self._optional += [prefix.replace(old, new) for prefix in set(self._optional) & set(names)]

    def cut(self, name: str, parts: Mapping[str, int], groups: int = 1) -> None:
        """Takes a tensor apart by rows. `parts` gives the name and the rows of each new tensor, in order.

        With `groups`, that order repeats so many times, and each new tensor has its rows from every group.
        """
        row_shape = self.shapes.get(name, ())[1:]
        rows = np.arange(groups * sum(parts.values())).reshape(groups, -1)
        codes = self.codes_of(name)
        read = self.open(name, (rows.size, *row_shape))
        origin = self._origin(name)
        first = 0
        for part, size in parts.items():
            own = rows[:, first : first + size].ravel()
            self.origins[part] = origin._replace(rows=origin.rows[own]) if origin else None
            if codes:
                self.define_codes(part, codes.select(len(own), functools.partial(rows_of, rows=own)))
            else:
                self.define(part, (len(own), *row_shape), rows_of(read, own))
            first += size

    def _origin(self, name: str) -> Origin | None:
        height = self.shapes[name][0] if self.shapes[name] else 0
        return self.origins.get(name, Origin(name, np.arange(height), height))

    def is_unread(self, name: str) -> bool:
        return name in self._unread

    def repeat(self, name: str, copy: str) -> None:
        """Has a tensor stand under a second name too."""
        self.shapes[copy] = self.shapes[name]
        self._unread[copy] = self._unread[name]

    def drop_copy(self, name: str, *, of: str) -> None:
        """Forgets a tensor if it equals another."""
        if not self.is_unread(name) or not self.is_unread(of) or self.shapes[name] != self.shapes[of]:
            return
        with jax.set_mesh(None):
            first, second = (self._unread[each].read(()) for each in (name, of))
            is_copy = bool((first == second).all())
        if is_copy:
            self._drop([name])
            del self.shapes[name]

    def skip(self, *names: str) -> None:
        super().skip(*names)
        self._drop(names)

    def _drop(self, names: Iterable[str]) -> None:
        for name in names:
            if self._unread.pop(name, None):
                self._bar.update()

    def allow(self, *prefixes: str) -> None:
        """Declares that tensors whose names start so may be taken or left."""
        self._optional += prefixes

    def allow_if_zero(self, name: str) -> None:
        if name in self._unread and not _on_the_host(self._unread[name].read, ()).any():
            self.allow(name)

    def finish(self) -> None:
        self._drop([name for name in self._unread if name.startswith(tuple(self._optional))])
        self._bar.close()
        extra = sorted(tensor.stored_name for tensor in self._unread.values())
        if extra:
            named = ", ".join(extra[:_NAMED_IN_AN_ERROR])
            more = f" and {len(extra) - _NAMED_IN_AN_ERROR} more" if len(extra) > _NAMED_IN_AN_ERROR else ""
            raise ConfigError(f"{self.source}: unexpected tensor {named}{more}")


def _numbered(pattern: str, count: int) -> list[str]:
    return [pattern.replace("*", str(number)) for number in range(count)]


def _on_the_host(read: Read, index: tuple[slice, ...]) -> np.ndarray:
    values = read(index)
    return np.array(values) if isinstance(values, jax.Array) else values


def rows_of(read: Callable[..., np.ndarray], rows: np.ndarray) -> Read:
    return lambda index: read((rows[index[0]], *index[1:]))

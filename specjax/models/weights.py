"""Sources of weights. A module takes each tensor by name and shape as it is built, so loading is strict."""

import functools
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array
from tqdm.auto import tqdm

from kernels_pallas import mesh
from kernels_pallas.backend import Backend
from specjax.errors import ConfigError
from specjax.models.hub import weight_files
from specjax.models.sharding import Split, put
from specjax.models.torch_file import TorchTensor, read_torch_file

Shape = tuple[int, ...]
Read = Callable[[tuple[slice, ...]], np.ndarray]  # a part of a stored tensor


class Weights:
    """Named tensors. `shapes` lists those that exist, so that a loader can recognise a layout."""

    def __init__(
        self, source: str, shapes: Mapping[str, Shape], dtype: DTypeLike, backend: Backend = "reference"
    ) -> None:
        self.backend = backend  # for the products of the layers that are built from these
        self.shards = mesh.size(mesh.TP)  # of those layers; 1 keeps them whole on every device
        self.source, self.shapes, self.dtype = source, dict(shapes), jnp.dtype(dtype)

    def __contains__(self, name: str) -> bool:
        return name in self.shapes

    def take(self, name: str, *shape: int) -> Array:
        """The tensor, on the device. Floats are converted to `dtype`, and integers to int32."""
        raise NotImplementedError

    def take_split(self, name: str, split: Split | None, *shape: int) -> Array:
        """The tensor in `shards` parts, one on each device of the mesh's tensor axis."""
        return split.apply(self.take(name, *shape), self.shards) if split else self.take(name, *shape)

    def skip(self, *names: str) -> None:
        """Declares that these tensors, if present, are left unused on purpose."""

    def finish(self) -> None:
        """Fails if a tensor was neither taken nor skipped."""


class Checkpoint(Weights):
    """Safetensors or torch shards, read one tensor at a time. A leading `model.` is dropped from names."""

    def __init__(self, path: str, dtype: DTypeLike, backend: Backend, revision: str | None, progress: bool) -> None:
        super().__init__(path, {}, dtype, backend)
        self._unread: dict[str, tuple[str, Read]] = {}
        for file in weight_files(path, revision):
            for stored, shape, read in _tensors(file):
                name = stored.removeprefix("model.")
                if name in self.shapes:
                    raise ConfigError(f"{path}: tensor {stored} is stored twice, the second time in {file.name}")
                if not name.endswith("rotary_emb.inv_freq"):  # old exports saved this derived table
                    self.shapes[name], self._unread[name] = shape, (stored, read)
        self._prefix = "model." if any(stored != name for name, (stored, _) in self._unread.items()) else ""
        self._bar = tqdm(total=len(self.shapes), desc="Loading", unit="tensor", disable=not progress)

    def take(self, name: str, *shape: int) -> Array:
        return self.take_split(name, None, *shape)

    def take_split(self, name: str, split: Split | None, *shape: int) -> Array:
        if name not in self._unread:
            prefix = "" if name.startswith("lm_head") else self._prefix
            raise ConfigError(f"{self.source}: tensor {prefix}{name} is missing")
        stored, read = self._unread.pop(name)
        if self.shapes[name] != shape:
            raise ConfigError(
                f"{self.source}: tensor {stored} has shape {list(self.shapes[name])}, expected {list(shape)}"
            )

        def converted(index: tuple[slice, ...]) -> np.ndarray:
            tensor = read(index)
            is_float = jnp.issubdtype(tensor.dtype, jnp.floating)
            if name.endswith(".weight") and (not is_float or tensor.itemsize < 2):
                raise ConfigError(f"{self.source}: tensor {stored} is quantised ({tensor.dtype}): not supported")
            return tensor.astype(self.dtype if is_float else np.int32, copy=False)

        self._bar.update()
        # Waiting keeps the host from reading ahead of the transfer, and so holds one tensor in its memory.
        if split and self.shards > 1:
            return split.put(shape, self.shards, converted).block_until_ready()
        return put(shape, PartitionSpec(), converted).block_until_ready()

    def skip(self, *names: str) -> None:
        for name in names:
            self._bar.update(self._unread.pop(name, None) is not None)

    def finish(self) -> None:
        self._bar.close()
        if extra := sorted(stored for stored, _ in self._unread.values()):
            more = f" and {len(extra) - 5} more" if len(extra) > 5 else ""
            raise ConfigError(f"{self.source}: unexpected tensor {', '.join(extra[:5])}{more}")


class RandomWeights(Weights):
    """Any tensor asked for, drawn on the device from its name. For timing shapes without their checkpoints."""

    def __init__(self, source: str, dtype: DTypeLike, backend: Backend) -> None:
        super().__init__(source, {}, dtype, backend)

    def take(self, name: str, *shape: int) -> Array:
        if name == "d2t":
            return jnp.zeros(shape, jnp.int32)
        return self.take_split(name, None, *shape)

    def take_split(self, name: str, split: Split | None, *shape: int) -> Array:
        seed = np.uint32(zlib.crc32(f"{self.source}/{name}".encode()))
        return _draw(seed, shape, self.dtype, split if self.shards > 1 else None, self.shards)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _draw(seed: Array, shape: Shape, dtype: np.dtype, split: Split | None, shards: int) -> Array:
    noise = jax.random.normal(jax.random.key(seed, impl="rbg"), shape)
    tensor = (1 + 0.1 * noise if len(shape) == 1 else noise * shape[-1] ** -0.5).astype(dtype)
    return split.apply(tensor, shards) if split else tensor


def _tensors(file: Path) -> Iterable[tuple[str, Shape, Read]]:
    if file.suffix != ".safetensors":
        saved = read_torch_file(file)
        if not isinstance(saved, dict) or not all(isinstance(t, TorchTensor) for t in saved.values()):
            raise ConfigError(f"{file} is not a state dict of tensors")
        return [(name, tensor.shape, tensor.read) for name, tensor in saved.items()]

    def read(name: str, index: tuple[slice, ...]) -> np.ndarray:
        # Reopening unmaps the pages of the tensors that were read before.
        with safetensors.safe_open(file, "numpy") as shard:
            stored = shard.get_slice(name).get_dtype()
            if stored.startswith(("F8", "F4")):
                raise ConfigError(f"{file}: tensor {name} is quantised ({stored}): not supported")
            whole = all(part == slice(None) for part in index)
            return shard.get_tensor(name) if whole else shard.get_slice(name)[index]

    try:
        with safetensors.safe_open(file, "numpy") as shard:
            names = shard.keys()
            return [(n, tuple(shard.get_slice(n).get_shape()), functools.partial(read, n)) for n in names]
    except (OSError, safetensors.SafetensorError) as error:
        raise ConfigError(f"cannot read {file}: {error}") from error

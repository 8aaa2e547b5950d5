"""Tensors that are in memory and not in files. Those on a device are read there, and never pass through the host."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array

from specjax.errors import ConfigError
from specjax.weights.files import Read, Shape

Arrays = Mapping[str, Any]  # by name: NumPy's, JAX's, or any with `__dlpack__`, such as torch's
DELETED = "has been deleted, perhaps by a function that it was donated to"


def tensors_in(arrays: Arrays, source: str) -> list[tuple[str, Shape, Read]]:
    """As `files.tensors`. What is read is a copy, so the arrays' owner may go on to change or donate them."""
    for name, array in arrays.items():
        if not isinstance(name, str) or not hasattr(array, "__dlpack__"):
            raise ConfigError(f"{source} must map tensors' names to arrays, but {name!r} is a {type(array).__name__}")
    mesh = jax.sharding.get_mesh()
    home = None if mesh.empty else mesh.local_devices[0]

    @functools.lru_cache(1)  # a tensor is read in many parts, one after another
    def fetched(name: str) -> Array:
        array = arrays[name]
        if isinstance(array, jax.Array) and array.is_deleted():
            raise ConfigError(f"{source}: tensor {name} {DELETED}")
        return _copy_to(home, array if isinstance(array, jax.Array) else jnp.from_dlpack(array))

    def read(name: str, index: tuple[slice, ...]) -> Any:
        if isinstance(arrays[name], np.ndarray):
            return np.array(arrays[name][index])
        with jax.set_mesh(None):
            return _part_of(fetched(name), index)

    return [(name, tuple(array.shape), functools.partial(read, name)) for name, array in arrays.items()]


def _part_of(array: Array, index: tuple[Any, ...]) -> Array:
    """`array[index]`, with no work where that is all of it."""
    sides = zip(index, array.shape, strict=False)
    is_whole = all(isinstance(own, slice) and own.indices(side) == (0, side, 1) for own, side in sides)
    return array if is_whole else array[index]


def _copy_to(device: jax.Device | None, array: Array) -> Array:
    """None is JAX's first device."""
    if isinstance(array.sharding, NamedSharding) and not array.is_fully_replicated:
        # Gathered among its own devices, since a move from some shards to others may go by way of the host.
        array = jax.device_put(array, array.sharding.update(spec=PartitionSpec()))
    if array.is_fully_replicated and len(array.devices()) > 1:
        array = array.addressable_data(0)
    if device is None and array.committed:
        device = jax.devices()[0]
    return jax.device_put(array, device, may_alias=False)


def as_dtype(array: Any, dtype: DTypeLike) -> Any:
    """Converted where it lies, whatever the mesh in context."""
    if not isinstance(array, jax.Array):
        return array.astype(dtype, copy=False)
    with jax.set_mesh(None):
        return array.astype(dtype)


def is_finite(array: Any) -> bool:
    if not jnp.issubdtype(array.dtype, jnp.floating) or not array.size:
        return True
    if isinstance(array, jax.Array):
        with jax.set_mesh(None):
            return bool(_is_finite(array))
    # NumPy is slow with 8 and 16 bits. But less their sign, floats are in the order of their bits, with NaN last.
    bits = array.view(f"u{array.itemsize}")
    magnitudes = bits & np.iinfo(bits.dtype).max >> 1 if jnp.finfo(array.dtype).min < 0 else bits
    return bool(np.isfinite(np.array(magnitudes.max()).view(array.dtype).astype(np.float64)))


@jax.jit
def _is_finite(array: Array) -> Array:
    return jnp.isfinite(array).all()

"""How arrays lie on the mesh in context: one table from logical axes to mesh axes.

Code outside the kernels sees whole arrays, with or without a mesh.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from kernels_pallas import mesh
from kernels_pallas.mesh import CP, DP, TP
from specjax.errors import ConfigError
from specjax.rounding import cdiv

AXES = {
    "heads": TP,
    "kv_heads": TP,
    "mlp": TP,
    "experts": TP,  # each device's experts, or parts of them, one device after another
    "vocab": TP,
    "features": TP,  # the target's, where a drafter reads them
    "tokens": TP,  # the residual stream's rows, in prefill
    "page_tokens": CP,  # so each device holds a stripe of every page, and an even share of any context
}


def make_mesh(*, dp: int = 1, cp: int = 1, tp: int = 1, devices: Sequence[jax.Device] | None = None) -> Mesh:
    """A mesh for `jax.set_mesh`, over the first devices, with the busiest axis on the closest ones."""
    if devices is None:
        devices = jax.devices()
    shape = (dp, cp, tp)
    if not all(type(size) is int and size > 0 for size in shape):
        raise ConfigError(f"dp, cp and tp must be positive integers, got {shape}")
    check_fits(dp=dp, cp=cp, tp=tp, devices=len(devices))
    if math.prod(shape) < len(devices):  # only a whole slice has a torus to follow
        return Mesh(np.reshape(np.array(devices[: math.prod(shape)]), shape), (DP, CP, TP))
    return Mesh(mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True), (DP, CP, TP))


def check_fits(*, dp: int, cp: int, tp: int, devices: int) -> None:
    if dp * cp * tp > devices:
        raise ConfigError(
            f"dp_size {dp}, cp_size {cp} and tp_size {tp} need {dp * cp * tp} devices, but there are {devices}"
        )


def as_served(given: Mesh, *, dp: int | None, cp: int | None, tp: int | None) -> Mesh:
    """All devices of a caller's mesh, under our axes. If it has other axes, tp takes what dp and cp leave."""
    if not isinstance(given, Mesh) or given.empty:
        raise ConfigError(f"mesh must be a jax.sharding.Mesh with devices, got {given!r}")
    asked = {DP: dp, CP: cp, TP: tp}
    devices = given.devices
    if set(given.axis_names) <= set(asked):
        sizes = {axis: given.shape.get(axis, 1) for axis in asked}
        devices = devices.transpose([given.axis_names.index(axis) for axis in asked if axis in given.axis_names])
    else:
        sizes = {axis: size if type(size) is int and size > 0 else 1 for axis, size in asked.items()}
        if tp is None:
            sizes[TP] = max(given.size // (sizes[DP] * sizes[CP]), 1)
    for axis, size in asked.items():
        if size not in (None, sizes[axis]):
            raise ConfigError(f"{axis}_size is {size!r}, which does not fit a mesh of {dict(given.shape)}")
    if math.prod(sizes.values()) != given.size:
        raise ConfigError(f"dp_size times cp_size times tp_size must be {given.size}, the devices of the mesh")
    return Mesh(devices.reshape(*sizes.values()), tuple(sizes))


def mesh_as_placed(*, dp: int, cp: int, tp: int) -> Mesh | None:
    """A mesh on the devices that the caller has chosen, with `jax.set_mesh` or `jax.default_device`, or on the first.

    None stands for JAX's first device alone.
    """
    outer = jax.sharding.get_mesh()
    default = jax.config.values["jax_default_device"]
    shape = (dp, cp, tp)
    needed = math.prod(shape)
    if not outer.empty:
        devices = list(outer.devices.flat)
        if len(devices) < needed:
            raise ConfigError(
                f"dp_size {dp}, cp_size {cp} and tp_size {tp} need {needed} devices, "
                f"but the mesh in context has {len(devices)}"
            )
    elif default is not None:
        devices = jax.devices(default) if isinstance(default, str) else jax.devices(default.platform)
        if default in devices and jax.process_count() == 1:
            first = devices.index(default)
            devices = devices[first:] + devices[:first]
    else:
        devices = jax.devices()
    if devices[0] not in jax.devices():  # the kernels and the sizes are chosen for the default backend
        raise ConfigError(f"to serve on {devices[0]}, set JAX_PLATFORMS={devices[0].platform}")
    if needed == 1 and devices[0] == jax.devices()[0] and default in (None, devices[0], devices[0].platform):
        return None
    if outer.empty:
        return make_mesh(dp=dp, cp=cp, tp=tp, devices=devices)
    return Mesh(np.reshape(devices[:needed], shape), (DP, CP, TP))  # in the caller's order


def spec(*axes: str | None, shards: int) -> PartitionSpec:
    """For an array with these logical axes, in a model whose weights are in `shards` parts."""
    if shards > 1 and mesh.size(TP) != shards:
        raise ConfigError(
            f"these weights are split {shards} ways: use them under the mesh that they were loaded under, "
            "which for an engine's is engine.mesh"
        )
    sizes = {TP: shards, CP: mesh.size(CP)}
    return PartitionSpec(*(AXES[axis] if axis and sizes[AXES[axis]] > 1 else None for axis in axes))


def shard_size(array: Any) -> int:
    """How many of its values each device holds."""
    sharding = getattr(array, "sharding", None)
    return math.prod(sharding.shard_shape(array.shape) if sharding else array.shape)


def constrain(array: Array, where: PartitionSpec) -> Array:
    return jax.lax.with_sharding_constraint(array, where) if any(where) else array


def whole(array: Array) -> Array:
    """On every device of a rank. Unless told so, the compiler spreads a neighbour's split to it and far beyond.

    With several ranks, XLA also aborts on a gather along a split axis.
    """
    return jax.lax.with_sharding_constraint(array, PartitionSpec()) if mesh.size(TP) > 1 else array


def put(shape: tuple[int, ...], where: PartitionSpec, read: Callable[[tuple[slice, ...]], np.ndarray]) -> Array:
    """Puts an array on the mesh, reading only the parts that this host's devices hold."""
    devices = jax.sharding.get_mesh()
    if devices.empty:
        return jax.device_put(read((slice(None),) * len(shape)))

    def read_part(index: Any) -> np.ndarray:
        with jax.set_mesh(None):  # a tensor that was given in memory is cut up on one device
            return read(index)

    return jax.make_array_from_callback(shape, NamedSharding(devices, where), read_part)


@dataclass(frozen=True)
class Split:
    """Cuts one axis of a stored tensor into equal shards of whole units, such as heads.

    If they do not divide, the last shards are filled up with zeros.
    """

    name: str  # the logical axis
    axis: int = 0
    unit: int = 1
    repeat: bool = False  # with fewer units than shards, give each to several shards
    ranks: int = 1  # data-parallel ranks that share the axis out first, evenly

    def spec(self, shards: int) -> PartitionSpec:
        *before, own = spec(*[None] * self.axis, self.name, shards=shards)
        if self.ranks > 1 and jax.sharding.get_abstract_mesh().shape.get(DP) != self.ranks:
            raise ConfigError(f"these weights span {self.ranks} ranks: use them under the mesh they were loaded under")
        outside_a_rank = self.ranks > 1 and mesh.size(DP) > 1
        return PartitionSpec(*before, (DP, *filter(None, [own])) if outside_a_rank else own)

    def sources(self, length: int, shards: int) -> np.ndarray:
        """The stored index at each place of the split axis. Those past `length` stand for zeros."""
        units = cdiv(length, self.unit)
        if self.repeat and units < shards:
            return np.arange(length).reshape(units, -1).repeat(shards // units, 0).reshape(-1)
        return np.arange(cdiv(units, shards) * shards * self.unit)

    def shard_length(self, length: int, shards: int) -> int:
        return len(self.sources(length, shards)) // shards

    def put(self, shape: tuple[int, ...], shards: int, read: Callable[[tuple[slice, ...]], np.ndarray]) -> Array:
        """Splits a stored tensor, of which this host reads only its own shards."""
        length = shape[self.axis]
        before = (slice(None),) * self.axis
        after = (slice(None),) * (len(shape) - self.axis - 1)
        sources = self.sources(length, shards)

        def read_shard(index: tuple[slice, ...]) -> np.ndarray:
            own = sources[index[self.axis]]
            start = min(int(own[0]), length - 1)
            stop = min(int(own[-1]) + 1, length)
            stored = np.count_nonzero(own < length)
            part = read((*before, slice(start, stop), *after))[*before, :stored]
            if stored == len(own):
                return part
            padding = [(0, 0)] * len(shape)
            padding[self.axis] = (0, len(own) - int(stored))
            return (jnp if isinstance(part, jax.Array) else np).pad(part, padding)

        return put((*shape[: self.axis], len(sources), *shape[self.axis + 1 :]), self.spec(shards), read_shard)

    def apply(self, whole: Array, shards: int) -> Array:
        """Splits a tensor that is on the device already."""
        if shards * self.ranks == 1:
            return whole
        sources = self.sources(whole.shape[self.axis], shards)
        if len(sources) > whole.shape[self.axis]:
            whole = jnp.take(whole, sources, self.axis, mode="fill", fill_value=0)
        return constrain(whole, self.spec(shards))


VOCAB = Split("vocab")
FEATURES = Split("features", axis=1)


def per_rank(function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
    """`function` as each data-parallel rank runs it by itself. The other axes are still the compiler's."""
    if mesh.size(DP) == 1:
        return function
    return jax.shard_map(function, in_specs=in_specs, out_specs=out_specs, axis_names={DP}, check_vma=False)

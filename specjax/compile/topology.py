"""TPUs that are not there. JAX can lower programs for one, and libtpu compiles them as it would on it."""

import functools
import importlib.util
import math
import os
from typing import NamedTuple

import jax
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from kernels_pallas.mesh import CP, DP, TP
from specjax.errors import ConfigError
from specjax.weights.sharding import check_fits

_ENVIRONMENT = {
    # Without these four, libtpu asks a cloud metadata server what machine it is on.
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v6e-8",
    "TPU_WORKER_ID": "0",
    "TPU_WORKER_HOSTNAMES": "localhost",
    # The lock file guards the chips. Compiling opens none, so processes need not exclude each other.
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_LOG_DIR": "disabled",
}


class _Family(NamedTuple):
    device_kind: str
    memory: float  # the GiB that libtpu lets the programs of one device use
    cores: int = 1  # of a device
    devices: int = 1  # of a chip


_FAMILIES = {
    "v5e": _Family("TPU v5 lite", 15.75),
    "v5p": _Family("TPU v5", 95.73, cores=2),
    "v6e": _Family("TPU v6 lite", 31.24),
    "tpu7x": _Family("TPU7x", 94.74, devices=2),
}


def _parse(topology: str) -> tuple[_Family, int]:
    """Its kind of chip, and how many it has."""
    family, _, sides = topology.partition(":")
    if family not in _FAMILIES or not all(side.isdecimal() and int(side) for side in sides.split("x")):
        raise ConfigError(f"topology {topology!r} must be like v6e:2x4 or v5p:2x2x1, for one of {', '.join(_FAMILIES)}")
    return _FAMILIES[family], math.prod(map(int, sides.split("x")))


def memory(topology: str) -> int:
    """The bytes of memory that each device has."""
    family, _ = _parse(topology)
    return int(family.memory * 2**30)


def device_count(topology: str) -> int:
    family, chips = _parse(topology)
    return chips * family.devices


def has_compiler() -> bool:
    return importlib.util.find_spec("libtpu") is not None


def abstract_mesh(topology: str, *, dp: int = 1, cp: int = 1, tp: int = 1) -> AbstractMesh:
    """A mesh of the topology's kind of chip, with no devices. Programs can be lowered for it, but not compiled."""
    family, _ = _parse(topology)
    check_fits(dp=dp, cp=cp, tp=tp, devices=device_count(topology))
    chip = AbstractDevice(device_kind=family.device_kind, num_cores=family.cores, platform="tpu")
    return AbstractMesh((dp, cp, tp), (DP, CP, TP), (AxisType.Auto,) * 3, abstract_device=chip)


@functools.cache
def devices(topology: str) -> list[jax.Device]:
    """The topology's devices. Programs can be compiled for them, but not run."""
    _parse(topology)  # refuses a malformed name
    if not has_compiler():
        raise ConfigError("libtpu is not installed: install the `tpu` extra to compile for a TPU")
    # On a real TPU host libtpu is already loaded, and child processes need the host's own settings.
    if jax.default_backend() != "tpu":
        os.environ.update(_ENVIRONMENT)
    try:
        return list(topologies.get_topology_desc(topology, "tpu").devices)
    except (RuntimeError, ValueError) as error:
        raise ConfigError(f"libtpu knows no topology {topology}: {error}") from error

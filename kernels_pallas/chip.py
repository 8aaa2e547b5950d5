"""The chip that programs are being traced for: this machine's, unless a process without it is told of another."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
from jax.sharding import AbstractDevice, AbstractMesh

_H100_MULTIPROCESSORS = 132


@dataclasses.dataclass(frozen=True)
class Card(AbstractDevice):
    """A GPU that is not here. Mosaic reads its compute capability as it would a real one's."""

    compute_capability: str = "9.0"

    @staticmethod
    def like(device: Any) -> "Card":
        return Card(device.device_kind, device.core_count, "gpu", device.compute_capability)


@contextlib.contextmanager
def tracing_for(card: Card) -> Iterator[None]:
    with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=card)):
        yield


def _device() -> Any:
    return jax.sharding.get_abstract_mesh().abstract_device or jax.local_devices()[0]


def is_gpu() -> bool:
    return _device().platform in ("gpu", "cuda")


def multiprocessors() -> int:
    """An H100's, if kernels are lowered with no card in view."""
    if not is_gpu():
        return _H100_MULTIPROCESSORS
    device = _device()
    count: Any = device.num_cores if isinstance(device, AbstractDevice) else device.core_count
    return count

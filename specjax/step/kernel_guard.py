"""Checks the GPU kernels the first time that they meet a card, a driver or a JAX, and remembers the verdict."""

import functools
import hashlib
import logging
from pathlib import Path

import jax

import kernels_pallas
from kernels_pallas import self_check
from kernels_pallas.backend import GPU_BACKENDS, Backend, Choice, first_suitable
from specjax.weights.local import cache_home, replacing

log = logging.getLogger(__name__)

_PASSED = "passed"
_TESTED = ("gpu", "0.11.2")  # the kernels and the JAX whose whole test suite has run on their own card


def guarded(backend: Backend) -> Choice:
    """This backend, or the first after it that passes the check on this machine."""
    return first_suitable(backend, _failure) if backend in GPU_BACKENDS else Choice(backend, None)


@functools.cache
def _failure(backend: Backend) -> str | None:
    if (backend, jax.__version__) == _TESTED:
        return None
    device = jax.local_devices()[0]
    record = _record(backend, device)
    try:
        verdict = record.read_text()
    except OSError:
        log.info("Checking the kernels against the reference, once for this %s", device.device_kind)
        verdict = self_check.first_failure(backend) or _PASSED
        try:
            with replacing(record) as partial:
                partial.write_text(verdict)
        except OSError as error:
            log.warning("Cannot keep the result of that check, so every start will repeat it: %s", error)
    if verdict == _PASSED:
        return None
    reason = f"the {'Hopper' if backend == 'gpu' else 'portable'} kernels failed their check: {verdict}"
    log.warning("On this %s %s. They are not used. To check again, delete %s", device.device_kind, reason, record)
    return reason


def _record(backend: Backend, device: jax.Device) -> Path:
    digest = hashlib.sha256(
        repr((backend, device.device_kind, device.client.platform_version, jax.__version__)).encode()
    )
    for file in sorted(Path(kernels_pallas.__path__[0]).rglob("*.py")):
        digest.update(file.read_bytes())
    return cache_home() / "kernel-checks" / digest.hexdigest()

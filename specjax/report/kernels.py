"""Describes the chip, and compares its kernels with the reference.

It is a process of its own, which a faulty kernel may kill. So it notes each comparison before it starts it.
"""

import faulthandler
import functools
import importlib.metadata
import json
import platform
import re
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np

import specjax
from kernels_pallas.backend import Backend
from kernels_pallas.self_check import TOLERANCE, Probe
from specjax import loading
from specjax.engine.runner.device import compiler_options
from specjax.report.probes import probes
from specjax.report.scrub import scrubbed

_SECONDS = 300  # for one comparison, after which the kernel is taken to hang
_LIBRARIES = re.compile(r"jax|jaxlib|jax-.*|libtpu|flax|numpy")
_KERNEL = re.compile(r"custom_call @(tpu_custom_call|mosaic_gpu|\w*callback)")  # the interpreter is a callback


def machine(backend: Backend) -> dict[str, Any]:
    device = jax.local_devices()[0]
    installed = {package.name: package.version for package in importlib.metadata.distributions()}
    return {
        "specjax": specjax.__version__,
        "python": platform.python_version(),
        "libraries": {name: version for name, version in sorted(installed.items()) if _LIBRARIES.fullmatch(name)},
        "platform": device.platform,
        "device": device.device_kind,
        "compute_capability": getattr(device, "compute_capability", None),
        "devices": jax.local_device_count(),
        "memory_bytes": (device.memory_stats() or {}).get("bytes_limit"),
        "backend": backend,
    }


def compare(probe: Probe, backend: Backend) -> dict[str, Any]:
    """`error` is the largest difference, as a share of the largest result. Integers must be equal."""
    options = compiler_options("gpu") if jax.default_backend() == "gpu" else None

    def lowered(backend: Backend) -> Any:
        return jax.jit(functools.partial(probe.function, backend=backend)).lower(*probe.operands)

    def results(program: Any) -> list[np.ndarray]:
        return [np.asarray(x) for x in jax.tree.leaves(program.compile(options)(*probe.operands))]

    own = lowered(backend)
    if not _KERNEL.search(own.as_text()):
        return {"result": "no kernel"}
    errors = []
    for got, wanted in zip(results(own), results(lowered("reference")), strict=True):
        if wanted.dtype.kind in "iu":
            errors.append(float((got != wanted).any()))
        else:
            wide = wanted.astype(np.float64)
            errors.append(np.abs(got.astype(np.float64) - wide).max() / np.abs(wide).max())
    error = float(np.nan_to_num(np.max(errors), nan=1, posinf=1))
    return {"result": "agrees" if error <= TOLERANCE else "DIFFERS", "error": round(error, 5)}


def main(file: Path, kernels: str) -> None:
    """Adds to the JSON in `file`, and passes over the comparisons that it has."""
    found = json.loads(file.read_text())
    backend, _ = loading.resolve_backend(kernels, jax.local_devices()[0])  # even if they failed the check at start
    found["machine"] = machine(backend)

    def note(name: str, result: dict[str, Any]) -> None:
        found["kernels"][name] = result
        file.write_text(json.dumps(found))

    file.write_text(json.dumps(found))
    for name, probe in probes().items():
        if name in found["kernels"]:
            continue
        note(name, {"result": "CRASHED OR HUNG"})
        faulthandler.dump_traceback_later(_SECONDS, exit=True)
        try:
            note(name, compare(probe, backend))
        except Exception as error:  # whatever a compiler or a driver that we have never met may raise
            note(name, {"result": "RAISED", "cause": scrubbed(f"{type(error).__name__}: {error}")})
            sys.exit(1)  # a fault on the device would fail all the rest
    faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])

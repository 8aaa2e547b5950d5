"""Keeps traced programs beside JAX's persistent cache.

JAX finds a compiled program by its lowered text, so with that cache alone a warm start still traces and lowers
every program, which takes most of its time. Here the lowered program is found by what went into the trace.
"""

import hashlib
import logging
import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax
import jax
from flax import nnx

import kernels_pallas
import specjax
from specjax.step.state import Pair

log = logging.getLogger(__name__)


def _hash_source() -> str:
    files = sorted(file for package in (specjax, kernels_pallas) for file in Path(package.__path__[0]).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


_SOURCE = _hash_source()  # now, while the files are still the code that was imported


def describe(pair: Pair) -> str | None:
    """All of the pair that a trace depends on, or None if some of that is code that is not ours."""
    modules = [found for part in pair for found in nnx.iter_modules(part)]
    if not all(type(module).__module__.startswith(("specjax.", "flax.")) for _, module in modules):
        return None
    if pair.target.head.backend == "tpu_interpret":  # it runs kernels through host callbacks, which cannot be stored
        return None
    return repr(
        [(path, type(m), [item for item in sorted(vars(m).items()) if _is_static(*item)]) for path, m in modules]
    )


def _is_static(name: str, value: Any) -> bool:
    return not name.startswith("_") and not isinstance(value, nnx.Module | nnx.Variable | jax.Array)


def traced(function: Callable[..., Any], args: tuple, description: str) -> Callable[..., Any]:
    """`function` as traced for `args` before, or now. `description` must cover all else that it depends on."""
    config = dict(jax.config.values)
    root = config["jax_compilation_cache_dir"]
    if not root or "://" in root or not config["jax_enable_compilation_cache"]:
        return function
    options = sorted((name, str(value)) for name, value in config.items() if "cache" not in name and "log" not in name)
    machine = (jax.__version__, flax.__version__, jax.devices()[0].device_kind)
    shapes = [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(args)]
    key = hashlib.sha256(repr((_SOURCE, machine, options, shapes, description)).encode()).hexdigest()
    file = Path(root) / "specjax-traces" / key

    try:
        stored = file.read_bytes()
    except OSError:
        stored = b""
    if hashlib.sha256(stored[32:]).digest() != stored[:32]:  # absent, or damaged
        # Mosaic's calls promise no compatibility across versions, and the key holds the version.
        unchecked = [jax.export.DisabledSafetyCheck.custom_call(name) for name in ("mosaic_gpu_v2", "mosaic_gpu")]
        program = bytes(jax.export.export(jax.jit(function), disabled_checks=unchecked)(*args).serialize())
        stored = hashlib.sha256(program).digest() + program
        _write(file, stored)
    return jax.export.deserialize(bytearray(stored[32:])).call


def _write(file: Path, content: bytes) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        partial = file.with_name(f"{uuid.uuid4().hex}.partial")
        partial.write_bytes(content)
        os.replace(partial, file)
    except OSError as error:
        log.warning("Cannot keep a traced program, so the next start will be slower: %s", error)

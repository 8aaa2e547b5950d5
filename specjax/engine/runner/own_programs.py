"""The compiled programs of a host other than host 0. JAX writes only host 0's to its cache.

They lie in the same folder and are compressed as JAX's are, so that `compile_cache` repairs and prunes them too.
"""

import functools
import hashlib
import logging
import os
import threading
import zlib
from collections import Counter
from pathlib import Path
from typing import Any

import jax
from jax.experimental import serialize_executable
from jax.sharding import Mesh

from specjax.engine.runner import compile_cache
from specjax.weights.local import replacing

log = logging.getLogger(__name__)


def compiled(lowered: jax.stages.Lowered, mesh: Mesh, options: dict[str, Any] | None) -> jax.stages.Compiled:
    """As an earlier start left it, or else from the compiler. Trouble with the cache is logged."""
    root = compile_cache.folder()
    if root is None:
        return lowered.compile(options)
    file = root / f"host_{jax.process_index()}-{_digest(lowered, mesh, options)}-cache"
    if file.exists():
        try:
            return _load(file, lowered, mesh)
        except Exception as error:  # of the disk, of pickle or of the runtime
            log.warning("Compiling again, as %s cannot be loaded: %s", file, error)
    hits = _cache_hits()
    before = hits[threading.get_ident()]
    program = lowered.compile(options)
    if hits[threading.get_ident()] > before:  # a program that was loaded would be saved without its code
        return program
    try:
        data, _, _ = serialize_executable.serialize(program)
        with replacing(file) as partial:
            partial.write_bytes(zlib.compress(data, 1))
    except Exception as error:
        log.warning("A program was not kept in the compile cache: %s", error)
    compile_cache.prune(root)
    return program


@functools.cache
def _cache_hits() -> Counter[int]:
    """In JAX's cache, by thread."""
    hits = Counter[int]()

    def note(event: str, **_: Any) -> None:
        if event == "/jax/compilation_cache/cache_hits":
            hits[threading.get_ident()] += 1

    jax.monitoring.register_event_listener(note)
    return hits


def _digest(lowered: jax.stages.Lowered, mesh: Mesh, options: dict[str, Any] | None) -> str:
    """Of all that the compiler's result depends on."""
    devices = [(device.id, device.device_kind, getattr(device, "coords", None)) for device in mesh.devices.flat]
    versions = (jax.__version__, jax.lib.__version__, mesh.local_devices[0].client.platform_version)
    flags = [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")]
    described = repr((devices, versions, flags, options, sorted(jax.config.values.items())))
    return hashlib.sha256((described + lowered.as_text()).encode()).hexdigest()


def _load(file: Path, lowered: jax.stages.Lowered, mesh: Mesh) -> jax.stages.Compiled:
    data = zlib.decompress(file.read_bytes())
    devices = list(mesh.devices.flat)
    return serialize_executable.deserialize_and_load(data, lowered.in_tree, lowered.out_tree, execution_devices=devices)

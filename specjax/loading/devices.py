"""Fits the settings to this machine's devices: the dtype, the kernels and the mesh."""

import math
import os

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh

from kernels_pallas.backend import GPU_BACKENDS, Backend, native_backend
from specjax.config.settings import Settings
from specjax.errors import ConfigError
from specjax.step.kernel_guard import guarded
from specjax.weights.local import cache_home
from specjax.weights.sharding import mesh_as_placed


def prepare_jax() -> None:
    """Sets what a server wants of JAX, where the user has not. The memory share counts only before first use."""
    if not {"XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"} & set(os.environ):
        os.environ["XLA_CLIENT_MEM_FRACTION"] = "0.95"
    if not jax.config.values["jax_compilation_cache_dir"]:
        compilation_cache.set_cache_dir(str(cache_home() / "jax"))
        compilation_cache.reset_cache()  # JAX decides once whether it has a cache, perhaps before this
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def resolve_dtype(name: str) -> np.dtype:
    if name != "auto":
        return jnp.dtype(name)
    # CPUs emulate bfloat16 products, at a tenth of the speed.
    return jnp.dtype("float32" if jax.default_backend() == "cpu" else "bfloat16")


def resolve_backend(kernels: str, chip: jax.Device | None = None) -> tuple[Backend, str | None]:
    """The kernels to run, and the reason if they are not the best for the chip."""
    if kernels == "interpret":
        return "tpu_interpret", None
    if kernels == "reference":
        return "reference", "as asked"
    backend, reason = native_backend(chip or jax.local_devices()[0])
    if kernels == "portable":
        if backend not in GPU_BACKENDS:
            raise ConfigError(f"kernels is portable, but {reason or 'those are for GPUs'}")
        backend = "portable"
    return (backend, reason) if chip or reason else guarded(backend)


def mesh_for(settings: Settings) -> Mesh | None:
    sizes = {"dp": settings.dp_size, "cp": settings.cp_size, "tp": settings.tp_size}
    if jax.process_count() > 1 and math.prod(sizes.values()) != jax.device_count():
        raise ConfigError(f"dp_size times cp_size times tp_size must be {jax.device_count()}, the hosts' devices")
    return mesh_as_placed(**sizes)

import importlib.util
import os
from pathlib import Path

import pytest

# libtpu is here to compile for TPUs. Unless told otherwise, it must not look for a chip or a metadata server.
if importlib.util.find_spec("libtpu") and os.environ.setdefault("JAX_PLATFORMS", "cpu") == "cpu":
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
# Tiny models spend their time in the compiler. Each of these nearly halves that; the first doubles a step's time.
if os.environ.get("JAX_PLATFORMS") == "cpu":
    os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    emitters = "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true"
    os.environ.setdefault("XLA_FLAGS", f"{emitters} --xla_cpu_parallel_codegen_split_count=2")
# Simulated devices for the meshes. All else runs on the first.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
# In the environment, so that servers started by tests share the cache.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".cache" / "jax"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("long_to_interpret") and item.callspec.params["backend"] == "tpu_interpret":
            item.add_marker("exhaustive")
        if item.get_closest_marker("exhaustive"):
            item.add_marker("slow")

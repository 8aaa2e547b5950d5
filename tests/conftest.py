import importlib.util
import os
from pathlib import Path

# libtpu is here to compile for TPUs. Unless told otherwise, it must not look for a chip or a metadata server.
if importlib.util.find_spec("libtpu") and os.environ.setdefault("JAX_PLATFORMS", "cpu") == "cpu":
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
# Tiny models spend their time in LLVM: this nearly halves it, and doubles the time that a step takes.
if os.environ.get("JAX_PLATFORMS") == "cpu":
    os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
# Simulated devices for the meshes. All else runs on the first.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
# In the environment, so that servers started by tests share the cache.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".cache" / "jax"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")

import importlib.util
import os
import re
from pathlib import Path

import pytest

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

# The time budget, on two cores: 15 minutes for the quick tests, and 45 for CI. These ids add to the marks.
SLOW = (
    r"test_sampling.py::test_(hazard_7|hazard_8|shared_noise|rejection_is_lossless)",
    r"test_conformance.py::test_chain_matches_every_round\[(eagle-|eagle3-deepspec|dflash-zlab)",
    r"test_variants.py::test_(eagle_variant|a_language_model_catches_up|hazard_28)",
    r"test_trees.py::test_(ragged_verify_beats|hazard_17)",
    r"test_engine.py::test_a_second_start",
    r"test_kernel_paths.py::test_(the_engine_decodes|a_whole_round_compiles)",
)
EXHAUSTIVE = (
    r"test_conformance.py::test_chain_matches_every_round\[(.*-speculators|dflash-deepspec)",
    r"test_accept.py::test_cutoffs_keep_what_sorting_keeps\[tpu_interpret-shape3",
    r"test_trees.py::test_(ragged_verify_beats.*eagle3|hazard_16.*\[(1|16)\])",
    r"test_variants.py::test_(a_language_model_catches_up.*token-map|hazard_28.*272-256)",
    r"test_engine.py::test_rejection_sampling_through_the_engine",
    r"test_steering.py::.*\[(?!eagle tree).*(standalone|ngram|rejection|dspark)",
    r"test_compile.py::test_each_family",
    r"test_families.py::test_the_engine_serves",
    r"test_meshes.py::test_the_public_steps",
    r"test_install.py::test_a_git_url",
    r"test_tools.py::test_the_tuner_benchmark",
    r"test_training_run.py::test_(the_benchmark_runs|a_killed_run)",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if re.search("|".join(EXHAUSTIVE), item.nodeid):
            item.add_marker("exhaustive")
        if re.search("|".join(SLOW), item.nodeid) or item.get_closest_marker("exhaustive"):
            item.add_marker("slow")

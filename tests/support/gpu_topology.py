"""Compiles for a GPU that is not here. `scripts/compile-gpu-kernels` installs JAX's CUDA plugin and ptxas for it."""

import os

import jax
import pytest
from jax.experimental import topologies

from kernels_pallas import chip

# The multiprocessors of an A100, a 4090, an H100 PCIe, a B200 and a 5090.
MULTIPROCESSORS = {"8.0": 108, "8.9": 128, "9.0": 114, "10.0": 148, "12.0": 170}

# Mosaic keeps its first target for the life of a process.
CAPABILITY = os.environ.get("SPECJAX_COMPILE_FOR")

needs_cuda_compiler = pytest.mark.skipif(not CAPABILITY, reason="scripts/compile-gpu-kernels runs these")


def _device(capability):
    major, minor = capability.split(".")
    features = "ACCELERATED_FEATURES" if int(major) >= 9 else "NONE"
    description = f"""
        platform_name: "CUDA"
        device_description_str: "sm_{major}{minor}"
        gpu_device_info {{
            cuda_compute_capability {{ major: {major} minor: {minor} feature_extension: {features} }}
            core_count: {MULTIPROCESSORS[capability]} fpus_per_core: 128 clock_rate_ghz: 1.5
            threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 1536
            registers_per_core_limit: 65536 registers_per_block_limit: 65536
            shared_memory_per_block: 49152 shared_memory_per_block_optin: 101376 shared_memory_per_core: 102400
            block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
            device_memory_size: 24000000000 memory_bandwidth: 1000000000000 l2_cache_size: 40000000
        }}
    """
    return topologies.get_topology_desc("", "cuda", target_config=description, topology="1x1x1").devices[0]


def compiled_text(function, *operands):
    """Through XLA, Mosaic and ptxas, down to the card's own code."""
    device = _device(CAPABILITY)
    sharding = jax.sharding.SingleDeviceSharding(device)
    shapes = jax.eval_shape(lambda *same: same, *operands)
    placed = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), shapes)
    with chip.tracing_for(chip.Card.like(device)):
        lowered = jax.jit(function).trace(*placed).lower()
    return lowered.compile({"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}).as_text()

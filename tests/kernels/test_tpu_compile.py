"""The TPU kernels pass the real compiler at real shapes, and leave the cache in place.

SPECJAX_TPU_TOPOLOGY picks another chip, such as v5e:2x2, v5p:2x2x1 or tpu7x:2x2x1. The paths that only
these kernels have (two cores, shared lanes, several tiles) are also interpreted here, against the reference.
"""

import functools
import math
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Shape
from jax.sharding import AbstractDevice, AbstractMesh
from jax.sharding import PartitionSpec as P

from kernels_pallas.accept import choose, cutoffs, walk
from kernels_pallas.experts import through_experts
from kernels_pallas.linear import linear
from kernels_pallas.tree_attention import cache_shape, padded_head_dim, tpu, tree_attention, write_cache
from tests.kernels.packed import FORMATS, packed_shapes
from tests.support.tpu_topology import compile_for, mosaic_kernels, tpu_mesh

TOPOLOGY = os.environ.get("SPECJAX_TPU_TOPOLOGY", "v6e:2x4")

# requests, queries, scratch keys, heads, key/value heads, head size, page size, table width, dtype
ATTENTION = {
    "qwen3-8b-decode": (256, 1, 1, 32, 8, 128, 16, 16384, "bfloat16"),
    "qwen3-8b-tree": (4, 128, 256, 32, 8, 128, 64, 2048, "bfloat16"),
    "qwen3-8b-prefill": (32, 64, 64, 32, 8, 128, 128, 320, "bfloat16"),
    "smollm2": (3, 5, 21, 15, 5, 64, 16, 515, "bfloat16"),
    "smollm2-float32": (1, 16, 16, 15, 5, 64, 32, 256, "float32"),
    "head-256": (2, 128, 128, 32, 16, 256, 64, 2048, "bfloat16"),
}


def ints(*shape):
    return Shape(shape, jnp.int32)


def floats(*shape):
    return Shape(shape, jnp.float32)


def write_then_attend(cache, q, kv, rows, mask, layer, table, starts, lengths):
    cache = write_cache(cache, kv.reshape(1, 2, -1, *kv.shape[3:]), rows, layer, backend="tpu")
    return cache, tree_attention(q, *kv, mask, cache, layer, table, starts, lengths, scale=0.1, backend="tpu")


def attention_args(batch, queries, scratch, heads, kv_heads, head_dim, page_size, width, dtype):
    return (
        Shape(
            cache_shape(8, 65536 // page_size, page_size, kv_heads, padded_head_dim("tpu", head_dim, kv_heads)), dtype
        ),
        Shape((batch, queries, heads, head_dim), dtype),
        Shape((2, batch, scratch, kv_heads, head_dim), dtype),
        ints(batch * scratch),
        Shape((batch, queries, scratch), bool),
        ints(),
        ints(batch, width),
        ints(batch, queries),
        ints(batch),
    )


def assert_in_place(compiled, cache, shards=1):
    assert mosaic_kernels(compiled) == {"write_cache", "tree_attention"}
    memory, cache_bytes = compiled.memory_analysis(), math.prod(cache.shape) * cache.dtype.itemsize // shards
    assert memory.alias_size_in_bytes == cache_bytes
    assert memory.temp_size_in_bytes < cache_bytes // (2 * cache.shape[0]), "not even one layer's keys"


@pytest.mark.parametrize("name", ATTENTION)
def test_attention_compiles_and_never_copies_the_cache(name):
    args = attention_args(*ATTENTION[name])
    assert_in_place(compile_for(tpu_mesh(TOPOLOGY), write_then_attend, *args, donate_argnums=0), args[0])


def test_attention_compiles_with_its_heads_sharded():
    mesh, args = tpu_mesh(TOPOLOGY, model=4), attention_args(8, 16, 16, 32, 8, 128, 64, 512, "bfloat16")
    cache, q, kv = (P(*[None] * axis, "model") for axis in (4, 2, 3))
    specs = (cache, q, kv, *[P()] * 6)
    step = jax.shard_map(write_then_attend, mesh=mesh, in_specs=specs, out_specs=(cache, q), check_vma=False)
    assert_in_place(compile_for(mesh, step, *args, specs=specs, donate_argnums=0), args[0], shards=4)


def test_attention_compiles_with_heads_of_64_sharing_lanes():
    args = attention_args(4, 16, 16, 32, 8, 64, 16, 512, "bfloat16")
    assert args[0].shape[-1] == 8 * 64
    assert_in_place(compile_for(tpu_mesh(TOPOLOGY), write_then_attend, *args, donate_argnums=0), args[0])


def lowered_for_a_tpu(function, *args):
    """Needs no libtpu. It shows that Pallas takes the kernel, but not that the TPU's compiler does."""
    return jax.jit(function).trace(*args).lower(lowering_platforms=("tpu",)).as_text()


def test_attention_over_fp8_pages_lowers():
    cache, *others = attention_args(*ATTENTION["qwen3-8b-tree"])
    assert "tpu_custom_call" in lowered_for_a_tpu(write_then_attend, Shape(cache.shape, jnp.float8_e4m3fn), *others)


@pytest.mark.parametrize("name", FORMATS)
def test_packed_products_lower(name):
    args = Shape((8, 1280), jnp.bfloat16), packed_shapes(name, 4096, 1280)
    assert "tpu_custom_call" in lowered_for_a_tpu(functools.partial(linear, backend="tpu"), *args)


def test_packed_experts_lower():
    weights = packed_shapes("mxfp4", 128, 5760, 2880), packed_shapes("mxfp4", 128, 2880, 2880)
    run = functools.partial(through_experts, biases=None, activate=jnp.multiply, backend="tpu")
    text = lowered_for_a_tpu(run, Shape((8, 2880), jnp.bfloat16), Shape((8, 4), jnp.int32), weights)
    assert text.count("tpu_custom_call") == 3


@pytest.mark.parametrize("rows, vocab", [(1, 259), (6, 49152), (19, 151936), (512, 262144)])
def test_sampling_compiles(rows, vocab):
    def sample(logits, temperature, top_k, top_p, min_p, keys):
        cutoff = cutoffs(logits, temperature, top_k, top_p, min_p, backend="tpu")
        return choose(logits, temperature, cutoff, keys, backend="tpu")

    args = floats(rows, vocab), floats(rows), ints(rows), floats(rows), floats(rows), ints(rows, 2)
    assert mosaic_kernels(compile_for(tpu_mesh(TOPOLOGY), sample, *args)) == {"cutoffs", "choose"}


@pytest.mark.parametrize("batch, nodes", [(1, 1), (9, 17), (200, 128)])
def test_walk_compiles(batch, nodes):
    args = *[ints(batch, nodes)] * 3, ints(batch)
    compiled = compile_for(tpu_mesh(TOPOLOGY), functools.partial(walk, backend="tpu"), *args)
    assert mosaic_kernels(compiled) == {"walk"}


@pytest.mark.parametrize("queries, heads, head_dim", [(3, 4, 128), (37, 16, 64)], ids=["split", "dealt"])
def test_tpu_interpret_on_two_cores_inside_a_scan(queries, heads, head_dim):
    rng = np.random.default_rng(0)
    lengths = np.int32([1100, 0, 0, 20, 700])
    q = np.float32(rng.normal(size=(5, queries, heads, head_dim)))
    k, v = np.float32(rng.normal(size=(2, 5, 4, 2, head_dim)))
    mask = rng.random((5, queries, 4)) < np.reshape([0.5, 0, 0.5, 0, 0.5], (5, 1, 1))
    cache = np.float32(rng.normal(size=cache_shape(2, 45, 128, 2, head_dim)))
    table = np.int32(rng.permutation(45).reshape(5, 9))
    starts = np.int32([0, 0, 0, 0, 360])[:, None] + 5 * np.arange(queries, dtype=np.int32)

    def every_layer(attend):
        def step(_, layer):
            return None, attend(q, k, v, mask, cache, layer, table, starts, lengths, scale=0.1)

        return jax.lax.scan(step, None, jnp.arange(2))[1]

    chip = AbstractDevice(device_kind="TPU v5p", num_cores=2, platform="tpu")
    with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=chip)):
        out = every_layer(functools.partial(tpu.attend, interpret=True))
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(out, every_layer(tree_attention), atol=2e-5)


def test_tpu_interpret_skips_tiles_with_no_filter_inside_a_scan():
    logits = np.float32(np.random.default_rng(0).normal(size=(2, 35, 300)))
    ones, top_k = np.ones(35, "f"), np.zeros((2, 35), "i")
    top_k[0, [9, 27]] = 5

    def kept(backend):
        def step(_, row):
            return None, row[0] >= cutoffs(row[0], ones, row[1], ones, 0 * ones, backend=backend)[:, None]

        return jax.lax.scan(step, None, (logits, top_k))[1]

    np.testing.assert_array_equal(kept("tpu_interpret"), kept("reference"))

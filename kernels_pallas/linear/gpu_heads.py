"""Norms and turns the heads of many rows in one pass, in Mosaic GPU. XLA takes six launches for it.

A block has one row of the result, and its warps take that row's heads in turn.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from kernels_pallas import gpu_lanes as lanes
from kernels_pallas.gpu_lanes import Ref, load_strip

_WARPS = lanes.WARPGROUP // lanes.WARP
_STRIP = 2 * lanes.WARP  # the fewest values that a warp holds; each half of a head takes whole strips


def suits(qkv: Float[Array, "T columns"], head_dim: int) -> bool:
    return qkv.dtype in (jnp.bfloat16, jnp.float16) and head_dim % (2 * _STRIP) == 0


def split_heads(
    qkv: Float[Array, "T columns"],
    rope: Float[Array, "2 T half"],
    *,
    head_gains: tuple[Float[Array, "D"], Float[Array, "D"]] | None,
    heads: int,
    eps: float,
    rows: Int[Array, "R"] | None,
) -> tuple[Array, ...]:
    half = rope.shape[2]
    head_dim = 2 * half
    kv_heads = (qkv.shape[1] // head_dim - heads) // 2
    counts = (heads, kv_heads, kv_heads)
    kinds = [kind for kind, count in enumerate(counts) if count]  # there may be no queries
    arrays, structure = jax.tree.flatten((qkv.reshape(len(qkv), -1, head_dim), rope, head_gains, rows))

    def kernel(*args: Ref) -> None:
        qkv_ref, rope_ref, gain_refs, rows_ref = jax.tree.unflatten(structure, args[: len(arrays)])
        outputs = dict(zip(kinds, args[len(arrays) :], strict=True))
        row = lax.axis_index("row")
        picked = row if rows_ref is None else rows_ref[row]
        source = jnp.minimum(picked, len(qkv) - 1)
        warp = lanes.warp_index()
        cos, sin = (load_strip(rope_ref.at[i, source]) for i in range(2))
        gains = [load_strip(ref) for ref in gain_refs or ()]

        def store(kind: int, head: Array, y: Float[Array, "D"]) -> None:
            if kind < len(gains):
                y *= gains[kind] * lax.rsqrt(jnp.square(y).sum() * (1 / head_dim) + eps)
            if kind < 2:
                first, second = y[:half], y[half:]
                y = jnp.concatenate([first * cos - second * sin, second * cos + first * sin])
            out = outputs[kind]
            out[row, head] = jnp.where(picked < len(qkv), y, 0).astype(out.dtype)

        # All loads come before the first store, so that they are in flight together.
        loaded = []
        for kind, count in enumerate(counts):
            for first_head in range(0, count, _WARPS):
                head = first_head + warp
                column = sum(counts[:kind]) + jnp.minimum(head, count - 1)
                loaded.append((kind, head, load_strip(qkv_ref.at[source, column])))
        for kind, head, y in loaded:
            pl.when(head < counts[kind])(functools.partial(store, kind, head, y))

    num_rows = len(qkv) if rows is None else len(rows)
    parts = lanes.kernel(
        kernel,
        out_type=tuple(jax.ShapeDtypeStruct((num_rows, counts[kind], head_dim), qkv.dtype) for kind in kinds),
        grid=(num_rows,),
        grid_names=("row",),
        approx_math=True,
        kernel_name="split_heads",
    )(*arrays)
    return tuple(parts) if heads else (jnp.zeros((num_rows, 0, head_dim), qkv.dtype), *parts)

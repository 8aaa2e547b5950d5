"""The public entries of acceptance, each with a choice of kernel.

On a mesh they split the vocabulary over its tensor axis, and every device gets the same result.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from kernels_pallas import mesh
from kernels_pallas.accept import sharded
from kernels_pallas.backend import GPU_BACKENDS, TPU_BACKENDS, Backend, implementation

_FEW = 1024  # candidates, among which a TPU chooses with no kernel


def _implementation(backend: Backend, op: str) -> Callable[..., Any]:
    function = getattr(implementation("accept", backend), op)
    return functools.partial(function, interpret=True) if backend == "tpu_interpret" else function


def _everywhere(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which every device of the mesh runs on whole copies of the operands."""
    return mesh.on_shards(function, PartitionSpec(), PartitionSpec())


@functools.partial(jax.jit, static_argnames="backend")
def cutoffs(
    logits: Float[Array, "R V"],
    temperature: Float[Array, "R"],
    top_k: Int[Array, "R"],
    top_p: Float[Array, "R"],
    min_p: Float[Array, "R"],
    *,
    backend: Backend = "reference",
) -> Float[Array, "R"]:
    """A bound for each row of float32 logits: top-k, then top-p, then min-p keep the logits at or above it.

    Top-p counts the probability that top-k left, renormalised. Equal logits stay or go together, and the
    largest always stays. A filter is off at `top_k` <= 0, `top_p` = 1 or `min_p` = 0; at temperature 0 all are.
    """
    if mesh.size(mesh.TP) > 1 and backend in TPU_BACKENDS:
        kernels = _implementation(backend, "top_k"), _implementation(backend, "cutoffs")
        return sharded.cutoffs_by_candidates(*kernels, logits, temperature, top_k, top_p, min_p)
    if mesh.size(mesh.TP) > 1:
        return sharded.cutoffs(logits, temperature, top_k, top_p, min_p)
    return _everywhere(_implementation(backend, "cutoffs"))(logits, temperature, top_k, top_p, min_p)


@functools.partial(jax.jit, static_argnames="backend")
def choose(
    logits: Float[Array, "R V"],
    temperature: Float[Array, "R"],
    cutoff: Float[Array, "R"],
    keys: Int[Array, "R 2"],
    *,
    backend: Backend = "reference",
) -> Int[Array, "R"]:
    """The argmax of `logits + temperature * gumbel(key, id)` over the float32 logits at or above the cutoff.

    That is a draw from the softmax at that temperature, and greedy at 0. The lower id wins a tie. A row that
    holds a NaN gives -1.
    """
    if mesh.size(mesh.TP) > 1:  # the GPU's kernel counts ids from 0, so XLA draws a shard's noise there
        kernel = _implementation("reference" if backend in GPU_BACKENDS else backend, "choose")
        return sharded.choose(kernel, logits, temperature, cutoff, keys)
    return _everywhere(_implementation(backend, "choose"))(logits, temperature, cutoff, keys)


def largest(
    scores: Float[Array, "*rows C"], k: int, backend: Backend = "reference"
) -> tuple[Float[Array, "*rows k"], Int[Array, "*rows k"]]:
    """`top_k` for candidates that every device has whole. Given a TPU's backend, it does not sort them."""
    if k == 1:
        return scores.max(-1, keepdims=True), scores.argmax(-1, keepdims=True)
    if backend in TPU_BACKENDS:
        rows = scores.reshape(-1, scores.shape[-1])
        if rows.shape[1] <= _FEW:
            values, indices = implementation("accept", backend).top_k_of_few(rows, k)
        else:
            values, indices = _everywhere(lambda rows: _implementation(backend, "top_k")(rows, k))(rows)
        return values.reshape(*scores.shape[:-1], k), indices.reshape(*scores.shape[:-1], k)
    values, indices = jax.lax.top_k(scores, k)
    return values, indices


@functools.partial(jax.jit, static_argnames=("k", "backend"))
def top_k(
    scores: Float[Array, "*rows V"], k: int, *, backend: Backend = "reference"
) -> tuple[Float[Array, "*rows k"], Int[Array, "*rows k"]]:
    """The k largest float32 scores in order, the lower index first among equals."""
    has_kernel = backend != "reference" and k > 1
    kernel = _implementation(backend, "top_k") if has_kernel else largest
    rows = scores.reshape(-1, scores.shape[-1])
    if mesh.size(mesh.TP) > 1:
        values, indices = sharded.top_k(kernel, rows, k)
    elif has_kernel:
        values, indices = _everywhere(lambda rows: kernel(rows, k))(rows)
    else:
        return largest(scores, k)
    return values.reshape(*scores.shape[:-1], k), indices.reshape(*scores.shape[:-1], k)


@functools.partial(jax.jit, static_argnames="backend")
def walk(
    choices: Int[Array, "B N"],
    tokens: Int[Array, "B N"],
    parents: Int[Array, "B N"],
    size: Int[Array, "B"],
    *,
    backend: Backend = "reference",
) -> tuple[Int[Array, "B N"], Int[Array, "B"]]:
    """Walks from node 0 to the child whose token is the node's choice, for as long as there is one.

    Only the first `size` nodes exist, and a parent comes before its children. Of equal siblings the first wins.
    Returns the nodes visited, padded with 0, and their number, which counts the root (0 where `size` is 0).
    """
    return _everywhere(_implementation(backend, "walk"))(choices, tokens, parents, size)

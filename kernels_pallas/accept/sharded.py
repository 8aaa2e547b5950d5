"""Acceptance over a vocabulary that is split among devices. They exchange a few numbers a row, never the logits."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from kernels_pallas import mesh
from kernels_pallas.accept import reference
from kernels_pallas.accept.noise import gumbel
from kernels_pallas.mesh import TP

_WHOLE = PartitionSpec()
CANDIDATES = 64  # of each shard, among which the filters' bound is sought first


def on_columns(
    function: Callable[..., Any], scores: Float[Array, "R V"], *others: Any, result: PartitionSpec = _WHOLE
) -> Any:
    """Runs `function` on each device's columns of `scores`, and on whole copies of the other operands."""
    padding = -scores.shape[1] % mesh.size(TP)
    scores = jnp.pad(scores, [(0, 0), (0, padding)], constant_values=-jnp.inf)
    specs = (PartitionSpec(None, TP), *(_WHOLE for _ in others))
    return mesh.on_shards(function, specs, result)(scores, *others)


def _exchange(scores: Float[Array, "R K"], ids: Int[Array, "R K"]) -> tuple[Float[Array, "R C"], Int[Array, "R C"]]:
    """Every shard's candidates, those of lower shards first, in one collective."""
    own = jnp.stack([lax.bitcast_convert_type(scores, jnp.int32), ids])
    both = lax.all_gather(own, TP, axis=2, tiled=True)
    return lax.bitcast_convert_type(both[0], jnp.float32), both[1]


def cutoffs(logits: Float[Array, "R V"], *settings: Array) -> Float[Array, "R"]:
    # Each step of the bisection sums over the shards, which a kernel cannot stop for.
    return on_columns(functools.partial(reference.cutoffs, axes=(TP,)), logits, *settings)


def cutoffs_by_candidates(
    largest: Callable[[Array, int], tuple[Array, Array]],
    kernel: Callable[..., Float[Array, "R"]],
    logits: Float[Array, "R V"],
    *settings: Array,
) -> Float[Array, "R"]:
    """One gather of each shard's best logits settles a row whose filters keep no others. The rest are searched.

    Which way a row goes depends on that row alone.
    """

    def filtered(logits: Array, temperature: Array, top_k: Array, top_p: Array, min_p: Array) -> Array:
        divisor = jnp.where(temperature > 0, temperature, 1)[:, None]
        best, _ = largest(logits, min(CANDIDATES, logits.shape[1]))
        own_mass = jnp.where(logits > -jnp.inf, jnp.exp((logits - best[:, :1]) / divisor), 0).sum(1, keepdims=True)
        shards = lax.all_gather(jnp.concatenate([best, own_mass], 1), TP, axis=1)  # [R, shards, candidates + 1]
        candidates = shards[..., :-1].reshape(len(logits), -1)
        unseen = shards[..., -2].max(1)  # no logit that stayed behind is above this

        def mass(x: Array) -> Array:
            return jnp.exp((x - candidates.max(1, keepdims=True)) / divisor)

        # Without top-k, top-p is a share of the whole vocabulary's mass, and so a larger one of the candidates'.
        whole_mass = (mass(shards[..., 0]) * shards[..., -1]).sum(1)
        wider_p = jnp.minimum(top_p * whole_mass / mass(candidates).sum(1), 1)
        share = jnp.where((top_k > 0) | (top_p == 1), top_p, wider_p)
        bound = kernel(candidates, temperature, top_k, share, min_p)

        holds_top_k = (candidates > unseen[:, None]).sum(1) >= top_k
        is_settled = jnp.where(top_k > 0, holds_top_k, (top_p == 1) | (bound > unseen))
        is_settled |= (temperature == 0) | (unseen == -jnp.inf)

        def search() -> Array:
            searched = reference.cutoffs(logits, jnp.where(is_settled, 0, temperature), top_k, top_p, min_p, (TP,))
            return jnp.where(is_settled, bound, searched)

        return lax.cond(is_settled.all(), lambda: bound, search)

    def local(logits: Array, temperature: Array, top_k: Array, top_p: Array, min_p: Array) -> Array:
        has_filter = (temperature > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0))
        return lax.cond(
            has_filter.any(),
            lambda: filtered(logits, temperature, top_k, top_p, min_p),
            lambda: jnp.full(len(logits), -jnp.inf, jnp.float32),
        )

    return on_columns(local, logits, *settings)


def choose(kernel: Callable[..., Int[Array, "R"]], logits: Float[Array, "R V"], *settings: Array) -> Int[Array, "R"]:
    def local(logits: Array, temperature: Array, cutoff: Array, keys: Array) -> Array:
        first_id = lax.axis_index(TP) * logits.shape[1]
        column = kernel(logits, temperature=temperature, cutoff=cutoff, keys=keys, first_id=first_id)[:, None]
        # The kernel returns only its winner, so that token's score is computed again for the other shards.
        logit = jnp.take_along_axis(logits, column, 1, mode="clip")
        token = first_id + column
        score = logit + temperature[:, None] * gumbel(keys[:, :1], keys[:, 1:], token)
        score = jnp.where(logit >= cutoff[:, None], score, -jnp.inf)
        token = jnp.where(column < 0, -1, token)  # this shard saw a NaN
        scores, tokens = _exchange(score, token)
        best = jnp.take_along_axis(tokens, scores.argmax(1, keepdims=True), 1, mode="clip")[:, 0]
        return jnp.where((tokens < 0).any(1), -1, best)

    return on_columns(local, logits, *settings)


def top_k(
    largest: Callable[[Array, int], tuple[Array, Array]], scores: Float[Array, "R V"], k: int
) -> tuple[Float[Array, "R k"], Int[Array, "R k"]]:
    def local(scores: Array) -> tuple[Array, Array]:
        values, columns = largest(scores, min(k, scores.shape[1]))
        values, ids = _exchange(values, lax.axis_index(TP) * scores.shape[1] + columns)
        values, best = lax.top_k(values, k)
        return values, jnp.take_along_axis(ids, best, 1, mode="clip")

    return on_columns(local, scores)

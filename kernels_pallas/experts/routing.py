"""The choice of each token's experts from the router's logits: the public entry, and the XLA that defines it."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kernels_pallas.accept import largest
from kernels_pallas.backend import TPU_BACKENDS, Backend, implementation
from kernels_pallas.linear import LowRank, linear
from kernels_pallas.quantised import Matrix


class Rule(NamedTuple):
    per_token: int
    scoring: Literal["softmax", "sigmoid"]
    normalise: bool  # whether a token's shares sum to 1, before `scale`
    scale: float = 1.0
    groups: int = 1
    groups_kept: int = 1  # a token's experts come from this many of the groups


def routes_on_kernel(backend: Backend, rule: Rule) -> bool:
    """True on "gpu" for any rule but one that first chooses among groups."""
    return backend == "gpu" and rule.groups_kept >= rule.groups


def route(
    logits: Float[Array, "T E"], bias: Float[Array, "E"] | None, rule: Rule, backend: Backend
) -> tuple[Int[Array, "T K"], Float[Array, "T K"]]:
    """Each token's distinct experts, best first and of equals the lowest, and their shares of its result.

    `bias` is added to the scores for choosing, but not for weighing. All is float32.
    """
    if routes_on_kernel(backend, rule):
        return implementation("experts", "gpu_routing").route(logits, bias, rule)
    scores = jax.nn.sigmoid(logits) if rule.scoring == "sigmoid" else jax.nn.softmax(logits)
    merits = scores if bias is None else scores + bias
    if rule.groups_kept < rule.groups:
        merits = _within_best_groups(merits, rule, backend)
    # A NaN row must still choose distinct experts, or it would take the places of other requests' rows.
    _, choices = largest(jnp.where(jnp.isnan(merits), 0, merits), rule.per_token, backend)
    if backend in TPU_BACKENDS:  # where a gather takes its indices one by one
        shares = jnp.where(choices[..., None] == jnp.arange(scores.shape[1]), scores[:, None], 0).sum(2)
    else:
        shares = jnp.take_along_axis(scores, choices, 1, mode="clip")
    total = shares.sum(1, keepdims=True) + 1e-20 if rule.normalise else 1
    return choices, rule.scale * shares / total


def project_and_route(
    x: Float[Array, "T hidden"],
    weight: Matrix,
    *,
    rule: Rule,
    selection_bias: Float[Array, "E"] | None = None,
    gain: Float[Array, "hidden"] | None = None,
    eps: float = 1e-6,
    bias: Float[Array, "E"] | None = None,
    low_rank: LowRank | None = None,
    backend: Backend = "reference",
) -> tuple[Int[Array, "T K"], Float[Array, "T K"]]:
    """`route` of the logits from `linear`. On "gpu" that is one launch, for a small router and up to 64 rows."""
    if routes_on_kernel(backend, rule) and low_rank is None:
        gpu = implementation("experts", "gpu_routing")
        if gpu.can_project(x, weight):
            return gpu.project_and_route(
                x, weight, rule=rule, selection_bias=selection_bias, gain=gain, eps=eps, bias=bias
            )
    logits = linear(x, weight, gain=gain, eps=eps, bias=bias, low_rank=low_rank, dtype=jnp.float32, backend=backend)
    return route(logits, selection_bias, rule, backend)


def _within_best_groups(merits: Float[Array, "T E"], rule: Rule, backend: Backend) -> Float[Array, "T E"]:
    """A group is as good as its best two experts."""
    grouped = merits.reshape(len(merits), rule.groups, -1)
    best_two, _ = largest(grouped, 2, backend)
    _, best_groups = largest(best_two.sum(-1), rule.groups_kept, backend)
    kept = (best_groups[..., None] == jnp.arange(rule.groups)).any(1)
    return jnp.where(kept[..., None], grouped, -jnp.inf).reshape(merits.shape)

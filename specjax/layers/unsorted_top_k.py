"""Finds the largest few thousand of many scores with no sort, scatter or gather, which are slow on a TPU."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt

from specjax.rounding import cdiv

_RUN = 256  # flags that one product counts. bfloat16 holds every count up to this exactly


def indices_of_largest(scores: Float[Array, "Q n"], count: int) -> Int[Array, "Q count"]:
    """In rising order of index. The earlier of equal float32 scores wins. -inf is never chosen: -1 fills the rest."""
    padding = cdiv(scores.shape[1], _RUN) * _RUN - scores.shape[1]
    scores = jnp.pad(scores, ((0, 0), (0, padding)), constant_values=-jnp.inf)
    ranks = _ranks(scores)
    bound = _nth_largest(ranks, count)
    is_above = ranks > bound
    is_tied = ranks == bound
    within_run, before_run = _counted(is_tied)
    place_among_tied = (within_run + before_run[..., None]).reshape(scores.shape)
    room = count - is_above.sum(1, keepdims=True)
    is_chosen = is_above | (is_tied & (place_among_tied <= room))
    return _indices_of(is_chosen & (scores != -jnp.inf), count)


def _ranks(scores: Float[Array, "Q n"]) -> UInt[Array, "Q n"]:
    """Integers in the order of the scores."""
    bits = lax.bitcast_convert_type(scores, jnp.uint32)
    sign = jnp.uint32(2**31)
    return jnp.where(bits >= sign, ~bits, bits | sign)


def _nth_largest(ranks: UInt[Array, "Q n"], nth: int) -> UInt[Array, "Q 1"]:
    """One sweep settles each of its bits, from the highest. It is 0 for a row with fewer ranks."""

    def with_next_bit(settled: Array, bound: Array) -> Array:
        raised = bound | (jnp.uint32(2**31) >> settled.astype(jnp.uint32))
        return jnp.where((ranks >= raised).sum(1, keepdims=True) >= nth, raised, bound)

    return lax.fori_loop(jnp.int32(0), 32, with_next_bit, jnp.zeros_like(ranks[:, :1]))


def _counted(flags: Bool[Array, "Q n"]) -> tuple[Int[Array, "Q runs run"], Int[Array, "Q runs"]]:
    """The flags that are set in each one's run, up to and with itself, and those in all earlier runs."""
    runs = flags.reshape(len(flags), -1, _RUN)
    within_run = _small_product(runs, jnp.triu(jnp.ones((_RUN, _RUN), bool)))
    totals = within_run[..., -1]
    return within_run, totals.cumsum(1) - totals


def _indices_of(flags: Bool[Array, "Q n"], count: int) -> Int[Array, "Q count"]:
    """Each place of the result finds its run by comparing, and reads that run's counts by a product."""
    within_run, before_run = _counted(flags)
    through_run = before_run + within_run[..., -1]
    place = jnp.arange(count)[:, None]
    is_own_run = (before_run[:, None] <= place) & (place < through_run[:, None])  # [Q, count, runs]
    run = (through_run[:, None] <= place).sum(-1)
    place_in_run = jnp.where(is_own_run, place - before_run[:, None], 0).sum(-1, keepdims=True)
    column = (_small_product(is_own_run, within_run) <= place_in_run).sum(-1)
    return jnp.where(is_own_run.any(-1), run * _RUN + column, -1)


def _small_product(x: Array, y: Array) -> Int[Array, "*s"]:
    """Of integers whose sums stay within `_RUN`."""
    return jnp.matmul(x.astype(jnp.bfloat16), y.astype(jnp.bfloat16)).astype(jnp.int32)

"""Top-k, top-p and min-p bounds on Hopper GPUs, by a search over the bits of the bound.

One block has a row. It notes the maximum of every chunk, and then each round of a search reads only the
chunks that reach the values under test. A search ends as soon as a single logit is in doubt.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from kernels_pallas import gpu_lanes as lanes
from kernels_pallas.accept import gpu_scan as scan
from kernels_pallas.accept.gpu_scan import INT_MAX, ROW_WARPS, from_order, to_order
from kernels_pallas.gpu_lanes import WARP, Ref

_BITS = 2  # settled by one round
_PIVOTS = 2**_BITS - 1
_INFINITY = 0x7F800000  # as an order; minus infinity is its complement


class _Tally(NamedTuple):
    """For each pivot, the number of logits at or above it and, if asked for, their mass."""

    counts: list[Int[Array, ""]]
    masses: list[Float[Array, ""]]

    @staticmethod
    def empty(pivots: int, weighed: bool) -> "_Tally":
        return _Tally([jnp.int32(0)] * pivots, [jnp.float32(0)] * (pivots * weighed))

    def add(self, x: Array, pivots: list[Array], weigh: Callable[[Array], Array] | None = None) -> "_Tally":
        reached = [x >= pivot for pivot in pivots]
        counts = [jnp.where(r, count + 1, count) for r, count in zip(reached, self.counts, strict=True)]
        if weigh is None:
            return _Tally(counts, [])
        weight = weigh(x)
        return _Tally(counts, [jnp.where(r, m + weight, m) for r, m in zip(reached, self.masses, strict=True)])


class _Row(NamedTuple):
    logits: Ref
    maxima: Ref
    partials: tuple[Ref, Ref]  # each warp's counts and masses, [pivots, warps]

    def _total(self, tally: _Tally) -> _Tally:
        """Adds over the block in a fixed order, so that all threads agree and leave a search together."""
        warp, lane = lanes.warp_and_lane()
        lanes.sync_block()
        for ref, values in zip(self.partials, tally, strict=True):
            for pivot, value in enumerate(values):
                ref[pivot, warp] = lanes.warp_reduce(value, "add")
        lanes.sync_block()
        pairs = zip(self.partials, tally, strict=True)
        return _Tally(*([lanes.warp_reduce(ref[i, lane], "add") for i in range(len(x))] for ref, x in pairs))

    def tally_maxima(self, pivots: list[Array]) -> _Tally:
        def add(chunk: Array, tally: _Tally) -> _Tally:
            return tally.add(from_order(self.maxima[chunk]), pivots)

        empty = _Tally.empty(len(pivots), weighed=False)
        return self._total(scan.strided_loop(lanes.thread_index(), self.maxima.shape[0], ROW_WARPS * WARP, add, empty))

    def tally_logits(self, pivots: list[Array], weigh: Callable[[Array], Array] | None = None) -> _Tally:
        """The pivots ascend."""

        def add(chunk: Array, tally: _Tally) -> _Tally:
            for _, x in scan.load_chunk(self.logits, chunk):
                tally = tally.add(x, pivots, weigh)
            return tally

        def visit(chunk: Array, tally: _Tally) -> _Tally:
            return lax.cond(from_order(self.maxima[chunk]) >= pivots[0], add, lambda _, t: t, chunk, tally)

        empty = _Tally.empty(len(pivots), weighed=weigh is not None)
        return self._total(scan.strided_loop(lanes.warp_and_lane()[0], self.maxima.shape[0], ROW_WARPS, visit, empty))


class _Span(NamedTuple):
    low: Int[Array, ""]  # an order that keeps enough
    high: Int[Array, ""]  # no order above it does
    from_low: Int[Array, ""]  # values at or above `low`
    past_high: Int[Array, ""]


def _search(tally: Callable[[list[Array]], _Tally], needed: Array, low: Array, high: Array) -> Int[Array, ""]:
    """The order of a bound that keeps the fewest values whose mass, or else whose count, reaches `needed`."""

    def narrow(span: _Span) -> _Span:
        # The difference can pass 2^31, so it is shifted as an unsigned number.
        step = lax.shift_right_logical(span.high - span.low, _BITS) + 1
        pivots = [jnp.minimum(span.low + step * (i + 1), span.high) for i in range(_PIVOTS)]
        counts, masses = tally([from_order(pivot) for pivot in pivots])
        for pivot, count, amount in zip(pivots, counts, masses or counts, strict=True):
            enough = amount >= needed
            span = _Span(
                jnp.where(enough, pivot, span.low),
                jnp.where(enough, span.high, jnp.minimum(span.high, pivot - 1)),
                jnp.where(enough, count, span.from_low),
                jnp.where(enough, span.past_high, jnp.maximum(span.past_high, count)),
            )
        return span

    def undecided(span: _Span) -> Array:
        return (span.low < span.high) & (span.from_low - span.past_high > 1)

    return lax.while_loop(undecided, narrow, _Span(low, high, jnp.int32(INT_MAX), jnp.int32(0))).low


def _bound(row: _Row, temperature: Array, top_k: Array, top_p: Array, min_p: Array) -> Float[Array, ""]:
    vocab = row.logits.shape[0]
    scan.find_maxima(row.logits, row.maxima)
    # A NaN orders outside the infinities, where a search could overflow.
    highest = jnp.clip(scan.best_of(row.maxima, lambda chunk: chunk)[0], ~_INFINITY, _INFINITY)
    peak, lowest = from_order(highest), jnp.int32(~_INFINITY)

    def by_count() -> Array:
        # k chunks that reach a value hold at least k such logits, and finding it reads no logits.
        return _search(row.tally_logits, top_k, _search(row.tally_maxima, top_k, lowest, highest), highest)

    def by_mass(floor: Array) -> Array:
        coldness = 1 / temperature
        tally = functools.partial(row.tally_logits, weigh=lambda x: jnp.exp((x - peak) * coldness))
        needed = top_p * tally([from_order(floor)]).masses[0]
        # Even a whole vocabulary of logits under this one has less mass than top-p drops.
        negligible = to_order(peak + temperature * jnp.log((1 - top_p) / vocab))
        return _search(tally, needed, jnp.clip(negligible, floor, highest), highest)

    bound = lax.cond((top_k > 0) & (top_k < vocab), by_count, lambda: lowest)
    bound = lax.cond(top_p < 1, by_mass, lambda floor: floor, bound)
    return jnp.maximum(from_order(bound), jnp.where(min_p > 0, peak + temperature * jnp.log(min_p), -jnp.inf))


def _kernel(row: Array, logits: Ref, *refs: Ref) -> None:
    *options, out, maxima, counts, masses = refs
    temperature, top_k, top_p, min_p = (option[row] for option in options)
    bound = lax.cond(
        (temperature > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0)),
        lambda: _bound(_Row(logits.at[row], maxima, (counts, masses)), temperature, top_k, top_p, min_p),
        lambda: jnp.float32(-jnp.inf),
    )

    @pl.when(lanes.thread_index() == 0)
    def _store() -> None:
        out[row] = bound


def cutoffs(
    logits: Float[Array, "R V"],
    temperature: Float[Array, "R"],
    top_k: Int[Array, "R"],
    top_p: Float[Array, "R"],
    min_p: Float[Array, "R"],
) -> Float[Array, "R"]:
    rows, vocab = logits.shape
    partials = [plgpu.SMEM((_PIVOTS, ROW_WARPS), dtype) for dtype in (jnp.int32, jnp.float32)]
    return scan.row_kernel(
        _kernel,
        "cutoffs",
        rows,
        ROW_WARPS,
        out_type=jax.ShapeDtypeStruct((rows,), jnp.float32),
        scratch_types=[scan.maxima_type(vocab), *partials],
    )(logits, temperature, top_k, top_p, min_p)

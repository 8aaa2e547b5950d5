"""Chooses each query's best keys, and attends to those alone, from caches that lie in pages. It is one device's share.

A choice is a list of *slots*. A slot below the request's length is a cached position, and `length + m` is pending
key m. -1 fills the list where a query sees too few keys. Along a path, slots are in the order of positions, and of
equal scores the earlier wins. So a choice does not depend on which of a token's ancestors are still drafts.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from kernels_pallas.mesh import CP
from specjax.layers.unsorted_top_k import indices_of_largest
from specjax.rounding import cdiv

AT_ONCE = 128  # queries whose scores, or whose gathered keys, are held at once
_WIDER = 4  # each width at which the keys are searched with no sort is this many times the last
_LOWEST = -1e30  # finite, so that a query that sees nothing subtracts no infinities


class Pages(NamedTuple):
    """One layer's keys. Each of `stripes` devices holds a stripe of every page."""

    data: Float[Array, "L 1 pages P D"]
    layer: Int[Array, ""]
    stripes: int

    @property
    def stripe(self) -> Int[Array, ""] | int:
        return lax.axis_index(CP) if self.stripes > 1 else 0

    @property
    def page_size(self) -> int:
        return self.data.shape[3] * self.stripes

    def own_position(self, index: Int[Array, "*n"]) -> Int[Array, "*n"]:
        """Of the request's tokens that this device holds, the position of the one with this index."""
        size = self.data.shape[3]
        return index // size * self.page_size + self.stripe * size + index % size

    def held(self, length: Int[Array, ""]) -> Int[Array, ""]:
        """At most this many of a request's tokens are on this device."""
        return jnp.minimum(length, cdiv(length, self.page_size) * self.data.shape[3])

    def holds(self, positions: Int[Array, "*n"]) -> Bool[Array, "*n"]:
        return positions % self.page_size // self.data.shape[3] == self.stripe

    def read(self, table: Int[Array, "W"], positions: Int[Array, "*n"]) -> Float[Array, "*n D"]:
        _, _, pages, size, width = self.data.shape
        page = table.take(positions // self.page_size, mode="clip")
        return self.data.reshape(-1, width).take((self.layer * pages + page) * size + positions % size, 0, mode="clip")

    def read_pages(self, table: Int[Array, "W"], numbers: Int[Array, "n"]) -> Float[Array, "keys D"]:
        """This device's stripes of the request's pages with these numbers."""
        _, _, pages, size, width = self.data.shape
        own = self.layer * pages + table.take(numbers, mode="clip")
        return self.data.reshape(-1, size, width).take(own, 0, mode="clip").reshape(-1, width)


class Row(NamedTuple):
    """One row's queries, and the keys that they see. Callers stack the rows of a batch on a leading axis."""

    q: Float[Array, "Q H D"]
    pending: Float[Array, "M D"]
    mask: Bool[Array, "Q M"]
    starts: Int[Array, "Q"]  # the cached positions from this one
    length: Int[Array, ""]  # to before this one
    table: Int[Array, "W"]

    def sees(self, positions: Int[Array, "n"]) -> Bool[Array, "Q n"]:
        return (positions >= self.starts[:, None]) & (positions < self.length)


class _Best(NamedTuple):
    scores: Float[Array, "Q K"]
    slots: Int[Array, "Q K"]

    def with_later(self, scores: Float[Array, "Q n"], slots: Int[Array, "n"]) -> "_Best":
        both = jnp.concatenate([self.slots, jnp.broadcast_to(slots, scores.shape)], 1)
        best, order = lax.top_k(jnp.concatenate([self.scores, scores], 1), self.slots.shape[1])
        return _Best(best, jnp.take_along_axis(both, order, 1, mode="clip"))

    def of_all_stripes(self) -> "_Best":
        scores, slots = lax.all_gather(self, CP, axis=1, tiled=True)
        worst, slots = lax.sort((-scores, slots), num_keys=2)
        count = self.slots.shape[1]
        return _Best(-worst[:, :count], slots[:, :count])


def choose(pages: Pages, rows: Row, weights: Float[Array, "B Q H"], *, count: int) -> Int[Array, "B Q K"]:
    """The slots of the `count` best keys, best first.

    The cached keys are scored `count` at a time, up to the request's length.
    """

    def one_row(row: Row, weights: Array) -> Array:
        scored = functools.partial(_scores, row.q, weights)

        def with_block(block: Array, best: _Best) -> _Best:
            positions = pages.own_position(block * count + jnp.arange(count))
            visible = row.sees(positions)
            return best.with_later(scored(pages.read(row.table, positions), visible), positions)

        shape = (len(row.q), count)
        nothing = _Best(jnp.full(shape, -jnp.inf, jnp.float32), jnp.full(shape, -1, jnp.int32))
        best = lax.fori_loop(0, cdiv(pages.held(row.length), count), with_block, nothing)
        if pages.stripes > 1:
            best = best.of_all_stripes()
        return best.with_later(scored(row.pending, row.mask), row.length + jnp.arange(len(row.pending))).slots

    return _by_rows(one_row, rows, weights)


def choose_unsorted(pages: Pages, rows: Row, weights: Float[Array, "B Q H"], *, count: int) -> Int[Array, "B Q K"]:
    """The same keys as `choose` gives, in the order of their slots.

    All of a row's scores are searched at once. Of a few fixed widths, that takes the least that holds the longest row.
    """
    widths = _widths(cdiv(_WIDER * count, pages.page_size), rows.table.shape[1])  # in pages

    def at_width(width: int) -> Callable[[], Array]:
        one_row = functools.partial(_best_within, pages, width=width, count=count)
        return lambda: _by_rows(one_row, rows, weights)

    too_narrow = jnp.array(widths[:-1], jnp.int32) * pages.page_size < rows.length.max()
    return lax.switch(too_narrow.sum(), [at_width(width) for width in widths])


def _best_within(pages: Pages, row: Row, weights: Float[Array, "Q H"], *, width: int, count: int) -> Int[Array, "Q K"]:
    """For a row whose cached keys lie in its first `width` pages."""
    queries = len(row.q)
    stripe_size = pages.data.shape[3]
    block_pages = cdiv(count, stripe_size)
    block_keys = block_pages * stripe_size

    def with_block(block: Array, scores: Array) -> Array:
        first = block * block_keys
        positions = pages.own_position(first + jnp.arange(block_keys))
        keys = pages.read_pages(row.table, block * block_pages + jnp.arange(block_pages))
        of_block = _scores(row.q, weights, keys, row.sees(positions))
        return lax.dynamic_update_slice_in_dim(scores, of_block, first, 1)

    unseen = jnp.full((queries, cdiv(width, block_pages) * block_keys), -jnp.inf, jnp.float32)
    live_blocks = cdiv(pages.held(row.length), block_keys)
    cached = lax.fori_loop(0, live_blocks, with_block, unseen)
    cached = cached[:, : width * stripe_size]
    if pages.stripes > 1:
        by_page = cached.reshape(queries, width, stripe_size)
        cached = lax.all_gather(by_page, CP, axis=2, tiled=True).reshape(queries, -1)
    pending = _scores(row.q, weights, row.pending, row.mask)
    found = indices_of_largest(jnp.concatenate([cached, pending], 1), count)
    among_pending = found - cached.shape[1]
    return jnp.where(among_pending < 0, found, row.length + among_pending)


def _widths(least: int, most: int) -> list[int]:
    return [least, *_widths(_WIDER * least, most)] if least < most else [most]


def _scores(
    q: Float[Array, "Q H D"], weights: Float[Array, "Q H"], keys: Float[Array, "n D"], visible: Bool[Array, "Q n"]
) -> Float[Array, "Q n"]:
    """A key's score is the weighted sum over heads of ReLU(query . key)."""
    by_head = jax.nn.relu(_product("qhd,nd->qhn", q, keys))
    scores = (by_head * weights[..., None]).sum(1)
    return jnp.where(visible, jnp.where(scores == 0, 0, scores), -jnp.inf)  # or 0 would rank above -0


def attend(pages: Pages, rows: Row, slots: Int[Array, "B Q K"], *, scale: float) -> Float[Array, "B Q H D"]:
    """Softmax attention over the chosen keys, which are also the values. No other cached key is read."""

    def one_row(row: Row, slots: Array) -> Array:
        is_cached = (slots >= 0) & (slots < row.length) & pages.holds(slots)
        cached = pages.read(row.table, slots)[..., : row.q.shape[-1]].astype(row.q.dtype)
        cached = jnp.where(is_cached[..., None], cached, 0)  # a zero weight does not cancel a NaN
        is_pending = (slots[..., None] == row.length + jnp.arange(len(row.pending))).any(1) & (pages.stripe == 0)

        scores = [_product("qhd,qkd->qhk", row.q, cached), _product("qhd,md->qhm", row.q, row.pending)]
        visible = jnp.concatenate([is_cached, is_pending], 1)[:, None]
        logits = jnp.where(visible, jnp.concatenate(scores, -1) * scale, -jnp.inf)
        peak = logits.max(-1, keepdims=True, initial=_LOWEST)
        if pages.stripes > 1:
            peak = lax.pmax(peak, CP)
        weights = jnp.exp(logits - peak)
        total = weights.sum(-1, keepdims=True)
        of_cached, of_pending = jnp.split(weights.astype(row.q.dtype), [slots.shape[1]], -1)
        out = _product("qhk,qkd->qhd", of_cached, cached) + _product("qhm,md->qhd", of_pending, row.pending)
        if pages.stripes > 1:
            out, total = lax.psum((out, total), CP)
        return (out / jnp.where(total == 0, 1, total)).astype(row.q.dtype)

    return _by_rows(one_row, rows, slots)


def _by_rows(function: Callable[[Row, Array], Array], rows: Row, other: Array) -> Any:
    """`function` of each row, for as many rows at a time as have `AT_ONCE` queries."""
    count, queries = rows.q.shape[:2]
    together = max(size for size in range(1, max(AT_ONCE // queries, 1) + 1) if count % size == 0)
    return lax.map(lambda both: function(*both), (rows, other), batch_size=together)


def _product(subscripts: str, x: Array, y: Array) -> Array:
    precision = "highest" if x.dtype == jnp.float32 else None  # accelerators would round such operands
    return jnp.einsum(subscripts, x, y, precision=precision, preferred_element_type=jnp.float32)

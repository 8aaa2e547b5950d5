"""How a request's keys and values reach a block of the Hopper kernels: by TMA, 64 at a time, the scratch keys first.

FP8 pages land in a ring of their own, and are widened into the one buffer that the products read.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int

from kernels_pallas import gpu_lanes as lanes
from kernels_pallas import gpu_widening as widening
from kernels_pallas.gpu_lanes import SPAN, Ref
from kernels_pallas.tree_attention.gpu_softmax import WORD, hide, span_bits

KEYS = 64  # in a batch


class Inputs(NamedTuple):
    q: Ref  # [B, Q, H, D]
    k: Ref  # [B, M, G * D]
    v: Ref
    cache: Ref  # [pieces, keys of a piece, G * D], where a piece is a page or 64 keys of one
    mask: Ref  # [B, Q, words]
    page_table: Ref
    starts: Ref
    layer: Ref
    jobs: Ref  # a `Job` for each request, in the order in which they are taken

    def job(self, index: Int[Array, ""]) -> "Job":
        return Job(*(self.jobs[index, field] for field in range(len(Job._fields))))


class Job(NamedTuple):
    """A request, and the cached positions that its queries see."""

    request: Int[Array, "*jobs"]  # -1 for none
    lowest_start: Int[Array, "*jobs"]
    highest_start: Int[Array, "*jobs"]
    length: Int[Array, "*jobs"]


class Sizes(NamedTuple):
    pages: int
    page_size: int
    parts: int  # of a head's result, each summed by blocks of its own
    log2_scale: float


class Context:
    """The keys of one request and head as a list of batches, and the ring of buffers they pass through."""

    REFILLS_EARLY = False  # whether a stage is free as soon as it has been received

    def __init__(self, refs: Inputs, job: Job, *, head: Array, sizes: Sizes, ring: Any, arrived: Ref):
        self.refs = refs
        self.request, lowest_start, self.highest_start, self.length = job
        self.head = head
        self.page_size = sizes.page_size
        self.landing, self.operands = ring  # two views of the same buffers
        self.arrived = arrived
        self.piece = refs.cache.shape[1]
        self.page_pieces = sizes.page_size // self.piece
        self.plane_pieces = sizes.pages * self.page_pieces
        self.planes = self.landing.shape[1]
        self.key_plane = self.planes * refs.layer[0] * self.plane_pieces
        self.scratch_batches = pl.cdiv(refs.k.shape[1], KEYS)
        self.skipped = lax.div(lowest_start, KEYS)
        self.batches = self.scratch_batches + jnp.maximum(lanes.ceil_div(self.length, KEYS) - self.skipped, 0)

    def position(self, batch: Array) -> Array:
        """The position of the first key of a cached batch."""
        return (batch - self.scratch_batches + self.skipped) * KEYS

    def _shift(self, batch: Array) -> Array | int:
        """The places by which a cached batch's keys move down, so that its last live key comes last.

        TMA fills what lies before a piece with zeros, so the rest of a last page is never read.
        """
        return jnp.clip(self.position(batch) + KEYS - self.length, 0, KEYS) if self.piece == KEYS else 0

    def _copy(self, sources: Sequence[Ref], destination: Ref, arrived: Ref) -> None:
        """From some rows of the keys and of the values, into `destination`: [planes, spans, rows, span]."""
        _, spans, _, size = destination.shape
        for kind, source in enumerate(sources[: self.planes]):
            for span in range(spans):
                columns = pl.ds((self.head * spans + span) * size, size)
                plgpu.copy_gmem_to_smem(source.at[:, columns], destination.at[kind, span], arrived)

    def _fetch_scratch(self, batch: Array, stage: Array | int, arrived: Ref) -> None:
        size = self.piece

        @pl.loop(0, KEYS // size)
        def _piece(piece: Array) -> None:
            # TMA fills the rows past the last scratch key with zeros.
            rows = pl.ds(batch * KEYS + piece * size, size)
            sources = (self.refs.k.at[self.request, rows], self.refs.v.at[self.request, rows])
            self._copy(sources, self.landing.at[stage, :, :, pl.ds(piece * size, size)], arrived)

    def _fetch_cached(self, batch: Array, stage: Array, ring: Ref) -> None:
        refs = self.refs
        size = self.piece

        @pl.loop(0, KEYS // size)
        def _piece(piece: Array) -> None:
            position = self.position(batch) + piece * size
            entry = jnp.minimum(lax.div(position, self.page_size), refs.page_table.shape[1] - 1)
            page = refs.page_table[self.request, entry]
            index = self.key_plane + page * self.page_pieces + lax.rem(lax.div(position, size), self.page_pieces)
            rows = pl.ds(-self._shift(batch), size)
            sources = (refs.cache.at[index, rows], refs.cache.at[index + self.plane_pieces, rows])
            self._copy(sources, ring.at[stage, :, :, pl.ds(piece * size, size)], self.arrived.at[stage])

    def fetch(self, batch: Array, stage: Array) -> None:
        """Starts the copies of a batch of keys and values into a stage of the ring, at most a page at a time."""
        pl.when(batch < self.scratch_batches)(lambda: self._fetch_scratch(batch, stage, self.arrived.at[stage]))
        pl.when(batch >= self.scratch_batches)(lambda: self._fetch_cached(batch, stage, self.landing))

    def receive(self, batch: Array, stage: Array) -> Ref:
        """Waits for a batch, and returns it as [planes, spans, 64, 64]."""
        plgpu.barrier_wait(self.arrived.at[stage])
        return self.operands.at[stage]

    def clear_dead_values(self, batch: Array, values: list[Ref]) -> None:
        """A zero weight does not cancel a NaN, so values past the length are cleared as well as masked."""
        if self.piece == KEYS:  # they were never fetched
            return
        live = self.length - self.position(batch)

        @pl.when((batch >= self.scratch_batches) & (live < KEYS))
        def _clear() -> None:
            keep = lanes.widen(lanes.row_numbers(), SPAN) < live
            for span in values:
                span[...] = jnp.where(keep, span[...], 0)
            plgpu.commit_smem()

    def scratch_words(self, batch: Array, queries: Int[Array, "64"]) -> list[Int[Array, "64"]]:
        """Each row's mask for a batch of scratch keys. Load it early, and for any batch, to hide the wait."""
        first = queries * self.refs.mask.shape[2] + jnp.minimum(batch, self.scratch_batches - 1) * (KEYS // WORD)
        return [lanes.gather(self.refs.mask, first + index) for index in range(KEYS // WORD)]

    def is_at_edge(self, batch: Array) -> Array:
        """Whether some query may not see all of a batch's keys, which is rare for a cached batch."""
        position = self.position(batch)
        return (batch < self.scratch_batches) | (position < self.highest_start) | (position + KEYS > self.length)

    def visible(self, batch: Array, *, starts: Array, scratch_words: list[Array]) -> list[Int[Array, "64"]]:
        """The words of each row's mask for a batch."""
        position = self.position(batch)
        words = []
        for index, scratch_word in enumerate(scratch_words):
            first = position - self._shift(batch) + index * WORD
            cached_word = span_bits(jnp.maximum(starts, position) - first, self.length - first)
            words.append(jnp.where(batch < self.scratch_batches, scratch_word, cached_word))
        return words

    def mask(self, batch: Array, scores: Array, *, starts: Array, scratch_words: list[Array]) -> Array:
        """Sets the scores of the keys that a query may not see to -inf."""
        return lax.cond(
            self.is_at_edge(batch),
            lambda: hide(scores, self.visible(batch, starts=starts, scratch_words=scratch_words)),
            lambda: scores,
        )


class FP8Context(Context):
    """The ring has one stage. Pages are widened into it from `narrow`, and scratch keys copied when they are due."""

    REFILLS_EARLY = True

    def __init__(self, refs: Inputs, job: Job, *, narrow: Ref, scratch_arrived: Ref, **others: Any):
        super().__init__(refs, job, **others)
        self.narrow = narrow
        self.scratch_arrived = scratch_arrived

    def fetch(self, batch: Array, stage: Array) -> None:
        pl.when(batch >= self.scratch_batches)(lambda: self._fetch_cached(batch, stage, self.narrow))

    def receive(self, batch: Array, stage: Array) -> Ref:
        lanes.sync_block()  # every warp has finished with the batch before

        @pl.when(batch < self.scratch_batches)
        def _scratch() -> None:
            self._fetch_scratch(batch, 0, self.scratch_arrived)
            plgpu.barrier_wait(self.scratch_arrived)

        @pl.when(batch >= self.scratch_batches)
        def _cached() -> None:
            plgpu.barrier_wait(self.arrived.at[stage])
            self._widen(stage)
            plgpu.commit_smem()

        return self.operands.at[0]

    def _widen(self, stage: Array) -> None:
        """A thread takes eight values at a time, so the block takes 1,024 bytes: a multiple of eight keys."""
        _, planes, spans, _, size = self.narrow.shape
        thread = lanes.thread_index()
        key = lax.div(thread, size // 8)
        chunk = lax.rem(thread, size // 8)
        source = lanes.shared_address(self.narrow) + stage * (planes * spans * KEYS * size) + 8 * thread
        wide = lanes.shared_address(self.landing, lanes.SWIZZLED)
        destination = wide + (chunk >> 3) * (2 * KEYS * SPAN) + lanes.swizzled(key, chunk & 7)
        for first in range(0, planes * spans * KEYS * size, KEYS * size):
            keys = range(0, KEYS, 1024 // size)
            loaded = [lanes.load_shared(source + (first + later * size), 2) for later in keys]
            for later, words in zip(keys, loaded, strict=True):
                pairs = [pair for word in words for pair in widening.widen_fp8(word, self.landing.dtype)]
                lanes.store_shared(destination + 2 * (first + later * SPAN), pairs)

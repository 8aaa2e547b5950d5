"""Where the tokens of one forward pass stand, and what each of them sees."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax.layers.image_table import ImageTable, coordinates
from specjax.layers.rope import Rope


class Packing(NamedTuple):
    """Maps the live part of a [B, Q] grid to T dense rows, so that padding costs no matrix work."""

    cells: Int[Array, "T"]  # b * Q + q for each row; B * Q for a spare row
    rows: Int[Array, "B Q"]  # the row of each cell; T for an empty cell

    @classmethod
    def of_prefixes(cls, sizes: Int[Array, "B"], width: int, budget: int, first: int | Int[Array, ""] = 0) -> "Packing":
        """Packs the first `sizes[b]` cells of each request from row `first` on. They must end by row `budget`."""
        column = jnp.arange(width)
        first_rows = first + jnp.cumsum(sizes) - sizes
        rows = jnp.where(column < sizes[:, None], first_rows[:, None] + column, budget)
        cells = jnp.full(budget, rows.size).at[rows.reshape(-1)].set(jnp.arange(rows.size), mode="drop")
        return cls(cells, rows)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class ForwardBatch:
    """Q tokens in each of B rows. They see a cached prefix, and M >= Q pending tokens that include themselves.

    A tile of a prompt, a tree of drafts and a plain token are all such rows.
    """

    positions: Int[Array, "B Q"]
    key_positions: Int[Array, "B M"]  # of the pending tokens
    mask: Bool[Array, "B Q M"]  # which of those each token sees
    page_table: Int[Array, "B W"]
    lengths: Int[Array, "B"]  # of the cached prefix
    first: int | Int[Array, ""] = 0  # positions below this one are never seen
    offset: int | Int[Array, ""] = 0  # where these tokens go among the pending ones
    stored: Bool[Array, "B Q"] | None = None  # tokens that each layer writes at once. Others wait for a commit
    packing: Packing | None = None
    images: ImageTable | None = None
    window_table: Int[Array, "B W"] | None = None  # for the sliding layers, if they have a pool of their own
    parts: tuple["ForwardBatch", ...] = ()  # of a batch that is `joined`
    chosen: Int[Array, "B Q K"] | None = None  # the keys that each token sees, where an indexer has chosen them
    adapters: Int[Array, "B"] | None = None  # each row's LoRA adapter, counted from 1; 0 for none
    is_prefill: bool = field(default=False, metadata={"static": True})

    @classmethod
    def causal(
        cls,
        *,
        page_table: Int[Array, "B W"],
        starts: Int[Array, "B"],
        width: int,
        counts: Int[Array, "B"] | None = None,
        **others: Any,
    ) -> "ForwardBatch":
        """`width` consecutive tokens from `starts`, of which the first `counts` are stored (none if None).

        As they are stored before each layer attends, a row may continue an earlier row of the same request.
        """
        column = jnp.arange(width)
        positions = starts[:, None] + column
        return cls(
            positions=positions,
            key_positions=positions,
            mask=jnp.broadcast_to(column[:, None] >= column, (len(starts), width, width)),
            page_table=page_table,
            lengths=starts,
            stored=None if counts is None else column < counts[:, None],
            **others,
        )

    @classmethod
    def joined(cls, *parts: "ForwardBatch") -> "ForwardBatch":
        """Batches of different widths that are packed into the same T rows, as T rows of one token.

        That is enough for all that a layer does to a token by itself. What a token sees, only its part can tell.
        """
        positions = join_rows(parts, [part.pack(part.positions) for part in parts])[:, None]
        rows = len(positions)
        adapters = None if parts[0].adapters is None else join_rows(parts, [part.adapter_ids for part in parts])
        return cls(
            positions=positions,
            key_positions=positions,
            mask=jnp.ones((rows, 1, 1), bool),
            page_table=jnp.zeros((rows, 0), jnp.int32),
            lengths=positions[:, 0],
            adapters=adapters,
            parts=tuple(part.replace(is_prefill=True) for part in parts),
            is_prefill=True,
        )

    def replace(self, **changes: Any) -> "ForwardBatch":
        return dataclasses.replace(self, **changes)

    @property
    def stored_positions(self) -> Int[Array, "B Q"]:
        """The position of each token that is written at once, and -1 for the others."""
        assert self.stored is not None
        return jnp.where(self.stored, self.positions, -1)

    @property
    def rows_of_cells(self) -> Int[Array, "B Q"]:
        """Of a batch that is packed."""
        assert self.packing
        return self.packing.rows

    @property
    def adapter_ids(self) -> Int[Array, "T"]:
        assert self.adapters is not None
        return self.pack(jnp.broadcast_to(self.adapters[:, None], self.positions.shape))

    def sequence_parallel(self, shards: int) -> bool:
        """Whether each device holds only its share of the stream's rows. A round has too few to pay for that."""
        tokens = self.positions.size if self.packing is None else len(self.packing.cells)
        return self.is_prefill and shards > 1 and tokens % shards == 0

    def rope_table(self, rope: Rope) -> Float[Array, "2 T half"]:
        """For these tokens. Layers that have the same RoPE each ask for it, and the compiler computes it once."""
        if self.parts and rope.axes:
            return join_rows(self.parts, [part.rope_table(rope).swapaxes(0, 1) for part in self.parts]).swapaxes(0, 1)
        if self.images is None or not rope.axes:  # without M-RoPE, an image's tokens are counted like any others
            return rope.table(self.pack(self.positions))
        return rope.spatial_table(self.pack(coordinates(self.images, self.positions)))

    def among_pending(self, pending: Float[Array, "B M *rest"], own: Float[Array, "B Q *rest"]) -> Array:
        """`pending`, with these tokens' values in their places."""
        return jax.lax.dynamic_update_slice_in_dim(pending, own, self.offset, axis=1)

    def pack(self, grid: Array) -> Array:
        """[B, Q, ...] to [T, ...]."""
        flat = grid.reshape(-1, *grid.shape[2:])
        return flat if self.packing is None else flat.take(self.packing.cells, 0, mode="fill", fill_value=0)

    def unpack(self, rows: Array) -> Array:
        """[T, ...] to [B, Q, ...]. Empty cells get zeros, never another request's values."""
        if self.packing is None:
            return rows.reshape(*self.positions.shape, *rows.shape[1:])
        return rows.take(self.packing.rows, 0, mode="fill", fill_value=0)


def join_rows(parts: Sequence[ForwardBatch], values: Sequence[Array]) -> Array:
    """Each of the T rows that the parts share, from the values [T, ...] of the part that owns it."""
    joined = values[0]
    for part, own in zip(parts[1:], values[1:], strict=True):
        is_own = part.pack(jnp.ones(part.positions.shape, bool))
        joined = jnp.where(jnp.expand_dims(is_own, range(1, own.ndim)), own, joined)
    return joined

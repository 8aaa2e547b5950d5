"""The target's features for rows of conversations. They need no gradient, so they come from prefill itself.

Each conversation is cut into tiles and given pages, as the engine would. So whatever serves can be a target.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from kernels_pallas.backend import Backend
from specjax.layers.batch import ForwardBatch, Packing
from specjax.layers.cache import CacheConfig
from specjax.layers.decoder_layer import DecoderLayer
from specjax.layers.norm import RMSNorm
from specjax.models.decoder import FINAL, Decoder
from specjax.rounding import cdiv
from specjax.training.placement import by_rows
from specjax.training.rows import Rows

TILE = 64  # tokens, which also fill one page


class Features(NamedTuple):
    """What the target computes for each token."""

    taps: Any  # [R, T, features], or None for a drafter that has no taps: a mesh cannot take an empty array
    final: Float[Array, "R T hidden"]  # after the final norm: its head turns this into the next token's logits


class _Tiles(NamedTuple):
    """N tiles for each row. NumPy's arrays on the host, and JAX's inside a program."""

    cells: Any  # [R, T]: each token's tile in its row, times TILE, plus its place in that tile; -1 for padding
    starts: Any  # [R, N]: the position of each tile's first token
    counts: Any  # [R, N]: its tokens


def read(target: Decoder, rows: Rows, taps: Sequence[int], *, backend: Backend = "reference") -> Features:
    """A layer at a time, so that only one layer's state and the tapped streams are kept. `backend` is attention's."""
    tiles = _cut_into_tiles(np.asarray(rows.positions))
    if not target.config.layers_stand_alone:
        return _run_model(target, rows.tokens, tiles, taps=tuple(taps), backend=backend)
    x = _first_stream(target, rows.tokens)
    streams = {}
    for number, layer in enumerate(target.stack.layers):
        if number in taps:
            streams[number] = x
        x = _run_layer(layer, x, tiles, backend=backend)
    streams[target.config.layers] = x
    return _features(target.norm, streams, tuple(taps))


def _cut_into_tiles(positions: Int[np.ndarray, "R T"]) -> _Tiles:
    next_positions = np.pad(positions[:, 1:], [(0, 0), (0, 1)])
    is_real = (positions > 0) | (next_positions == 1)  # padding stays at 0, and a conversation has several tokens
    opens_tile = is_real & (positions % TILE == 0)
    tile = np.cumsum(opens_tile, 1) - 1

    # Each number of tiles is another program, so they come in steps of an eighth of a row.
    step = cdiv(positions.shape[1], 8 * TILE)
    count = max(cdiv(int(tile.max()) + 1, step), 1) * step
    starts, counts = np.zeros((2, len(positions), count), np.int32)
    row = np.broadcast_to(np.arange(len(positions))[:, None], positions.shape)
    starts[row[opens_tile], tile[opens_tile]] = positions[opens_tile]
    np.add.at(counts, (row[is_real], tile[is_real]), 1)
    cells = np.where(is_real, tile * TILE + positions % TILE, -1)
    return _Tiles(cells.astype(np.int32), starts, counts)


def _prefill_batch(tiles: _Tiles) -> ForwardBatch:
    """All rows' tiles as one batch, in which tile i has page i."""
    rows, per_row = tiles.starts.shape
    pages = rows * per_row
    cells = jnp.where(tiles.cells < 0, pages * TILE, tiles.cells + jnp.arange(rows)[:, None] * per_row * TILE).ravel()
    tokens = jnp.full(pages * TILE, len(cells)).at[cells].set(jnp.arange(len(cells)), mode="drop")
    starts = tiles.starts.ravel()
    first_pages = jnp.arange(pages) - starts // TILE
    return ForwardBatch.causal(
        page_table=jnp.minimum(first_pages[:, None] + jnp.arange(per_row), pages - 1),
        starts=starts,
        width=TILE,
        counts=tiles.counts.ravel(),
        packing=Packing(cells=cells, rows=tokens.reshape(pages, TILE)),
    )


@jax.jit
def _first_stream(target: Decoder, tokens: Int[Array, "R T"]) -> Float[Array, "R T hidden"]:
    return by_rows(Decoder.first_stream)(target, tokens)


@functools.partial(jax.jit, static_argnames="backend")
def _run_layer(
    layer: DecoderLayer, x: Float[Array, "R T hidden"], tiles: _Tiles, *, backend: Backend
) -> Float[Array, "R T hidden"]:
    def own_rows(layer: DecoderLayer, x: Array, tiles: _Tiles) -> Array:
        config = CacheConfig(
            slots=len(x), context_length=x.shape[1], pages=tiles.starts.size, page_size=TILE, backend=backend
        )
        state = layer.mixer.state_spec(config).init(config, layers=1)
        return layer(x.reshape(-1, x.shape[-1]), _prefill_batch(tiles), state).y.reshape(x.shape)

    return by_rows(own_rows)(layer, x, tiles)


@functools.partial(jax.jit, static_argnames=("taps", "backend"))
def _run_model(
    target: Decoder, tokens: Int[Array, "R T"], tiles: _Tiles, *, taps: tuple[int, ...], backend: Backend
) -> Features:
    """All layers in one program, where some need more of the others than the stream."""

    def own_rows(target: Decoder, tokens: Array, tiles: _Tiles) -> dict[int, Array]:
        rows, width = tokens.shape
        config = CacheConfig(slots=rows, context_length=width, pages=tiles.starts.size, page_size=TILE, backend=backend)
        batch = _prefill_batch(tiles)
        streams = target(batch.unpack(tokens.ravel()), batch, target.stack.init_cache(config)).streams
        return {number: stream.reshape(rows, width, -1) for number, stream in enumerate(streams)}

    return _features(target.norm, by_rows(own_rows)(target, tokens, tiles), taps)


@functools.partial(jax.jit, static_argnames="taps")
def _features(norm: RMSNorm, streams: dict[int, Array], taps: tuple[int, ...]) -> Features:
    final = norm(streams[max(streams)])
    tapped = [final if tap == FINAL else streams[tap] for tap in taps]
    return Features(jnp.concatenate(tapped, -1) if tapped else None, final)

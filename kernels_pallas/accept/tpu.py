"""Acceptance for TPUs.

A grid step takes one *tile* of rows, one row a sublane. `cutoffs`, `choose` and `top_k` hold the tile's logits
in VMEM and sweep them a chunk (axis C) at a time. A sweep keeps one running value a lane and reduces across
lanes once at the end, as that is the slow direction.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Bool, Float, Int

from kernels_pallas.accept.noise import gumbel
from kernels_pallas.tpu_core import LANES, Ref

TILE = 8  # rows of logits in a tile: the sublanes of a float32 register
CHUNK = 2048  # 16 registers, so that a sweep's running values need not spill
WALK_TILE = 64  # requests that walk together
_TAKEN = -(2**31)  # ranks below every score
_SPARE_BYTES = 4 << 20  # VMEM for the small operands and spilled registers

_Carry = TypeVar("_Carry")


def _options(interpret: bool, block_bytes: int = 0) -> dict[str, Any]:
    return {
        "compiler_params": pltpu.CompilerParams(("parallel",), vmem_limit_bytes=block_bytes + _SPARE_BYTES),
        "interpret": pltpu.InterpretParams() if interpret else False,
    }


def _tile_spec(rows: int, width: int) -> pl.BlockSpec:
    return pl.BlockSpec((rows, width), lambda tile, *_: (tile, 0))


def _tile_shape(logits: Float[Array, "R V"]) -> tuple[int, int]:
    """Whole rows, in whole chunks. What overhangs the array holds anything, NaN included."""
    rows, vocab = logits.shape
    chunk = min(CHUNK, pl.align_to(vocab, LANES))
    return min(rows, TILE), pl.align_to(vocab, chunk)


def _chunk_shape(logits: Ref) -> tuple[int, int]:
    return logits.shape[0], min(CHUNK, logits.shape[1])


def _sweep(logits: Ref, visit: Callable[[Any, Int[Array, "R C"], _Carry], _Carry], carry: _Carry) -> _Carry:
    """Folds `visit(columns, token ids, carry)` over the chunks of a tile."""
    rows, width = _chunk_shape(logits)

    def step(chunk: Array, carry: _Carry) -> _Carry:
        first = pl.multiple_of(chunk * width, LANES)
        ids = first + lax.broadcasted_iota(jnp.int32, (rows, width), 1)
        return visit(pl.ds(first, width), ids, carry)

    return lax.fori_loop(0, logits.shape[1] // width, step, carry)


def _any(flags: Bool[Array, "R 1"]) -> Bool[Array, ""]:
    # Only 32-bit vectors reduce to a scalar.
    return jnp.where(flags, 1.0, 0.0).max() > 0


def _peak(logits: Ref, vocab: int) -> Float[Array, "R 1"]:
    def visit(columns: Any, ids: Array, peak: Array) -> Array:
        return jnp.maximum(peak, jnp.where(ids < vocab, logits[:, columns], -jnp.inf))

    return _sweep(logits, visit, jnp.full(_chunk_shape(logits), -jnp.inf)).max(1, keepdims=True)


def _weigh(logits: Ref, weights: Ref, *, vocab: int, weight: Callable[[Array], Array]) -> Float[Array, "R 1"]:
    """Stores each token's weight, and zero past the vocabulary. Returns the rows' totals."""

    def visit(columns: Any, ids: Array, total: Array) -> Array:
        chunk = jnp.where(ids < vocab, weight(logits[:, columns]), 0.0)
        weights[:, columns] = chunk
        return total + chunk

    return _sweep(logits, visit, jnp.zeros(_chunk_shape(logits))).sum(1, keepdims=True)


def _flip(bits: Int[Array, "*s"]) -> Int[Array, "*s"]:
    """Turns float32 bits into integers of the same order, and back."""
    return jnp.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


def _as_order(x: Float[Array, "*s"]) -> Int[Array, "*s"]:
    return _flip(lax.bitcast_convert_type(x, jnp.int32))


def _as_float(order: Int[Array, "*s"]) -> Float[Array, "*s"]:
    return lax.bitcast_convert_type(_flip(order), jnp.float32)


def _bisect(
    logits: Ref, weights: Ref, *, peak: Float[Array, "R 1"], needed: Float[Array, "R 1"]
) -> Float[Array, "R 1"]:
    """The largest x up to `peak` for which the logits >= x weigh `needed`, or -inf. Each bit of x takes a sweep."""

    def halve(_: Array, span: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = span
        middle = (low | high) - ((low ^ high) >> 1)  # the mean, rounded up, without overflow
        bound = jnp.broadcast_to(_as_float(middle), _chunk_shape(logits))

        def visit(columns: Any, ids: Array, kept: Array) -> Array:
            return kept + jnp.where(logits[:, columns] >= bound, weights[:, columns], 0.0)

        holds = _sweep(logits, visit, jnp.zeros_like(bound)).sum(1, keepdims=True) >= needed
        return jnp.where(holds, middle, low), jnp.where(holds, high, jnp.maximum(low, middle - 1))

    lowest = jnp.full_like(peak, -jnp.inf)
    bound, _ = lax.fori_loop(0, 32, halve, (_as_order(lowest), _as_order(peak)))
    return _as_float(bound)


def _cutoffs_kernel(source: Ref, logits: Ref, settings: list[Ref], out: Ref, weights: Ref, *, vocab: int) -> None:
    out[...] = jnp.full(out.shape, -jnp.inf)

    @pl.when(source[pl.program_id(0)] == pl.program_id(0))
    def _filter() -> None:
        temperature, top_k, top_p, min_p = (ref[...] for ref in settings)
        peak = _peak(logits, vocab)

        def tighten(active: Array, bound: Array) -> None:
            out[...] = jnp.where(active, jnp.maximum(out[...], bound), out[...])

        @pl.when(_any(top_k > 0))
        def _by_count() -> None:
            _weigh(logits, weights, vocab=vocab, weight=jnp.ones_like)
            tighten(top_k > 0, _bisect(logits, weights, peak=peak, needed=top_k))

        @pl.when(_any(top_p < 1))
        def _by_mass() -> None:
            floor = out[...]

            def mass(x: Array) -> Array:
                return jnp.where(x >= floor, jnp.exp((x - peak) / temperature), 0.0)

            total = _weigh(logits, weights, vocab=vocab, weight=mass)
            tighten(top_p < 1, _bisect(logits, weights, peak=peak, needed=top_p * total))

        tighten(min_p > 0, peak + temperature * jnp.log(min_p))


def cutoffs(
    logits: Float[Array, "R V"],
    temperature: Float[Array, "R"],
    top_k: Int[Array, "R"],
    top_p: Float[Array, "R"],
    min_p: Float[Array, "R"],
    interpret: bool = False,
) -> Float[Array, "R"]:
    rows, vocab = logits.shape
    tile, width = _tile_shape(logits)
    padding = -rows % tile

    def per_row(setting: Array, *, off: int) -> Array:
        """Greedy rows, and the rows that fill the last tile, get the value that turns the filter off."""
        setting = jnp.where(temperature > 0, setting, off).astype(jnp.float32)
        return jnp.pad(setting, (0, padding), constant_values=off)

    settings = [per_row(temperature, off=1), per_row(top_k, off=0), per_row(top_p, off=1), per_row(min_p, off=0)]
    _, top_k, top_p, min_p = settings
    filtered = (top_k > 0) | (top_p < 1) | (min_p > 0)
    active = filtered.reshape(-1, tile).any(1)
    # A block is not fetched twice in a row, so a tile with no filter names the logits of one that has.
    source = lax.cummax(jnp.where(active, jnp.arange(len(active)), active.argmax()))
    search = pl.pallas_call(
        functools.partial(_cutoffs_kernel, vocab=vocab),
        out_shape=jax.ShapeDtypeStruct((rows, 1), jnp.float32),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(len(active),),
            in_specs=[
                pl.BlockSpec((tile, width), lambda i, source: (source[i], 0)),
                [_tile_spec(tile, 1)] * 4,
            ],
            out_specs=_tile_spec(tile, 1),
            scratch_shapes=[pltpu.VMEM((tile, width), jnp.float32)],
        ),
        name="cutoffs",
        **_options(interpret, block_bytes=3 * TILE * width * 4),  # two buffers of logits, and the weights
    )
    return lax.cond(
        active.any(),
        lambda: search(source, logits, [x[:, None] for x in settings])[:, 0],
        lambda: jnp.full(rows, -jnp.inf, jnp.float32),
    )


def _choose_kernel(logits: Ref, settings: list[Ref], out: Ref, *, vocab: int) -> None:
    shape = _chunk_shape(logits)
    temperature, cutoff, key0, key1, first_id = (jnp.broadcast_to(ref[...], shape) for ref in settings)

    def argmax(noisy: bool) -> None:
        def visit(columns: Any, ids: Array, leaders: tuple[Array, Array]) -> tuple[Array, Array]:
            best, winner = leaders
            chunk = jnp.where(ids < vocab, logits[:, columns], -jnp.inf)
            scores = chunk
            if noisy:
                scores += temperature * gumbel(key0, key1, first_id + ids)
            wins = (chunk >= cutoff) & (scores > best)
            best = jnp.where(wins, scores, best)
            winner = jnp.where(wins, ids, winner)
            # A NaN takes its lane for good, with the id that wins every tie.
            best = jnp.where(jnp.isnan(chunk), jnp.inf, best)
            winner = jnp.where(jnp.isnan(chunk), -1, winner)
            return best, winner

        best, winner = _sweep(logits, visit, (jnp.full(shape, -jnp.inf), jnp.zeros(shape, jnp.int32)))
        out[...] = jnp.where(best == best.max(1, keepdims=True), winner, vocab).min(1, keepdims=True)

    temperatures, *_ = settings
    lax.cond(_any(temperatures[...] > 0), lambda: argmax(noisy=True), lambda: argmax(noisy=False))


def choose(
    logits: Float[Array, "R V"],
    temperature: Float[Array, "R"],
    cutoff: Float[Array, "R"],
    keys: Int[Array, "R 2"],
    first_id: int | Int[Array, ""] = 0,
    interpret: bool = False,
) -> Int[Array, "R"]:
    rows, vocab = logits.shape
    tile, width = _tile_shape(logits)
    columns = (temperature, cutoff, keys[:, 0], keys[:, 1], jnp.full(rows, first_id, jnp.int32))
    settings = [jnp.pad(x, (0, -rows % tile))[:, None] for x in columns]
    return pl.pallas_call(
        functools.partial(_choose_kernel, vocab=vocab),
        out_shape=jax.ShapeDtypeStruct((rows, 1), jnp.int32),
        grid=(pl.cdiv(rows, tile),),
        in_specs=[_tile_spec(tile, width), [_tile_spec(tile, 1)] * 5],
        out_specs=_tile_spec(tile, 1),
        name="choose",
        **_options(interpret, block_bytes=2 * TILE * width * 4),  # two buffers of logits
    )(logits, settings)[:, 0]


def _ranks(scores: Float[Array, "*s"]) -> Int[Array, "*s"]:
    """Integers in the order of `lax.top_k`, all above `_TAKEN`. So -inf is chosen too, once nothing else is left."""
    return jnp.maximum(_as_order(scores), _TAKEN + 1)


def _top_k_kernel(scores: Ref, values: Ref, indices: Ref, ranks: Ref, *, vocab: int) -> None:
    shape = _chunk_shape(scores)
    places = lax.broadcasted_iota(jnp.int32, values.shape, 1)

    def rank(columns: Any, ids: Array, _: None) -> None:
        ranks[:, columns] = jnp.where(ids < vocab, _ranks(scores[:, columns]), _TAKEN)

    def take_best(place: Array, last: Int[Array, "R 1"]) -> Int[Array, "R 1"]:
        taken = jnp.broadcast_to(last, shape)

        def visit(columns: Any, ids: Array, leaders: tuple[Array, Array]) -> tuple[Array, Array]:
            best, winner = leaders
            chunk = jnp.where(ids == taken, _TAKEN, ranks[:, columns])
            ranks[:, columns] = chunk
            return jnp.maximum(chunk, best), jnp.where(chunk > best, ids, winner)

        best, winner = _sweep(ranks, visit, (jnp.full(shape, _TAKEN), jnp.zeros(shape, jnp.int32)))
        peak = best.max(1, keepdims=True)
        index = jnp.where(best == peak, winner, vocab).min(1, keepdims=True)
        values[...] = jnp.where(places == place, _as_float(peak), values[...])
        indices[...] = jnp.where(places == place, index, indices[...])
        return index

    _sweep(scores, rank, None)
    lax.fori_loop(0, values.shape[1], take_best, jnp.full((shape[0], 1), -1))


def top_k(
    scores: Float[Array, "R V"], k: int, interpret: bool = False
) -> tuple[Float[Array, "R k"], Int[Array, "R k"]]:
    """Takes the maximum k times, where `lax.top_k` would sort the row."""
    rows, vocab = scores.shape
    tile, width = _tile_shape(scores)
    values, indices = pl.pallas_call(
        functools.partial(_top_k_kernel, vocab=vocab),
        out_shape=[jax.ShapeDtypeStruct((rows, k), dtype) for dtype in (jnp.float32, jnp.int32)],
        grid=(pl.cdiv(rows, tile),),
        in_specs=[_tile_spec(tile, width)],
        out_specs=[_tile_spec(tile, k)] * 2,
        scratch_shapes=[pltpu.VMEM((tile, width), jnp.int32)],
        name="top_k",
        **_options(interpret, block_bytes=3 * TILE * width * 4),  # two buffers of scores, and the ranks
    )(scores)
    return values, indices


def top_k_of_few(scores: Float[Array, "R C"], k: int) -> tuple[Float[Array, "R k"], Int[Array, "R k"]]:
    """The same in XLA, for rows so short that the kernel would spend its time between tiles."""
    ranks = _ranks(lax.stop_gradient(scores))
    values = []
    indices = []
    for _ in range(k):
        values.append(_as_float(ranks.max(1)))
        indices.append(ranks.argmax(1))
        ranks = jnp.where(jnp.arange(ranks.shape[1]) == indices[-1][:, None], _TAKEN, ranks)
    return jnp.stack(values, 1), jnp.stack(indices, 1)


def _walk_kernel(choices: Ref, tokens: Ref, parents: Ref, size: Ref, path: Ref, count: Ref) -> None:
    nodes = lax.broadcasted_iota(jnp.int32, path.shape, 1)
    nowhere = path.shape[1]  # where a request stands once it has left its tree
    exists = nodes < size[...]
    no_path = jnp.zeros_like(nodes)
    no_count = jnp.zeros(count.shape, jnp.int32)
    path[...] = no_path
    count[...] = no_count

    def descend(here: Int[Array, "B 1"]) -> Int[Array, "B 1"]:
        path[...] = jnp.where((here < nowhere) & (nodes == count[...]), here, path[...])
        count[...] += jnp.where(here < nowhere, 1, 0)
        choice = jnp.where(nodes == here, choices[...], 0).sum(1, keepdims=True)
        follows = exists & (nodes > here) & (parents[...] == here) & (tokens[...] == choice)
        return jnp.where(follows, nodes, nowhere).min(1, keepdims=True)

    lax.while_loop(lambda here: _any(here < nowhere), descend, jnp.where(size[...] > 0, 0, nowhere))


def walk(
    choices: Int[Array, "B N"],
    tokens: Int[Array, "B N"],
    parents: Int[Array, "B N"],
    size: Int[Array, "B"],
    interpret: bool = False,
) -> tuple[Int[Array, "B N"], Int[Array, "B"]]:
    batch, nodes = tokens.shape
    tile = min(batch, WALK_TILE)
    trees = _tile_spec(tile, nodes)
    column = _tile_spec(tile, 1)
    path, count = pl.pallas_call(
        _walk_kernel,
        out_shape=[jax.ShapeDtypeStruct((batch, width), jnp.int32) for width in (nodes, 1)],
        grid=(pl.cdiv(batch, tile),),
        in_specs=[trees, trees, trees, column],
        out_specs=[trees, column],
        name="walk",
        **_options(interpret),
    )(choices, tokens, parents, jnp.pad(size, (0, -batch % tile))[:, None])
    return path, count[:, 0]

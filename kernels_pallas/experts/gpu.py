"""The grouped products on Hopper GPUs, in Mosaic GPU. `gpu_sorted.py` takes over beyond 64 tokens.

So few need no sorting: each chosen expert multiplies them all, and keeps the rows that chose it. A block streams some
columns of one expert past them, and reads from the choices themselves which expert that is.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float, Int

from kernels_pallas import gpu_lanes as lanes
from kernels_pallas import gpu_prefetch
from kernels_pallas.experts import gpu_sorted
from kernels_pallas.experts.gpu_columns import Columns
from kernels_pallas.gpu_lanes import SPAN, TILE_ROWS, WARP, Ref, RowExchange, load_strip
from kernels_pallas.gpu_stream import Stage, Stream, Streamed
from kernels_pallas.linear.reference import normalise
from kernels_pallas.quantised import Matrix

# To prefetch: of the chosen experts' second weights by the first product, and of the next weight by the second.
# Twice as much gained nothing in a whole round.
_DOWN_BYTES = 6 << 20
_AHEAD_BYTES = 3 << 20
_COLUMNS = 128  # of the weight in one block, at most. It takes many small blocks to draw all of the bandwidth
_STAGES = 4  # steps in shared memory or on their way there. More were slower, and deeper ones no faster
_LARGEST_CLUSTER = 8


def suits(down: Float[Array, "E inner hidden"]) -> bool:
    return down.dtype in (jnp.bfloat16, jnp.float16) and down.shape[1] % SPAN == down.shape[2] % SPAN == 0


def _owner(choices: Ref, tile: Int[Array, ""], experts: int) -> tuple[Int[Array, ""], Bool[Array, ""]]:
    """A tile's expert, and whether the tile is used.

    There is one for each expert or, if they are fewer, for each choice. Then an expert's is that of its first choice.
    """
    count = choices.shape[0]
    owner = choices[tile] if count < experts else tile
    first = jnp.int32(count)
    for start in range(0, count, WARP):
        number = jnp.minimum(start + lanes.lane_index(), count - 1)
        first = jnp.where(choices[number] == owner, jnp.minimum(first, number), first)
    first = lanes.warp_reduce(first, "min")
    if count < experts:
        return owner, (first == tile) & (owner >= 0) & (owner < experts)
    return owner, first < count


def _places(choices: Ref, owner: Int[Array, ""], tokens: int) -> Int[Array, "64"]:
    """For each token, the number of its choice of this expert, or -1."""
    per_token = choices.shape[0] // tokens
    first = jnp.minimum(lanes.row_numbers(), tokens - 1) * per_token
    place = lanes.per_row(-1, jnp.int32)
    for k in range(per_token):
        place = jnp.where(lanes.gather(choices, first + k) == owner, first + k, place)
    return place


def _streamed(
    x: Float[Array, "tiles_or_1 T inputs"],
    weight: Float[Array, "E inputs columns"],
    columns: Columns,
    gain: Float[Array, "inputs"] | None = None,
) -> tuple[Streamed, list[Any]]:
    """The operands, and the shared memory that they need."""
    tiles, tokens, _ = x.shape
    stage = Stage(rows=tokens, depth=SPAN, panels=columns.panels, width=columns.width)
    operands = Streamed(x.reshape(tiles, tokens, -1, SPAN), weight, None if gain is None else gain.astype(x.dtype))
    return operands, stage.scratch(_STAGES, x.dtype, has_gain=gain is not None)


def _stream(refs: Streamed, ring: Streamed, arrived: Ref, *, columns: Columns, owner: Int[Array, ""]) -> Stream:
    """Of this block's tile of x, and its split of the owner's columns."""
    tile = lax.axis_index("tile") * (refs.x.shape[0] > 1)  # a single tile of x serves every expert
    own = Streamed(refs.x.at[tile], refs.weight.at[owner], refs.gain)
    return Stream(own, ring, arrived, columns=columns.starts(lax.axis_index("split")))


def _product(
    x: Float[Array, "tiles_or_1 T inputs"],
    weight: Float[Array, "E inputs columns"],
    *,
    gain: Float[Array, "inputs"] | None = None,
    eps: float = 0.0,
    bias: Float[Array, "E columns"] | None,
    choices: Int[Array, "T K"],
    activate: Callable[..., Array] | None,
    ahead: gpu_prefetch.Pieces | None,
    panels: int = 1,
) -> Float[Array, "rows width"]:
    """The first product, which `activate`s, leaves its results in their tiles. The second has a row for each choice.

    The first is given the second's weight as `ahead`, with a piece for each expert.
    """
    tokens = x.shape[1]
    experts = len(weight)
    tiles = min(choices.size, experts)
    outputs = tiles * tokens if activate else choices.size
    columns = Columns.of(weight, panels=panels, most=_COLUMNS, rows=outputs)
    operands, scratch = _streamed(x, weight, columns, gain)
    arrays, structure = jax.tree.flatten((operands, choices.reshape(-1), [] if bias is None else [bias], ahead))

    def kernel(*args: Ref) -> None:
        refs, choices, bias, ahead = jax.tree.unflatten(structure, args[: len(arrays)])
        out, ring, arrived = args[len(arrays) :]
        tile = lax.axis_index("tile")
        split = lax.axis_index("split")
        owner, is_used = _owner(choices, tile, experts)
        stream = _stream(refs, ring, arrived, columns=columns, owner=owner)

        @pl.when(is_used)
        def _used() -> None:
            stream.start()
            row = lanes.row_numbers()
            place = tile * tokens + row if activate else _places(choices, owner, tokens)
            sums, squares = stream.multiply()
            if gain is not None:
                factors = lanes.widen(lax.rsqrt(squares * (1 / columns.inputs) + eps), columns.width)
                sums = [panel * factors for panel in sums]
            if ahead is not None and activate:
                gpu_prefetch.start_piece(ahead, owner, splits=columns.splits)
            elif ahead is not None:
                gpu_prefetch.start(ahead, tiles=tiles, splits=columns.splits)
            y = columns.finish(sums, bias=bias, owner=owner, split=split, activate=activate)
            offsets = place * columns.total + split * columns.width
            lanes.scatter_rows(out, offsets, y.astype(out.dtype), live=(place >= 0) & (row < tokens))

    return lanes.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((outputs, columns.total), x.dtype),
        scratch_types=scratch,
        grid=(tiles, columns.splits),
        grid_names=("tile", "split"),
        approx_math=True,
        kernel_name="experts_up" if activate else "experts_down",
    )(*arrays)


def _first_product(
    x: Float[Array, "T hidden"],
    choices: Int[Array, "T K"],
    weights: Sequence[Float[Array, "E inputs outputs"]],
    *,
    bias: Float[Array, "E outputs"] | None,
    activate: Callable[..., Array],
    gain: Float[Array, "hidden"] | None,
    eps: float,
) -> Float[Array, "tiles T inner"]:
    up, down = weights
    experts, inner, _ = down.shape
    if x.dtype == jnp.float16:  # which could overflow, as the kernel applies the gain first
        x = normalise(x, gain, eps)
        gain = None
    ahead = None
    if len(x) == 1:  # with more, the blocks run in waves, and most would ask too early
        ahead = gpu_prefetch.Pieces(down, count=experts, total=_DOWN_BYTES * experts // choices.size)
    panels = up.shape[2] // inner
    rows = _product(
        x[None], up, gain=gain, eps=eps, bias=bias, choices=choices, activate=activate, ahead=ahead, panels=panels
    )
    return rows.reshape(-1, len(x), inner)


def through_experts(
    x: Float[Array, "T hidden"],
    choices: Int[Array, "T K"],
    weights: Sequence[Float[Array, "E inputs outputs"]],
    biases: Sequence[Float[Array, "E outputs"]] | None,
    activate: Callable[..., Array],
    *,
    gain: Float[Array, "hidden"] | None,
    eps: float,
    ahead: Matrix | None,
) -> Float[Array, "T K hidden"]:
    _, down = weights
    if len(x) > TILE_ROWS:
        out = gpu_sorted.through_experts(normalise(x, gain, eps), choices, weights, biases, activate)
    else:
        up_bias, down_bias = biases or (None, None)
        rows = _first_product(x, choices, weights, bias=up_bias, activate=activate, gain=gain, eps=eps)
        following = gpu_prefetch.first_read(ahead, _AHEAD_BYTES) if len(x) == 1 else None
        out = _product(rows, down, bias=down_bias, choices=choices, activate=None, ahead=following)
    is_local = (choices >= 0) & (choices < len(down))
    return jnp.where(is_local[..., None], out.reshape(*choices.shape, -1), 0)


def can_mix(choices: Int[Array, "T K"], experts: int) -> bool:
    """Each choice needs a block of one cluster, and a tile of its own from the first product."""
    tokens, per_token = choices.shape
    return tokens == 1 and per_token <= _LARGEST_CLUSTER and per_token < experts


def mix_experts(
    x: Float[Array, "1 hidden"],
    choices: Int[Array, "1 K"],
    shares: Float[Array, "1 K"],
    *,
    weights: Sequence[Float[Array, "E inputs outputs"]],
    biases: Sequence[Float[Array, "E outputs"]] | None,
    activate: Callable[..., Array],
    gain: Float[Array, "hidden"] | None,
    eps: float,
    residual: Float[Array, "1 hidden"] | None,
    ahead: Matrix | None,
) -> Float[Array, "1 hidden"]:
    """For one token, the second product also adds up the choices: a cluster has a block for each."""
    _, down = weights
    up_bias, down_bias = biases or (None, None)
    rows = _first_product(x, choices, weights, bias=up_bias, activate=activate, gain=gain, eps=eps)
    tiles = choices.size
    columns = Columns.of(down, panels=1, most=_COLUMNS, rows=1)
    operands, scratch = _streamed(rows, down, columns)
    following = gpu_prefetch.first_read(ahead, _AHEAD_BYTES)
    bias = [] if down_bias is None else [down_bias]
    arrays, structure = jax.tree.flatten((operands, choices, shares.astype(jnp.float32), bias, residual, following))

    def rounded(y: Array) -> Array:
        """As it is stored for more tokens, so that a token's result does not depend on their number."""
        return y.astype(x.dtype).astype(jnp.float32)

    def kernel(*args: Ref) -> None:
        refs, choices, shares, bias, residual, following = jax.tree.unflatten(structure, args[: len(arrays)])
        out, ring, arrived, inbox = args[len(arrays) :]
        tile = lax.axis_index("tile")
        split = lax.axis_index("split")
        chosen = choices[0, tile]
        owner = jnp.clip(chosen, 0, len(down) - 1)  # every block must reach the exchange
        stream = _stream(refs, ring, arrived, columns=columns, owner=owner)
        stream.start()
        place = pl.ds(pl.multiple_of(split * columns.width, columns.width), columns.width)
        added = 0 if residual is None else load_strip(residual.at[0, place])
        share = lanes.per_row(shares[0, tile], jnp.float32)
        sums, _ = stream.multiply()
        y = columns.finish(sums, bias=bias, owner=owner, split=split, activate=None)
        if following is not None:
            gpu_prefetch.start(following, tiles=tiles, splits=columns.splits)
        exchange = RowExchange(inbox, tile)
        is_local = chosen == owner
        row = jnp.where(is_local, rounded(y), 0)
        exchange.send([row], share, rows=1)

        @pl.when(exchange.owned_row(0) == 0)
        def _add_up() -> None:
            strips, all_shares = exchange.parts(0)
            weighted = [strip * own for strip, own in zip(strips, all_shares, strict=True)]
            total = rounded(functools.reduce(jnp.add, weighted))
            out[0, place] = (total + added).astype(x.dtype)

    inbox = plgpu.SMEM(RowExchange.inbox_shape(1, columns.width, tiles), jnp.float32)
    return lanes.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct(x.shape, x.dtype),
        scratch_types=[*scratch, inbox],
        grid=(columns.splits,),
        grid_names=("split",),
        cluster=(tiles,),
        cluster_names=("tile",),
        approx_math=True,
        kernel_name="experts_mix",
    )(*arrays)

"""The grouped products on Hopper GPUs, in Mosaic GPU. `gpu_sorted.py` takes over beyond 64 tokens.

So few need no sorting: each chosen expert multiplies them all, and keeps the rows that chose it. A block streams some
columns of one expert past them, and reads from the choices themselves which expert that is.
"""

import functools
from collections.abc import Callable, Sequence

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
from kernels_pallas.gpu_lanes import SPAN, TILE_ROWS, WARP, Ref
from kernels_pallas.linear.reference import normalise
from kernels_pallas.quantised import Matrix

# To prefetch: of the chosen experts' second weights by the first product, and of the next weight by the second.
_DOWN_BYTES = 6 << 20
_AHEAD_BYTES = 3 << 20
_PADDING = 8  # after each row of x in shared memory, which puts successive rows in different banks
# Many small blocks, to draw all of the bandwidth.
_COLUMNS = 128  # of the weight in one block, at most
_STAGES = 4  # steps in shared memory or on their way there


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
    x_tiles, tokens, inputs = x.shape
    experts = len(weight)
    tiles = min(choices.size, experts)
    outputs = tiles * tokens if activate else choices.size
    columns = Columns.of(weight, panels=panels, most=_COLUMNS, rows=outputs)
    x_stride = 1 if x_tiles > 1 else 0  # a single tile of x serves every expert
    steps = inputs // SPAN
    biases = [] if bias is None else [bias]
    padded_rows = min(tokens // 8 * 8 + 8, TILE_ROWS)  # the unused rows of a wgmma repeat the last, which is zeros
    gain = None if gain is None else gain.astype(x.dtype)
    operands = x.reshape(x_tiles, tokens, steps, SPAN), weight.reshape(-1, weight.shape[2]), gain
    arrays, structure = jax.tree.flatten((operands, choices.reshape(-1), biases, ahead))

    def kernel(*args: Ref) -> None:
        (x, weight, gain), choices, bias, ahead = jax.tree.unflatten(structure, args[: len(arrays)])
        out, x_ring, weight_ring, gain_ring, arrived = args[len(arrays) :]
        tile = lax.axis_index("tile")
        split = lax.axis_index("split")
        owner, is_used = _owner(choices, tile, experts)

        def fetch(step: Array) -> None:
            stage = lax.rem(step, _STAGES)
            columns.fetch(weight, weight_ring.at[stage], arrived.at[stage], owner=owner, split=split, step=step)
            # TMA fills what lies outside x with zeros. The start is traced only to get past Pallas's bounds check.
            rows, depth = (pl.ds(0 * step, size) for size in x_ring.shape[1:])
            plgpu.copy_gmem_to_smem(x.at[tile * x_stride, rows, step, depth], x_ring.at[stage], arrived.at[stage])
            if gain is not None:
                plgpu.copy_gmem_to_smem(gain.at[pl.ds(step * SPAN, SPAN)], gain_ring.at[stage], arrived.at[stage])

        def multiply(*sums: Ref) -> list[Array]:
            offsets = jnp.minimum(lanes.row_numbers(), padded_rows - 1) * x_ring.shape[2]

            def add(step: Array, squares: Array) -> Array:
                stage = lax.rem(step, _STAGES)
                plgpu.barrier_wait(arrived.at[stage])
                left = rows = lanes.gather_rows(x_ring.at[stage], offsets, SPAN)
                if gain is not None:
                    left *= lanes.gather_rows(gain_ring.at[stage], lanes.per_row(0, jnp.int32), SPAN)
                for panel, into in enumerate(sums):
                    plgpu.wgmma(into, left, weight_ring.at[stage, panel])
                if gain is not None:
                    squares += jnp.square(rows.astype(jnp.float32)).sum(1)
                plgpu.wgmma_wait(0)

                @pl.when(step + _STAGES < steps)
                def _refill() -> None:
                    lanes.sync_block()  # every warp has finished with the buffers
                    fetch(step + _STAGES)

                return squares

            squares = lax.fori_loop(0, steps, add, lanes.per_row(0, jnp.float32))
            factors = 1 if gain is None else lanes.widen(lax.rsqrt(squares * (1 / inputs) + eps), columns.width)
            return [into[...] * factors for into in sums]

        @pl.when(is_used)
        def _used() -> None:
            pl.loop(0, min(_STAGES, steps))(fetch)
            row = lanes.row_numbers()
            place = tile * tokens + row if activate else _places(choices, owner, tokens)
            ys = pl.run_scoped(multiply, *columns.accumulators())
            if ahead is not None and activate:
                gpu_prefetch.start_piece(ahead, owner, splits=columns.splits)
            elif ahead is not None:
                gpu_prefetch.start(ahead, tiles=tiles, splits=columns.splits)
            live = (place >= 0) & (row < tokens)
            columns.store(out, ys, bias=bias, owner=owner, split=split, activate=activate, place=place, live=live)

    return lanes.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((outputs, columns.total), x.dtype),
        scratch_types=[
            plgpu.SMEM((_STAGES, padded_rows, SPAN + _PADDING), x.dtype),
            columns.ring(_STAGES, x.dtype),
            plgpu.SMEM((_STAGES, SPAN), x.dtype),
            plgpu.Barrier(num_arrivals=panels + 1 + (gain is not None), num_barriers=_STAGES),
        ],
        grid=(tiles, columns.splits),
        grid_names=("tile", "split"),
        approx_math=True,
        kernel_name="experts_up" if activate else "experts_down",
    )(*arrays)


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
    up, down = weights
    up_bias, down_bias = biases or (None, None)
    experts, inner, _ = down.shape
    if len(x) > TILE_ROWS or x.dtype == jnp.float16:  # which could overflow, as the kernel applies the gain first
        x = normalise(x, gain, eps)
        gain = None
    if len(x) > TILE_ROWS:
        out = gpu_sorted.through_experts(x, choices, weights, biases, activate)
    else:
        own = following = None
        if len(x) == 1:  # with more, the blocks run in waves, and most would ask too early
            own = gpu_prefetch.Pieces(down, count=experts, total=_DOWN_BYTES * experts // choices.size)
            following = gpu_prefetch.first_read(ahead, _AHEAD_BYTES)
        product = functools.partial(_product, choices=choices)
        panels = up.shape[2] // inner
        rows = product(x[None], up, gain=gain, eps=eps, bias=up_bias, activate=activate, ahead=own, panels=panels)
        out = product(rows.reshape(-1, len(x), inner), down, bias=down_bias, activate=None, ahead=following)
    is_local = (choices >= 0) & (choices < experts)
    return jnp.where(is_local[..., None], out.reshape(*choices.shape, -1), 0)

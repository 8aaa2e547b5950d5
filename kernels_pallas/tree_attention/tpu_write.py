"""Writes tokens to the cache on a TPU, by DMA and in place.

A DMA moves whole registers, so the cache is written a *tile* at a time: S rows of a page, in several layers at once.
A grid step takes N tokens. Where S of them fill a tile in order, as a prompt's do, they are copied straight there.
Any other tile that gets a token is read, patched and written back. Dropped tokens cost nothing.
A step waits for all its copies, so two steps may touch one tile.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Bool, Float, Int

from kernels_pallas import tpu_core
from kernels_pallas.tpu_core import Ref

TOKEN_VALUES = 8192  # of one token in a step's layers, unless one layer has more
STEP_VALUES = 1 << 21  # of all its tokens
MOST_TOKENS = 512
IN_FLIGHT = 8  # tiles that are being patched


class _Lists(NamedTuple):
    """Each is `[steps, 1, N]`, and a step has its own `[1, N]` in SMEM. Tokens are numbered within their step."""

    rows: Ref  # each token's, in the cache
    following: Ref  # the next token that is patched into its tile, or N
    whole: Ref  # the first token of each tile that is copied straight
    patched: Ref  # and of each other tile


def _listed(flags: Bool[Array, "steps N"]) -> Int[Array, "steps N"]:
    """The numbers of the flags that are set, in order. It compares, where a scatter would go one by one."""
    numbers = jnp.arange(flags.shape[1])
    places = jnp.where(flags, jnp.cumsum(flags, 1) - 1, -1)
    return jnp.where(places[:, None] == numbers[:, None], numbers, 0).sum(2)


def _sort_into_tiles(rows: Int[Array, "steps N"], tile: int) -> tuple[_Lists, Int[Array, "steps"], Int[Array, "steps"]]:
    """The lists, and how many whole and patched tiles each step has."""
    steps, tokens = rows.shape
    numbers = jnp.arange(tokens)
    runs = rows.reshape(steps, -1, tile)
    fills_a_tile = (runs[..., 0] >= 0) & (runs == runs[..., :1] // tile * tile + jnp.arange(tile)).all(2)
    is_whole = fills_a_tile.repeat(tile, 1)
    is_patched = (rows >= 0) & ~is_whole

    tiles = jnp.where(is_patched, rows // tile, -1)
    shares_tile = tiles[:, :, None] == tiles[:, None]
    following = jnp.where(shares_tile & (numbers > numbers[:, None]), numbers, tokens).min(2)
    starts_patched = is_patched & ~(shares_tile & (numbers < numbers[:, None])).any(2)
    starts_whole = is_whole & (numbers % tile == 0)
    lists = _Lists(rows=rows, following=following, whole=_listed(starts_whole), patched=_listed(starts_patched))
    return jax.tree.map(lambda x: x[:, None], lists), starts_whole.sum(1), starts_patched.sum(1)


def _patch(buffer: Ref, first: Array, *, lists: _Lists, wide: Ref, staged: Ref) -> None:
    """Puts a tile's tokens in their rows. Only 32-bit values can be addressed a row at a time."""
    staged[...] = buffer[...].astype(jnp.float32)

    def put(token: Array) -> Array:
        row = lax.rem(lists.rows[0, token], staged.shape[2])
        staged[:, :, pl.ds(row, 1), :] = wide[:, :, pl.ds(token, 1), :]
        return lists.following[0, token]

    lax.while_loop(lambda token: token < wide.shape[2], put, first)
    buffer[...] = staged[...].astype(buffer.dtype)


def _kernel(
    first_layer: Ref,
    num_whole: Ref,
    num_patched: Ref,
    lists: _Lists,
    kv: Ref,  # [layers, planes, N, GD]
    old_cache: Ref,  # the same memory as the output
    cache: Ref,
    buffers: Ref,  # [IN_FLIGHT, layers, planes, S, GD]
    semaphores: Ref,  # one for each buffer, and one for the whole tiles
    wide: Ref,  # `kv` in float32
    staged: Ref,  # a buffer in float32
) -> None:
    layers, _, tile, _ = staged.shape
    page_size = cache.shape[3]
    own_layers = pl.ds(first_layer[0] + pl.program_id(0) * layers, layers)
    whole_tiles = num_whole[pl.program_id(1)]
    patched_tiles = num_patched[pl.program_id(1)]

    def tile_of(token: Array) -> Ref:
        row = lists.rows[0, token]
        first_row = pl.multiple_of(lax.rem(row, page_size) - lax.rem(row, tile), tile)
        return cache.at[own_layers, :, lax.div(row, page_size), pl.ds(first_row, tile)]

    def copy_whole(i: Array) -> Any:
        token = pl.multiple_of(lists.whole[0, i], tile)
        return pltpu.make_async_copy(kv.at[:, :, pl.ds(token, tile)], tile_of(token), semaphores.at[IN_FLIGHT])

    def patch_some(first: Array) -> None:
        def for_each(action: Callable[[Array], None]) -> None:
            pl.loop(0, jnp.minimum(patched_tiles - first, IN_FLIGHT))(action)

        def read(i: Array) -> Any:
            return pltpu.make_async_copy(tile_of(lists.patched[0, first + i]), buffers.at[i], semaphores.at[i])

        def write_back(i: Array) -> Any:
            return pltpu.make_async_copy(buffers.at[i], tile_of(lists.patched[0, first + i]), semaphores.at[i])

        def patch(i: Array) -> None:
            read(i).wait()
            _patch(buffers.at[i], lists.patched[0, first + i], lists=lists, wide=wide, staged=staged)
            write_back(i).start()

        for_each(lambda i: read(i).start())
        for_each(patch)
        for_each(lambda i: write_back(i).wait())

    pl.loop(0, whole_tiles)(lambda i: copy_whole(i).start())

    @pl.when(patched_tiles > 0)
    def _patch_the_rest() -> None:
        wide[...] = kv[...].astype(jnp.float32)
        pl.loop(0, patched_tiles, step=IN_FLIGHT)(patch_some)

    pl.loop(0, whole_tiles)(lambda i: copy_whole(i).wait())


def write(
    cache: Float[Array, "L planes pages P GD"],
    kv: Float[Array, "layers planes T GD"],
    rows: Int[Array, "T"],
    first_layer: Int[Array, ""],
    *,
    interpret: bool,
) -> Float[Array, "L planes pages P GD"]:
    all_layers, planes, all_tokens, width = kv.shape
    tile = tpu_core.sublanes(cache.dtype)
    fitting = max(TOKEN_VALUES // (planes * width), 1)
    layers = max(count for count in range(1, fitting + 1) if all_layers % count == 0)
    most_tokens = min(STEP_VALUES // (layers * planes * width), MOST_TOKENS)
    tokens = min(max(most_tokens // tile, 1), pl.cdiv(all_tokens, tile)) * tile
    # A row past the cache's end would hand the DMA engine a wild address.
    rows = jnp.where(rows < cache.shape[2] * cache.shape[3], rows, -1)
    rows = jnp.pad(rows, (0, -all_tokens % tokens), constant_values=-1).reshape(-1, tokens)
    kv = jnp.pad(kv, [(0, 0), (0, 0), (0, -all_tokens % tile), (0, 0)])
    lists, num_whole, num_patched = _sort_into_tiles(rows, tile)

    of_step = pl.BlockSpec((None, 1, tokens), lambda _, step, *__: (step, 0, 0), memory_space=pltpu.SMEM)
    in_place = pl.BlockSpec(memory_space=pltpu.HBM)
    operands = (first_layer[None], num_whole, num_patched, lists, kv, cache)
    return pl.pallas_call(
        _kernel,
        out_shape=jax.ShapeDtypeStruct(cache.shape, cache.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=3,
            grid=(all_layers // layers, len(rows)),
            in_specs=[
                _Lists(of_step, of_step, of_step, of_step),
                pl.BlockSpec((layers, planes, tokens, width), lambda group, step, *_: (group, 0, step, 0)),
                in_place,
            ],
            out_specs=in_place,
            scratch_shapes=[
                pltpu.VMEM((IN_FLIGHT, layers, planes, tile, width), cache.dtype),
                pltpu.SemaphoreType.DMA((IN_FLIGHT + 1,)),
                pltpu.VMEM((layers, planes, tokens, width), jnp.float32),
                pltpu.VMEM((layers, planes, tile, width), jnp.float32),
            ],
        ),
        input_output_aliases={len(jax.tree.leaves(operands)) - 1: 0},
        name="write_cache",
        **tpu_core.options("parallel", "arbitrary", interpret=interpret),
    )(*operands)

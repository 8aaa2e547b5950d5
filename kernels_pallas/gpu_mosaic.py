"""All that uses Mosaic GPU's lower level, or MLIR. It changes between releases, so look here first after an upgrade.

The kernels reach it through `gpu_lanes`, which builds the rest from `ptx` and from Pallas.
"""

import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector
from jaxtyping import Array, Bool, Float, Int, Shaped

# Pallas has no public type for a reference with transforms.
Ref = Any

WARP = 32
TILE_ROWS = 64  # of one wgmma

_SCALAR = plgpu.Layout.WG_SPLAT(())
# From JAX 0.12.1 on, a reference counts as written unless it says otherwise, and a kernel's inputs may not be.
_ACCESS: dict[str, Any] = {"write": False} if jax.__version_info__ >= (0, 12, 1) else {}
_READ_ONLY = plgpu.RefType(**_ACCESS)
TILE = plgpu.Layout.WGMMA
PER_ROW = TILE.reduce(1)
# A vector held by one warp, two adjacent values a lane. Each of the four warps may hold a different one.
STRIP = plgpu.Layout.TILED(
    plgpu.Tiling(((2 * WARP,), (2,))), warp_dims=(plgpu.Replicated(4),), lane_dims=(-2,), vector_dim=-1
)
_COLLECTIVE = re.compile(r"\b(bar|barrier|shfl)\.|\.aligned")  # instructions that threads must reach together


def kernel(
    body: Callable[..., None], *, approx_math: bool, reduction_bytes: int = 0, **options: Any
) -> Callable[..., Any]:
    """`plgpu.kernel`, with lane semantics. A reduction over the whole block needs `reduction_bytes` of memory."""
    # Automatic barriers would deadlock in branches that only some threads take.
    params = plgpu.CompilerParams(
        approx_math=approx_math,
        unsafe_no_auto_barriers=True,
        reduction_scratch_bytes=reduction_bytes,
        lowering_semantics=plgpu.LoweringSemantics.Lane,
    )

    @functools.wraps(body)
    def named(*refs: Any, **more: Any) -> None:
        plgpu.inline_mgpu()(lambda _: _fix_dump_name())()
        body(*refs, **more)

    launch = plgpu.kernel(named, compiler_params=params, **options)
    # XLA would pass a slice as a pointer into its source, but Mosaic GPU needs operands aligned to 256 bytes.
    return lambda *operands: launch(*jax.tree.map(lax.optimization_barrier, operands))


def _fix_dump_name() -> None:
    """Mosaic would number the module, for its dumps. Equal kernels would then differ, and each be compiled anew."""
    module = ir.InsertionPoint.current.block.owner.operation
    while module.parent is not None:
        module = module.parent.operation
    if not any(name.startswith("MOSAIC_GPU_DUMP") for name in os.environ):
        module.attributes["mosaic_gpu.dump_basename"] = module.attributes["sym_name"]


def _scalar_op(function: Callable[..., ir.Value], dtype: Any, *args: Array) -> Array:
    result = plgpu.ShapeDtypeStruct((), jnp.dtype(dtype), _SCALAR)

    @plgpu.inline_mgpu(arg_types=(_SCALAR,) * len(args), return_type=result)
    def apply(_: Any, *values: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        value = function(*(x.registers.item() for x in values))
        return mgpu.FragmentedArray.splat(value, (), is_signed=utils.is_signed(dtype))

    return apply(*args)


def _is_tile(operand: Any) -> bool:
    return isinstance(operand, jax.Array | jax.ShapeDtypeStruct) and operand.ndim > 0


def _registers(operand: ir.Value | mgpu.FragmentedArray) -> list[ir.Value]:
    if isinstance(operand, ir.Value):
        return [utils.memref_ptr(operand)]
    if not operand.shape:
        return [operand.registers.item()]
    if mgpu.bytewidth(operand.mlir_dtype) == 2:
        return [utils.bitcast(pair, ir.IntegerType.get_signless(32)) for pair in operand.registers.flat]
    return [vector.extract(pair, [], [i]) for pair in operand.registers.flat for i in range(2)]


def _register_types(result: Any) -> list[ir.Type]:
    if not result.shape:
        return [utils.dtype_to_ir_type(result.dtype)]
    dtype = result.dtype if result.dtype.itemsize == 4 else jnp.int32
    return [utils.dtype_to_ir_type(dtype)] * (result.shape[1] * result.dtype.itemsize // 8)


def _from_registers(values: Iterator[ir.Value], result: Any) -> mgpu.FragmentedArray:
    """Takes as many of the values as the result needs."""
    signed = utils.is_signed(result.dtype)
    if not result.shape:
        return mgpu.FragmentedArray.splat(next(values), (), is_signed=signed)
    layout = TILE.to_mgpu()
    pair = ir.VectorType.get((2,), utils.dtype_to_ir_type(result.dtype))
    registers = np.empty(layout.registers_shape(result.shape), object)
    for index in range(registers.size):
        if result.dtype.itemsize == 2:
            registers.flat[index] = utils.bitcast(next(values), pair)
        else:
            registers.flat[index] = vector.from_elements(pair, [next(values), next(values)])
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=signed)


def ptx(text: str, *operands: Array | Ref, results: Sequence[Any] = (), writes: bool = False) -> list[Array]:
    """Runs PTX in each thread. $0, $1 and so on are the registers of the results, and then those of the operands.

    A 32-bit scalar is one register, and so is a reference to global memory, which stands for its address. A tile is
    the thread's values: for every 8 columns, a pair of its upper row and then one of its lower. A pair of 16-bit
    values shares a register. `results` has the dtype of each scalar, and the shape and dtype of each tile.
    A result may share an operand's register, so write none before the last read of an operand.
    JAX and XLA take it that no reference changes, unless the call says that it `writes`.
    """
    reference = plgpu.RefType() if writes else _READ_ONLY
    arg_types = tuple(TILE if _is_tile(x) else reference if x.shape else _SCALAR for x in operands)
    return_type = [
        plgpu.ShapeDtypeStruct(x.shape, x.dtype, TILE)
        if _is_tile(x)
        else plgpu.ShapeDtypeStruct((), jnp.dtype(x), _SCALAR)
        for x in results
    ]

    @plgpu.inline_mgpu(arg_types=arg_types, return_type=return_type)
    def run(_: Any, *args: Any) -> list[mgpu.FragmentedArray]:
        outputs = utils.inline_ptx(
            f"{{ {text} }}",
            *(register for arg in args for register in _registers(arg)),
            result_types=[kind for result in return_type for kind in _register_types(result)],
            has_side_effects=True,
            convergent=bool(_COLLECTIVE.search(text)),
        )
        values = iter(outputs or ())
        return [_from_registers(values, result) for result in return_type]

    return run(*operands)


def shared_address(ref: Ref, transforms: tuple = ()) -> Int[Array, ""]:
    """Where a buffer in shared memory begins. `transforms` are those that it was declared with."""
    result = plgpu.ShapeDtypeStruct((), jnp.dtype(jnp.int32), _SCALAR)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(transforms),), return_type=result)
    def address(_: Any, memory: ir.Value) -> mgpu.FragmentedArray:
        value = llvm.ptrtoint(ir.IntegerType.get_signless(32), utils.memref_ptr(memory))
        return mgpu.FragmentedArray.splat(value, (), is_signed=True)

    return address(ref)


def tile_of_pairs(upper: Sequence[Int[Array, ""]], lower: Sequence[Int[Array, ""]]) -> Float[Array, "64 width"]:
    """A bfloat16 tile from each thread's pairs of its two rows. Of every 8 columns, lane l holds pair l % 4."""
    pairs = [pair for both in zip(upper, lower, strict=True) for pair in both]
    result = plgpu.ShapeDtypeStruct((TILE_ROWS, 8 * len(upper)), jnp.dtype(jnp.bfloat16), TILE)

    @plgpu.inline_mgpu(arg_types=(_SCALAR,) * len(pairs), return_type=result)
    def gather(_: Any, *values: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        layout = TILE.to_mgpu()
        registers = np.empty(layout.registers_shape(result.shape), object)
        for index, value in enumerate(values):
            registers.flat[index] = utils.bitcast(value.registers.item(), ir.VectorType.get((2,), ir.BF16Type.get()))
        return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)

    return gather(*pairs)


def own_values(tile: Float[Array, "64 width"]) -> list[Float[Array, ""]]:
    """This thread's values of a tile: for every 8 columns, a pair of its upper row and then one of its lower."""
    return _scalars(tile, TILE, count=tile.shape[1] // 2)


def strip_values(strip: Float[Array, "width"]) -> list[Float[Array, ""]]:
    """This lane's values of a strip: a pair of every 64."""
    return _scalars(strip, STRIP, count=len(strip) // WARP)


def _scalars(array: Float[Array, "*shape"], layout: Any, *, count: int) -> list[Float[Array, ""]]:
    results = [plgpu.ShapeDtypeStruct((), array.dtype, _SCALAR)] * count

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=results)
    def take(_: Any, values: mgpu.FragmentedArray) -> list[mgpu.FragmentedArray]:
        scalars = (vector.extract(pair, [], [i]) for pair in values.registers.flat for i in range(2))
        return [mgpu.FragmentedArray.splat(scalar, ()) for scalar in scalars]

    return take(array)


def thread_index() -> Int[Array, ""]:
    return _scalar_op(mgpu.thread_idx, jnp.int32)


def warp_reduce(x: Shaped[Array, ""], op: Literal["add", "min", "max"], lanes: int = WARP) -> Shaped[Array, ""]:
    """Combines an int32 over the warp, or adds a float32 over each run of `lanes` lanes.

    Every lane must call, and all that are combined get the same bits.
    """

    def reduce_integer(value: ir.Value) -> ir.Value:
        return utils.redux(value, mgpu.c(-1, value.type), getattr(utils.ReductionKind, op.upper()))

    def add_float(value: ir.Value) -> ir.Value:
        for distance in (16, 8, 4, 2, 1):
            if distance < lanes:
                value = arith.addf(value, utils.shfl_bfly(value, distance))
        return value

    assert (x.dtype, lanes) == (jnp.int32, WARP) or (x.dtype, op) == (jnp.float32, "add")
    return _scalar_op(reduce_integer if x.dtype == jnp.int32 else add_float, x.dtype, x)


def _row_values(x: mgpu.FragmentedArray) -> list[ir.Value]:
    """The values of the two rows of a tile in which this thread has a share."""
    return [vector.extract(register, [], [0]) for register in x.registers.flat]


def _row_pointers(ref: ir.Value, offsets: mgpu.FragmentedArray) -> list[ir.Value]:
    base = utils.memref_ptr(ref)
    element = ir.MemRefType(ref.type).element_type
    return [utils.getelementptr(base, [offset], element) for offset in _row_values(offsets)]


def _pair_pointers(rows: list[ir.Value], width: int, element: ir.Type) -> Iterator[tuple[int, ir.Value]]:
    """The row and address of each register of a tile: of every 8 columns, lane l holds pair l % 4."""
    thread = mgpu.thread_idx()
    pair = ir.VectorType.get((2,), element)
    rows = [utils.getelementptr(row, [arith.andi(thread, mgpu.c(3, thread.type))], pair) for row in rows]
    for column in range(0, width, 8):
        for index, row in enumerate(rows):
            yield index, utils.getelementptr(row, [column], element)


def _load_registers(pointers: list[ir.Value], element: ir.Type, like: Any) -> mgpu.FragmentedArray:
    layout = like.layout.to_mgpu()
    register = layout.registers_element_type(element)
    registers = np.empty(layout.registers_shape(like.shape), object)
    for index, pointer in enumerate(pointers):
        registers.flat[index] = llvm.load(register, pointer, alignment=mgpu.bytewidth(register))
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=utils.is_signed(like.dtype))


def gather(ref: Ref, offsets: Int[Array, "64"]) -> Shaped[Array, "64"]:
    """`ref.ravel()[offsets]`."""
    result = plgpu.ShapeDtypeStruct((TILE_ROWS,), ref.dtype, PER_ROW)

    @plgpu.inline_mgpu(arg_types=(_READ_ONLY, PER_ROW), return_type=result)
    def load(_: Any, memory: ir.Value, starts: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        return _load_registers(_row_pointers(memory, starts), ir.MemRefType(memory.type).element_type, result)

    return load(ref, offsets)


def gather_rows(ref: Ref, offsets: Int[Array, "64"], width: int) -> Float[Array, "64 width"]:
    """A tile whose row i is `ref.ravel()[offsets[i]:][:width]`. Offsets are even."""
    result = plgpu.ShapeDtypeStruct((TILE_ROWS, width), ref.dtype, TILE)

    @plgpu.inline_mgpu(arg_types=(_READ_ONLY, PER_ROW), return_type=result)
    def load(_: Any, memory: ir.Value, starts: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        element = ir.MemRefType(memory.type).element_type
        pairs = _pair_pointers(_row_pointers(memory, starts), width, element)
        return _load_registers([pointer for _, pointer in pairs], element, result)

    return load(ref, offsets)


def scatter_rows(
    ref: Ref,
    offsets: Int[Array, "64"],
    tile: Float[Array, "64 width"],
    live: Bool[Array, "64"],
    blocks: Int[Array, "64"] | None = None,
) -> None:
    """The inverse of `gather_rows` for the live rows. `blocks` names whose shared memory in the cluster."""
    destinations = () if blocks is None else (blocks,)
    arg_types = (plgpu.RefType(), PER_ROW, TILE, PER_ROW) + (PER_ROW,) * len(destinations)

    @plgpu.inline_mgpu(arg_types=arg_types)
    def store(_: Any, memory: ir.Value, starts: Any, values: Any, wanted: Any, *ranks: Any) -> None:
        rows = _row_pointers(memory, starts)
        if ranks:
            pointers = zip(rows, _row_values(ranks[0]), strict=True)
            rows = [utils.get_cluster_ptr(row, rank, generic=False) for row, rank in pointers]
        addresses = _pair_pointers(rows, tile.shape[1], values.mlir_dtype)
        pairs = list(zip(addresses, values.registers.flat, strict=True))
        for index, keep in enumerate(_row_values(wanted)):
            with mgpu.when(keep):
                for (row, pointer), register in pairs:
                    if row == index:
                        llvm.store(register, pointer, alignment=mgpu.bytewidth(register.type))

    store(ref, offsets, tile, live, *destinations)

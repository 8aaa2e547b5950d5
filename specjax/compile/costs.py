"""Reads what a program asks of a TPU from its trace, which needs no compiler."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from specjax.compile.hlo import Collective
from specjax.rounding import cdiv

_COLLECTIVES = {
    "psum": "all-reduce",
    "pmax": "all-reduce",
    "pmin": "all-reduce",
    "all_gather": "all-gather",
    "reduce_scatter": "reduce-scatter",
    "all_to_all": "all-to-all",
    "ppermute": "collective-permute",
}


class Scatter(NamedTuple):
    """A TPU takes a scatter's indices one after another."""

    into: tuple[int, ...]
    dtype: str
    indices: int


class Costs(NamedTuple):
    """What stands in a loop or a branch counts once."""

    kernels: Counter[str]
    scatters: list[Scatter]
    sorted_widths: list[int]  # of each sort and each `top_k`, which is one
    collectives: Counter[Collective]  # those that the code asks for. The compiler adds its own
    vmem_bytes: int  # the most that a kernel's blocks and scratch take, without what the compiler spills


def read(*programs: Jaxpr) -> Costs:
    kernels = Counter[str]()
    scatters = []
    sorted_widths = []
    collectives = Counter[Collective]()
    vmem_bytes = 0
    for operation in operations(*programs):
        name = operation.primitive.name
        operands: list[Any] = [operand.aval for operand in operation.invars]
        if name == "pallas_call":
            kernels[operation.params["name"]] += 1
            vmem_bytes = max(vmem_bytes, _vmem_bytes(operation))
        elif name.startswith("scatter"):
            array, indices, _ = operands
            scatters.append(Scatter(array.shape, array.dtype.name, math.prod(indices.shape[:-1])))
        elif name == "sort":
            sorted_widths.append(operands[0].shape[operation.params["dimension"]])
        elif name == "top_k":
            sorted_widths.append(operands[0].shape[-1])
        elif name in _COLLECTIVES:
            result: Any = operation.outvars[0].aval
            described = f"{result.dtype.name}[{','.join(map(str, result.shape))}]"
            collectives[Collective(_COLLECTIVES[name], described, result.size * result.dtype.itemsize)] += 1
    return Costs(kernels, scatters, sorted_widths, collectives, vmem_bytes)


def operations(*programs: Jaxpr) -> Iterator[JaxprEqn]:
    """With those inside calls, loops and branches. A kernel is one operation."""
    for program in programs:
        for operation in program.eqns:
            yield operation
            if operation.primitive.name != "pallas_call":
                yield from operations(*_inside(operation))


def _inside(operation: JaxprEqn) -> list[Jaxpr]:
    """Of the branches of `lax.platform_dependent`, only the one that a TPU takes."""
    inner = list(jaxprs_in_params(operation.params))
    platforms = operation.params.get("branches_platforms")
    if not platforms:
        return inner
    return [next(branch for branch, names in zip(inner, platforms, strict=True) if names is None or "tpu" in names)]


def _vmem_bytes(kernel: JaxprEqn) -> int:
    """A block has two buffers, so that the next one can load. Its last two axes fill whole registers."""
    grid = kernel.params["grid_mapping"]
    references: list[Any] = [reference.aval for reference in kernel.params["jaxpr"].invars]
    first_scratch = len(references) - grid.num_scratch_operands
    total = 0
    for number, reference in enumerate(references):
        if reference.memory_space is None or str(reference.memory_space) == "vmem":
            shape: tuple[int, ...] = (1, *reference.shape)
            *outer, rows, lanes = shape
            registers = math.prod(outer) * cdiv(rows * reference.dtype.itemsize, 32) * cdiv(lanes, 128)
            total += registers * 4096 * (2 if number < first_scratch else 1)
    return total

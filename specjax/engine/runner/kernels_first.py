"""Compiles the Mosaic GPU kernels of many programs before the programs themselves.

XLA and Mosaic set LLVM's options differently, so each waits until no thread is in the other. And programs that meet a
new kernel at the same time would each compile it. Mosaic keeps a kernel for the life of the process, under its hash.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
from jaxlib.mlir import ir

_TARGET = "mosaic_gpu_v2"
_THREADS_A_CORE = 4  # as a kernel's way to Mosaic leads through XLA, where it waits for the kernels before it


def kernels_in(lowered: jax.stages.Lowered) -> dict[bytes, dict[str, Any]]:
    """The attributes of each distinct kernel's call, by its hash."""
    found: dict[Any, dict[str, Any]] = {}

    def visit(op: ir.Operation) -> ir.WalkResult:
        if op.name == "stablehlo.custom_call" and ir.StringAttr(op.attributes["call_target_name"]).value == _TARGET:
            config: Any = op.attributes["mhlo.backend_config"]
            attributes = {named.name: _value(named.attr) for named in config}
            found[attributes["kernel_hash"]] = attributes
        return ir.WalkResult.ADVANCE

    module: Any = lowered.compiler_ir()
    module.operation.walk(visit)
    return found


def _value(attribute: Any) -> bytes | bool:
    return attribute.value_bytes if isinstance(attribute, ir.StringAttr) else attribute.value


def stub(attributes: dict[str, Any]) -> jax.stages.Wrapped:
    """A program with the call and none of its operands. It is compiled, and must never run."""
    return jax.jit(lambda: jax.ffi.ffi_call(_TARGET, jax.ShapeDtypeStruct((), jnp.int32))(**attributes))


class KernelsFirst:
    def __init__(self, cores: int) -> None:
        self._lowering_pool = ThreadPoolExecutor(cores)
        self._kernel_pool = ThreadPoolExecutor(_THREADS_A_CORE * cores)
        self._lock = threading.Lock()
        self._programs: list[Future] = []
        self._kernels: dict[bytes, Future] = {}

    def add(self, lower: Callable[[], jax.stages.Lowered]) -> Callable[[], jax.stages.Lowered]:
        """Starts to lower a program. What it returns waits for that, and for the kernels of all programs."""
        own = self._lowering_pool.submit(self._lower, lower)
        self._programs.append(own)

        def wait() -> jax.stages.Lowered:
            lowered = own.result()
            for program in self._programs:
                program.result()
            with self._lock:
                kernels = list(self._kernels.values())
            for kernel in kernels:
                kernel.result()
            return lowered

        return wait

    def _lower(self, lower: Callable[[], jax.stages.Lowered]) -> jax.stages.Lowered:
        lowered = lower()
        kernels = kernels_in(lowered)
        with self._lock:
            for key in kernels.keys() - self._kernels.keys():
                self._kernels[key] = self._kernel_pool.submit(_compile, kernels[key])
        return lowered

    def close(self) -> None:
        """Drops what has not begun."""
        for pool in (self._lowering_pool, self._kernel_pool):
            pool.shutdown(wait=False, cancel_futures=True)


def _compile(attributes: dict[str, Any]) -> None:
    stub(attributes).lower().compile()

"""The engine's side of the device or mesh: the weights, the state and the compiled programs."""

import contextlib
import functools
import os
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array
from tqdm.auto import tqdm

from specjax.engine.runner import own_programs, spmd, traces
from specjax.engine.runner.kernels_first import KernelsFirst
from specjax.engine.runner.lockstep import Link
from specjax.layers.cache import CacheConfig
from specjax.step.state import Pair, State, init_state
from specjax.weights.sharding import put

# A function (weights, state, *inputs) -> (state, results) of flat lists, whose repr tells it from all others,
# and inputs for it. Inputs and results have a leading axis of rows, those of one rank after those of another.
Job = tuple[Callable[..., Any], tuple[np.ndarray, ...]]


# XLA would compile and time dozens of kernels for each large product, where cuBLAS's first choice is as fast. And it
# counts a cache that is written in place twice, so that it would recompute values to save memory that is not short.
# To merge two products of one input, it would join their weights in every step.
_GPU_OPTIONS = {
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_dot_merger_threshold_mb": 0,
    "xla_disable_hlo_passes": "rematerialization",
}
# The reference's attention loops over the live context. Outside a command buffer, each turn would wait for the host.
_LOOPS_ON_THE_GPU = {"xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,CUDNN,CONDITIONAL,WHILE"}
# With these, a TPU multiplies the rows that have arrived while a gather or a reduce-scatter moves the others.
_TPU_OPTIONS = {
    "xla_tpu_all_gather_collective_matmul_mode": "post_spmd_conservative",
    "xla_tpu_reduce_scatter_collective_matmul_mode": "post_spmd_conservative",
}


def compiler_options(platform: str, *, loops: bool = False) -> dict[str, Any] | None:
    """Without those that the user has set."""
    given = f"{os.environ.get('XLA_FLAGS')} {os.environ.get('LIBTPU_INIT_ARGS')}"
    on_gpu = _GPU_OPTIONS | (_LOOPS_ON_THE_GPU if loops else {})
    options: dict[str, dict[str, Any]] = {"gpu": on_gpu, "tpu": _TPU_OPTIONS}
    return {name: value for name, value in options.get(platform, {}).items() if name not in given} or None


# Orders for the other hosts. Any other name is that of a field of the state, to fill.
_FREE = "free the state"
_MAKE = "make the state"


class Device:
    """Build it under the mesh, if there is one. All that it is told to do, the other hosts' are told too."""

    def __init__(self, pair: Pair, pool: CacheConfig, link: Link | None = None) -> None:
        self._description = traces.describe(pair)
        # One rank's weights and state, with shapes for leaves.
        self.sketch: tuple[Pair, State] = (traces.sketch(pair), spmd.abstract_state(pair, pool))
        self.mesh = jax.sharding.get_mesh()
        self._link = link
        self._loops = pool.backend == "reference" and self.mesh.empty
        self.take_weights(pair)
        if self.mesh.empty:
            self._empty_state = functools.partial(_empty_state, jax.tree.structure(pair), pool)
        else:
            self._empty_state = spmd.initial_state(pair, pool, self.mesh)
        self._state = self._empty_state(self.weights)
        self.programs: dict[Any, Any] = {}
        self._numbers: dict[Hashable, int] = {}

    def under_its_mesh(self) -> contextlib.AbstractContextManager:
        return jax.set_mesh(self.mesh)

    def take_weights(self, pair: Pair) -> None:
        """Flattens them once: walking the modules at every call would take longer than the launch."""
        self.weights = jax.tree.leaves(pair)
        if not self.mesh.empty:
            self.weights = spmd.on_mesh(self.weights, self.mesh)

    def compile(self, jobs: Mapping[Any, Job], progress: bool = False) -> None:
        """Starts compiling every program, side by side. Missing traces are made by helpers, or else right here."""
        folder = traces.folder()
        num_helpers = traces.helpers()
        self._helpers = traces.Helpers(num_helpers)
        self._kernels = KernelsFirst(traces.cores())
        options = compiler_options(jax.default_backend(), loops=self._loops)
        pool = ThreadPoolExecutor(min(traces.cores(), 16))

        def lower(function: Callable[..., Any], args: tuple) -> Any:
            return jax.jit(lambda *args: function(*args), donate_argnums=1).lower(*args)

        def start(step: Callable[..., Any], args: tuple) -> Callable[[Any], Any]:
            if not self.mesh.empty:
                lowered = spmd.program(step, self.sketch, self.mesh).lower(*args)
                if self._link and not self._link.leads:
                    return lambda options: own_programs.compiled(lowered, self.mesh, options)
                return lowered.compile
            if not folder or not self._description or not getattr(step, "storable", True):
                return lower(step, args).compile
            trace = traces.Trace(step, args, f"{self._description} {step}", folder)
            stored = trace.read()
            if stored or num_helpers < 2:
                return lower(stored or trace.make(), args).compile

            def lower_new() -> Any:
                return lower(self._helpers.make(trace), args)

            get_lowered = self._kernels.add(lower_new) if jax.default_backend() == "gpu" else lower_new
            return lambda options: get_lowered().compile(options)

        self._bar = tqdm(total=len(jobs), desc="Compiling", disable=not progress)
        self._compiling: dict[Any, Future] = {}
        with self._dropping_the_rest():
            for key, (step, inputs) in jobs.items():
                self._compiling[key] = pool.submit(start(step, (self.weights, self._state, *inputs)), options)
                self._compiling[key].add_done_callback(lambda done: done.cancelled() or self._bar.update())
        self._numbers = {key: number for number, key in enumerate(jobs)}
        pool.shutdown(wait=False)

    @contextlib.contextmanager
    def _dropping_the_rest(self) -> Iterator[None]:
        """After Ctrl-C or an error, no further program is compiled."""
        try:
            yield
        except BaseException:
            for future in self._compiling.values():
                future.cancel()
            self._kernels.close()
            self._helpers.close()
            raise

    def wait(self) -> None:
        with self._dropping_the_rest():
            futures.wait(self._compiling.values())
        self._kernels.close()
        self._helpers.close()
        self._bar.close()
        self.programs = {key: future.result() for key, future in self._compiling.items()}

    def scratch_bytes(self) -> int:
        """The most that any compiled program takes on a device, beside its arguments."""
        figures = [program.memory_analysis() for program in self.programs.values()]
        return max(own.temp_size_in_bytes + own.output_size_in_bytes - own.alias_size_in_bytes for own in figures)

    def launch(self, key: Any, *inputs: np.ndarray) -> Any:
        """Returns at once, with the program's results on their way to the host."""
        if self._link:
            self._link.send(self._numbers[key], inputs)
        self._state, results = self.programs[key](self.weights, self._state, *inputs)
        for result in jax.tree.leaves(results):
            result.copy_to_host_async()
        return results

    def fill(self, field: str, value: int) -> None:
        """Sets every entry of one of the state's arrays."""
        if self._link:
            self._link.send(field, [np.asarray(value)])
        state = jax.tree.unflatten(jax.tree.structure(self.sketch[1]), self._state)
        old: Array = getattr(state, field)
        full = np.full(old.shape, value, old.dtype)
        with jax.set_mesh(self.mesh):
            new = put(old.shape, getattr(old.sharding, "spec", PartitionSpec()), full.__getitem__)
        self._state = jax.tree.leaves(state._replace(**{field: new}))

    def follow(self) -> None:
        """On a host other than the first: does what that one does, until it closes."""
        assert self._link
        self.wait()
        keys = list(self.programs)
        for order, arrays in self._link.receive():
            if order == _FREE:
                self.free_state()
            elif order == _MAKE:
                self.make_state()
            elif isinstance(order, str):
                self.fill(order, int(arrays[0]))
            else:
                self.launch(keys[order], *arrays)
        jax.block_until_ready(self._state)
        self.release()

    def on_lost(self, callback: Callable[[str], None]) -> None:
        """Has the cause passed to `callback` if another host dies. The process exits soon after."""
        if self._link:
            self._link.on_lost = callback

    def release(self) -> None:
        """Frees the caches and the programs now, whoever still refers to this object, and lets the other hosts go."""
        if self._link:
            self._link.close()
        self.free_state()
        self.weights = []
        # On a CPU each holds hundreds of memory mappings, of which a process may have only so many.
        self.programs = {}
        self._compiling = {}

    def free_state(self) -> None:
        for array in self._state:
            array.delete()
        self._state = []

    def free_state_on_all_hosts(self) -> None:
        """Nothing may be launched until `make_state`."""
        if self._link:
            self._link.send(_FREE, [])
        jax.block_until_ready(self._state)
        self.free_state()

    def make_state(self) -> None:
        """An empty one, in place of that which was freed."""
        if self._link:
            self._link.send(_MAKE, [])
        with self.under_its_mesh():
            self._state = jax.block_until_ready(self._empty_state(self.weights))


def _empty_state(structure: Any, pool: CacheConfig, weights: list[Array]) -> list[Array]:
    return jax.tree.leaves(jax.jit(init_state, static_argnums=1)(jax.tree.unflatten(structure, weights), pool))

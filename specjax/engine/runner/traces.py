"""Keeps traced programs beside JAX's persistent cache.

JAX finds a compiled program by its lowered text, so with that cache alone a warm start still traces and lowers
every program, which takes most of its time. Here the lowered program is found by what went into the trace: our
source, the libraries' versions, JAX's options, the shapes and the model's static values. Where something else could
have gone in, such as patched code or a user's class, no trace is read or written.
"""

import contextlib
import dataclasses
import enum
import hashlib
import importlib.metadata
import inspect
import logging
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from flax import nnx

import kernels_pallas
import specjax
from kernels_pallas import chip
from specjax.engine.runner import compile_cache, patches
from specjax.step.state import Pair
from specjax.weights.local import replacing
from specjax.weights.weight import Weight

log = logging.getLogger(__name__)

_DONE = b"specjax has traced, in bytes: "  # a helper's line before the program
_DIGEST_BYTES = 32
_HELPER_MEMORY = 2 * 2**30  # bytes allowed for each
_MOST_HELPERS = 8
_LIBRARIES = tuple(importlib.metadata.version(name) for name in ("jax", "jaxlib", "flax", "numpy"))
_PLAIN_TYPES = (type(None), bool, int, float, str, bytes)
# JAX remembers the jitted functions that it has traced, perhaps under a patch that is gone by now. In this context it
# reuses only what it traced in this context, and so from code that had been checked.
_for_storing = jax.make_user_context(False)


def _hash_source() -> str:
    digest = hashlib.sha256()
    for package in (specjax, kernels_pallas):
        root = Path(package.__path__[0])
        for file in sorted(root.rglob("*.py")):
            digest.update(f"{file.relative_to(root)}\0".encode() + file.read_bytes())
    return digest.hexdigest()


SOURCE = _hash_source()  # now, while the files are still the code that was imported


class _NotOursError(Exception):
    """A value could behave in ways that neither its fields nor our source tell."""


def describe(pair: Pair) -> str | None:
    """All of the pair that a trace depends on, or None if some of that is code that is not ours."""
    if pair.target.head.backend == "tpu_interpret":  # it runs kernels through host callbacks, which cannot be stored
        return None
    try:
        return repr([_described(part) for part in pair])
    except _NotOursError as error:
        log.info("The programs are traced at every start, as the model holds %s", error)
        return None


def _described(value: Any) -> Any:
    """The value as nested plain data. Its own repr could leave fields out, or be that of another class."""
    kind = type(value)
    if kind in _PLAIN_TYPES:
        return value
    if kind in (tuple, list):
        return kind(map(_described, value))
    if kind in (dict, nnx.Dict):
        return [(_described(key), _described(item)) for key, item in value.items()]
    if kind is nnx.List:
        return ("List", *map(_described, value))
    if kind is np.ndarray or (isinstance(value, np.generic) and kind.__module__ in ("numpy", "ml_dtypes")):
        return (str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest())
    if isinstance(value, np.dtype | type(jnp.float32)):
        return np.dtype(value).name
    if isinstance(value, jax.Array | jax.ShapeDtypeStruct):
        return (value.dtype.name, value.shape)  # an argument of the program
    if kind in (nnx.Param, nnx.Variable):
        return (kind.__name__, _described(value.get_value()))
    if inspect.isfunction(value) or inspect.isclass(value):
        return _own_name(value)
    return (_own_name(kind), [(name, _described(field)) for name, field in _fields(value)])


def _fields(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, enum.Enum):
        return [("name", value.name)]
    if isinstance(value, tuple):
        return list(value._asdict().items())  # type: ignore[attr-defined]
    if isinstance(value, Weight):  # its recipe only says where the values came from
        return [(name, field) for name, field in vars(value).items() if name != "recipe"]
    if dataclasses.is_dataclass(value):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return sorted((name, field) for name, field in vars(value).items() if not name.startswith("_pytree__"))


def _own_name(definition: Any) -> str:
    """The full name of a class or function, if one of our modules has it under that name."""
    name = f"{definition.__module__}.{definition.__qualname__}"
    module = sys.modules.get(definition.__module__) if name.partition(".")[0] in patches.PACKAGES else None
    if getattr(module, definition.__qualname__, None) is not definition:
        raise _NotOursError(name)
    return name


class Trace:
    """The stored form of a function for some arguments. Its description must cover all else that it depends on."""

    def __init__(self, function: Callable[..., Any], args: tuple, description: str, folder: Path) -> None:
        self.function = function
        self.args = sketch(args)
        self.platform = jax.export.default_export_platform()
        self.source = SOURCE
        skipped = ("cache", "log", "platform")
        self.options = {k: v for k, v in sorted(jax.config.values.items()) if not any(word in k for word in skipped)}
        device = jax.devices()[0]
        self.card = chip.Card.like(device) if device.platform == "gpu" else None  # which a helper does not see
        machine = (_LIBRARIES, self.platform, device.device_kind, self.card)
        key = repr((SOURCE, machine, self.options, self.args, description))
        self.file = folder / hashlib.sha256(key.encode()).hexdigest()

    def read(self) -> Callable[..., Any] | None:
        """None if it is absent or damaged."""
        try:
            sealed = self.file.read_bytes()
        except OSError:
            return None
        return self.open(sealed)

    def make(self) -> Callable[..., Any]:
        sealed = self.export()
        self.store(sealed)
        return _deserialize(sealed)

    def export(self) -> bytes:
        """Traces the function, and returns the program after its seal."""
        log.debug("Tracing the program %s", self.file.name)
        # Mosaic's calls promise no compatibility across versions, and the key holds the version.
        unchecked = [jax.export.DisabledSafetyCheck.custom_call(name) for name in ("mosaic_gpu_v2", "mosaic_gpu")]
        function = jax.jit(lambda *args: self.function(*args))
        with _for_storing(True):
            exported = jax.export.export(function, platforms=[self.platform], disabled_checks=unchecked)(*self.args)
        program = bytes(exported.serialize())
        return self._seal(program) + program

    def open(self, sealed: bytes) -> Callable[..., Any] | None:
        """None unless these bytes are this trace's, and whole."""
        return _deserialize(sealed) if sealed[:_DIGEST_BYTES] == self._seal(sealed[_DIGEST_BYTES:]) else None

    def store(self, sealed: bytes) -> None:
        try:
            with replacing(self.file) as partial:
                partial.write_bytes(sealed)
        except OSError as error:
            log.warning("Cannot keep a traced program, so the next start will be slower: %s", error)

    def _seal(self, program: bytes) -> bytes:
        return hashlib.sha256(self.file.name.encode() + program).digest()


def _deserialize(sealed: bytes) -> Callable[..., Any]:
    exported = jax.export.deserialize(bytearray(sealed[_DIGEST_BYTES:]))
    used = set(exported.module_kept_var_idx)

    def call(*args: Any) -> Any:
        """Passes on only what the program reads, so that a launch is spared the other weights."""
        leaves, structure = jax.tree.flatten(args)
        leaves = [leaf if index in used else jnp.zeros(leaf.shape, leaf.dtype) for index, leaf in enumerate(leaves)]
        return exported.call(*jax.tree.unflatten(structure, leaves))

    return call


class Helpers:
    """Processes that trace, and stay off the device. Threads would share one interpreter.

    Each is started on first use and then kept, as its imports and the kernels that it has traced serve again.
    """

    def __init__(self, count: int) -> None:
        self._turns = threading.Semaphore(count)
        self._idle: list[subprocess.Popen] = []

    def make(self, trace: Trace) -> Callable[..., Any]:
        with self._turns:
            try:
                helper = self._idle.pop()
            except IndexError:
                helper = _start_helper()
            sealed, complaints = _ask(helper, trace)
            traced = trace.open(sealed)
            if traced:
                self._idle.append(helper)
                trace.store(sealed)
                return traced
        _end(helper)
        log.warning("Tracing here, as another process could not: %s", complaints[-300:])
        return trace.make()

    def close(self) -> None:
        while self._idle:
            _end(self._idle.pop())


def _start_helper() -> subprocess.Popen:
    """In a session of its own, so that Ctrl-C reaches only this process. It ends when this one does."""
    # It compiles nothing that is worth keeping, and must not open a bucket.
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "0"}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    pipe = subprocess.PIPE
    command = [sys.executable, "-m", __name__]
    return subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, start_new_session=True)


def _ask(helper: subprocess.Popen, trace: Trace) -> tuple[bytes, str]:
    """The sealed program, which is empty if the helper died, and what it printed before."""
    assert helper.stdin and helper.stdout
    with contextlib.suppress(BrokenPipeError):
        helper.stdin.write(pickle.dumps(trace))
        helper.stdin.flush()
    printed = ""
    for line in helper.stdout:
        before, done, size = line.partition(_DONE)
        printed += before.decode(errors="replace")
        if done:
            return helper.stdout.read(int(size)), printed
    return b"", printed


def _end(helper: subprocess.Popen) -> None:
    with contextlib.suppress(BrokenPipeError), helper:
        helper.kill()


def _help(requests: IO[bytes], replies: IO[bytes]) -> None:
    """The life of a helper."""
    asked: queue.SimpleQueue[Trace] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                asked.put(pickle.load(requests))  # from the parent process, never from a file
        except Exception as error:
            with contextlib.suppress(OSError):
                print(repr(error), flush=True)
            os._exit(1)  # also in the middle of a trace, if the parent has gone

    threading.Thread(target=listen, daemon=True).start()
    while True:
        trace = asked.get()
        if trace.source != SOURCE:
            sys.exit("specjax's source has changed since it was imported")
        for name, value in trace.options.items():
            if jax.config.values.get(name, value) != value:
                jax.config.update(name, value)
        with chip.tracing_for(trace.card) if trace.card else contextlib.nullcontext():
            sealed = trace.export()
        replies.write(b"%s%d\n%s" % (_DONE, len(sealed), sealed))
        replies.flush()


def sketch(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def folder() -> Path | None:
    """Where traces are kept. None if JAX has no cache, or if the code in this process is not that of `SOURCE`."""
    root = compile_cache.folder()
    if root is None:
        return None
    changed = patches.first_patch() if _hash_source() == SOURCE else "specjax's source"
    if changed:
        log.info("No stored traces are used, as %s has changed since it was imported", changed)
        return None
    return root / compile_cache.TRACES


def helpers() -> int:
    """How many processes may trace at once. The TPU kernels ask the chip what it is, and so need the device."""
    if jax.default_backend() == "tpu":
        return 0
    fit_in_memory = psutil.virtual_memory().available // _HELPER_MEMORY
    return min(cores() // 2, fit_in_memory, _MOST_HELPERS)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


if __name__ == "__main__":
    # Not sys.stdin, whose lock the listening thread would hold while the interpreter exits.
    _help(os.fdopen(0, "rb"), sys.stdout.buffer)

"""Changes to an engine that serves: pausing it, freeing its cache and replacing its weights. One runs at a time."""

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Iterator

import jax

from specjax.config.settings import check_weight_version
from specjax.engine import jobs
from specjax.engine.request import Request
from specjax.engine.runner.served_pair import ServedPair
from specjax.engine.runner.updates import NewDrafter, NewTarget, Update
from specjax.engine.worker import Worker
from specjax.errors import ConfigError, EngineError
from specjax.loading import Loaded

log = logging.getLogger(__name__)

PAUSE_MODES = ("abort", "wait", "retract", "in_place")


class Control:
    """Its public methods are for other threads. They have the engine's own thread do the work, between two steps."""

    def __init__(self, worker: Worker, loaded: Loaded, served: ServedPair) -> None:
        self._worker = worker
        self._gate = worker.gate
        self._device = worker.loop.runner.device
        self._loaded = loaded
        self._served = served
        self._turn = threading.Lock()

    def pause(self, mode: str) -> None:
        if mode not in PAUSE_MODES:
            raise ConfigError(f"mode must be one of {', '.join(PAUSE_MODES)}, got {mode!r}")

        def pause() -> None:
            self._gate.settle()
            if mode == "abort":
                self._gate.abort_all()
            elif mode == "retract":
                self._gate.retract()
            self._gate.is_paused = True

        with self._alone(), self._drained(even_if_paused=True) if mode == "wait" else contextlib.nullcontext():
            self._worker.call(pause)

    def go_on(self) -> None:
        with self._alone():
            self._worker.call(functools.partial(setattr, self._gate, "is_paused", False))

    def release(self) -> None:
        def release() -> None:
            if not self._gate.is_released:
                self._gate.retract()
                self._gate.flush()
                self._gate.is_released = True
                self._device.free_state_on_all_hosts()

        with self._alone(), self._drained():
            self._worker.call(release)

    def resume(self) -> None:
        def resume() -> None:
            if self._gate.is_released:
                self._device.make_state()
                self._gate.is_released = False

        with self._alone(), _with_room("the cache cannot be resumed", advice="free what has taken its place"):
            self._worker.call(resume)

    def update(
        self, target: NewTarget | None, drafter: NewDrafter | None, *, version: str | None, abort_all: bool
    ) -> str:
        if jax.process_count() > 1:
            raise ConfigError("update_weights needs a single host: with nnodes or distributed, restart the hosts")
        if version is not None:
            check_weight_version(version)
        with self._alone():
            self._served.check_unchanged()
            update = Update(self._loaded, target=target, drafter=drafter)
            version = version or following_version(self._gate.weight_version)
            with _with_room("the weights are unchanged", advice="call release_memory_occupation first"):
                self._worker.call(functools.partial(self._check, update))
            with self._drained(abort_all=abort_all):
                self._worker.call(functools.partial(self._apply, update, version))
        return version

    def _check(self, update: Update) -> None:
        self._gate.settle()
        with self._device.under_its_mesh():
            update.check()

    def _apply(self, update: Update, version: str) -> None:
        start = time.perf_counter()
        self._gate.flush()
        try:
            with self._device.under_its_mesh(), self._served.changing():
                self._device.weights = []
                pair = update.apply()
                self._served.pair = pair
                self._device.take_weights(pair)
        except Exception as error:  # some weights are new and some old
            self._worker.fail(f"the new weights passed their check, but could not be read again: {error}")
            raise EngineError(self._worker.failure) from error
        self._loaded = self._loaded._replace(pair=pair)
        self._gate.begin_version(version)
        seconds = time.perf_counter() - start
        log.info("Serving version %r of the weights, which took %.2f s to put in place", version, seconds)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        self._worker.refuse_its_own_thread()
        while not self._turn.acquire(timeout=0.1):
            jobs.checkpoint()
        try:
            yield
        finally:
            self._turn.release()

    @contextlib.contextmanager
    def _drained(self, *, abort_all: bool = False, even_if_paused: bool = False) -> Iterator[None]:
        """The block runs once the requests that are open now have ended, or at once if they are paused.

        With `even_if_paused`, paused ones go on to their end first. Later ones wait until the block is over.
        """

        def close() -> list[Request]:
            if even_if_paused and self._gate.is_released and self._worker.loop.ranks.requests():
                raise EngineError("the open requests cannot end while the memory is released: resume it first")
            self._gate.is_draining = True
            if even_if_paused:
                self._gate.is_paused = False
            if abort_all:
                self._gate.abort_all()
            return [] if self._gate.is_stopped else self._worker.loop.ranks.requests()

        try:
            self._worker.wait_for_the_end_of(self._worker.call(close))
            yield
        finally:
            self._worker.post(functools.partial(setattr, self._gate, "is_draining", False))


def following_version(version: str) -> str:
    """A number counts up. A name gets "+1", which then does."""
    name, plus, count = version.rpartition("+")
    return f"{name}{plus}{int(count) + 1}" if count.isdecimal() else f"{version}+1"


@contextlib.contextmanager
def _with_room(outcome: str, *, advice: str) -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise EngineError(f"{outcome}, as the device is out of memory: {advice}") from error

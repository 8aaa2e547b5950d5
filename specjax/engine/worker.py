"""Runs the loop on a thread of its own, is the only way in from other threads, and notices when a step hangs."""

import functools
import logging
import queue
import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent import futures
from typing import TypeVar

from specjax.config.settings import Settings
from specjax.engine import jobs
from specjax.engine.gate import Gate
from specjax.engine.loop import EngineLoop
from specjax.engine.request import Reply, Request, aborted, failed
from specjax.errors import EngineError, QueueFullError, RequestError
from specjax.limits import MAX_IMAGE_BYTES

log = logging.getLogger(__name__)

T = TypeVar("T")


class Worker:
    def __init__(self, loop: EngineLoop, settings: Settings) -> None:
        self.loop = loop
        self.gate = Gate(loop, settings.weight_version, self.fail)
        self._settings = settings
        self.failure: str | None = None  # why it no longer serves
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        # Guards `_open`, and lets no request slip into the inbox after its last reading.
        self._changed = threading.Condition()
        self._open: dict[Request, None] = {}
        self._beat: float | None = None  # when the step in hand began; None while idle
        self._over = threading.Event()  # the thread has ended, or has been given up
        self._thread = threading.Thread(target=self._run, name="specjax-engine", daemon=True)
        self._thread.start()
        threading.Thread(target=self._watch, name="specjax-watchdog", daemon=True).start()
        if settings.log_interval:
            threading.Thread(target=self._report, name="specjax-report", daemon=True).start()

    def add(self, requests: Sequence[Request], on_reply: Callable[[int, Reply], None], limited: bool) -> None:
        def deliver(index: int, request: Request, part: Reply) -> None:
            if part["meta_info"]["finish_reason"]:
                self._finished(request, part["meta_info"]["finish_reason"]["type"])
            try:
                on_reply(index, part)
            except Exception:  # one caller's fault must not stop the engine
                log.exception("Aborting request %s, whose callback failed", request.id)
                self.abort([request])

        requests = list(requests)
        with self._changed:
            if self.failure:
                raise EngineError(self.failure)
            if len(set(requests)) < len(requests) or any(r.finish_reason or r in self._open for r in requests):
                raise RequestError("a request can be submitted only once: prepare another")
            if limited:
                self._check_room(requests)
            call = object()
            for index, request in enumerate(requests):
                request.call = call
                request.on_reply = functools.partial(deliver, index, request)
                self._open[request] = None
            self._for_each(self.gate.add, requests)

    def open_requests(self) -> list[Request]:
        with self._changed:
            return list(self._open)

    def abort(self, requests: Sequence[Request]) -> None:
        """Those that have ended, or were never submitted, are left alone."""
        with self._changed:
            doomed = [request for request in requests if request in self._open]
            if doomed:
                self._for_each(lambda request: self.gate.abort(request, aborted("aborted")), doomed)

    def flush(self, timeout: float) -> bool:
        """Empties the prefix cache once no request is open or all are paused. False if not in `timeout` seconds."""

        def is_quiet() -> bool:
            return not self._open or self.gate.is_stopped

        deadline = time.monotonic() + timeout
        with self._changed:
            while not self._changed.wait_for(is_quiet, min(deadline - time.monotonic(), 0.1)):
                if time.monotonic() >= deadline:
                    return False
                jobs.checkpoint()
            flushed = self.post(self.gate.flush)
        self._result_of(flushed)
        return True

    def post(self, action: Callable[[], T]) -> futures.Future[T]:
        """Has the engine's thread run it between two steps. The watchdog gives it any time."""
        outcome: futures.Future[T] = futures.Future()

        def run() -> None:
            self._beat = None
            try:
                outcome.set_result(action())
            except Exception as error:
                outcome.set_exception(error)

        self._inbox.put(run)
        return outcome

    def call(self, action: Callable[[], T]) -> T:
        """`post`, and waits for its result or its error."""
        return self._result_of(self.post(action))

    def wait_for_the_end_of(self, requests: Collection[Request]) -> None:
        with self._changed:
            while not self._changed.wait_for(lambda: not any(request in self._open for request in requests), 0.1):
                jobs.checkpoint()

    def refuse_its_own_thread(self) -> None:
        if threading.current_thread() is self._thread:
            raise EngineError("this would wait for the engine's thread, so it cannot be called from on_reply")

    def _result_of(self, outcome: futures.Future[T]) -> T:
        while not futures.wait([outcome], 0.1).done:
            if self.failure:
                raise EngineError(self.failure)
        return outcome.result()

    def close(self) -> None:
        self._fail("the engine was closed")
        self._inbox.put(lambda: None)
        if threading.current_thread() is not self._thread:
            self._over.wait()

    def fail(self, cause: str) -> None:
        """Ends the open requests from any thread, as the engine's own may be stuck for good."""
        log.error("The engine stopped: %s", cause)
        self._fail(f"the engine stopped: {cause}")
        for request in self.open_requests():
            request.end(failed(self.failure or ""))
        self._inbox.put(lambda: None)
        self._over.set()

    def _check_room(self, requests: list[Request]) -> None:
        max_queued = self._settings.max_queued_requests
        max_running = self.loop.plan.pool.slots * self.loop.plan.ranks
        if len(requests) > max_queued + max_running:  # which no retry could cure
            room = f"{max_running} may run (max_running_requests) and {max_queued} may wait (max_queued_requests)"
            raise RequestError(f"{len(requests)} completions are more than the engine can ever hold: {room}")
        if len(self._open) + len(requests) > max_queued + max_running:
            raise QueueFullError(f"the queue is full: at most {max_queued} requests may wait (max_queued_requests)")
        if self._open and any(request.images for request in requests):
            images = {image for request in (*self._open, *requests) for image in request.images.values()}
            if sum(image.pixels.nbytes for image in images) > MAX_IMAGE_BYTES:
                raise QueueFullError(f"the queue is full: open requests may hold {MAX_IMAGE_BYTES} bytes of images")

    def _for_each(self, action: Callable[[Request], object], requests: list[Request]) -> None:
        """Has the engine's thread take them all between the same two steps."""
        self._inbox.put(lambda: [action(request) for request in requests])

    def _finished(self, request: Request, kind: str) -> None:
        with self._changed:
            self._open.pop(request, None)
            self.loop.meter.finished[kind] += 1
            self._changed.notify_all()

    def _fail(self, cause: str) -> None:
        with self._changed:
            self.failure = self.failure or cause

    def _run(self) -> None:
        try:
            while not self.failure:
                self._read_inbox(wait=not self.gate.busy)
                if self.failure:
                    break
                self._beat = time.monotonic()
                self.gate.step()
                self.loop.meter.end_step()
        except Exception as error:  # the donated state is lost with a failed step, so nothing can go on
            log.exception("The engine stopped")
            self._fail(f"the engine stopped: {error!r}")
        try:
            for request in self.open_requests():
                self.loop.abort(request, failed(self.failure or ""))
            self.loop.runner.device.release()
        finally:
            self._over.set()

    def _read_inbox(self, wait: bool) -> None:
        """Runs the actions that other threads have left, after waiting for the first if `wait` is set."""
        if wait:
            self._beat = None
            action = self._inbox.get()
            action()
        for _ in range(self._inbox.qsize()):  # not those that arrive meanwhile, which could hold up the next step
            action = self._inbox.get()
            action()

    def _report(self) -> None:
        while not self._over.wait(self._settings.log_interval):
            self.loop.meter.log_line()

    def _watch(self) -> None:
        # Counted in its own ticks, so that a suspended process does not fail when it resumes.
        timeout = self._settings.watchdog_timeout
        last_beat = None
        ticks = 0
        while not self._over.wait(timeout / 10):
            beat = self._beat
            is_same_step = beat is not None and beat == last_beat
            ticks = ticks + 1 if is_same_step else 0
            last_beat = beat
            if ticks >= 10:
                self.fail(f"a step has not ended within {timeout:g} seconds (watchdog_timeout)")

"""Runs the core on a thread of its own, and is the only way in from other threads."""

import logging
import queue
import threading
from collections.abc import Sequence

from specjax.engine.core import Core
from specjax.engine.request import Request
from specjax.errors import EngineError

log = logging.getLogger(__name__)


class Worker:
    def __init__(self, core: Core) -> None:
        self.core = core
        self.failure: str | None = None  # why it no longer serves
        self._inbox: queue.SimpleQueue[tuple[Sequence[Request], bool]] = queue.SimpleQueue()
        self._lock = threading.Lock()  # so that no request slips into the inbox after its last reading
        self._thread = threading.Thread(target=self._run, name="specjax-engine", daemon=True)
        self._thread.start()

    def add(self, requests: Sequence[Request]) -> None:
        with self._lock:
            if self.failure:
                raise EngineError(self.failure)
            self._inbox.put((requests, False))

    def abort(self, requests: Sequence[Request]) -> None:
        self._inbox.put((requests, True))

    def close(self) -> None:
        self._fail("the engine was closed")
        self._inbox.put(((), False))
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _fail(self, cause: str) -> None:
        with self._lock:
            self.failure = self.failure or cause

    def _run(self) -> None:
        try:
            while not self.failure:
                self._read_inbox(wait=not self.core.busy)
                self.core.step()
        except Exception as error:  # the donated state is lost with a failed step, so nothing can go on
            log.exception("The engine stopped")
            self._fail(f"the engine stopped: {error!r}")
        self._read_inbox(wait=False)
        self.core.abort_all(self.failure or "")
        self.core.runner.device.release()

    def _read_inbox(self, wait: bool) -> None:
        while wait or not self._inbox.empty():
            (requests, abort), wait = self._inbox.get(), False
            for request in requests:
                if abort:
                    self.core.abort(request, "aborted")
                else:
                    self.core.add(request)

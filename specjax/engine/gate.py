"""Stands before the loop, on its thread. It holds requests back, and stops the steps, while the engine is changed."""

import logging
from collections.abc import Callable
from typing import Any

from specjax.engine.loop import EngineLoop
from specjax.engine.request import Request, aborted

log = logging.getLogger(__name__)


class Gate:
    def __init__(self, loop: EngineLoop, weight_version: str, fail: Callable[[str], None]) -> None:
        self.weight_version = weight_version
        self.is_draining = False  # the loop finishes what it has, and gets no more
        self.is_paused = False
        self.is_released = False  # the device has no state
        self._loop = loop
        self._fail = fail
        self._held: dict[Request, None] = {}

    @property
    def is_stopped(self) -> bool:
        return self.is_paused or self.is_released

    @property
    def busy(self) -> bool:
        """Whether `step` has anything to do."""
        return not self.is_stopped and (self._loop.busy or (bool(self._held) and not self.is_draining))

    def add(self, request: Request) -> None:
        if self.is_released and not self._held:
            log.warning("The cache's memory is released, so requests wait until it is resumed")
        self._held[request] = None
        self._let_in()

    def abort(self, request: Request, reason: dict[str, Any]) -> None:
        self._held.pop(request, None)
        self._loop.abort(request, reason)

    def abort_all(self) -> None:
        for request in (*self._loop.ranks.requests(), *self._held):
            self.abort(request, aborted("aborted"))

    def step(self) -> None:
        self._let_in()
        if not self.is_stopped:
            self._loop.step()

    def settle(self) -> None:
        """Takes in the step that is under way."""
        try:
            self._loop.settle()
        except Exception as error:  # it is a step's failure, which no caller can mend
            self._fail(repr(error))
            raise

    def retract(self) -> None:
        """Sends the running requests back to the queue. They keep their tokens, which prefill will read again."""
        self.settle()
        for scheduler in self._loop.ranks.schedulers:
            while scheduler.running:
                scheduler.preempt()

    def flush(self) -> None:
        """No later request finds a page or a reply of an earlier one."""
        self.settle()
        for scheduler in self._loop.ranks.schedulers:
            scheduler.flush()
        if not self.is_released:
            self._loop.forget_replies()

    def begin_version(self, weight_version: str) -> None:
        self.weight_version = weight_version
        for scheduler in self._loop.ranks.schedulers:
            # With no token yet, such a request would name only the new version, so the old must not have read it.
            for request in [request for request in scheduler.running if not request.output]:
                scheduler.preempt(request)
        for request in self._loop.ranks.requests():
            request.begin_version(weight_version)

    def _let_in(self) -> None:
        if self.is_draining or self.is_stopped:
            return
        held, self._held = self._held, {}
        for request in held:
            request.begin_version(self.weight_version)
            self._loop.add(request)

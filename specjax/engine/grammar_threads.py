"""Follows the running requests' grammars on other threads, so that a slow grammar holds up only its own request."""

import math
import os
import queue
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

from specjax.engine import jobs
from specjax.engine.inputs.grammar_tokens import Bits
from specjax.engine.request import Request
from specjax.limits import GRAMMAR_SECONDS_A_TOKEN, GRAMMAR_SPARE_SECONDS

T = TypeVar("T")
Masks = list[Bits]  # for each node
_Kind = Literal["advance", "mask"]

PATIENCE = 0.02  # seconds that the other requests wait for a grammar
_BRIEF = 0.001  # seconds. Work this short takes less than it would to hand the interpreter from thread to thread
_STALL = 0.003  # seconds after which the brief work that waits behind another piece gets a further thread
_CORES = os.cpu_count() or 1

# A grammar that was slow last time has another lane, or a few such would keep the quick ones waiting.
_QUICK = jobs.Lane(max(2, min(_CORES // 2, 4)))
_RELAYS = jobs.Lane(sys.maxsize)  # for brief work. Beyond one, each is there because another is stuck
_SLOW = jobs.Lane(max(1, min(_CORES // 4, 4)))


class Advanced(NamedTuple):
    """How far a grammar has followed a run."""

    tokens: list[int]  # those of the run that it had a mask for
    failure: str | None  # why it cannot go on after them
    forced: list[int]  # the only tokens that can come next, one after another


class Masked(NamedTuple):
    """A tree of drafts as a grammar sees it."""

    masks: Masks
    forced: list[int]  # its best legal path and the tokens that must come after that, if any must


@dataclass
class _Pace:
    seconds: dict[_Kind, float] = field(default_factory=dict)  # that each kind of work took last time
    spare_seconds: float = GRAMMAR_SPARE_SECONDS  # by which it may still overrun its time for each token


@dataclass(eq=False, kw_only=True)
class _Work:
    request: Request
    function: Callable[[], Any]
    then: Callable[[Any], None]
    deadline: float  # until which it is waited for
    outcome: Future = field(default_factory=Future)


class GrammarThreads:
    """For the engine's thread. A request has one piece of work at a time, and `awaits_grammar` until that is in."""

    def __init__(self, forced_tokens: int) -> None:
        """After each run and each tree, it looks up to `forced_tokens` ahead for text that the grammar forces."""
        self._forced_tokens = forced_tokens
        self._open: set[_Work] = set()
        self._done: queue.SimpleQueue[_Work] = queue.SimpleQueue()
        self._brief: deque[_Work] = deque()  # not yet begun
        self._brief_deadline = 0.0
        self._relay: Future | None = None  # of the latest job that works through those
        self._latest_begun = 0.0  # when that job was made, or last took a piece
        self._paces: weakref.WeakKeyDictionary[Request, _Pace] = weakref.WeakKeyDictionary()

    def advance(self, request: Request, run: list[int], then: Callable[[Advanced], None]) -> None:
        """Takes the request's grammar along accepted tokens."""
        self._start(request, "advance", lambda pace: _advance(request, run, pace, self._forced_tokens), then)

    def mask(
        self, request: Request, tokens: Sequence[int], parents: Sequence[int], then: Callable[[Masked], None]
    ) -> None:
        """Builds a mask for each node of a tree of drafts."""
        self._start(request, "mask", lambda pace: _mask(request, tokens, parents, self._forced_tokens), then)

    def collect(self, *, is_idle: bool) -> None:
        """Calls `then` for the work that is done, after a short wait for what is expected to be quick.

        If the engine `is_idle`, it also waits a little for slow work, so that its loop does not spin.
        """
        least = time.perf_counter() + PATIENCE if is_idle else 0.0
        self._do_brief_work()
        while self._open:
            try:
                work = self._done.get_nowait()
            except queue.Empty:
                deadline = max(least, *(work.deadline for work in self._open))
                try:
                    work = self._done.get(timeout=max(deadline - time.perf_counter(), 0))
                except queue.Empty:
                    return
            least = 0.0
            self._open.remove(work)
            work.request.awaits_grammar = False
            if not work.request.finish_reason:
                work.then(work.outcome.result())

    def _start(self, request: Request, kind: _Kind, function: Callable[[_Pace], T], then: Callable[[T], None]) -> None:
        pace = self._paces.setdefault(request, _Pace())

        def timed() -> T | None:
            if request.finish_reason:  # it was aborted while it waited for a thread
                return None
            start = time.thread_time()
            result = function(pace)
            pace.seconds[kind] = time.thread_time() - start
            return result

        is_slow = pace.seconds.get(kind, 0) > PATIENCE
        deadline = 0.0 if is_slow else time.perf_counter() + PATIENCE
        work = _Work(request=request, function=timed, then=then, deadline=deadline)
        request.awaits_grammar = True
        self._open.add(work)
        if pace.seconds.get(kind, math.inf) < _BRIEF:
            self._brief.append(work)
            self._brief_deadline = deadline
        else:
            jobs.Job(lambda: self._do(work), _SLOW if is_slow else _QUICK, request.client)

    def _do_brief_work(self) -> None:
        """Has one thread do it all in turn, and waits until the latest piece's deadline at most."""
        while self._brief:
            relay = self._relay
            is_stalled = relay and relay.running() and time.perf_counter() > self._latest_begun + _STALL
            if relay is None or relay.done() or is_stalled:
                self._latest_begun = time.perf_counter()
                relay = self._relay = jobs.Job(self._work_through_brief, _RELAYS, client=None).outcome
            left = self._brief_deadline - time.perf_counter()
            if left <= 0:
                return
            futures.wait([relay], timeout=min(_STALL, left))

    def _work_through_brief(self) -> None:
        while True:
            try:
                work = self._brief.popleft()
            except IndexError:
                return
            self._latest_begun = time.perf_counter()
            self._do(work)

    def _do(self, work: _Work) -> None:
        try:
            work.outcome.set_result(work.function())
        except BaseException as error:  # which `collect` raises
            work.outcome.set_exception(error)
        self._done.put(work)


def _advance(request: Request, run: list[int], pace: _Pace, forced_tokens: int) -> Advanced:
    """Only the run counts against the grammar's time, so that no draft can fail a request."""
    grammar = request.grammar
    assert grammar

    def failure() -> str | None:
        if grammar.error:
            return f"the grammar outgrew its limits, so make it simpler: {grammar.error}"
        if pace.spare_seconds < 0:
            return f"the grammar takes more than {GRAMMAR_SECONDS_A_TOKEN:g} s a token, so make it simpler"
        return None

    for count, token in enumerate(run):
        if failure():
            return Advanced(run[:count], failure(), forced=[])
        if token in request.stop_ids or request.finish_reason:
            return Advanced(run, failure(), forced=[])
        start = time.thread_time()
        grammar.advance(token)
        overrun = time.thread_time() - start - GRAMMAR_SECONDS_A_TOKEN
        pace.spare_seconds = min(pace.spare_seconds - overrun, GRAMMAR_SPARE_SECONDS)
    return Advanced(run, failure(), forced=[] if failure() else grammar.forced(forced_tokens))


def _mask(request: Request, tokens: Sequence[int], parents: Sequence[int], forced_tokens: int) -> Masked:
    assert request.grammar
    masks = request.grammar.masks(tokens, parents)
    return Masked(masks, request.grammar.forced_after_drafts(tokens, parents, masks, forced_tokens))

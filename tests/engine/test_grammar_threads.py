"""A request's grammar, beside other requests on a make-believe device."""

import itertools
import threading
import types

import pytest

from specjax.engine import grammar_threads, jobs
from specjax.limits import GRAMMAR_SECONDS_A_TOKEN, GRAMMAR_SPARE_SECONDS
from tests.support.fake_device import HeldBack, Listening, continuation, finish, make_loop, make_request

PROMPT = [1] * 33  # after which no stop token comes


class Stuck(Listening):
    """Blocks in one of its methods until it is let go."""

    def __init__(self, method):
        super().__init__()
        self.entered = threading.Event()
        self.go = threading.Event()
        setattr(self, method, self.blocking)

    def blocking(self, token):
        self.entered.set()
        assert self.go.wait(60)
        self.text.append(token)


class Costly(Listening):
    """Its work is all that moves the threads' clock."""

    def __init__(self, patch, token_seconds, draft_seconds):
        super().__init__()
        self.seconds = 0.0
        self.token_seconds = token_seconds
        self.draft_seconds = draft_seconds
        clock = types.SimpleNamespace(thread_time=lambda: self.seconds, perf_counter=lambda: 0.0)
        patch.setattr(grammar_threads, "time", clock)

    def advance(self, token):
        self.seconds += self.token_seconds
        self.text.append(token)

    def push(self, token):
        self.seconds += self.draft_seconds
        self.text.append(token)


@pytest.mark.parametrize("method", ["advance", "push"])
def test_the_others_advance_in_every_step_while_a_grammar_is_stuck(method):
    loop = make_loop(tokens=2000, caching=False)
    grammar = Stuck(method)
    stuck = make_request(PROMPT, 20, grammar=grammar)
    other = make_request(PROMPT, 500)
    loop.add(other)
    loop.add(stuck)
    while not grammar.entered.is_set():
        loop.step()
    loop.step()
    before = len(stuck.output)
    lengths = []
    for _ in range(30):
        loop.step()
        lengths.append(len(other.output))
    assert all(earlier < later for earlier, later in itertools.pairwise(lengths))
    assert len(stuck.output) == before
    grammar.go.set()
    finish(loop)
    assert stuck.output == continuation(PROMPT, 20)


@pytest.mark.parametrize("method", ["advance", "push"])
def test_a_quick_grammar_that_gets_stuck_holds_up_no_other_grammar(method):
    """Both have been brief so far, so one thread follows them in turn."""
    loop = make_loop(tokens=2000, caching=False)
    grammar = Stuck(method)
    blocking = getattr(grammar, method)
    delattr(grammar, method)
    stuck = make_request(PROMPT, 400, grammar=grammar)
    other = make_request(PROMPT, 100, grammar=Listening())
    loop.add(stuck)
    loop.add(other)
    while len(other.output) < 20:
        loop.step()
    setattr(grammar, method, blocking)
    while not other.finish_reason:
        loop.step()
    assert grammar.entered.is_set() and len(stuck.output) < 60
    assert other.output == continuation(PROMPT, 100)
    grammar.go.set()
    finish(loop)
    assert stuck.output == continuation(PROMPT, 400)


def test_grammars_that_take_all_quick_threads_hold_up_no_brief_one(monkeypatch):
    monkeypatch.setattr(grammar_threads, "_QUICK", jobs.Lane(1))
    loop = make_loop(tokens=2000, caching=False)
    brief = make_request(PROMPT, 100, grammar=Listening())
    loop.add(brief)
    while len(brief.output) < 20:
        loop.step()
    stuck = make_request(PROMPT, 20, grammar=Stuck("advance"))
    loop.add(stuck)
    while not brief.finish_reason:
        loop.step()
    assert brief.output == continuation(PROMPT, 100) and not stuck.output
    stuck.grammar.go.set()
    finish(loop)


def test_a_grammar_that_is_late_in_every_round_still_gets_on(monkeypatch):
    work = HeldBack(monkeypatch)
    loop = make_loop(tokens=200)
    request = make_request(PROMPT, 20, grammar=Listening())
    loop.add(request)
    for _ in range(100):
        loop.step()
        work.release()
    assert request.output == continuation(PROMPT, 20)


def test_a_request_that_is_preempted_while_it_waits_for_its_grammar_loses_no_token_and_blocks_no_other(monkeypatch):
    work = HeldBack(monkeypatch)
    loop = make_loop(tokens=200)
    request = make_request(PROMPT, 20, grammar=Listening())
    loop.add(request)
    while not work.waiting:
        loop.step()
    loop.ranks.schedulers[0].preempt()
    other = make_request(PROMPT, 5)
    loop.add(other)
    for _ in range(20):
        loop.step()
    assert (loop.ranks.num_waiting, request.output, other.output) == (1, [], continuation(PROMPT, 5))
    while loop.busy:
        work.release()
        loop.step()
    assert request.output == request.grammar.text == continuation(PROMPT, 20)


@pytest.mark.parametrize("steps", [0, 3])
def test_a_grammar_that_outgrows_its_limits_is_the_requests_fault(steps):
    class Outgrown(Listening):
        def advance(self, token):
            super().advance(token)
            self.error = "too many items" if len(self.text) == 7 else None

    request = make_request(PROMPT, 20, grammar=Outgrown())
    finish(make_loop(tokens=200, steps=steps), request)
    assert (len(request.output), request.finish_reason["status_code"]) == (7, 400)
    assert "limits" in request.finish_reason["message"] and "too many items" in request.finish_reason["message"]


@pytest.mark.parametrize(
    "token_seconds, draft_seconds, tokens",
    [
        (0.9 * GRAMMAR_SECONDS_A_TOKEN, 1000, 200),
        (GRAMMAR_SECONDS_A_TOKEN + GRAMMAR_SPARE_SECONDS / 9.5, 0, 10),
    ],
)
def test_only_accepted_tokens_count_against_a_grammars_time(monkeypatch, token_seconds, draft_seconds, tokens):
    grammar = Costly(monkeypatch, token_seconds, draft_seconds)
    request = make_request(PROMPT, 200, grammar=grammar)
    finish(make_loop(tokens=400), request)
    assert len(request.output) == tokens
    if tokens < 200:
        assert request.finish_reason["status_code"] == 400
        assert "s a token" in request.finish_reason["message"]


def test_slow_masks_stay_in_the_slow_lane_although_each_advance_is_quick(monkeypatch):
    work = HeldBack(monkeypatch)
    loop = make_loop(tokens=200)
    loop.add(make_request(PROMPT, 20, grammar=Costly(monkeypatch, token_seconds=0, draft_seconds=1)))
    while loop.busy:
        work.release()
        loop.step()
    advances, masks = work.lanes[::2], work.lanes[1::2]
    assert advances[0] == masks[0] == grammar_threads._QUICK and set(advances[1:]) == {grammar_threads._RELAYS}
    assert len(masks) > 3 and set(masks[1:]) == {grammar_threads._SLOW}

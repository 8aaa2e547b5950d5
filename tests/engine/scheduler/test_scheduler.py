"""The host's loop over a make-believe device."""

import logging
import queue
import threading
import types

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from specjax import EngineError, RequestError
from specjax.config.settings import Settings
from specjax.engine.request import extend
from specjax.engine.worker import Worker
from specjax.errors import QueueFullError
from tests.support.fake_device import (
    NAN,
    SLOTS,
    STOP,
    Device,
    HeldBack,
    Listening,
    continuation,
    finish,
    logprob,
    make_loop,
    make_request,
    next_token,
)


class Serving(RuleBasedStateMachine):
    """The pool holds one longest request, so arrivals also force preemption and eviction."""

    @initialize(
        page_size=st.sampled_from([1, 3, 8]),
        steps=st.integers(0, 5),
        ranks=st.sampled_from([1, 1, 2]),
        caching=st.sampled_from([True, True, True, False]),
        window=st.sampled_from([0, 0, 0, 1, 4, 6]),
        spare=st.sampled_from([0, 3, 12]),
        turn_margin=st.sampled_from([0, 2]),
    )
    def start(self, page_size, steps, ranks, caching, window, spare, turn_margin):
        # With windows, it is more often their pages that run out.
        tokens = 48 if window else 24
        turn_margin = turn_margin if caching and not window else 0
        page_size = 12 if turn_margin and page_size < 8 else page_size
        self.loop = make_loop(page_size, steps, tokens, ranks, caching, window, spare, turn_margin=turn_margin)
        self.streamed = {}
        self.patch = pytest.MonkeyPatch()
        self.grammar_work = HeldBack(self.patch)

    @rule(
        like=st.integers(0, 5),
        shared=st.integers(0, 20),
        own=st.lists(st.sampled_from([*range(1, 10), NAN]), min_size=1, max_size=3),
        new=st.integers(0, 20),
        start=st.none() | st.integers(-1, 9),
        priority=st.sampled_from([0, 0, -1, 1]),
        salt=st.sampled_from([None, None, None, "a"]),
        edited=st.none() | st.integers(0, 20),
        caller=st.sampled_from([(0, 0), (0, 0), (0, 1), (1, 2)]),
        has_grammar=st.sampled_from([False, False, True]),
    )
    def arrive(self, like, shared, own, new, start, priority, salt, edited, caller, has_grammar):
        earlier = [request.prompt + request.output for request in self.streamed][like:] or [[1] * 20]
        prompt, parts = [token or 1 for token in earlier[0][:shared]] + own, []
        options = {"priority": priority, "cache_salt": salt, "grammar": Listening() if has_grammar else None}
        if edited is not None:
            right = continuation(prompt, 20)
            options["prediction"] = [*right[:edited], 50, *right[edited + 1 :]]
        request = make_request(prompt, min(new, 24 - len(prompt)), start and min(start, len(prompt)), parts, **options)
        request.client, request.call = caller
        self.streamed[request] = parts
        self.loop.add(request)

    @rule(which=st.integers(0, 40))
    def abort(self, which):
        for request in list(self.streamed)[which : which + 1]:
            self.loop.abort(request, {"type": "abort"})

    @rule(steps=st.integers(1, 6), late_grammars=st.sampled_from([0, 1, 9]))
    def run(self, steps, late_grammars):
        for _ in range(steps):
            self.grammar_work.release(late_grammars)
            self.loop.step()

    @rule(rank=st.integers(0, 2))
    def preempt(self, rank):
        for scheduler in self.loop.ranks.schedulers[rank : rank + 1]:
            if scheduler.running:
                scheduler.preempt()

    @rule(rank=st.integers(0, 2), pages=st.integers(1, 8))
    def evict(self, rank, pages):
        for scheduler in self.loop.ranks.schedulers[rank : rank + 1]:
            scheduler.evict(pages)

    @invariant()
    def every_page_is_free_or_private_or_cached(self):
        for scheduler in self.loop.ranks.schedulers:
            sequences = scheduler.running.values()
            private = [page for seq in sequences for page in seq.pages[len(seq.cached_pages) :]]
            held = [entry for seq in sequences for entry in seq.cached_pages]
            cached = [entry.page for entry in (*set(held), *scheduler.cache.idle)]
            assert sorted(private + cached + scheduler.free_pages) == list(range(scheduler.pool.pages))
            assert all(entry.users == held.count(entry) for entry in (*held, *scheduler.cache.idle))
            assert all(
                seq.pages[: len(seq.cached_pages)] == [entry.page for entry in seq.cached_pages] for seq in sequences
            )

    @invariant()
    def every_window_page_is_free_or_held_or_idle(self):
        for scheduler in self.loop.ranks.schedulers:
            pool, windows = scheduler.pool, [seq.window for seq in scheduler.running.values() if seq.window]
            held = [page for window in windows for page in window.pages[window.first :]]
            numbers = [page.number for page in (*set(held), *scheduler.windows.idle)] + scheduler.windows.free
            assert sorted(numbers) == list(range(1, pool.window_pages))
            assert all(page.users == held.count(page) for page in (*held, *scheduler.windows.idle))
            span = pool.window_span(max(7, 2 * self.loop.plan.decodes[0].shape.steps + 3))
            assert all(len(window.pages) - window.first <= span for window in windows)

    def teardown(self):
        if not hasattr(self, "loop"):
            return
        self.run(80 * len(self.streamed) + 1, late_grammars=0)
        self.patch.undo()
        assert not self.loop.busy and not self.loop.meter.stats().used_pages
        self.every_page_is_free_or_private_or_cached()
        assert self.loop.meter.stats().generation_tokens == sum(len(request.output) for request in self.streamed)
        for request, parts in self.streamed.items():
            assert [bool(part["meta_info"]["finish_reason"]) for part in parts] == [False] * (len(parts) - 1) + [True]
            reply, text = {"text": "", "output_ids": [], "meta_info": {}}, list(request.prompt)
            for part in parts:
                extend(reply, part)
            if "status_code" in request.finish_reason or NAN in text:
                assert NAN in text and not reply["output_ids"]
                continue
            while len(text) < request.limit and text[-1] != STOP:
                text.append(next_token(text))
            wanted, output = text[len(request.prompt) :], reply["output_ids"]
            if request.finish_reason["type"] == "abort":
                assert output == wanted[: len(output)]
                continue
            assert output == wanted
            if request.logprobs:
                meta, start = reply["meta_info"], request.params.logprob_start_len
                scores = [[logprob(text[:at]) if at else None, text[at], None] for at in range(len(text))]
                found = meta["input_token_logprobs"] + meta["output_token_logprobs"]
                assert found == scores[len(request.prompt) if start < 0 else start :]


TestHazards23And24 = Serving.TestCase
TestHazards23And24.settings = settings(max_examples=150, stateful_step_count=40, deadline=None, derandomize=True)


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    loop, (a, b, c) = make_loop(), ([token] * 9 for token in (1, 2, 3))
    requests = [make_request(prompt, 1) for prompt in (a, b, a, c, a, b)]
    for request in requests:
        finish(loop, request)
    assert [request.num_cached_tokens for request in requests] == [0, 0, 8, 0, 8, 4]


def hits(loop, *prompts):
    requests = [make_request(prompt, 4) for prompt in prompts]
    for request in requests:
        finish(loop, request)
    return [request.num_cached_tokens for request in requests]


def test_a_chat_goes_on_from_its_windows_although_long_prompts_have_passed():
    """Its next turn repeats the reply, or else only the prompt, less its last token."""
    loop, first = make_loop(tokens=800, window=6, spare=12), make_request([1] * 40, 21)
    finish(loop, first)
    hits(loop, [2] * 200)
    assert hits(loop, first.prompt + first.output + [3], [1] * 39 + [4] * 5) == [60, 36]


@pytest.mark.parametrize("spare, wanted", [(40, [0, 40, 40, 40]), (8, [0, 32, 40, 40])])
def test_a_system_prompt_hits_at_once_or_once_it_is_seen_to_be_shared(spare, wanted):
    assert hits(make_loop(tokens=800, window=6, spare=spare), *([1] * 41 + [i] * 80 for i in range(2, 6))) == wanted


def test_choices_of_a_long_prompt_read_it_once():
    loop, requests = make_loop(tokens=120), [make_request([1] * 41, 4) for _ in range(3)]
    finish(loop, *requests)
    assert ([request.num_cached_tokens for request in requests], loop.runner.read) == ([0, 40, 40], 43)


def test_a_request_goes_to_the_rank_that_has_its_prefix_unless_that_is_full():
    loop, (a, b) = make_loop(tokens=200, ranks=2), ([token] * 33 for token in (1, 2))
    finish(loop, make_request(a, 2), make_request(b, 2))
    requests = [make_request(prompt, 2) for prompt in (b, a, b, b, b)]
    finish(loop, *requests)
    assert [request.num_cached_tokens for request in requests] == [32, 32, 32, 32, 0]


def test_pages_are_shared_only_under_one_salt():
    loop = make_loop(tokens=200)
    requests = [make_request([1] * 9, 1, cache_salt=salt) for salt in ("a", None, "b", "a", None, "b")]
    for request in requests:
        finish(loop, request)
    assert [request.num_cached_tokens for request in requests] == [0, 0, 0, 8, 8, 8]


@pytest.mark.parametrize("salt, admitted", [("a", 1), ("b", 2)])
def test_a_request_waits_only_for_a_prefix_under_its_own_salt(salt, admitted):
    loop = make_loop(tokens=120)
    loop.add(make_request([1] * 41, 4, cache_salt="a"))
    loop.add(make_request([1] * 41, 4, cache_salt=salt))
    loop.step()
    assert loop.ranks.num_running == admitted


def test_a_request_goes_to_the_rank_that_has_its_prefix_under_its_salt():
    loop = make_loop(tokens=200, ranks=2)
    finish(loop, *(make_request([1] * 33, 2, cache_salt=salt) for salt in "ab"))
    for salt, rank in (("b", 1), ("a", 0)):
        request = make_request([1] * 33, 2, cache_salt=salt)
        loop.add(request)
        assert request in loop.ranks.schedulers[rank].waiting
        finish(loop)


def test_the_queue_goes_by_priority_and_then_by_arrival():
    loop = make_loop(tokens=200)
    requests = [make_request([i + 1] * 3, 2, priority=priority) for i, priority in enumerate((0, 5, -1, 0, -1, 0))]
    for request in requests:
        loop.add(request)
    loop.step()
    (scheduler,) = loop.ranks.schedulers
    assert list(scheduler.running) == [requests[i] for i in (2, 4, 0)]
    assert list(scheduler.waiting) == [requests[i] for i in (3, 5, 1)]


def test_preemption_takes_the_youngest_of_the_least_urgent():
    loop = make_loop(tokens=200)
    requests = [make_request([i + 1] * 33, 50, priority=priority) for i, priority in enumerate((1, 1, 0, 1, 0))]
    for request in requests:
        loop.add(request)
        loop.step()
    (scheduler,) = loop.ranks.schedulers
    scheduler.preempt()
    assert list(scheduler.running) == [requests[0], requests[2]]
    assert list(scheduler.waiting) == [requests[i] for i in (4, 1, 3)]


def one_call(count, new=40, client=None, **options):
    requests = [make_request([1] * 33, new, **options) for _ in range(count)]
    call = object()
    for request in requests:
        request.client = client
        request.call = call
    return requests


def started(loop, requests):
    for request in requests:
        loop.add(request)
    loop.step()
    return list(loop.ranks.schedulers[0].running)


def test_a_newcomer_takes_a_slot_from_a_call_that_has_several():
    loop = make_loop(tokens=400, caching=False)
    many, (newcomer,) = one_call(20), one_call(1, new=2)
    assert started(loop, many) == many[:3]
    assert started(loop, [newcomer]) == [*many[:2], newcomer]
    finish(loop)
    assert loop.ranks.schedulers[0].preemptions == 1
    assert all(request.output == continuation(request.prompt, 40) for request in many)


def test_nobody_gives_way_to_the_less_urgent_or_gives_up_its_only_slot():
    loop = make_loop(tokens=400, caching=False)
    urgent = one_call(4, priority=-1)
    started(loop, urgent)
    assert started(loop, one_call(1)) == urgent[:3]
    loop.abort_all("")
    singles = [one_call(1)[0] for _ in range(5)]
    assert started(loop, singles) == singles[:3]
    assert not loop.ranks.schedulers[0].preemptions


def test_a_client_with_many_calls_does_not_keep_another_waiting():
    loop = make_loop(tokens=400, caching=False)
    flood = [one_call(1, client="flood")[0] for _ in range(20)]
    other = one_call(2, client="other")
    started(loop, flood)
    assert started(loop, other) == [*flood[:2], other[0]]
    loop.abort(flood[0], {"type": "abort"})
    assert started(loop, []) == [flood[1], other[0], flood[2]]  # the one that was preempted
    loop.abort(flood[1], {"type": "abort"})
    assert started(loop, []) == [other[0], flood[2], other[1]]


def test_calls_take_turns_at_the_slots():
    loop = make_loop(tokens=400, caching=False)
    calls = [one_call(3) for _ in range(4)]
    running = started(loop, [request for call in calls for request in call])
    order = []
    while running:
        order.append(running[0])
        loop.abort(running[0], {"type": "abort"})
        running = started(loop, [])
    assert order == [call[turn] for turn in range(3) for call in calls]


def test_want_of_pages_preempts_the_call_that_has_the_most():
    loop = make_loop(tokens=400, caching=False)
    pair, single = one_call(2), one_call(1)
    started(loop, pair)
    started(loop, single)
    loop.ranks.schedulers[0].preempt()
    assert list(loop.ranks.schedulers[0].running) == [pair[0], *single]


def test_hazard_20_pages_beside_a_nan_are_not_cached():
    loop, spoilt, sound = make_loop(), make_request([1] * 7 + [NAN, 2], 2), make_request([1] * 7 + [3, 2], 2)
    finish(loop, spoilt)
    finish(loop, sound)
    assert (spoilt.finish_reason["status_code"], sound.num_cached_tokens, sound.output[0]) == (
        500,
        0,
        next_token(sound.prompt),
    )


def test_a_round_is_counted_before_its_replies_go_out():
    loop, request, seen = make_loop(tokens=200), make_request([1] * 33, 25), []
    request.on_reply = lambda part: seen.append((part["meta_info"], loop.meter.stats()))
    finish(loop, request)
    meta, stats = seen[-1]
    assert (stats.verify_passes, stats.used_pages) == (meta["spec_verify_ct"], 0)


def test_a_failure_after_a_requests_last_round_loses_none_of_its_tokens():
    loop, request, parts = make_loop(tokens=200), make_request([1] * 33, 25), queue.SimpleQueue()
    loop.meter.round = lambda *_, **__: request.finish_reason and 1 / 0
    worker = Worker(loop, Settings(model_path="none"))
    worker.add([request], lambda _, part: parts.put(part), False)
    reply = parts.get(timeout=60)
    while not reply["meta_info"]["finish_reason"]:
        extend(reply, parts.get(timeout=60))
    worker.close()
    assert "ZeroDivisionError" in worker.failure
    assert (len(reply["output_ids"]), reply["meta_info"]["finish_reason"]["type"]) == (25, "length")


def test_the_counters_add_up_to_the_replies(caplog):
    loop, parts = make_loop(tokens=200), []
    requests = [make_request([i + 1] * 33, 25, start, parts) for i, start in enumerate((None, -1, None))]
    finish(loop, *requests)
    with caplog.at_level(logging.INFO):
        loop.meter.log_line()
        loop.meter.log_line()
    assert len(caplog.records) == 1, "an idle engine is silent"
    stats, ends = loop.meter.stats(), [part["meta_info"] for part in parts if part["meta_info"]["finish_reason"]]
    keys = ("spec_verify_ct", "spec_num_proposed_drafts", "spec_num_correct_drafts")
    passes, offered, accepted = (sum(end[key] for end in ends) for key in keys)
    assert (stats.verify_passes, stats.draft_tokens, stats.accepted_tokens) == (passes, offered, accepted)
    runs = [part["meta_info"]["spec_accepted_drafts"] for part in parts]
    assert stats.accepted_per_position == tuple(sum(run > depth for run in runs) for depth in range(3))
    assert (stats.prompt_tokens, stats.generation_tokens, stats.verified_tokens) == (99, 75, offered)
    assert stats.accept_length == pytest.approx(1 + accepted / passes, rel=0.3)
    assert f"{1 + accepted / passes:.2f} tokens a pass" in caplog.text and "output tokens/s" in caplog.text


@pytest.fixture
def stuck():
    """A worker whose decode steps block until `go` is set."""
    made, go = [], threading.Event()

    def make(**options):
        loop = make_loop(tokens=200)
        loop.runner.begin = lambda *args: go.wait() and Device.begin(loop.runner, *args)
        worker, ended = Worker(loop, Settings(model_path="none", **options)), threading.Semaphore(0)

        def add(count, limited=True):
            requests = [make_request([1] * 30, 5) for _ in range(count)]
            worker.add(requests, lambda _, part: part["meta_info"]["finish_reason"] and ended.release(), limited)
            return requests

        made.append(worker)
        return types.SimpleNamespace(worker=worker, add=add, go=go, ended=ended)

    yield make
    go.set()
    made[0].close()


def test_hazard_35_the_watchdog_fails_a_step_that_blocks(stuck):
    rig = stuck(watchdog_timeout=0.2)
    requests = rig.add(5)
    assert all(rig.ended.acquire(timeout=60) for _ in requests)
    assert "watchdog_timeout" in rig.worker.failure
    assert all(request.finish_reason["message"] == rig.worker.failure for request in requests)
    with pytest.raises(EngineError, match="watchdog_timeout"):
        rig.add(1)
    rig.worker.close()  # returns although the step has not
    rig.go.set()
    rig.worker._thread.join(60)
    assert not rig.ended.acquire(blocking=False), "the step's late result must not end a request again"


def test_a_lost_host_fails_the_open_requests_while_their_step_still_waits(stuck):
    rig = stuck()
    requests = rig.add(5)
    rig.worker.fail("another host has died")
    assert all(r.finish_reason["message"] == "the engine stopped: another host has died" for r in requests)


def test_the_log_line_comes_at_its_interval(stuck, caplog):
    logged, logger = threading.Event(), logging.getLogger("specjax.engine.stats")
    logger.addFilter(notice := lambda record: "1 running, 0 waiting" in record.getMessage() and logged.set())
    with caplog.at_level(logging.INFO):
        stuck(log_interval=0.01).add(1)
        assert logged.wait(60)
    logger.removeFilter(notice)


def test_a_request_runs_only_once(stuck):
    rig, fresh = stuck(), make_request([1], 1)
    rig.worker.abort([fresh])  # not submitted, so nothing happens
    (used,) = rig.add(1)
    for _ in ("while it is open", "and once it has ended"):
        for requests in ([fresh, used], [fresh, fresh]):
            with pytest.raises(RequestError, match="only once"):
                rig.worker.add(requests, print, True)
        rig.go.set()
        assert rig.worker.flush(60)
    assert (len(used.output), fresh.finish_reason) == (5, None)


def test_a_full_queue_refuses_and_a_busy_engine_does_not_flush(stuck):
    rig = stuck(max_queued_requests=2)
    with pytest.raises(RequestError, match="more than the engine can ever hold"):
        rig.add(SLOTS + 3)
    rig.add(SLOTS + 1)
    with pytest.raises(QueueFullError, match="max_queued_requests"):
        rig.add(2)
    rig.add(1)
    rig.add(1, limited=False)
    assert not rig.worker.flush(0)
    rig.go.set()
    assert rig.worker.flush(60)
    stats = rig.worker.loop.meter.stats()
    assert (stats.finished["length"], stats.free_pages) == (SLOTS + 3, stats.total_pages)

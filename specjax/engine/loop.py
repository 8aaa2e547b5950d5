"""The engine's loop, on one thread: launch the next step, then process the output of the one before it."""

import time
from typing import Any

from specjax.engine.outputs import ChunkInFlight, OutputProcessor, RoundInFlight
from specjax.engine.request import Request, aborted
from specjax.engine.runner.plan import Plan
from specjax.engine.runner.runner import Runner
from specjax.engine.scheduler.ranks import Ranks
from specjax.engine.scheduler.schedule import Schedule, ScheduledRound, StepScheduler
from specjax.engine.scheduler.sequence import Sequence
from specjax.engine.stats import Meter
from specjax.engine.tree_masks import mask_trees
from specjax.engine.tuner import Tuner

_WORTH_WAITING = 4  # tiles of prefill, which take about as long as the step that a request waits to be spared them


class EngineLoop:
    def __init__(self, runner: Runner, plan: Plan | None = None) -> None:
        """`plan` may narrow the runner's to some of its programs."""
        self.runner = runner
        plan = plan or runner.plan
        self.plan = plan
        self.ranks = Ranks(
            plan.pool, plan.ranks, prefix_caching=plan.caching, chunk=plan.chunk, turn_margin=plan.turn_margin
        )
        self.tuner = Tuner(runner.costs, plan.ranks, runner.token_seconds)
        self.meter = Meter(self.ranks, max(program.shape.steps for program in plan.decodes))
        self._scheduler = StepScheduler(plan, self.ranks)
        self._outputs = OutputProcessor(plan, ranks=self.ranks, meter=self.meter)
        self.totals = self._outputs.totals
        self._in_flight: list[RoundInFlight | ChunkInFlight] = []  # the parts of the latest step
        self._is_idle = False  # the latest call of `step` found nothing to do

    @property
    def busy(self) -> bool:
        return bool(self._in_flight or self.ranks.num_running or self.ranks.num_waiting)

    def add(self, request: Request) -> None:
        if request.length >= request.limit and request.first_unscored is None:
            request.end({"type": "length", "length": 0})
        else:
            self.ranks.add(request)

    def abort(self, request: Request, reason: dict[str, Any]) -> None:
        self.ranks.remove(request)
        request.end(reason)

    def abort_all(self, message: str) -> None:
        for request in self.ranks.requests():
            self.abort(request, aborted(message))

    def forget_replies(self) -> None:
        if self.plan.reply_tokens:
            self._outputs.finished.clear()
            self.runner.replies.clear()

    def settle(self) -> None:
        """Takes in all that is under way, so that every token so far has gone out and the device is idle."""
        self._take_in_last_step()
        while any(request.awaits_grammar for request in self.ranks.requests()):
            self._outputs.grammars.collect(is_idle=True)

    def step(self) -> None:
        self._outputs.grammars.collect(is_idle=self._is_idle)
        self._store_replies()
        self._admit()
        schedule = self._scheduler.schedule(self.tuner)
        self._is_idle = not self._in_flight and not schedule.round and not schedule.chunk
        if self.plan.turn_margin:
            self.runner.copy_pages(self.ranks.take_page_copies())
        launched = self._launch(schedule)
        self._take_in_last_step()
        self._in_flight = launched

    def _launch(self, schedule: Schedule) -> list[RoundInFlight | ChunkInFlight]:
        scheduled, chunk = schedule
        now = time.perf_counter()
        if scheduled is None:
            return [ChunkInFlight.of(chunk, self.runner.prefill(chunk))] if chunk else []
        if scheduled.is_fused:
            return [RoundInFlight.of(scheduled, self.runner.decode(scheduled), launched=now)]

        begun = self.runner.begin(scheduled, chunk)
        masks = {}
        if any(seq.request.grammar for seq in scheduled.processed.values()):
            self._take_in_last_step()  # which says where the grammars stand
            masks = mask_trees(begun, self._running_with_grammars(scheduled), self._outputs.grammars)
        output = self.runner.finish(begun, masks)
        parts: list[RoundInFlight | ChunkInFlight] = [
            RoundInFlight.of(scheduled, output, launched=now, is_mixed=chunk is not None)
        ]
        if chunk and begun.first_tokens:
            parts.append(ChunkInFlight.of(chunk, begun.first_tokens))
        return parts

    def _running_with_grammars(self, scheduled: ScheduledRound) -> dict[int, Sequence]:
        processed = scheduled.processed.items()
        return {row: seq for row, seq in processed if seq.request.grammar and self.ranks.is_running(seq)}

    def _take_in_last_step(self) -> None:
        for part in self._in_flight:
            self._outputs.process(part, self.tuner)
        self._in_flight = []

    def _store_replies(self) -> None:
        while self._outputs.finished:
            request = self._outputs.finished.pop(0)
            self.runner.replies.add(request.output, request.params.cache_salt)

    def _admit(self) -> None:
        admitted = self.ranks.admit(_WORTH_WAITING * self.plan.tile)
        for seq in admitted:
            if seq.request.num_cached_tokens is None:  # one that comes back from preemption is not counted again
                seq.request.num_cached_tokens = seq.num_computed_tokens
                seq.request.admitted = time.perf_counter()
                self.meter.prompt_tokens += len(seq.request.prompt)
                self.meter.cached_tokens += seq.num_computed_tokens
        hits = [seq for seq in admitted if seq.num_computed_tokens]
        if hits:
            self.runner.store_history(hits)

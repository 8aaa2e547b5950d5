"""Takes in what a step has emitted: gives each run to its request, counts the round, and sends the replies."""

import functools
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from specjax.drafters.tree import PLAIN
from specjax.engine.grammar_threads import Advanced, GrammarThreads
from specjax.engine.request import Request, failed, refused
from specjax.engine.runner.menu import Program
from specjax.engine.runner.plan import Plan
from specjax.engine.runner.transfers import StepOutput
from specjax.engine.scheduler.ranks import Ranks
from specjax.engine.scheduler.schedule import ScheduledChunk, ScheduledRound
from specjax.engine.scheduler.sequence import Given, Sequence, Tile
from specjax.engine.stats import Meter
from specjax.engine.tuner import Tuner
from specjax.sampling.logprobs import Logprobs
from specjax.step.state import FAILED

_NAN = "the model's logits hold NaN, or leave no token to choose"


class _Future(Protocol):
    def wait(self) -> StepOutput: ...


@dataclass(frozen=True, kw_only=True)
class _InFlight:
    """Part of a step that the device has been given. Its outcome is not known, so the most that it can emit counts."""

    output: _Future
    sequences: dict[int, Sequence]  # those that may emit, by row
    max_new_tokens: int

    def __post_init__(self) -> None:
        for seq in self.sequences.values():
            seq.steps_in_flight += 1
            seq.max_tokens_in_flight += self.max_new_tokens


@dataclass(frozen=True, kw_only=True)
class RoundInFlight(_InFlight):
    program: Program
    launched: float
    is_mixed: bool

    @classmethod
    def of(cls, scheduled: ScheduledRound, output: _Future, *, launched: float, is_mixed: bool = False) -> Self:
        return cls(
            output=output,
            sequences=scheduled.sequences,
            max_new_tokens=scheduled.program.shape.steps + 1,
            program=scheduled.program,
            launched=launched,
            is_mixed=is_mixed,
        )


@dataclass(frozen=True, kw_only=True)
class ChunkInFlight(_InFlight):
    scored_tiles: dict[int, Tile]  # those whose logprobs are wanted, by row

    @classmethod
    def of(cls, chunk: ScheduledChunk, output: _Future) -> Self:
        tiles = chunk.tiles.items()
        # A request that needs logits processing gets its first token from a round.
        emitting = {row: tile.seq for row, tile in tiles if tile.final and not tile.seq.request.needs_logits_processing}
        scored = {row: tile for row, tile in tiles if tile.seq.needs_prompt_logprobs}
        return cls(output=output, sequences=emitting, max_new_tokens=1, scored_tiles=scored)


class _Run(NamedTuple):
    """What a step has emitted for one sequence."""

    seq: Sequence
    tokens: list[int]
    logprobs: Logprobs | None
    failure: dict[str, Any] | None  # the finish reason, unless one of the tokens ends the request
    is_pass: bool  # a round that only draws the first token is no verify pass
    accepted: int  # this and the next count drafts
    verified: int


@dataclass
class RoundTotals:
    """Of the rounds in which some request had a verify pass."""

    by_program: Counter[Program] = field(default_factory=Counter)
    mixed: int = 0  # those that shared their forward pass with prompt tokens
    passes: int = 0  # summed over requests
    tokens: int = 0  # that those emitted
    seconds: float = 0.0


class OutputProcessor:
    def __init__(self, plan: Plan, *, ranks: Ranks, meter: Meter) -> None:
        self.totals = RoundTotals()
        self.finished: list[Request] = []  # whose replies are still to go into the ring, if there is one
        self._keeps_replies = plan.reply_tokens > 0
        self._ranks = ranks
        self._meter = meter
        self._is_speculative = any(program.shape != PLAIN for program in plan.decodes)
        self.grammars = GrammarThreads(forced_tokens=plan.given_tokens if self._is_speculative else 0)
        self._last_output_time = 0.0

    def process(self, step: RoundInFlight | ChunkInFlight, tuner: Tuner) -> None:
        """Waits for its output. A request with a grammar gets its run only once the grammar has followed it."""
        output = step.output.wait()
        before = self._last_output_time
        self._last_output_time = time.perf_counter()
        if isinstance(step, ChunkInFlight):
            for row, tile in step.scored_tiles.items():
                self._add_prompt_logprobs(tile, _row_of(output.logprobs, row))
            self._give_runs(self._read_runs(step, output), program=None, seconds=0.0)
            return

        seconds = self._last_output_time - max(step.launched, before)
        runs = self._read_runs(step, output)
        for run in runs:  # first, so that they work while the others' replies go out
            if run.seq.request.grammar:
                then = functools.partial(self._give_followed_run, run, step.program)
                self.grammars.advance(run.seq.request, run.tokens, then)
        self._count_round(step, [run for run in runs if run.is_pass], seconds, tuner)
        self._give_runs([run for run in runs if not run.seq.request.grammar], step.program, seconds)

    def _read_runs(self, step: _InFlight, output: StepOutput) -> list[_Run]:
        # Python lists are much quicker to read item by item than arrays.
        tokens = output.tokens.tolist()
        num_emitted = output.num_emitted.tolist()
        num_accepted = output.num_accepted.tolist()
        num_verified = output.num_verified.tolist()
        max_new_tokens = step.max_new_tokens

        runs = []
        for row, seq in step.sequences.items():
            seq.steps_in_flight -= 1
            seq.max_tokens_in_flight -= max_new_tokens
            if not self._ranks.is_running(seq):
                continue
            emitted = tokens[row][: num_emitted[row]]
            if not emitted:  # it has sat the round out, or had ended before
                continue
            failure = None
            if emitted[-1] == FAILED:
                emitted.pop()
                failure = failed(_NAN)
                self._ranks.schedulers[seq.rank].cache.forget(seq.cached_pages)
            logprobs = _row_of(output.logprobs, row) if seq.request.wants_scores else None
            is_pass = isinstance(step, RoundInFlight) and seq.has_output and bool(emitted)
            runs.append(_Run(seq, emitted, logprobs, failure, is_pass, num_accepted[row], num_verified[row] - 1))
        return runs

    def _count_round(self, step: RoundInFlight, passes: list[_Run], seconds: float, tuner: Tuner) -> None:
        if not passes:
            return
        program = step.program
        self.totals.by_program[program] += 1
        self.totals.mixed += step.is_mixed
        self.totals.seconds += seconds
        if not program.predicted:  # which is none of the tuner's choices
            accepted = sum(len(run.tokens) - 1 for run in passes)
            tuner.observe(program, requests=len(passes), accepted=accepted, seconds=None if step.is_mixed else seconds)

    def _give_followed_run(self, run: _Run, program: Program, advanced: Advanced) -> None:
        failure = refused(advanced.failure) if advanced.failure else run.failure
        self._give_runs([run._replace(tokens=advanced.tokens, failure=failure)], program, seconds=0.0)
        run.seq.forced = Given(tokens=advanced.forced, start=run.seq.request.length, is_forced=True)

    def _give_runs(self, runs: list[_Run], program: Program | None, seconds: float) -> None:
        has_passes = False
        from_drafter = []  # the drafts that each pass gave its request
        drafter_verified = 0
        for run in runs:
            taken = self._give_run(run)
            if not (program and run.is_pass and taken):
                continue
            has_passes = True
            self.totals.passes += 1
            self.totals.tokens += taken
            request = run.seq.request
            if request.prediction and program.predicted and run.seq.predicted_tokens:
                request.prediction.count_pass(verified=run.verified, accepted=min(run.accepted, taken))
                request.count_pass(proposed=len(run.seq.predicted_tokens), accepted=taken - 1)
                continue
            if self._is_speculative or request.prediction:
                request.count_pass(proposed=program.shape.nodes - 1, accepted=taken - 1)
            from_drafter.append(taken - 1)
            drafter_verified += run.verified
        if program and (has_passes or seconds):
            self._meter.round(program.shape, accepted=from_drafter, verified=drafter_verified, seconds=seconds)
        # Last, so that a caller with its reply finds the round counted and its pages free.
        for run in runs:
            run.seq.request.reply(run.accepted)

    def _give_run(self, run: _Run) -> int:
        """Returns how many tokens the request took."""
        request = run.seq.request
        scheduler = self._ranks.schedulers[run.seq.rank]
        taken = request.take(run.tokens, run.logprobs)
        if run.failure:
            request.finish_reason = request.finish_reason or run.failure
        elif scheduler.is_running(run.seq):  # it may have been preempted while its grammar was at work
            scheduler.publish(run.seq)
        self._meter.generation_tokens += taken
        if request.finish_reason:
            scheduler.remove(request)
            if self._keeps_replies and request.finish_reason["type"] != "abort":
                self.finished.append(request)
        return taken

    def _add_prompt_logprobs(self, tile: Tile, logprobs: Logprobs) -> None:
        seq = tile.seq
        request = seq.request
        if not request.wants_scores or not self._ranks.is_running(seq):
            return
        logprobs = logprobs.at(slice(len(tile.tokens)))
        if any(np.isnan(part).any() for part in logprobs if part is not None):
            self._ranks.schedulers[seq.rank].cache.forget(seq.cached_pages)
            self._end(request, failed(_NAN))
            return
        if request.logprobs:
            request.logprobs.add_prompt(tile.start, logprobs)
        if request.hidden:
            request.hidden.add_prompt(tile.start, np.asarray(logprobs.hidden))
        if tile.final and request.length >= request.limit:
            self._end(request, {"type": "length", "length": 0})

    def _end(self, request: Request, reason: dict[str, Any]) -> None:
        self._ranks.remove(request)
        request.end(reason)


def _row_of(logprobs: Logprobs | None, row: int) -> Logprobs:
    assert logprobs
    return logprobs.at(row)

"""Decides what one step does: which requests decode, under which program, and which prompt tokens go with them."""

from dataclasses import dataclass
from typing import NamedTuple

from specjax.engine.runner.menu import MixedPass, Program
from specjax.engine.runner.plan import Plan
from specjax.engine.scheduler.ranks import Ranks, assign_rows, most_on_one_rank
from specjax.engine.scheduler.sequence import Given, Sequence, Tile
from specjax.engine.tuner import Tuner

_FULL_ENOUGH = 0.85  # of a mixed pass. If less would be filled, a smaller one runs and leaves the rest to the next
# Among so many requests, the next prompts come within a step or two. Those that wait for them spare all the padding.
_CROWD = 128
_MOST_STEPS_WAITED = 2


@dataclass(frozen=True, kw_only=True)
class ScheduledRound:
    """Each mapping is by row."""

    program: Program
    is_fused: bool  # whether it runs in one launch, and not in stages
    sequences: dict[int, Sequence]
    processed: dict[int, Sequence]  # those whose logits are processed
    undrafted: frozenset[int]  # the rows that draw their first token, with no tree
    given: dict[int, Given]


@dataclass(frozen=True, kw_only=True)
class ScheduledChunk:
    tiles: dict[int, Tile]  # by row
    rows: int  # of each rank
    is_scoring: bool = False  # whether it returns the logprobs of its tokens
    mixed: MixedPass | None = None  # the pass that it shares with the step's round


class Schedule(NamedTuple):
    """With both, the step is mixed. With neither, there is nothing to do."""

    round: ScheduledRound | None = None
    chunk: ScheduledChunk | None = None


class StepScheduler:
    """Prompt tokens fill what the trees leave of a mixed pass. Where no pass suits, chunks and rounds take turns."""

    def __init__(self, plan: Plan, ranks: Ranks) -> None:
        self._plan = plan
        self._ranks = ranks
        self._last_was_a_chunk = False
        self._steps_waited = 0

    def schedule(self, tuner: Tuner) -> Schedule:
        """Takes the pages and prompt tokens that the step needs."""
        ready = self._ready()
        backlog = self._ranks.unread_tokens()
        scheduled = self._mixed(ready, backlog, tuner) if ready and backlog else None
        if scheduled is None and backlog and not (ready and self._last_was_a_chunk):
            chunk = self._chunk_alone()
            scheduled = Schedule(chunk=chunk) if chunk else None
        if scheduled is None:
            scheduled = Schedule(round=self._round_alone(ready, tuner))
        self._last_was_a_chunk = scheduled.round is None
        return scheduled

    def _ready(self) -> list[Sequence]:
        """Those that can decode. None can while a prediction waits to hear how far the latest round has got."""
        sequences = self._ranks.decodable()
        predicting = [seq for seq in sequences if seq.request.prediction]
        if any(seq.steps_in_flight and seq.needs_its_latest_output for seq in predicting):
            return []
        for seq in predicting:
            seq.take_predicted_tokens(self._plan)
        return sequences

    def _round_alone(self, ready: list[Sequence], tuner: Tuner) -> ScheduledRound | None:
        ready = self._still_running(ready)
        if not ready:
            return None
        plan = self._plan
        batch = most_on_one_rank(ready)
        in_stages = any(seq.request.needs_logits_processing for seq in ready)
        if any(seq.predicted_tokens for seq in ready):
            program = next(program for program in plan.predicting if program.batch >= batch)
        else:
            program = tuner.choose(plan.options(batch, in_stages), len(ready))
        sequences = self._ranks.reserve(ready, program.shape.steps + 1)
        return self._round_of(program, sequences, is_fused=not in_stages and program in plan.fused)

    def _chunk_alone(self) -> ScheduledChunk | None:
        plan = self._plan
        is_scoring = self._ranks.next_prefill_is_scoring()
        most = plan.scoring_tiles if is_scoring else plan.prefills[-1]
        tiles = self._ranks.next_tiles(plan.tile, min(plan.chunk, most * plan.tile), most, is_scoring)
        if not tiles:
            return None
        needed = most_on_one_rank([tile.seq for tile in tiles])
        rows = most if is_scoring else next(rows for rows in plan.prefills if rows >= needed)
        return ScheduledChunk(tiles=_by_row(tiles, rows), rows=rows, is_scoring=is_scoring)

    def _mixed(self, ready: list[Sequence], backlog: int, tuner: Tuner) -> Schedule | None:
        plan = self._plan
        if not plan.mixed or self._ranks.next_prefill_is_scoring() or any(seq.predicted_tokens for seq in ready):
            return None
        batch = most_on_one_rank(ready)
        passes = self._passes_for(batch, backlog)
        if not passes:
            return None
        options = _fair_to_prompts(passes, batch, backlog) or list(passes)
        program = tuner.choose(options, len(ready), beside_prompts=True)
        mixed = passes[program]
        is_full = batch * program.nodes + backlog >= _FULL_ENOUGH * mixed.tokens
        if not is_full and batch >= _CROWD and self._steps_waited < _MOST_STEPS_WAITED:
            self._steps_waited += 1
            return Schedule(round=self._round_alone(ready, tuner))
        self._steps_waited = 0

        # The trees come first. Either half may preempt requests of the other.
        sequences = self._ranks.reserve(ready, program.shape.steps + 1)
        room = min(mixed.tokens - batch * program.nodes, plan.chunk)
        tiles = self._ranks.next_tiles(plan.tile, room, mixed.tiles, scoring=False)
        scheduled = self._round_of(program, self._still_running(sequences), is_fused=False)
        if not tiles:
            return Schedule(round=scheduled)
        chunk = ScheduledChunk(tiles=_by_row(tiles, mixed.tiles), rows=mixed.tiles, mixed=mixed)
        return Schedule(round=scheduled or _empty_round(program), chunk=chunk)

    def _passes_for(self, batch: int, backlog: int) -> dict[Program, MixedPass]:
        """For each of the tuner's options that some pass suits."""
        passes = {}
        for program in self._plan.options(batch, in_stages=True):
            size = self._pass_for(program, batch, backlog)
            if size:
                passes[program] = size
        return passes

    def _pass_for(self, program: Program, batch: int, backlog: int) -> MixedPass | None:
        """The largest that the trees and the backlog would nearly fill, or else the smallest unless it is too empty."""
        plan = self._plan
        nodes = batch * program.nodes
        able = [size for size in plan.mixed if size.can_run(program)]
        tightest = [size for size in able if (size.batch, size.nodes) == (able[0].batch, able[0].nodes)]
        roomy = [size for size in tightest if size.tokens >= nodes + min(backlog, plan.tile)]
        filled = [size for size in roomy if nodes + backlog >= _FULL_ENOUGH * size.tokens]
        if filled:
            return filled[-1]
        return roomy[0] if roomy and roomy[0].tokens - nodes - backlog <= plan.cheap_padding else None

    def _round_of(self, program: Program, sequences: list[Sequence], *, is_fused: bool) -> ScheduledRound | None:
        if not sequences:
            return None
        by_row = dict(zip(assign_rows(sequences, program.batch), sequences, strict=True))
        processed = {row: seq for row, seq in by_row.items() if seq.request.needs_logits_processing}
        given = {row: seq.given_tokens(program) for row, seq in processed.items()}
        return ScheduledRound(
            program=program,
            is_fused=is_fused,
            sequences=by_row,
            processed=processed,
            undrafted=frozenset(row for row, seq in processed.items() if seq.awaits_its_first_round),
            given={row: own for row, own in given.items() if own},
        )

    def _still_running(self, sequences: list[Sequence]) -> list[Sequence]:
        return [seq for seq in sequences if self._ranks.is_running(seq)]


def _fair_to_prompts(passes: dict[Program, MixedPass], batch: int, backlog: int) -> list[Program]:
    """Trees that crowd out the prompts would leave ever more requests waiting, and so shrink the batch."""
    fair = []
    for program, size in passes.items():
        room = size.tokens - batch * program.nodes
        if room >= min(backlog, size.tokens // 2):
            fair.append(program)
    return fair


def _empty_round(program: Program) -> ScheduledRound:
    """For a chunk that has preempted the whole round."""
    return ScheduledRound(program=program, is_fused=False, sequences={}, processed={}, undrafted=frozenset(), given={})


def _by_row(tiles: list[Tile], rows_per_rank: int) -> dict[int, Tile]:
    return dict(zip(assign_rows([tile.seq for tile in tiles], rows_per_rank), tiles, strict=True))

"""Where host and device meet: it fills the programs' input buffers from sequences, and launches the programs."""

import itertools
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from tqdm.auto import tqdm

from specjax.engine.grammar_threads import Masks
from specjax.engine.runner import transfers
from specjax.engine.runner.device import Device, Job
from specjax.engine.runner.encoder_cache import EncoderCache
from specjax.engine.runner.jobs import (
    HISTORY,
    HISTORY_ROWS,
    PAGE_COPY,
    SCORING,
    Adapted,
    Key,
    draft_key,
    finish_key,
    forward_key,
    jobs,
    processed_finish_key,
    stage_keys,
)
from specjax.engine.runner.layout import Buffer
from specjax.engine.runner.lockstep import Link
from specjax.engine.runner.menu import Program
from specjax.engine.runner.plan import Plan
from specjax.engine.runner.processing import Due, FutureRound, LogitsProcessing
from specjax.engine.runner.programs import Step
from specjax.engine.runner.reply_ring import ReplyRing
from specjax.engine.runner.slots import SlotTable
from specjax.engine.runner.transfers import DraftedTrees, FutureOutput, StepOutput
from specjax.engine.scheduler.schedule import ScheduledChunk, ScheduledRound
from specjax.engine.scheduler.sequence import Sequence
from specjax.engine.scheduler.turn_ends import PageCopy
from specjax.step.state import Pair

_MOST_TIMINGS = 5  # of one program
_TIMING_SECONDS = 0.3  # after which a program is not timed again


class Begun(NamedTuple):
    """A round that has been launched up to its forward pass."""

    scheduled: ScheduledRound
    inputs: Buffer
    trees: FutureOutput[DraftedTrees] | None  # None if they are roots alone
    first_tokens: FutureOutput[StepOutput] | None  # of the prompts in a mixed pass
    is_sampled: bool = False  # whether that pass has drawn the round's tokens too


class Runner:
    """Launches return at once. Their arguments say who is in which row, and the output has the same rows."""

    def __init__(self, pair: Pair, plan: Plan, *, progress: bool = False, link: Link | None = None) -> None:
        self.plan = plan
        self.device = Device(pair, plan.pool, link)
        self.costs: dict[Program, float] = {}  # seconds
        self.token_seconds = 0.0  # what one more token costs a pass that is bound by compute
        self.replies = ReplyRing(plan, self.device)
        self._progress = progress
        self._jobs = self.make_jobs()
        self._steps = {key: step for key, (step, _) in self._jobs.items() if isinstance(step, Step)}
        self._slots = SlotTable(plan)
        self._round_layout = transfers.round_layout(plan)
        self._chunk_layout = transfers.chunk_layout(plan)
        self._encoder_cache = EncoderCache(plan, self.device.launch)
        vocab = pair.target.config.vocab_size
        self._processing = LogitsProcessing(plan, self._slots, vocab=vocab, launch=self.device.launch)
        self.device.compile(self._jobs, progress)

    def make_jobs(self) -> dict[Key, Job]:
        return jobs(self.plan, self.device.sketch)

    def warm_up(self) -> Self:
        """Waits for the compiler, then runs every program and times the tuner's. Nothing compiles after this."""
        plan = self.plan
        self.device.wait()
        for key, (_, inputs) in tqdm(self._jobs.items(), desc="Loading", disable=not self._progress):
            jax.block_until_ready(self.device.launch(key, *inputs))
        for program in tqdm(plan.decodes, desc="Timing", disable=not self._progress):
            self.costs[program] = self._time(program)
        if plan.mixed and any(program.shape.steps for program in plan.decodes):
            rows = plan.prefills[-1]
            seconds = self._best_time(lambda: self._launch(rows, *self._jobs[rows][1]))
            self.token_seconds = seconds / (rows * plan.tile)
        return self

    def prefill(self, chunk: ScheduledChunk) -> FutureOutput[StepOutput]:
        if not chunk.is_scoring:
            return self._launch(self._key_for(chunk.rows, chunk=chunk), self._describe_chunk(chunk))
        ids = transfers.logprob_ids_layout().blank(self.plan.ranks * chunk.rows)
        for row, tile in chunk.tiles.items():
            own = tile.seq.request.params.token_ids_logprob
            ids[row, : len(own)] = own
        return self._launch(self._key_for(SCORING, chunk=chunk), self._describe_chunk(chunk), ids)

    def decode(self, scheduled: ScheduledRound) -> FutureOutput[StepOutput]:
        """A whole round in one launch."""
        batch = self._slots.batch_layout.blank(self.plan.ranks * scheduled.program.batch)
        batch[list(scheduled.sequences)] = self._slots.batch_rows(scheduled.sequences.values())
        return self._launch(self._key_for(scheduled.program, scheduled), batch)

    def begin(self, scheduled: ScheduledRound, chunk: ScheduledChunk | None) -> Begun:
        """Drafts, and runs the target over the trees, and in the same pass over any chunk."""
        program = scheduled.program
        inputs = self._describe_round(scheduled)
        trees = self._launch(draft_key(program), inputs) if program.nodes > 1 else None
        if chunk is None:
            self.device.launch(self._key_for(forward_key(program), scheduled), inputs)
            return Begun(scheduled, inputs, trees, first_tokens=None)

        assert chunk.mixed
        ranks = self.plan.ranks
        wider = self._round_layout.blank(ranks * chunk.mixed.batch)
        wider.reshape(ranks, chunk.mixed.batch, -1)[:, : program.batch] = inputs.reshape(ranks, program.batch, -1)
        key = self._key_for(chunk.mixed, scheduled, chunk)
        first_tokens = self._launch(key, wider, self._describe_chunk(chunk))
        is_sampled = chunk.mixed.nodes == 1 and self.plan.accept is None  # a rule of the user's draws its own
        return Begun(scheduled, inputs, trees, first_tokens, is_sampled)

    def finish(self, begun: Begun, masks: Mapping[int, Masks]) -> FutureRound:
        """Samples and commits. A row with a grammar verifies as many nodes as it has masks, which may be none."""
        program = begun.scheduled.program
        inputs = begun.inputs.copy()  # the device may still be reading it
        fields = self._round_layout.view(inputs)
        max_sizes = fields.max_sizes
        due = []
        for row, seq in begun.scheduled.processed.items():
            if seq.request.grammar:
                max_sizes[row] = len(masks.get(row, ()))
            if max_sizes[row]:
                due.append(Due(seq, row, row % program.batch, nodes=int(max_sizes[row]), masks=masks.get(row)))
        logprobs = self._processing.launch(due) if due else []
        is_processed = fields.is_processed
        if begun.is_sampled:
            is_processed[:] = True
        key = processed_finish_key(program)
        if not is_processed[list(begun.scheduled.sequences)].all() or key not in self._steps:
            key = finish_key(program)
        return FutureRound(self._launch(key, inputs), logprobs)

    def store_history(self, sequences: Iterable[Sequence]) -> None:
        """Puts the tokens that these sequences found cached into their histories."""
        (layout,) = self._steps[HISTORY].inputs
        (width,) = layout.fields.tokens.shape
        due: list[list[tuple[Sequence, int]]] = [[] for _ in range(self.plan.ranks)]
        for seq in sequences:
            due[seq.rank] += [(seq, start) for start in range(0, seq.num_computed_tokens, width)]
        for first in range(0, max(map(len, due)), HISTORY_ROWS):
            buffer = layout.blank(self.plan.ranks * HISTORY_ROWS)
            pieces = layout.view(buffer)
            for rank, own in enumerate(due):
                for row, (seq, start) in enumerate(own[first : first + HISTORY_ROWS], rank * HISTORY_ROWS):
                    tokens = seq.tokens[start : start + width]
                    pieces.slots[row] = seq.slot
                    pieces.starts[row] = start
                    pieces.tokens[row, : len(tokens)] = tokens
            self.device.launch(HISTORY, buffer)

    def copy_pages(self, copies: list[list[PageCopy]]) -> None:
        """Makes each rank's copies, in order."""
        for turn in itertools.zip_longest(*copies, fillvalue=PageCopy(0, 0)):
            self.device.launch(PAGE_COPY, np.array(turn, np.int32))

    def _key_for(self, key: Key, scheduled: ScheduledRound | None = None, chunk: ScheduledChunk | None = None) -> Key:
        """The program itself, unless one of these requests has an adapter."""
        if not self.plan.adapter_names:
            return key
        sequences = list(scheduled.sequences.values()) if scheduled else []
        sequences += [tile.seq for tile in chunk.tiles.values()] if chunk else []
        return Adapted(key) if any(seq.request.params.lora_path for seq in sequences) else key

    def _describe_chunk(self, scheduled: ScheduledChunk) -> Buffer:
        """Also launches the encoder for the images that the chunk is first to read."""
        tiles = scheduled.tiles
        rows = list(tiles)
        buffer = self._chunk_layout.blank(self.plan.ranks * scheduled.rows)
        buffer[rows, : self._slots.batch_layout.width] = self._slots.batch_rows(tile.seq for tile in tiles.values())
        chunk = self._chunk_layout.view(buffer)
        if self.plan.encoders:
            chunk.batch.images[rows] = self._encoder_cache.show(tiles.values())
        for row, (seq, start, tokens, final) in tiles.items():
            chunk.tokens[row, : len(tokens)] = tokens
            chunk.starts[row] = start
            chunk.counts[row] = len(tokens)
            chunk.final[row] = final
            if seq.request.needs_logits_processing:
                chunk.following[row] = seq.tokens[start + len(tokens)]
        return buffer

    def _describe_round(self, scheduled: ScheduledRound) -> Buffer:
        program = scheduled.program
        rows = list(scheduled.sequences)
        buffer = self._round_layout.blank(self.plan.ranks * program.batch)
        buffer[rows, : self._slots.batch_layout.width] = self._slots.batch_rows(scheduled.sequences.values())
        inputs = self._round_layout.view(buffer)
        inputs.widths[rows] = program.nodes
        inputs.max_sizes[rows] = program.nodes
        inputs.is_processed[list(scheduled.processed)] = True
        inputs.max_sizes[list(scheduled.undrafted)] = 1
        if inputs.penalties and scheduled.processed and program.shape.steps:
            metadata = self._slots.metadata_layout.view(self._slots.metadata_rows(scheduled.processed.values()))
            for column, values in zip(inputs.penalties, metadata.penalties, strict=True):
                column[list(scheduled.processed)] = values
        for row, given in scheduled.given.items():
            inputs.given.tokens[row, : len(given.tokens)] = given.tokens
            inputs.given.starts[row] = given.start
            inputs.given.is_forced[row] = given.is_forced
        return buffer

    def _launch(self, key: Key, *buffers: Buffer) -> FutureOutput[Any]:
        layout = self._steps[key].output
        assert layout
        (buffer,) = self.device.launch(key, *buffers)
        return FutureOutput(buffer, layout)

    def _time(self, program: Program) -> float:
        """A round's best time on made-up requests that share page 0."""
        buffer = self._round_layout.blank(self.plan.ranks * program.batch)
        inputs = self._round_layout.view(buffer)
        inputs.batch.slots[:] = np.tile(np.arange(program.batch), self.plan.ranks)
        inputs.batch.limits[:] = self.plan.pool.context_length
        inputs.max_sizes[:] = program.nodes

        def launch() -> FutureOutput[Any]:
            if program in self.plan.fused:
                return self._launch(program, buffer[:, : self._slots.batch_layout.width].copy())
            *earlier, finish = stage_keys(program)
            for key in earlier:
                self.device.launch(key, buffer)
            return self._launch(finish, buffer)

        return self._best_time(launch)

    def _best_time(self, launch: Callable[[], FutureOutput[Any]]) -> float:
        fewest = 1 if jax.default_backend() == "cpu" else 2
        times: list[float] = []
        while len(times) < fewest or (len(times) < _MOST_TIMINGS and sum(times) < _TIMING_SECONDS):
            self.device.fill("live", True)
            self.device.fill("lengths", 0)
            start = time.perf_counter()
            launch().wait()
            times.append(time.perf_counter() - start)
        return min(times)

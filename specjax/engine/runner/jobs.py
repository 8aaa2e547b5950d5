"""Every program that the engine compiles, under the key by which it is launched."""

import dataclasses
from typing import Any

from specjax.engine.runner import programs, transfers
from specjax.engine.runner.device import Job
from specjax.engine.runner.encoder_cache import encoder_jobs
from specjax.engine.runner.layout import Layout, ints
from specjax.engine.runner.menu import MixedPass, Processing, Program
from specjax.engine.runner.plan import Plan
from specjax.step.state import Pair, State


@dataclasses.dataclass(frozen=True)
class Adapted:
    """The twin of a program that holds the target's layers. It runs when some request of the step has an adapter."""

    key: "Key"


# A `Program` stands for a whole round in one launch, and a number for the prefill of so many rows.
Key = Program | MixedPass | Processing | Adapted | int | str
SCORING = "scoring prefill"
HISTORY = "history of prefix hits"
HISTORY_ROWS = 16
PAGE_COPY = "copy of a page"
REPLIES = "finished replies"


def draft_key(program: Program) -> str:
    return f"draft for {program.batch}, {program.shape} in {program.nodes} nodes, {program.predicted} predicted"


def forward_key(program: Program) -> str:
    return f"forward for {program.batch}, {program.nodes} nodes each and {program.budget} in all"


def finish_key(program: Program) -> str:
    return f"finish for {program.batch}, {program.nodes} nodes each and {program.budget} in all, {program.longest_run}"


def processed_finish_key(program: Program) -> str:
    return f"{finish_key(program)}, all processed"


def stage_keys(program: Program) -> list[Key]:
    stages: list[Key] = [draft_key(program), forward_key(program), finish_key(program)]
    return stages if program.nodes > 1 else stages[1:]


def round_keys(plan: Plan, program: Program) -> list[Key]:
    """What a round launches, in order, if it is by itself and processes no logits."""
    return [program] if program in plan.fused else stage_keys(program)


def masks_key(size: Processing) -> str:
    return f"{size.rows} masks"


def _adapted(step: Any) -> programs.Step:
    return dataclasses.replace(step, adapted=True)


def jobs(plan: Plan, sketch: tuple[Pair, State]) -> dict[Key, Job]:
    """Those that hold the target's layers come first, as they take longest to compile."""
    vocab = sketch[0].target.config.vocab_size
    chunk = transfers.chunk_layout(plan)
    first_tokens = transfers.prefill_output_layout(plan, vocab, scoring=False)
    one_round = (transfers.round_layout(plan),)
    found: dict[Key, Job] = {}

    def add(key: Key, step: programs.Step, *rows: int) -> None:
        """`rows` has a rank's for each input."""
        blanks = (layout.blank(plan.ranks * count) for layout, count in zip(step.inputs, rows, strict=True))
        if isinstance(step, programs.Committing | programs.Process):
            step = dataclasses.replace(step, accept=plan.accept)
        found[key] = (step, tuple(blanks))

    for program in plan.fused:
        decode = programs.Decode(
            sketch=sketch,
            inputs=(transfers.batch_layout(plan.pool),),
            output=transfers.round_output_layout(program.longest_run),
            program=program,
            rejection=plan.rejection,
        )
        add(program, decode, program.batch)
    for size in plan.mixed:
        mixed = programs.ForwardMixed(sketch=sketch, inputs=(*one_round, chunk), output=first_tokens, size=size)
        add(size, mixed, size.batch, size.tiles)
    for rows in plan.prefills:
        add(rows, programs.Prefill(sketch=sketch, inputs=(chunk,), output=first_tokens), rows)
    if plan.scoring_tiles:
        scores = transfers.prefill_output_layout(plan, vocab, scoring=True)
        inputs = (chunk, transfers.logprob_ids_layout())
        scoring = programs.Prefill(sketch=sketch, inputs=inputs, output=scores, hidden_states=bool(plan.hidden_width))
        add(SCORING, scoring, plan.scoring_tiles, plan.scoring_tiles)

    staged = (*plan.staged, *plan.predicting)
    for program in staged:
        forward = programs.Forward(sketch=sketch, inputs=one_round, nodes=program.nodes, budget=program.budget)
        add(forward_key(program), forward, program.batch)
    if plan.adapter_names:  # all so far hold the target's layers
        found |= {Adapted(key): (_adapted(step), inputs) for key, (step, inputs) in found.items()}
    for program in staged:
        if program.nodes > 1:
            draft = programs.Draft(
                sketch=sketch,
                inputs=one_round,
                output=transfers.trees_layout(program.nodes),
                program=program,
                rejection=plan.rejection,
            )
            add(draft_key(program), draft, program.batch)
    for program in staged:
        output = transfers.round_output_layout(program.longest_run)
        finish = programs.Finish(
            sketch=sketch, inputs=one_round, output=output, program=program, rejection=plan.rejection
        )
        add(finish_key(program), finish, program.batch)
        # For mixed passes, and a model's own penalty. On the reference backend, one program serves both ways.
        if (plan.processing or plan.mixed) and program.nodes == 1 and plan.pool.backend != "reference":
            add(processed_finish_key(program), dataclasses.replace(finish, all_processed=True), program.batch)

    for launch in plan.processing:
        process = programs.Process(
            sketch=sketch,
            inputs=(transfers.processing_layout(plan),),
            output=transfers.logprobs_layout(plan, vocab),
            hidden_states=bool(plan.hidden_width),
            rows=launch.rows,
            rejection=plan.rejection,
            processors=tuple(function for _, function in plan.processors),
        )
        add(launch, process, launch.requests)
        masks = programs.StoreGrammarMasks(sketch=sketch, inputs=transfers.masks_layouts(vocab))
        add(masks_key(launch), masks, launch.rows, plan.processing[-1].rows)
    if plan.caching:
        add(HISTORY, programs.StoreHistory(sketch=sketch, inputs=(transfers.history_layout(plan.pool),)), HISTORY_ROWS)
    if plan.page_axes:
        add(PAGE_COPY, programs.CopyPage(sketch=sketch, inputs=(Layout(ints(2)),), axes=plan.page_axes), 1)
    if plan.reply_tokens:
        add(REPLIES, programs.StoreReply(sketch=sketch, inputs=(transfers.reply_layout(plan),)), 1)
    found.update(encoder_jobs(plan, sketch).items())
    return found

"""What crosses between host and device: the fields of each program's input and output, and their sizes."""

from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Int

from specjax.drafters.penalties import Penalties
from specjax.drafters.replies import ReplyPiece
from specjax.engine.runner.layout import Fields, Layout, bools, floats, ints
from specjax.engine.runner.plan import Plan
from specjax.layers.cache import CacheConfig
from specjax.layers.image_table import FIELDS
from specjax.limits import MAX_ARGUMENTS, MAX_BARRED, MAX_BIASES, MAX_LOGPROB_IDS
from specjax.noise import Sampling
from specjax.sampling.logprobs import Logprobs, num_top_logprobs
from specjax.sampling.metadata import SamplingMetadata
from specjax.step.given import GivenTokens
from specjax.step.held import StagedCacheConfig, mask_words
from specjax.step.stages import ProcessedRequests
from specjax.step.state import Batch, Chunk

DEVICE_STOPS = 8  # the host checks every stop token; knowing the first few only spares the device a round
_HISTORY_PIECE = 1024  # tokens


@dataclass(frozen=True)
class FutureOutput(Generic[Fields]):
    """A program's output, on its way to the host."""

    buffer: Int[Array, "rows columns"]
    layout: Layout[Fields]

    def wait(self) -> Any:
        """The fields, as NumPy arrays."""
        return self.layout.view(np.asarray(self.buffer))


class RoundInput(NamedTuple):
    """What every stage of a round takes."""

    batch: Batch
    widths: Int[Array, "B"]  # the rows that each tree takes of a mixed pass; 0 for padding
    max_sizes: Int[Array, "B"]  # of the trees: 1 verifies the root alone, and 0 sits the round out
    is_processed: Bool[Array, "B"]
    given: GivenTokens | None
    penalties: Penalties | None  # for the drafter


class HistoryPieces(NamedTuple):
    slots: Int[Array, "R"]  # -1 marks padding
    starts: Int[Array, "R"]
    tokens: Int[Array, "R piece"]


class ImagePlaces(NamedTuple):
    grid: Int[Array, "1 2"]  # the image's rows and columns of tokens
    ring_rows: Int[Array, "1 T"]  # where each token's vectors are kept; -1 for nowhere


class DraftedTrees(NamedTuple):
    tokens: Int[Array, "B N"]
    parents: Int[Array, "B N"]
    size: Int[Array, "B"]


class StepOutput(NamedTuple):
    tokens: Int[Array, "B Q"]
    num_emitted: Int[Array, "B"]
    num_accepted: Int[Array, "B"]  # drafts, even past the request's end
    num_verified: Int[Array, "B"]  # nodes, counting the root
    path: Int[Array, "B Q"]  # the node that each token follows
    logprobs: Logprobs | None = None  # of the emitted tokens, or in prefill of the prompt's next ones


def batch_layout(pool: CacheConfig) -> Layout[Batch]:
    return Layout(
        Batch(
            slots=ints(blank=-1),
            page_table=ints(pool.table_width),
            limits=ints(),
            stop_ids=ints(DEVICE_STOPS),
            sampling=Sampling(temperature=floats(), top_k=ints(), top_p=floats(), min_p=floats(), seeds=ints(2)),
            images=ints(pool.images, FIELDS) if pool.images else None,
            window_table=ints(pool.table_width) if pool.window_pages else None,
            salt_tags=ints(2) if isinstance(pool, StagedCacheConfig) and pool.reply_tokens else None,
            adapters=ints() if isinstance(pool, StagedCacheConfig) and pool.adapter_names else None,
        )
    )


def chunk_layout(plan: Plan) -> Layout[Chunk]:
    return Layout(
        Chunk(
            batch=batch_layout(plan.pool).fields,
            tokens=ints(plan.tile),
            starts=ints(),
            counts=ints(),
            final=bools(),
            following=ints(blank=-1),
        )
    )


def logprob_ids_layout() -> Layout[Int[Array, "B ids"]]:
    return Layout(ints(MAX_LOGPROB_IDS))


def round_layout(plan: Plan) -> Layout[RoundInput]:
    given = GivenTokens(tokens=ints(plan.given_tokens, blank=-1), starts=ints(), is_forced=bools())
    penalties = Penalties(prompt_lengths=ints(), frequency=floats(), presence=floats(), repetition=floats(blank=1))
    is_drafting = any(program.shape.steps for program in plan.decodes)
    return Layout(
        RoundInput(
            batch=batch_layout(plan.pool).fields,
            widths=ints(),
            max_sizes=ints(),
            is_processed=bools(),
            given=given if plan.given_tokens else None,
            penalties=penalties if plan.processing and is_drafting else None,
        )
    )


def metadata_layout(plan: Plan) -> Layout[SamplingMetadata]:
    """A blank row changes no logit."""
    metadata = SamplingMetadata(
        prompt_lengths=ints(),
        frequency_penalty=floats(),
        presence_penalty=floats(),
        repetition_penalty=floats(blank=1),
        bias_ids=ints(MAX_BIASES, blank=-1),
        biases=floats(MAX_BIASES),
        barred_ids=ints(MAX_BARRED, blank=-1),
        barred_until=ints(),
        has_grammar=bools(),
        uses_processor=bools(len(plan.processors)),
        processor_arguments=floats(len(plan.processors), MAX_ARGUMENTS),
        wants_logprobs=bools(),
        original_logprobs=bools(),
        logprob_ids=ints(MAX_LOGPROB_IDS, blank=-1),
    )
    return Layout(metadata)


def processing_layout(plan: Plan) -> Layout[ProcessedRequests]:
    batch = batch_layout(plan.pool).fields
    return Layout(ProcessedRequests(batch=batch, metadata=metadata_layout(plan).fields, places=ints(), sizes=ints()))


def masks_layouts(vocab: int) -> tuple[Layout[Int[Array, "some words"]], Layout[Int[Array, "rows"]]]:
    """The distinct masks, and which of them each node has."""
    return Layout(ints(mask_words(vocab))), Layout(ints())


def history_layout(pool: CacheConfig) -> Layout[HistoryPieces]:
    piece = min(_HISTORY_PIECE, pool.context_length)
    return Layout(HistoryPieces(slots=ints(blank=-1), starts=ints(), tokens=ints(piece)))


def reply_layout(plan: Plan) -> Layout[ReplyPiece]:
    piece = min(_HISTORY_PIECE, plan.reply_tokens)
    return Layout(ReplyPiece(start=ints(), length=ints(), tag=ints(2), tokens=ints(piece)))


def image_places_layout(tokens: int) -> Layout[ImagePlaces]:
    return Layout(ImagePlaces(grid=ints(2, blank=1), ring_rows=ints(tokens, blank=-1)))


def prefill_output_layout(plan: Plan, vocab: int, scoring: bool) -> Layout[StepOutput]:
    output = round_output_layout(1).fields
    return Layout(output._replace(logprobs=_logprobs(plan, vocab, plan.tile)) if scoring else output)


def round_output_layout(longest_run: int) -> Layout[StepOutput]:
    return Layout(
        StepOutput(
            tokens=ints(longest_run),
            num_emitted=ints(),
            num_accepted=ints(),
            num_verified=ints(),
            path=ints(longest_run),
        )
    )


def trees_layout(nodes: int) -> Layout[DraftedTrees]:
    return Layout(DraftedTrees(tokens=ints(nodes), parents=ints(nodes), size=ints()))


def logprobs_layout(plan: Plan, vocab: int) -> Layout[Logprobs]:
    """A row for each node."""
    return Layout(_logprobs(plan, vocab))


def _logprobs(plan: Plan, vocab: int, *positions: int) -> Logprobs:
    top = num_top_logprobs(vocab)
    return Logprobs(
        token=floats(*positions),
        top=floats(*positions, top),
        top_ids=ints(*positions, top),
        requested=floats(*positions, MAX_LOGPROB_IDS),
        hidden=floats(*positions, plan.hidden_width) if plan.hidden_width else None,
    )

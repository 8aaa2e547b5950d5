"""A request while it runs: its slot, its pages, and what the host knows of its steps."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from specjax.engine.request import Request
from specjax.engine.runner.menu import Program
from specjax.engine.runner.plan import Plan
from specjax.engine.scheduler.prefix_cache import CachedPage
from specjax.engine.scheduler.windows import Window


class Given(NamedTuple):
    """Drafts that the host knows of."""

    tokens: list[int]
    start: int  # the position of the first
    is_forced: bool  # by a grammar; or else they are predicted


class MaskedTree(NamedTuple):
    """A tree of drafts, and the tokens that a grammar lets follow each node."""

    length: int  # the request's, up to and including the root
    tokens: list[int]
    parents: list[int]
    masks: list[Int[np.ndarray, "words"]]


@dataclass(eq=False, kw_only=True)
class Sequence:
    """One stay of a request on the device. A preempted request gets a new one, so its old steps are ignored."""

    request: Request
    slot: int
    rank: int
    tokens: list[int]  # the request's, when it was admitted
    num_computed_tokens: int  # of those, how many were cached or have been given to prefill
    pages: list[int]
    cached_pages: list[CachedPage]  # its first pages, which are in the prefix cache
    needs_prompt_logprobs: bool
    window: Window | None = None  # its pages of sliding layers, if those have a pool
    pause_at: int | None = None  # a position at which its prefill is still to end a step, for `TurnEnds`
    prompt_end: CachedPage | None = None  # the copy made there, until it is published
    num_described_pages: int = 0  # how many of its pages the runner knows
    is_prefilled: bool = False  # its last tile has been launched
    has_output: bool = False  # a token has come back, so its pages hold no NaN
    may_be_cached: bool = True  # not once the cache has been flushed under it, as when the weights change

    # The runs of the steps in flight are unknown. As a rule each has a token.
    steps_in_flight: int = 0
    max_tokens_in_flight: int = 0

    # Drafts from its prediction, which take its tree's place. While it has any, it has no other step in flight.
    predicted_tokens: list[int] = field(default_factory=list)
    forced: Given | None = None  # what its grammar forces after the latest run that has come back, or the latest tree
    masked_tree: MaskedTree | None = None  # the latest

    @property
    def needs_its_latest_output(self) -> bool:
        """Whether the host can prepare its next round only once the one in flight has come back."""
        return self.request.prediction is not None and self.request.prediction.has_drafts

    @property
    def awaits_its_first_round(self) -> bool:
        return not self.has_output and not self.steps_in_flight

    @property
    def num_unread_tokens(self) -> int:
        """That prefill has still to read. If its logits are processed, its first round reads the last token."""
        return len(self.tokens) - self.request.needs_logits_processing - self.num_computed_tokens

    @property
    def masks_at_its_root(self) -> MaskedTree | None:
        known = self.masked_tree
        return known if known and known.length == self.request.length else None

    def take_predicted_tokens(self, plan: Plan) -> None:
        """Takes the drafts that its prediction has for the next round."""
        if self.request.prediction and self.has_output:
            self.predicted_tokens = self.request.prediction.drafts(plan.predicting[0].predicted)

    def given_tokens(self, program: Program) -> Given | None:
        if self.predicted_tokens:
            return Given(tokens=self.predicted_tokens, start=self.request.length, is_forced=False)
        # Pages are reserved for the shape's depth, which a round with predictions goes beyond.
        return self.forced if self.forced and self.forced.tokens and not program.predicted else None


class Tile(NamedTuple):
    """Consecutive prompt tokens that fill one row of a prefill step."""

    seq: Sequence
    start: int
    tokens: list[int]
    final: bool

"""The programs that the engine compiles. Each takes flat lists of weights and state, and buffers from the host."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Int

from specjax.drafters.replies import ReplyPiece, with_piece
from specjax.engine.runner.layout import Layout
from specjax.engine.runner.menu import MixedPass, Program
from specjax.engine.runner.transfers import DraftedTrees, HistoryPieces, RoundInput, StepOutput
from specjax.sampling.logprobs import Logprobs
from specjax.sampling.metadata import Processor
from specjax.sampling.own_rule import Rule
from specjax.step import stages
from specjax.step.pages import PageAxes, copy_page
from specjax.step.prefill import Wanted, prefill_chunk
from specjax.step.state import Batch, Chunk, Pair, Round, State
from specjax.step.steps import draft
from specjax.step.verify import Path, SampledTree, commit_path, forward_tree, walk_tree


@dataclass(frozen=True, kw_only=True)
class Step:
    """Unpacks its inputs, calls `run`, and packs the output.

    Its trace is stored under its repr, and may be made by another process, unless it is not `storable`.
    """

    sketch: tuple[Pair, State] = field(repr=False)  # the weights and the state, with shapes for leaves
    inputs: tuple[Layout, ...]
    output: Layout | None = None
    adapted: bool = False  # whether it applies the requests' LoRA adapters
    accept: Rule | None = None

    @property
    def storable(self) -> bool:
        return self.accept is None  # which is the user's code

    def run(self, pair: Pair, state: State, *inputs: Any, **_: Any) -> tuple[State, Any]:
        """Takes one value for each of `inputs`."""
        raise NotImplementedError

    def _told(self, part: Any) -> Any:
        """A batch learns what is static in this program."""
        if not _is_batch(part):
            return part
        accept = None if self.accept is None else Partial(self.accept)
        return part._replace(adapters=part.adapters if self.adapted else None, accept=accept)

    def __call__(self, weights: list[Array], leaves: list[Array], *buffers: Array) -> tuple[list[Array], list[Array]]:
        pair, state = jax.tree.unflatten(jax.tree.structure(self.sketch), [*weights, *leaves])
        inputs = [layout.unpack(buffer) for layout, buffer in zip(self.inputs, buffers, strict=True)]
        state, output = self.run(pair, state, *jax.tree.map(self._told, inputs, is_leaf=_is_batch))
        if self.output is None or output is None:
            return jax.tree.leaves(state), []
        return jax.tree.leaves(state), [self.output.pack(output)]


@dataclass(frozen=True, kw_only=True)
class Prefill(Step):
    hidden_states: bool = False

    def run(
        self, pair: Pair, state: State, chunk: Chunk, logprob_ids: Int[Array, "B ids"] | None = None
    ) -> tuple[State, StepOutput]:
        state, done = prefill_chunk(
            pair, state, chunk, Wanted(prompt_ids=logprob_ids, hidden_states=self.hidden_states)
        )
        return state, output_of(done)


@dataclass(frozen=True, kw_only=True)
class Committing(Step):
    """A program that ends a round."""

    program: Program
    rejection: bool

    def walk(self, pair: Pair, sampled: SampledTree) -> Path:
        return walk_tree(sampled, self.program.longest_run - 1)

    def commit(self, pair: Pair, state: State, batch: Batch, sampled: SampledTree) -> tuple[State, StepOutput]:
        state, done = commit_path(pair, state, batch, sampled=sampled, path=self.walk(pair, sampled))
        return state, output_of(done)


@dataclass(frozen=True, kw_only=True)
class Decode(Committing):
    """A whole round."""

    def run(self, pair: Pair, state: State, batch: Batch) -> tuple[State, StepOutput]:
        state, tree = draft(pair, state, batch, self.program.shape, rejection=self.rejection)
        sampled = forward_tree(pair, state, batch, tree=tree, budget=self.program.budget, rejection=self.rejection)
        return self.commit(pair, state, batch, sampled)


@dataclass(frozen=True, kw_only=True)
class Draft(Step):
    program: Program
    rejection: bool

    def run(self, pair: Pair, state: State, inputs: RoundInput) -> tuple[State, DraftedTrees]:
        state, tree = stages.draft_trees(
            pair,
            state,
            inputs.batch,
            wanted=inputs.max_sizes > 1,
            given=inputs.given,
            penalties=inputs.penalties,
            shape=self.program.shape,
            nodes=self.program.nodes,
            steps=self.program.longest_run - 1,
            rejection=self.rejection,
        )
        return state, DraftedTrees(tree.tokens, tree.parents, tree.size)


@dataclass(frozen=True, kw_only=True)
class Forward(Step):
    nodes: int
    budget: int

    def run(self, pair: Pair, state: State, inputs: RoundInput) -> tuple[State, None]:
        return stages.forward_trees(pair, state, inputs.batch, nodes=self.nodes, budget=self.budget), None


@dataclass(frozen=True, kw_only=True)
class ForwardMixed(Step):
    size: MixedPass

    def run(self, pair: Pair, state: State, inputs: RoundInput, chunk: Chunk) -> tuple[State, StepOutput]:
        state, done = stages.forward_mixed(
            pair, state, inputs.batch, chunk, widths=inputs.widths, nodes=self.size.nodes, rows=self.size.tokens
        )
        return state, output_of(done)


@dataclass(frozen=True, kw_only=True)
class Process(Step):
    rows: int
    rejection: bool
    processors: tuple[Processor, ...]
    hidden_states: bool = False

    @property
    def storable(self) -> bool:
        return super().storable and not self.processors  # which are the user's code too

    def run(self, pair: Pair, state: State, requests: stages.ProcessedRequests) -> tuple[State, Logprobs]:
        requests = requests._replace(metadata=dataclasses.replace(requests.metadata, processors=self.processors))
        return stages.process_nodes(
            pair, state, requests, rows=self.rows, rejection=self.rejection, hidden_states=self.hidden_states
        )


@dataclass(frozen=True, kw_only=True)
class Finish(Committing):
    all_processed: bool = False

    def run(self, pair: Pair, state: State, inputs: RoundInput) -> tuple[State, StepOutput]:
        sampled = stages.sample_held(
            pair,
            state,
            inputs.batch,
            max_sizes=inputs.max_sizes,
            is_processed=None if self.all_processed else inputs.is_processed,
            nodes=self.program.nodes,
            budget=self.program.budget,
            rejection=self.rejection,
        )
        return self.commit(pair, state, inputs.batch, sampled)


@dataclass(frozen=True, kw_only=True)
class StoreHistory(Step):
    """Writes into the history the tokens that a prefix hit spares prefill."""

    def run(self, pair: Pair, state: State, pieces: HistoryPieces) -> tuple[State, None]:
        slots = jnp.where(pieces.slots < 0, len(state.history), pieces.slots)
        positions = pieces.starts[:, None] + jnp.arange(pieces.tokens.shape[1])
        return state._replace(history=state.history.at[slots[:, None], positions].set(pieces.tokens, mode="drop")), None


@dataclass(frozen=True, kw_only=True)
class CopyPage(Step):
    axes: PageAxes

    def run(self, pair: Pair, state: State, pages: Int[Array, "1 2"]) -> tuple[State, None]:
        source, destination = pages[0]
        return copy_page(state, self.axes, source=source, destination=destination), None


@dataclass(frozen=True, kw_only=True)
class StoreReply(Step):
    def run(self, pair: Pair, state: State, pieces: ReplyPiece) -> tuple[State, None]:
        assert state.replies is not None
        only_row = jax.tree.map(lambda field: field[0], pieces)
        return state._replace(replies=with_piece(state.replies, only_row)), None


@dataclass(frozen=True, kw_only=True)
class StoreGrammarMasks(Step):
    """A program apart from the one that reads the masks, so that requests without grammars send none."""

    def run(
        self, pair: Pair, state: State, masks: Int[Array, "some words"], picks: Int[Array, "rows"]
    ) -> tuple[State, None]:
        assert state.held
        return state._replace(held=state.held._replace(grammar_masks=masks.take(picks, 0, mode="clip"))), None


def _is_batch(part: Any) -> bool:
    return isinstance(part, Batch)


def output_of(done: Round) -> StepOutput:
    return StepOutput(
        tokens=done.tokens,
        num_emitted=done.counts,
        num_accepted=done.accepted,
        num_verified=done.verified,
        path=done.path,
        logprobs=done.prompt_logprobs,
    )

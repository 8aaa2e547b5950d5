"""Launches logits processing for those of a round's requests that need it, and gathers their logprobs."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import numpy as np

from specjax.engine.grammar_threads import Masks
from specjax.engine.runner import transfers
from specjax.engine.runner.jobs import masks_key
from specjax.engine.runner.layout import Buffer
from specjax.engine.runner.menu import Processing
from specjax.engine.runner.plan import Plan
from specjax.engine.runner.slots import SlotTable
from specjax.engine.runner.transfers import FutureOutput, StepOutput
from specjax.engine.scheduler.sequence import Sequence
from specjax.sampling.logprobs import Logprobs
from specjax.step.held import mask_words


class Due(NamedTuple):
    """A request whose logits are to be processed."""

    seq: Sequence
    row: int  # in the round, counted over all ranks
    place: int  # the same, within its rank
    nodes: int
    masks: Masks | None  # one for each node, if it has a grammar


class NodeLogprobs(NamedTuple):
    """One launch's, on their way to the host."""

    output: FutureOutput[Logprobs]
    roots: Mapping[int, int]  # for each row of the round that wants logprobs, its root's row here


class FutureRound(NamedTuple):
    output: FutureOutput[StepOutput]
    logprobs: list[NodeLogprobs]

    def wait(self) -> StepOutput:
        """With the logprobs of the tokens along each path."""
        output = self.output.wait()
        along_paths = None
        for launch in self.logprobs:
            of_nodes = launch.output.wait()
            if along_paths is None:
                along_paths = jax.tree.map(lambda x: np.zeros(output.path.shape + x.shape[1:], x.dtype), of_nodes)
            both = list(zip(jax.tree.leaves(along_paths), jax.tree.leaves(of_nodes), strict=True))
            for row, root in launch.roots.items():
                path = output.path[row, : output.num_emitted[row]]
                for whole, part in both:
                    whole[row, : len(path)] = part[root + path]
        return output._replace(logprobs=along_paths)


class LogitsProcessing:
    def __init__(self, plan: Plan, slots: SlotTable, *, vocab: int, launch: Callable[..., list]) -> None:
        self._plan = plan
        self._slots = slots
        self._launch = launch
        self._layout = transfers.processing_layout(plan)
        self._output = transfers.logprobs_layout(plan, vocab)
        self._words = mask_words(vocab)
        # Kept, as fresh pages cost more than the copy. Masks are built only once the last round has come back.
        self._mask_buffers: dict[tuple[int, int], Buffer] = {}  # by the launch's number within its round, and rows

    def launch(self, due: list[Due]) -> list[NodeLogprobs]:
        """In as many launches as it takes."""
        queues = [deque(own for own in due if own.seq.rank == rank) for rank in range(self._plan.ranks)]
        launched: list[NodeLogprobs] = []
        while any(queues):
            requests = max(map(len, queues))
            rows = max(sum(own.nodes for own in queue) for queue in queues)
            sizes = self._plan.processing
            size = next((size for size in sizes if size.requests >= requests and size.rows >= rows), sizes[-1])
            launched.append(self._launch_some(size, queues, number=len(launched)))
        return [launch for launch in launched if launch.roots]

    def _launch_some(self, size: Processing, queues: list[deque[Due]], *, number: int) -> NodeLogprobs:
        """Takes what fits from the front of each rank's queue."""
        taken: dict[int, Due] = {}
        roots: dict[int, int] = {}
        for rank, queue in enumerate(queues):
            next_row = 0
            for index in range(size.requests):
                if not queue or next_row + queue[0].nodes > size.rows:
                    break
                own = queue.popleft()
                taken[rank * size.requests + index] = own
                roots[own.row] = rank * size.rows + next_row
                next_row += own.nodes

        masked = [(*divmod(roots[own.row], size.rows), own.masks) for own in taken.values() if own.masks is not None]
        if masked:
            self._store_masks(number, masked)
        (logprobs,) = self._launch(size, self._describe(len(queues) * size.requests, taken))
        wanted = {own.row: roots[own.row] for own in taken.values() if own.seq.request.wants_scores}
        return NodeLogprobs(FutureOutput(logprobs, self._output), wanted)

    def _store_masks(self, number: int, masked: list[tuple[int, int, Masks]]) -> None:
        """Each entry has a rank, a root's row within it, and a tree's masks. One that recurs is sent only once."""
        plan = self._plan
        picks = np.zeros((plan.ranks, plan.processing[-1].rows), np.int32)
        places: list[dict[int, int]] = [{} for _ in range(plan.ranks)]  # of each rank's masks, by their identities
        distinct: list[Masks] = [[] for _ in range(plan.ranks)]
        for rank, root, masks in masked:
            for row, mask in enumerate(masks, root):
                if id(mask) not in places[rank]:
                    places[rank][id(mask)] = len(distinct[rank])
                    distinct[rank].append(mask)
                picks[rank, row] = places[rank][id(mask)]

        size = next(size for size in plan.processing if size.rows >= max(map(len, distinct)))
        if (number, size.rows) not in self._mask_buffers:
            self._mask_buffers[number, size.rows] = np.zeros((plan.ranks * size.rows, self._words), np.int32)
        buffer = self._mask_buffers[number, size.rows]
        for rank, masks in enumerate(distinct):
            for row, mask in enumerate(masks, rank * size.rows):
                buffer[row] = mask[: self._words]
        self._launch(masks_key(size), buffer, picks.reshape(-1, 1))

    def _describe(self, count: int, taken: Mapping[int, Due]) -> Buffer:
        rows = list(taken)
        sequences = [own.seq for own in taken.values()]
        buffer = self._layout.blank(count)
        described = np.hstack([self._slots.batch_rows(sequences), self._slots.metadata_rows(sequences)])
        buffer[rows, : described.shape[1]] = described
        requests = self._layout.view(buffer)
        requests.places[rows] = [own.place for own in taken.values()]
        requests.sizes[rows] = [own.nodes for own in taken.values()]
        return buffer

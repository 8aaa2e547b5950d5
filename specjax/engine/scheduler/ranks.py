"""Shares requests among the data-parallel ranks, each of which has a scheduler, slots and pages of its own."""

from collections import Counter

from specjax.engine.request import Request
from specjax.engine.scheduler.scheduler import Scheduler
from specjax.engine.scheduler.sequence import Sequence, Tile
from specjax.engine.scheduler.turn_ends import PageCopy
from specjax.layers.cache import CacheConfig

_WORTH_OF_A_HIT = 4  # a prompt that is cached whole is worth so many more neighbours


class Ranks:
    """The schedulers as one. A request stays with the rank that it is first given to."""

    def __init__(self, pool: CacheConfig, count: int, *, prefix_caching: bool, chunk: int, turn_margin: int) -> None:
        self.schedulers = [
            Scheduler(pool, rank, prefix_caching=prefix_caching, chunk=chunk, turn_margin=turn_margin)
            for rank in range(count)
        ]

    @property
    def num_running(self) -> int:
        return sum(len(scheduler.running) for scheduler in self.schedulers)

    @property
    def num_waiting(self) -> int:
        return sum(len(scheduler.waiting) for scheduler in self.schedulers)

    def requests(self) -> list[Request]:
        return [request for scheduler in self.schedulers for request in (*scheduler.running, *scheduler.waiting)]

    def add(self, request: Request) -> None:
        def cost(scheduler: Scheduler) -> tuple[int, float]:
            load = len(scheduler.running) + len(scheduler.waiting)
            full_batches = load // scheduler.pool.slots  # a free slot comes first
            cached_share = scheduler.num_cached_tokens(request) / len(request.prompt)
            return full_batches, load - _WORTH_OF_A_HIT * cached_share

        chosen = min(self.schedulers, key=cost) if len(self.schedulers) > 1 else self.schedulers[0]
        chosen.add(request)

    def is_running(self, seq: Sequence) -> bool:
        return self.schedulers[seq.rank].is_running(seq)

    def remove(self, request: Request) -> None:
        for scheduler in self.schedulers:
            scheduler.remove(request)

    def admit(self, worth_waiting: int) -> list[Sequence]:
        return [seq for scheduler in self.schedulers for seq in scheduler.admit(worth_waiting)]

    def take_page_copies(self) -> list[list[PageCopy]]:
        """Each rank's, which must be made in order before the step that has just been scheduled."""
        copies = [scheduler.turn_ends.copies for scheduler in self.schedulers]
        for scheduler in self.schedulers:
            scheduler.turn_ends.copies = []
        return copies

    def next_prefill_is_scoring(self) -> bool:
        """Whether a request that wants its prompt's logprobs is next in line for prefill."""
        return any(seq.needs_prompt_logprobs for scheduler in self.schedulers for seq in scheduler.prefilling()[:1])

    def unread_tokens(self) -> int:
        """The most that prefill has to read on one rank. A prompt with none left to read still needs a tile."""
        return max(sum(max(seq.num_unread_tokens, 1) for seq in own.prefilling()) for own in self.schedulers)

    def next_tiles(self, tile_size: int, max_tokens: int, max_tiles: int, scoring: bool) -> list[Tile]:
        return [tile for own in self.schedulers for tile in own.next_tiles(tile_size, max_tokens, max_tiles, scoring)]

    def decodable(self) -> list[Sequence]:
        return [seq for scheduler in self.schedulers for seq in scheduler.decodable()]

    def reserve(self, sequences: list[Sequence], run: int) -> list[Sequence]:
        kept = []
        for scheduler in self.schedulers:
            kept += scheduler.reserve([seq for seq in sequences if seq.rank == scheduler.rank], run)
        return kept


def most_on_one_rank(sequences: list[Sequence]) -> int:
    """All ranks run one program, so this decides its size."""
    return max(Counter(seq.rank for seq in sequences).values())


def assign_rows(sequences: list[Sequence], rows_per_rank: int) -> list[int]:
    """Each sequence's row in a step. The rest are padding."""
    taken: Counter[int] = Counter()
    rows = []
    for seq in sequences:
        rows.append(seq.rank * rows_per_rank + taken[seq.rank])
        taken[seq.rank] += 1
    return rows

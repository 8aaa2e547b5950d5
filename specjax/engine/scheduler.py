"""Decides who runs, and owns slots and pages. It never sees a device array."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from specjax.engine.request import Request
from specjax.models.cache import Pool


@dataclass(eq=False)
class Seat:
    """A request's stay on the device. A preempted request gets a new seat, so its old steps are ignored."""

    request: Request
    slot: int
    unread: list[int]  # tokens that prefill has yet to be given
    read: int = 0
    pages: list[int] = field(default_factory=list)
    rank: int = 0
    # The runs of the steps in flight are unknown: each has at least one token, and together at most `ahead`.
    flights: int = 0
    ahead: int = 0


class Tile(NamedTuple):
    seat: Seat
    start: int
    tokens: list[int]
    final: bool


class Scheduler:
    """First come, first served. When pages run out, the youngest request steps back and is recomputed later.

    The device runs steps in order, so a page or slot may be handed on while a step that uses it is in flight.
    """

    def __init__(self, pool: Pool, rank: int = 0) -> None:
        self.pool, self.rank = pool, rank
        self.waiting: deque[Request] = deque()
        self.seats: dict[Request, Seat] = {}  # oldest first
        self.free_pages = list(range(pool.pages))[::-1]
        self._free_slots = list(range(pool.slots))[::-1]
        self.preemptions = 0

    def holds(self, seat: Seat) -> bool:
        return self.seats.get(seat.request) is seat

    def cached(self, request: Request) -> int:
        """How many of the request's tokens would not need prefill here."""
        return 0

    def remove(self, request: Request) -> None:
        if seat := self.seats.pop(request, None):
            self.free_pages += seat.pages
            self._free_slots.append(seat.slot)
        elif request in self.waiting:
            self.waiting.remove(request)

    def next_tiles(self, tile: int, tokens: int) -> list[Tile]:
        """Admits whoever fits, and takes up to `tokens` unread tokens in as many tiles as those would fill."""
        self._admit()
        tiles: list[Tile] = []
        room = -(-tokens // tile)
        for seat in self.seats.values():
            while seat.unread and tokens and len(tiles) < room:
                part = seat.unread[: min(tile, tokens)]
                del seat.unread[: len(part)]
                tiles.append(Tile(seat, seat.read, part, final=not seat.unread))
                seat.read += len(part)
                tokens -= len(part)
        return tiles

    def decodable(self) -> list[Seat]:
        """Those who are prefilled, and whom the steps in flight are not sure to finish."""
        return [s for s in self.seats.values() if not s.unread and s.request.length + s.flights < s.request.limit]

    def reserve(self, seats: list[Seat], run: int) -> list[Seat]:
        """Gives these seats pages for a further run of tokens. Returns those that were not preempted for it."""
        for seat in seats:
            missing = self._pages_for(seat.request, seat.ahead + run) - len(seat.pages)
            while self.holds(seat) and missing > len(self.free_pages):
                youngest = next(reversed(self.seats))
                self.remove(youngest)
                self.waiting.appendleft(youngest)
                self.preemptions += 1
            if self.holds(seat):
                seat.pages += [self.free_pages.pop() for _ in range(missing)]
        return [seat for seat in seats if self.holds(seat)]

    def _admit(self) -> None:
        while self.waiting and self._free_slots:
            needed = self._pages_for(self.waiting[0], 1)
            # A spare page for each running request keeps a newcomer from being preempted at once.
            if needed + len(self.seats) > len(self.free_pages):
                return
            request = self.waiting.popleft()
            pages = [self.free_pages.pop() for _ in range(needed)]
            tokens = request.prompt + request.output
            self.seats[request] = Seat(request, self._free_slots.pop(), tokens, pages=pages, rank=self.rank)

    def _pages_for(self, request: Request, more: int) -> int:
        # Verify writes only accepted tokens, so a tree needs no room beyond the request's own limit.
        return -(-min(request.length + more, request.limit) // self.pool.page_size)

"""Decides who runs, and owns slots and pages. It never sees a device array."""

from collections.abc import Hashable

from specjax.engine.request import Request
from specjax.engine.scheduler.prefix_cache import CachedPage, PrefixCache
from specjax.engine.scheduler.sequence import Sequence, Tile
from specjax.engine.scheduler.turn_ends import TurnEnds
from specjax.engine.scheduler.waiting import WaitingQueue
from specjax.engine.scheduler.windows import WindowPool
from specjax.layers.cache import CacheConfig
from specjax.rounding import cdiv


class Scheduler:
    """Admits in the order of its `WaitingQueue`. When pages run out, the last in that order is preempted.

    The device runs steps in order, so a page or slot may be handed on while a step that uses it is in flight.
    """

    def __init__(self, pool: CacheConfig, rank: int, prefix_caching: bool, chunk: int, turn_margin: int = 0) -> None:
        self.pool = pool
        self.rank = rank
        self.waiting = WaitingQueue()
        self.running: dict[Request, Sequence] = {}  # oldest first
        self.free_pages = list(reversed(range(pool.pages)))
        self.cache = PrefixCache(pool.page_size)
        self.turn_ends = TurnEnds(self.cache, turn_margin)
        self.windows = WindowPool(pool)
        self.preemptions = 0
        self._prefix_caching = prefix_caching
        self._chunk = chunk
        self._free_slots = list(reversed(range(pool.slots)))
        self._blocked: Request | None = None  # not worth trying again until a sequence leaves or has its first output

    def is_running(self, seq: Sequence) -> bool:
        return self.running.get(seq.request) is seq

    def num_cached_tokens(self, request: Request) -> int:
        """How many of the request's tokens would not need prefill here."""
        matched = self.cache.match(request.prompt, request.max_cached_tokens, request.params.cache_scope)
        hit = self._usable(matched)
        end = self.cache.match_unfinished(hit, request.prompt, request.max_cached_tokens, request.params.cache_scope)
        return len(hit) * self.pool.page_size + (len(end.tokens) if end else 0)

    def add(self, request: Request) -> None:
        self.waiting.add(request)

    def remove(self, request: Request) -> None:
        if request in self.running:
            self._release(self.running.pop(request))
            self.waiting.stop(request)
        elif request in self.waiting:
            self.waiting.remove(request)
        self._blocked = None

    def evict(self, most: int) -> None:
        """Frees cached pages that no request is using."""
        self.free_pages += [self.cache.evict() for _ in range(min(most, len(self.cache.idle)))]

    def flush(self) -> None:
        """Empties the prefix cache. Requests that run keep their pages, but nobody will find those."""
        self.evict(self.pool.pages)
        for seq in self.running.values():
            self.cache.forget(seq.cached_pages)
            seq.may_be_cached = False

    def admit(self, worth_waiting: int) -> list[Sequence]:
        """Starts whoever fits. A request waits for one that is about to cache that many more of its tokens."""
        admitted = []
        passed_over = []
        while self.waiting:
            request = self.waiting.first()
            if request.awaits_grammar:  # it was preempted, and may have a run to come
                self.waiting.remove(request)
                passed_over.append(request)
                continue
            if request is self._blocked:
                break
            seq = self._try_to_start(request, worth_waiting)
            if seq is None:
                self._blocked = request
                break
            self.waiting.start(request)
            self.running[request] = seq
            admitted.append(seq)
        for request in reversed(passed_over):
            self.waiting.put_back(request)
        return [seq for seq in admitted if self.is_running(seq)]

    def prefilling(self) -> list[Sequence]:
        return [seq for seq in self.running.values() if not seq.is_prefilled]

    def next_tiles(self, tile_size: int, max_tokens: int, max_tiles: int, scoring: bool) -> list[Tile]:
        """Takes as many unread tokens as both limits allow."""
        tiles: list[Tile] = []
        tokens_left = max_tokens
        for seq in self.prefilling():
            if seq.needs_prompt_logprobs and not scoring:
                break
            if seq.pause_at == seq.num_computed_tokens:
                self._end_pause(seq)
            end = seq.num_computed_tokens + seq.num_unread_tokens
            room = min(tokens_left, (max_tiles - len(tiles)) * tile_size)
            if seq.window and room and self.is_running(seq):
                self.windows.slide(seq.window, seq.num_computed_tokens)
                self._grow_window(seq, cdiv(min(seq.num_computed_tokens + room, end), self.pool.page_size))
            while self.is_running(seq) and not seq.is_prefilled and tokens_left and len(tiles) < max_tiles:
                start = seq.num_computed_tokens
                stop = min(start + min(tile_size, tokens_left), seq.pause_at or end)
                seq.num_computed_tokens = stop
                seq.is_prefilled = stop == end
                tiles.append(Tile(seq, start, tokens=seq.tokens[start:stop], final=seq.is_prefilled))
                tokens_left -= stop - start
                if stop == seq.pause_at:
                    break
        # A more urgent sequence may have taken the pages of one before it.
        return [tile for tile in tiles if self.is_running(tile.seq)]

    def decodable(self) -> list[Sequence]:
        """Those that are prefilled, wait for no grammar, and that the steps in flight are not about to finish."""
        return [
            seq
            for request, seq in self.running.items()
            if seq.is_prefilled and not request.awaits_grammar and request.length + seq.steps_in_flight < request.limit
        ]

    def reserve(self, sequences: list[Sequence], run: int) -> list[Sequence]:
        """Gives these sequences pages for a further run of tokens. Returns those that were not preempted for it."""
        for seq in sequences:
            if seq.window:
                self.windows.slide(seq.window, seq.request.length - 1)
        for seq in sequences:
            own_run = len(seq.predicted_tokens) + 1 if seq.predicted_tokens else run
            num_pages = self._pages_for(seq.request, seq.max_tokens_in_flight + own_run)
            if num_pages > len(seq.pages):
                self._grow(seq, num_pages)
            if seq.window and num_pages > len(seq.window.pages):
                self._grow_window(seq, num_pages)
        return [seq for seq in sequences if self.is_running(seq)]

    def preempt(self, request: Request | None = None) -> None:
        """Sends a request, by default the last in order, back to the queue, ahead of its equals, to be recomputed."""
        request = request or self.waiting.last_of(self.running)
        self.remove(request)
        self.waiting.put_back(request)
        self.preemptions += 1

    def publish(self, seq: Sequence) -> None:
        """Once a run has come back sound, caches the pages that it filled. Steps in flight write only later ones."""
        if not seq.has_output:
            seq.has_output = True
            self._blocked = None
        if not self._prefix_caching or not seq.may_be_cached:
            return
        page_size = self.pool.page_size
        scope = seq.request.params.cache_scope
        full_pages = (seq.request.length - 1) // page_size  # the newest token has no K/V yet
        for index in range(len(seq.cached_pages), full_pages):
            tokens = seq.request.span(index * page_size, (index + 1) * page_size)
            cached = self.cache.extend(seq.cached_pages, tokens, page=seq.pages[index], scope=scope)
            if cached.page != seq.pages[index]:  # another request was first with these tokens
                self.free_pages.append(seq.pages[index])
                seq.pages[index] = cached.page
                seq.num_described_pages = min(seq.num_described_pages, index)
            if seq.window:
                cached.window = self.windows.newer(cached.window, seq.window.pages[index])
        self.turn_ends.publish(seq, scope)

    def _end_pause(self, seq: Sequence) -> None:
        seq.pause_at = None
        if self._num_available_pages:
            self.turn_ends.copy_at_pause(seq, *self._allocate(1))

    def _try_to_start(self, request: Request, worth_waiting: int) -> Sequence | None:
        giving_way = None if self._free_slots else self.waiting.giving_way_to(request, self.running)
        if not self._free_slots and not giving_way:
            return None
        page_size = self.pool.page_size
        tokens = request.prompt + request.output
        scope = request.params.cache_scope
        matched = self.cache.match(tokens, request.max_cached_tokens, scope)
        hit = self._usable(matched)
        num_new_pages = self._pages_for(request, 1) - len(hit)
        if not self._fits(hit, num_new_pages):
            return None
        longer_hit = (len(hit) + cdiv(worth_waiting, page_size)) * page_size
        if longer_hit <= request.max_cached_tokens and self._is_about_to_be_cached(tokens[:longer_hit], scope):
            return None

        if giving_way:
            self.preempt(giving_way)
            return self._try_to_start(request, worth_waiting)  # as the cache has changed
        self.cache.hold(hit)
        turn_end = self.cache.match_unfinished(hit, tokens, request.max_cached_tokens, scope)
        if turn_end:  # it may be evicted for this very request, but is copied before anything is written to it
            self.cache.idle.move_to_end(turn_end)
        seq = Sequence(
            request=request,
            slot=self._free_slots.pop(),
            rank=self.rank,
            tokens=tokens,
            num_computed_tokens=len(hit) * page_size,
            pages=[cached.page for cached in hit] + self._allocate(num_new_pages),
            cached_pages=hit,
            needs_prompt_logprobs=request.first_unscored is not None,
        )
        self.turn_ends.resume(seq, turn_end)
        if self.pool.window_pages:
            forks = (len(matched), len(request.prompt) // page_size)
            seq.window = self.windows.open([cached.window for cached in hit], forks)
            self.windows.grow(seq.window, min(len(seq.pages), max(len(hit), self.windows.reach) + 1))
        return seq

    def _fits(self, hit: list[CachedPage], num_new_pages: int) -> bool:
        # A spare page for each request that may need one keeps a newcomer from being preempted at once.
        spare = len([seq for seq in self.running.values() if len(seq.pages) * self.pool.page_size < seq.request.limit])
        idle_in_hit = len([cached for cached in hit if not cached.users])
        if num_new_pages + idle_in_hit + spare > self._num_available_pages:
            return False
        if not self.pool.window_pages:
            return True
        in_window = hit[max(len(hit) - self.windows.reach, 0) :]
        new_in_window = min(num_new_pages, self.pool.window_span(self._chunk) - len(in_window))
        idle_in_window = len([cached for cached in in_window if not cached.window.users])
        return new_in_window + idle_in_window + spare <= self.windows.available

    def _is_about_to_be_cached(self, prefix: list[int], scope: Hashable) -> bool:
        if not self._prefix_caching:
            return False
        return any(
            not seq.has_output and request.params.cache_scope == scope and seq.tokens[: len(prefix)] == prefix
            for request, seq in self.running.items()
        )

    def _release(self, seq: Sequence) -> None:
        num_cached = len(seq.cached_pages)
        self.cache.release(seq.cached_pages)
        self.free_pages += seq.pages[num_cached:]
        self._free_slots.append(seq.slot)
        if seq.window:
            self.windows.slide(seq.window, num_cached * self.pool.page_size)
            self.windows.close(seq.window, num_cached)

    @property
    def _num_available_pages(self) -> int:
        return len(self.free_pages) + len(self.cache.idle)

    def _allocate(self, count: int) -> list[int]:
        self.evict(count - len(self.free_pages))
        return [self.free_pages.pop() for _ in range(count)]

    def _usable(self, matched: list[CachedPage]) -> list[CachedPage]:
        """The longest start of a match after which the sliding layers still have their window."""
        if not self.pool.window_pages:
            return matched
        return matched[: self.windows.usable([cached.window for cached in matched])]

    def _grow(self, seq: Sequence, num_pages: int) -> None:
        """Extends a sequence to so many pages, unless it is preempted for that."""
        missing = num_pages - len(seq.pages)
        while self.is_running(seq) and missing > self._num_available_pages:
            self.preempt()
        if self.is_running(seq):
            seq.pages += self._allocate(missing)

    def _grow_window(self, seq: Sequence, num_pages: int) -> None:
        """`_grow`, for the sliding layers."""
        assert seq.window
        while self.is_running(seq) and num_pages - len(seq.window.pages) > self.windows.available:
            self.preempt()
        if self.is_running(seq):
            self.windows.grow(seq.window, num_pages)

    def _pages_for(self, request: Request, more_tokens: int) -> int:
        # Verify writes only accepted tokens, so a tree needs no room beyond the request's own limit.
        return cdiv(min(request.length + more_tokens, request.limit), self.pool.page_size)

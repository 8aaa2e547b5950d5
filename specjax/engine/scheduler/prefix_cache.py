"""Finds pages again by their tokens. A page number covers the target's state and the drafter's."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from specjax.engine.scheduler.windows import WindowPage

# The page before, or for a first page the request's `cache_scope`, and then this page's tokens.
_Key = tuple[Hashable, tuple[int, ...]]


@dataclass(eq=False, repr=False)
class CachedPage:
    key: _Key
    page: int
    users: int = 0
    window: WindowPage = field(default_factory=WindowPage)  # of sliding layers, which may be given up sooner

    @property
    def tokens(self) -> tuple[int, ...]:
        return self.key[1]


class PrefixCache:
    """A user holds a whole prefix from the first page on, so a page is never evicted before those that follow it."""

    def __init__(self, page_size: int) -> None:
        self.page_size = page_size
        self.idle: OrderedDict[CachedPage, None] = OrderedDict()  # those with no user, next to be evicted first
        self._by_key: dict[_Key, CachedPage] = {}
        self._unfinished: dict[Hashable, list[CachedPage]] = {}  # by the first part of their keys

    def match(self, tokens: Sequence[int], max_tokens: int, scope: Hashable) -> list[CachedPage]:
        """The longest cached prefix within the first `max_tokens` tokens."""
        prefix: list[CachedPage] = []
        for end in range(self.page_size, max_tokens + 1, self.page_size):
            cached = self._by_key.get(_key(prefix, tokens[end - self.page_size : end], scope))
            if cached is None:
                break
            prefix.append(cached)
        return prefix

    def match_unfinished(
        self, prefix: list[CachedPage], tokens: Sequence[int], max_tokens: int, scope: Hashable
    ) -> CachedPage | None:
        """The longest unfinished page with which the first `max_tokens` tokens go on after their cached prefix."""
        start = len(prefix) * self.page_size
        before, rest = _key(prefix, tokens[start : min(start + self.page_size, max_tokens)], scope)

        def begins_the_rest(cached: CachedPage) -> bool:
            size = len(cached.tokens)  # its last token rules out most at once
            return size <= len(rest) and cached.tokens[-1] == rest[size - 1] and cached.tokens == rest[:size]

        found = filter(begins_the_rest, self._unfinished.get(before, ()))
        return max(found, key=lambda cached: len(cached.tokens), default=None)

    def set_aside(self, page: int) -> CachedPage:
        """An idle page that nobody finds before it has a `name`."""
        cached = CachedPage((None, ()), page)
        self.idle[cached] = None
        return cached

    def name(self, cached: CachedPage, prefix: list[CachedPage], tokens: Sequence[int], scope: Hashable) -> None:
        """Makes a page that was set aside an unfinished one, unless it is gone. If there is one such, it goes next."""
        if cached not in self.idle:
            return
        cached.key = _key(prefix, tokens, scope)
        first = self._by_key.setdefault(cached.key, cached)
        self.idle.move_to_end(first)
        if first is cached:
            self._unfinished.setdefault(cached.key[0], []).append(cached)
        else:
            self.idle.move_to_end(cached, last=False)

    def hold(self, prefix: Sequence[CachedPage]) -> None:
        for cached in prefix:
            cached.users += 1
            self.idle.pop(cached, None)

    def release(self, prefix: Sequence[CachedPage]) -> None:
        for cached in reversed(prefix):
            cached.users -= 1
            if not cached.users:
                self.idle[cached] = None

    def extend(self, prefix: list[CachedPage], tokens: Sequence[int], *, page: int, scope: Hashable) -> CachedPage:
        """Adds a page to a held prefix, and returns it. It is another page, if its tokens were cached already."""
        key = _key(prefix, tokens, scope)
        cached = self._by_key.setdefault(key, CachedPage(key, page))
        prefix.append(cached)
        self.hold([cached])
        return cached

    def evict(self) -> int:
        """Gives up the page that has been idle longest."""
        cached, _ = self.idle.popitem(last=False)
        self.forget([cached])
        return cached.page

    def forget(self, prefix: Sequence[CachedPage]) -> None:
        """Lets nobody find these pages, or those after them, again."""
        for cached in prefix:
            if self._by_key.get(cached.key) is not cached:
                continue
            del self._by_key[cached.key]
            before, tokens = cached.key
            if len(tokens) < self.page_size:
                self._unfinished[before].remove(cached)
                if not self._unfinished[before]:
                    del self._unfinished[before]


def _key(prefix: list[CachedPage], tokens: Sequence[int], scope: Hashable) -> _Key:
    before = prefix[-1] if prefix else scope
    return before, tuple(tokens)

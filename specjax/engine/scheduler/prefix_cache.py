"""Finds full pages again by their tokens. A page number covers the target's state and the drafter's."""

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


class PrefixCache:
    """A user holds a whole prefix from the first page on, so a page is never evicted before those that follow it."""

    def __init__(self, page_size: int) -> None:
        self.page_size = page_size
        self.idle: OrderedDict[CachedPage, None] = OrderedDict()  # those with no user, next to be evicted first
        self._by_key: dict[_Key, CachedPage] = {}

    def match(self, tokens: Sequence[int], max_tokens: int, scope: Hashable) -> list[CachedPage]:
        """The longest cached prefix within the first `max_tokens` tokens."""
        prefix: list[CachedPage] = []
        for end in range(self.page_size, max_tokens + 1, self.page_size):
            cached = self._by_key.get(_key(prefix, tokens[end - self.page_size : end], scope))
            if cached is None:
                break
            prefix.append(cached)
        return prefix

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
            if self._by_key.get(cached.key) is cached:
                del self._by_key[cached.key]


def _key(prefix: list[CachedPage], tokens: Sequence[int], scope: Hashable) -> _Key:
    before = prefix[-1] if prefix else scope
    return before, tuple(tokens)

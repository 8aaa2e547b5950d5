"""Keeps a recurrent model's state where turns end, as its pages are too long to read again.

A page holds the state after its newest token alone. So an unfinished page serves only a request that begins with all
of its tokens, and that request goes on in a copy. Two such pages are kept: the one in which a reply ended, and a copy
from shortly before the prompt's end, for chat templates that spell a reply anew once it is history.
"""

from collections.abc import Hashable
from typing import NamedTuple

from specjax.engine.runner.transfers import DEVICE_STOPS
from specjax.engine.scheduler.prefix_cache import CachedPage, PrefixCache
from specjax.engine.scheduler.sequence import Sequence


class PageCopy(NamedTuple):
    source: int
    destination: int


class TurnEnds:
    """One rank's. Its pages are idle entries of the prefix cache, and are evicted as the others are."""

    def __init__(self, cache: PrefixCache, margin: int) -> None:
        """Prefill pauses `margin` tokens before a prompt's end. With none, nothing is kept."""
        self.copies: list[PageCopy] = []  # to be made in this order, before the next step
        self._cache = cache
        self._margin = margin

    def resume(self, seq: Sequence, end: CachedPage | None) -> None:
        """Starts a new sequence from a turn's end that follows its cached pages, and settles where it pauses."""
        if end is not None:
            self.copies.append(PageCopy(end.page, seq.pages[len(seq.cached_pages)]))
            seq.num_computed_tokens += len(end.tokens)
        pause = len(seq.request.prompt) - self._margin
        if self._margin and min(pause % self._cache.page_size, pause - seq.num_computed_tokens) > self._margin:
            seq.pause_at = pause

    def copy_at_pause(self, seq: Sequence, page: int) -> None:
        """Once the step that reads up to the pause has been launched. Nobody finds the copy before `publish`."""
        self.copies.append(PageCopy(seq.pages[seq.num_computed_tokens // self._cache.page_size], page))
        seq.prompt_end = self._cache.set_aside(page)

    def publish(self, seq: Sequence, scope: Hashable) -> None:
        """Once a run has come back sound, and the sequence's full pages are cached."""
        request = seq.request
        if seq.prompt_end:
            self._name(seq.prompt_end, seq, len(request.prompt) - self._margin, scope)
            seq.prompt_end = None
        length = request.length - 1  # the newest token has not been read
        if self._margin and length % self._cache.page_size >= 2 * self._margin and _has_stopped_on_the_device(seq):
            self._name(self._cache.set_aside(seq.pages.pop(len(seq.cached_pages))), seq, length, scope)

    def _name(self, end: CachedPage, seq: Sequence, length: int, scope: Hashable) -> None:
        whole_pages, rest = divmod(length, self._cache.page_size)
        self._cache.name(end, seq.cached_pages[:whole_pages], seq.request.span(length - rest, length), scope)


def _has_stopped_on_the_device(seq: Sequence) -> bool:
    """After a stop that only the host sees, such as a string, the state has run on past the reply."""
    request = seq.request
    if not request.finish_reason or not request.output:
        return False
    return request.length >= request.limit or request.output[-1] in list(request.stop_ids)[:DEVICE_STOPS]

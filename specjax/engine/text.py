"""Turns tokens into text one at a time, so that no output depends on how they were grouped into runs."""

from collections.abc import Callable, Sequence

_BROKEN = "\ufffd"  # what the bytes of an unfinished character decode to
_LONG = 32  # tokens without text, past which decoding them all again for each new one would add up


class TextStream:
    """Decodes, finds stop strings, and releases only text that can no longer change or turn out to be a stop."""

    def __init__(
        self, decode: Callable[[list[int]], str], prompt: Sequence[int], stops: Sequence[str], keep_stop: bool
    ) -> None:
        self._decode, self._stops, self._keep_stop = decode, stops, keep_stop
        # A token's text depends on the one before it (a leading space, half a character), so it is decoded at
        # the end of a window. `_context` tokens and `_taken` characters of the window are already accounted for.
        tails = (list(prompt[-size:]) for size in range(4, 8))
        self._window = next((tail for tail in tails if not decode(tail).startswith(_BROKEN)), [])
        self._context, self._taken = len(self._window), len(decode(self._window).rstrip(_BROKEN))
        self._pending = ""  # decoded, but not released
        self._excused = 0  # no stop may end within this many of its characters

    def push(self, token: int, may_stop: bool = True) -> str | None:
        """Adds a token. Returns the stop string that it completes, if any; the text then ends there."""
        if len(self._window) < _LONG or self._decode([token, token]):  # a skipped token has no text, even repeated
            self._window.append(token)
        text = self._decode(self._window)
        whole = text.rstrip(_BROKEN)
        self._pending += whole[self._taken :]
        if len(whole) > self._taken:
            self._taken = len(whole)
            if whole == text and (recent := self._decode(self._window[self._context :])):
                self._window = self._window[self._context :]
                self._context, self._taken = len(self._window), len(recent)
        elif len(text) - len(whole) > _LONG and not (tail := self._decode(self._window[-4:])).strip(_BROKEN):
            self._pending += text[self._taken : len(text) - len(tail)]  # bytes so far back will make no character
            self._window, self._context, self._taken = self._window[-4:], 0, 0

        if not may_stop:
            self._excused = len(self._pending)
        starts = ((self._pending.find(stop, max(self._excused - len(stop) + 1, 0)), stop) for stop in self._stops)
        if not (found := [(start, len(stop), stop) for start, stop in starts if start >= 0]):
            return None
        start, length, stop = min(found)
        self._pending, self._window = self._pending[: start + length * self._keep_stop], []
        return stop

    def release(self, final: bool) -> str:
        """The text that is new since the last call. With `final`, all of it."""
        text, end = self._pending, len(self._pending)
        if final:
            text += self._decode(self._window)[self._taken :]
            end, self._window = len(text), []
        elif self._stops:
            first = max(end - max(map(len, self._stops)) + 1, 0)
            end = next((i for i in range(first, end) if any(s.startswith(text[i:]) for s in self._stops)), end)
        self._pending, self._excused = text[end:], max(self._excused - end, 0)
        return text[:end]

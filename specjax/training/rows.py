"""Packs conversations into rows of one length, and picks the anchors: the roots that drafts start from."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

_OPEN_ROWS = 256  # the latest rows, in which a conversation looks for room


class Conversation(NamedTuple):
    tokens: Int[np.ndarray, "T"]  # the prompt, and then the answer
    prompt_length: int
    mask: Bool[np.ndarray, "T"] | None = None  # the answers' tokens, if other turns lie between them

    @property
    def is_answered(self) -> bool:
        return len(self.tokens) > self.prompt_length

    @property
    def in_answer(self) -> Bool[np.ndarray, "T"]:
        return np.arange(len(self.tokens)) >= self.prompt_length if self.mask is None else self.mask

    @property
    def following(self) -> Int[np.ndarray, "T"]:
        """For a token of an answer, how many more that answer has; else 0."""
        places = np.arange(len(self.tokens))
        outside = np.where(self.in_answer, len(places), places)
        next_outside = np.minimum.accumulate(outside[::-1])[::-1]
        return np.maximum(next_outside - places - 1, 0)

    def cut_to(self, length: int) -> "Conversation":
        return Conversation(self.tokens[:length], self.prompt_length, None if self.mask is None else self.mask[:length])


class Rows(NamedTuple):
    """Integers [B, T]: NumPy's on the host, and JAX's inside a program."""

    tokens: Any
    positions: Any  # in the token's own conversation; 0 for padding
    following: Any  # for a token of an answer, how many come after it; else 0


class Packed:
    """Rows of whole conversations. Each batch depends on the seed and its step alone, so a run resumes exactly."""

    def __init__(self, conversations: Sequence[Conversation], length: int, seed: int = 0):
        self.length = length
        self.seed = seed
        self.rows: list[list[Conversation]] = []
        room: list[int] = []
        for conversation in conversations:
            size = len(conversation.tokens)
            if not conversation.following.any():  # prefill gives the first token, so nothing is left to draft
                continue
            open_rows = range(len(room))[-_OPEN_ROWS:]
            row = next((i for i in open_rows if room[i] >= size), None)
            if row is None:
                row = len(room)
                self.rows.append([])
                room.append(length)
            self.rows[row].append(conversation)
            room[row] -= size
        self._order = functools.lru_cache(2)(self._shuffle)  # a batch may span two epochs

    def _shuffle(self, epoch: int) -> Int[np.ndarray, "rows"]:
        return np.random.default_rng([self.seed, 0, epoch]).permutation(len(self))

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: Sequence[int]) -> Rows:
        """The rows at these indices. An index past the last row gives a row of padding."""
        tokens, positions, following = np.zeros((3, len(indices), self.length), np.int32)
        for row, index in enumerate(indices):
            if index >= len(self):
                continue
            start = 0
            for conversation in self.rows[index]:
                end = start + len(conversation.tokens)
                tokens[row, start:end] = conversation.tokens
                positions[row, start:end] = np.arange(end - start)
                following[row, start:end] = conversation.following
                start = end
        return Rows(tokens=tokens, positions=positions, following=following)

    def batch(self, step: int, size: int, anchors: int) -> tuple[Rows, Int[np.ndarray, "B A"]]:
        """A step's rows, and distinct anchors in each. A row with too few fills up with ones that nothing follows."""
        visits = (divmod(visit, len(self)) for visit in range(step * size, (step + 1) * size))
        rows = self.take([self._order(epoch)[i] for epoch, i in visits])
        noise = np.random.default_rng([self.seed, 1, step]).random((size, self.length))
        order = np.where(rows.following > 0, noise, noise + 1)  # tokens that nothing follows sort last
        return rows, np.argsort(order, 1)[:, :anchors].astype(np.int32)

"""Gathers the target's final hidden states for a reply, in SGLang's layout."""

from array import array
from typing import Any

import numpy as np
from jaxtyping import Float

KEY = "hidden_states"


class HiddenStates:
    """The list has an entry for each output token: the state that it was drawn from, or for the first all the prompt's.

    With `only_last`, the reply has just the state that its last token was drawn from.
    """

    def __init__(self, *, prompt_length: int, width: int, only_last: bool) -> None:
        self.values_per_token = 0 if only_last else width
        self._only_last = only_last
        self._from_prefill = 0 if only_last else prompt_length - 1  # the first round reads the prompt's last token
        self._rows: list[array] = []  # that have not gone out
        self._count = 0  # of all rows so far
        self._has_begun = False

    @property
    def first_unscored(self) -> int | None:
        """The first position of the prompt that prefill has still to give."""
        return self._count if self._count < self._from_prefill else None

    def add_prompt(self, start: int, states: Float[np.ndarray, "tokens hidden"]) -> None:
        """Takes what is needed of the states at consecutive positions from `start`."""
        if self.first_unscored is not None:
            self.add_output(states[self._count - start : self._from_prefill - start])

    def add_output(self, states: Float[np.ndarray, "tokens hidden"]) -> None:
        self._rows += [array("f", row.tobytes()) for row in states]
        self._count += len(states)
        if self._only_last:
            del self._rows[:-1]

    def take(self, *, packed: bool, final: bool) -> dict[str, Any]:
        """What is new. Packed rows are arrays, at 4 bytes a value in place of 32."""
        if self._only_last:
            return {KEY: self._rows[-1].tolist()} if final and self._rows else {}
        if self._count <= self._from_prefill:
            return {KEY: []}
        rows: list[Any] = self._rows if packed else [row.tolist() for row in self._rows]
        self._rows = []
        if not self._has_begun:
            self._has_begun = True
            rows = [rows[: self._from_prefill + 1], *rows[self._from_prefill + 1 :]]
        return {KEY: rows}

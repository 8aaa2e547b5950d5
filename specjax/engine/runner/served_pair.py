"""The weights as `Engine.pair` shows them."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import jax

from specjax.errors import EngineError
from specjax.step.state import Pair

UNCHANGEABLE = "an engine takes new weights only through update_weights: change a copy, and pass that"


class ServedPair:
    """The programs get the arrays that the pair had when the engine last took it, so a change must not pass unseen."""

    def __init__(self, pair: Pair, *, shared: bool) -> None:
        self.pair = pair
        self.shared = shared  # whether the user can reach any of it. Until then, requests are spared the check.
        self._lock = threading.Lock()
        self._taken: tuple[list[Any], object] | None = jax.tree.flatten(pair)  # None while the engine changes it

    def check_unchanged(self) -> None:
        if not self.shared:
            return
        with self._lock:
            if self._taken is None:
                return
            leaves, structure = jax.tree.flatten(self.pair)
            earlier, earlier_structure = self._taken
            if earlier_structure != structure or any(a is not b for a, b in zip(leaves, earlier, strict=True)):
                raise EngineError(f"engine.pair has been changed, but {UNCHANGEABLE}")

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """Lets go of the arrays for the block, after which it takes the pair as it then is."""
        with self._lock:
            self._taken = None
        yield
        with self._lock:
            self._taken = jax.tree.flatten(self.pair)

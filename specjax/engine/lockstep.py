"""Keeps the hosts of one mesh in step."""

from collections.abc import Iterator, Sequence

import numpy as np


class Link:
    def send(self, order: int | str, arrays: Sequence[np.ndarray]) -> None:
        raise NotImplementedError

    def receive(self) -> Iterator[tuple[int | str, list[np.ndarray]]]:
        raise NotImplementedError

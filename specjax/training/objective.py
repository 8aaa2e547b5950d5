"""What the trainer needs of a drafter. It asks nothing else, so it trains the package's and a user's alike."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Array, Float, Int

from specjax.drafters.head import Head
from specjax.models.decoder import Decoder
from specjax.training.features import Features
from specjax.training.rows import Rows

Params = dict[str, Array]


class Frozen(NamedTuple):
    """The arrays of a run that do not train."""

    target: Decoder
    tensors: Params  # the drafter's
    teacher: Head  # the target's head, for the draft's vocabulary
    draft_ids: Int[Array, "V"] | None = None  # each target id's place in that vocabulary, or -1


class Model(NamedTuple):
    params: Params  # float32, under the names that an export gives them
    frozen: Frozen


class Batch(NamedTuple):
    """The rows that run at once."""

    rows: Rows
    features: Features
    anchors: Int[Array, "R A"]


class Guesses(NamedTuple):
    drafts: Int[Array, "R A S"]  # greedy, and those of serving up to the first wrong one
    odds: Float[Array, "R A S"] | None = None  # the confidence head's logits


class Objective(Protocol):
    """It holds no array and is hashable, so runs of an equal one share their compiled programs."""

    @property
    def method(self) -> str: ...

    @property
    def taps(self) -> tuple[int, ...]: ...

    @property
    def drafts(self) -> int: ...

    @property
    def position_decay(self) -> float: ...

    def trains(self, name: str) -> bool: ...

    def freeze(self, target: Decoder, tensors: Mapping[str, Any]) -> Frozen: ...

    def differentiate(self, model: Model, batch: Batch, weights: Float[Array, "R A S"]) -> tuple[Array, Params]:
        """The weighted sum of the drafts' losses, and its gradient."""

    def guess(self, model: Model, batch: Batch) -> Guesses:
        """With the weights as an export rounds them."""

    def export(self, folder: Path, tensors: Mapping[str, np.ndarray], temperatures: list[float] | None = None) -> None:
        """Writes a drafter that serves. `temperatures` calibrate its confidence head."""

"""Replays greedy serving on held-out answers: tokens a pass, and the calibration of the confidence head."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from specjax.training.objective import Params
from specjax.training.rows import Packed, Rows
from specjax.training.step import Trainer

_BINS = 10
_TEMPERATURES = 2 ** np.array(sorted(np.arange(-24, 25) / 8, key=abs))  # a tie goes to the one nearest 1


class Rounds(NamedTuple):
    """The verify passes that a chain of all the drafts would take."""

    accepted: Int[np.ndarray, "R"]
    following: Int[np.ndarray, "R"]  # tokens left in the answer after the root
    odds: Float[np.ndarray, "R S"] | None  # the confidence head's logits

    @property
    def tokens_a_pass(self) -> float:
        return float(np.minimum(self.accepted + 1, self.following).mean())


def replay(trainer: Trainer, params: Params, held_out: Packed) -> Rounds:
    """Drafts from every answer position at once, and then walks each answer as the rounds would."""
    size = trainer.settings.rows_at_once
    steps = trainer.spec.drafts
    accepted_by_round = []
    following_by_round = []
    odds_by_round = []
    for first in range(0, len(held_out), size):
        rows = held_out.take(range(first, first + size))
        drafts, odds = _draft_everywhere(trainer, params, rows)
        for row, (tokens, following) in enumerate(zip(rows.tokens, rows.following, strict=True)):
            root = 0
            while root < len(tokens):
                truth = tokens[root + 1 :][: min(following[root], steps)]
                agrees = drafts[row, root, : len(truth)] == truth
                accepted = int(np.logical_and.accumulate(agrees).sum())
                if len(truth):
                    accepted_by_round.append(accepted)
                    following_by_round.append(following[root])
                    if odds is not None:
                        odds_by_round.append(odds[row, root])
                root += accepted + 1
    return Rounds(
        accepted=np.array(accepted_by_round),
        following=np.array(following_by_round),
        odds=np.array(odds_by_round) if odds_by_round else None,
    )


def _draft_everywhere(
    trainer: Trainer, params: Params, rows: Rows
) -> tuple[Int[np.ndarray, "B T S"], Float[np.ndarray, "B T S"] | None]:
    """The greedy drafts from each token of an answer, and the confidence head's logits for them."""
    size, length = rows.tokens.shape
    width = trainer.settings.anchors
    features = trainer.features(rows)
    drafts = np.zeros((size, length, trainer.spec.drafts), int)
    odds = None
    each_row = np.arange(size)[:, None]
    answers_first = np.argsort(rows.following == 0, 1, kind="stable").astype(np.int32)
    most_anchors = (rows.following > 0).sum(1).max()
    for start in range(0, most_anchors, width):
        anchors = answers_first[:, min(start, length - width) :][:, :width]
        guessed, confidence = trainer.guess(params, rows, features, anchors)
        drafts[each_row, anchors] = guessed
        if confidence is not None:
            odds = np.zeros(drafts.shape) if odds is None else odds
            odds[each_row, anchors] = confidence
    return drafts, odds


def calibrate(rounds: Rounds) -> tuple[list[float], float, float]:
    """A temperature for each draft, and the mean calibration error without and with them.

    The temperatures are fitted in order. Each is the one that brings the predicted chance that all drafts up to its
    own are accepted closest to how often they are.
    """
    assert rounds.odds is not None
    temperatures = []
    errors_before = []
    errors_after = []
    raw = np.ones(len(rounds.accepted))
    fitted = np.ones(len(rounds.accepted))
    for step, odds in enumerate(rounds.odds.T):
        known = rounds.following > step  # nothing is known past an answer's end
        outcomes = rounds.accepted > step
        options = fitted * _sigmoid(odds / _TEMPERATURES[:, None])
        errors = [_calibration_error(option[known], outcomes[known]) for option in options]
        best = int(np.argmin(errors))
        raw = raw * _sigmoid(odds)
        fitted = options[best]
        temperatures.append(round(float(_TEMPERATURES[best]), 4))
        errors_before.append(_calibration_error(raw[known], outcomes[known]))
        errors_after.append(errors[best])
    return temperatures, float(np.mean(errors_before)), float(np.mean(errors_after))


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2  # which cannot overflow


def _calibration_error(chances: np.ndarray, outcomes: np.ndarray) -> float:
    """The expected calibration error: the mean gap between predicted chances and outcomes, bin by bin."""
    bins = np.minimum(chances * _BINS, _BINS - 1).astype(int)
    gaps = np.bincount(bins, weights=chances - outcomes)
    return float(np.abs(gaps).sum() / max(len(chances), 1))

"""Shifts a decision until each outcome is equally common in every group of a hidden attribute.

Only a difference that the data shows is corrected. To correct one that chance made would create,
on new photos, the very leak that is to be removed.
"""

from collections.abc import Mapping

import numpy as np
from scipy import special, stats

from specpriv_jax.data.records import Label
from specpriv_jax.errors import SpecprivError

_STEPS, _SOFTNESS = 600, 0.02
_FALSE_ALARMS = 0.005  # the chance of finding a difference where there is none
_LARGE_GAP = 0.1  # between two groups' shares of one outcome


def require_enough(
    key: str, hidden: Mapping[str, Label], rows: np.ndarray, fewest: int, remedy: str
) -> None:
    """Refuses an attribute that has a class with fewer than `fewest` of the `rows`."""
    for name, (values, classes) in hidden.items():
        counts = np.bincount(values[rows][values[rows] >= 0], minlength=len(classes))
        if counts.min() < fewest:
            raise SpecprivError(
                f"{key}.hide has too few photos to tell what gives {name} away: it would learn "
                f"from {counts.min()} of class '{classes[counts.argmin()]}', and needs {fewest}. "
                f"{remedy}"
            )


def uneven(outcomes: np.ndarray, truth: np.ndarray, count: int) -> np.ndarray:
    """(hidden columns, count): whether an outcome's share surely differs between a column's two
    groups, by Fisher's exact test. `truth` holds the 0/1 columns, negative if unknown."""
    inside, outside = _tallies(outcomes, truth, count)
    positives = inside.sum(1, keepdims=True)
    by_chance = (positives + outside.sum(1, keepdims=True), positives, inside + outside)
    tails = np.minimum(
        stats.hypergeom.cdf(inside, *by_chance), stats.hypergeom.sf(inside - 1, *by_chance)
    )
    tests = len(inside) * (count if count > 2 else 1)
    return 2 * tails * tests < _FALSE_ALARMS


def far_apart(outcomes: np.ndarray, truth: np.ndarray, count: int) -> np.ndarray:
    """(hidden columns,): whether some outcome is `uneven`, and by enough to matter."""
    inside, outside = (
        x / x.sum(1, keepdims=True).clip(1) for x in _tallies(outcomes, truth, count)
    )
    return (uneven(outcomes, truth, count) & (np.abs(inside - outside) > _LARGE_GAP)).any(1)


def equalise(scores: np.ndarray, beliefs: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Finds `shift` such that no outcome of argmax(scores - beliefs @ shift) is `uneven`.

    `scores` is (examples, outcomes), and `beliefs` holds the client's centred estimates of the
    `truth`. Evening out one outcome can unsettle another, which is then taken in too.
    """
    shift = np.zeros((truth.shape[1], scores.shape[1]), np.float32)
    corrected = np.zeros(shift.shape, bool)
    while True:
        found = uneven((scores - beliefs @ shift).argmax(1), truth, scores.shape[1])
        if not (found & ~corrected).any():
            return shift
        corrected |= found
        shift = _multipliers(scores, beliefs, truth, corrected)


def _multipliers(
    scores: np.ndarray, beliefs: np.ndarray, truth: np.ndarray, corrected: np.ndarray
) -> np.ndarray:
    """The Lagrange multipliers of the `corrected` constraints, by dual ascent. Where scores and
    beliefs are the true expectations, they give up the least score (Menon and Williamson 2018)."""
    known = truth >= 0
    rate = (truth == 1).sum(0) / np.maximum(known.sum(0), 1)
    centred = np.where(known, truth - rate, 0)
    variance = (centred**2).mean(0)[:, None] + 1e-6
    shift = np.zeros(corrected.shape)
    for step in range(_STEPS):
        chosen = special.softmax((scores - beliefs @ shift) / _SOFTNESS, axis=1)
        gap = centred.T @ chosen / len(scores) / variance
        shift += 0.5 * (1 - step / _STEPS) ** 2 * gap * corrected
    return shift.astype(np.float32)


def _tallies(outcomes: np.ndarray, truth: np.ndarray, count: int) -> list[np.ndarray]:
    """How often each outcome occurs where each column is 1, and where it is 0."""
    return [
        np.array([np.bincount(outcomes[column == value], minlength=count) for column in truth.T])
        for value in (1, 0)
    ]

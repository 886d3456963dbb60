"""Shifts a decision until each outcome is equally common in every group of a hidden attribute."""

import numpy as np
from scipy import special

_STEPS, _SOFTNESS = 600, 0.02


def equalise(scores: np.ndarray, beliefs: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Finds `shift` such that argmax(scores - beliefs @ shift) is uncorrelated with `truth`.

    `scores` is (examples, outcomes). `truth` holds the hidden 0/1 columns, negative if unknown,
    and `beliefs` the client's centred estimates of them. The shift is the Lagrange multiplier of
    the constraint, found by dual ascent; where scores and beliefs are the true expectations, this
    rule gives up the least score (Menon and Williamson 2018).
    """
    known = truth >= 0
    rate = (truth == 1).sum(0) / np.maximum(known.sum(0), 1)
    centred = np.where(known, truth - rate, 0)
    variance = (centred**2).mean(0)[:, None] + 1e-6
    shift = np.zeros((truth.shape[1], scores.shape[1]))
    for step in range(_STEPS):
        chosen = special.softmax((scores - beliefs @ shift) / _SOFTNESS, axis=1)
        gap = centred.T @ chosen / len(scores) / variance
        shift += 0.5 * (1 - step / _STEPS) ** 2 * gap
    return shift.astype(np.float32)

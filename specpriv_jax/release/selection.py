"""Chooses latent dimensions from the Indicator's parameters."""

from collections.abc import Callable

import numpy as np

COLLAPSED_KL = 0.01


def by_psi(beta: np.ndarray, psi: float) -> list[int]:
    """Algorithm 1's rule, |beta| < psi, with the most needed dimension first."""
    return [int(d) for d in np.argsort(np.abs(beta), kind="stable") if abs(beta[d]) < psi]


def ranking(beta: np.ndarray, kl: np.ndarray, weights: np.ndarray | None = None) -> list[int]:
    """The dimensions by need, less the collapsed ones.

    The decoder ignores those, yet their tiny means can still give the image away. The task
    model's response to a dimension goes as 1 / |beta|; `weights` multiply that.
    """
    beta = beta if weights is None else beta / (weights + 1e-9)
    return [d for d in by_psi(beta, np.inf) if kl[d] >= COLLAPSED_KL]


def separation(means: np.ndarray, answers: np.ndarray) -> np.ndarray:
    """How far apart each dimension puts the classes: the spread of their mean codes.

    A task model responds to much that does not differ between classes, such as contrast.
    """
    return np.std([means[answers == answer].mean(0) for answer in np.unique(answers)], axis=0)


def fewest(score: Callable[[int], float], most: int, target: float) -> int:
    """Bisects for the smallest count whose score reaches `target`; `most` if none does."""
    low, high = min(1, most), most
    if score(most) < target:
        return most
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if score(middle) >= target else (middle + 1, high)
    return high

"""Chooses latent dimensions from the Indicator's parameters."""

from collections.abc import Callable

import numpy as np

COLLAPSED_KL = 0.01


def by_psi(beta: np.ndarray, psi: float) -> list[int]:
    """Algorithm 1's rule, |beta| < psi, with the most needed dimension first."""
    return [int(d) for d in np.argsort(np.abs(beta), kind="stable") if abs(beta[d]) < psi]


def ranking(beta: np.ndarray, kl: np.ndarray) -> list[int]:
    """The dimensions by need, less the collapsed ones.

    The decoder ignores those, yet their tiny means can still give the image away.
    """
    return [d for d in by_psi(beta, np.inf) if kl[d] >= COLLAPSED_KL]


def fewest(score: Callable[[int], float], most: int, target: float) -> int:
    """Bisects for the smallest count whose score reaches `target`; `most` if none does."""
    low, high = min(1, most), most
    if score(most) < target:
        return most
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if score(middle) >= target else (middle + 1, high)
    return high

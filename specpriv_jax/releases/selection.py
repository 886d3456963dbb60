"""Chooses latent dimensions from the Indicator's parameters."""

from collections.abc import Callable, Sequence

import numpy as np

from specpriv_jax.errors import SpecprivError
from specpriv_jax.paper import keep

COLLAPSED_KL = 0.01


def by_psi(beta: np.ndarray, psi: float) -> list[int]:
    """Algorithm 1's rule, |beta| < psi, with the most needed dimension first."""
    order = np.argsort(np.abs(beta), kind="stable")
    return order[np.asarray(keep(beta, psi))[order]].tolist()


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


def active(kl: np.ndarray) -> int:
    """How many dimensions have not collapsed."""
    return int((kl >= COLLAPSED_KL).sum())


def checked(chosen: Sequence[int], latent: int) -> list[int]:
    """What a user's `selection` function gave, provided that it names dimensions."""
    values = np.asarray(chosen)
    dimensions = values.tolist() if values.ndim == 1 and values.dtype != bool else [-1]
    if len(set(dimensions)) < len(dimensions) or not set(dimensions) <= set(range(latent)):
        raise SpecprivError(
            f"selection must give distinct dimensions below {latent}, not {chosen}."
        )
    return [int(dimension) for dimension in dimensions]


def remarks(kept: Sequence[int], ranked: Sequence[int], latent: int) -> list[str]:
    """Warnings about a selection that is empty, keeps everything, or keeps collapsed dimensions."""
    found = []
    if not kept:
        found.append("It keeps no dimension, so the upload says nothing about the task.")
    if len(kept) == latent:
        found.append("It keeps every dimension, so the selection hides nothing.")
    if collapsed := sorted(set(kept) - set(ranked)):
        found.append(f"It keeps collapsed dimensions {collapsed}, which leak and do not help.")
    return found

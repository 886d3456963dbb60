"""How sure a figure is. A *series* is its value on the test images, then on each resample."""

import warnings

import numpy as np
from scipy import stats

FALSE_ALARMS = 0.025  # half of 5%, since the bounds are only approximate for small classes


def bootstrap_weights(people: np.ndarray, resamples: int, seed: int = 0) -> np.ndarray:
    """Each image's weight (1 + resamples, images) in resamples of people. Row 0 is all ones."""
    distinct, person = np.unique(people, return_inverse=True)
    chances = np.full(len(distinct), 1 / len(distinct))
    counts = np.random.default_rng(seed).multinomial(len(distinct), chances, resamples)
    return np.vstack([np.ones(len(people), np.float32), counts.astype(np.float32)[:, person]])


def mean_series(each: list[np.ndarray]) -> np.ndarray:
    """The mean of several series. A resample that lacks a class leaves that class out."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return np.nanmean(np.array(each, np.float64), axis=0)


def interval(series: np.ndarray) -> list[float]:
    """The 95% percentile interval."""
    defined = series[1:][~np.isnan(series[1:])]
    return np.percentile(defined, (2.5, 97.5)).tolist() if len(defined) else [-1.0, 1.0]


def lower_bound(series: np.ndarray, tries: int, least_spread: float = 0.0) -> float:
    """A bound that holds for all of `tries` such figures at once (Bonferroni)."""
    defined = series[1:][~np.isnan(series[1:])]
    if len(defined) < 2:
        return -1.0
    spread = max(defined.std(ddof=1), least_spread)
    return float(series[0] - stats.t.isf(FALSE_ALARMS / tries, len(defined) - 1) * spread)


def chance_variance(inside: np.ndarray, outside: np.ndarray) -> np.ndarray:
    """The variance of a guesser's AUC, with so many people in a class and outside it."""
    return (1 / inside + 1 / outside) / 12


def cautious_auc(auc: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """The AUC less one standard error (Wilson's bound), given its `chance_variance`."""
    share = 4 * variance
    margin = np.sqrt(share * auc * (1 - auc) + share**2 / 4)
    return (auc + share / 2 - margin) / (1 + share)

"""Splits a data set so that no image and no person is in two parts."""

import numpy as np

from specpriv_jax.console import say
from specpriv_jax.data.records import Dataset, Splits
from specpriv_jax.errors import SpecprivError
from specpriv_jax.settings.data import DataConfig


def split(dataset: Dataset, config: DataConfig) -> Splits:
    """Uses the official test set where there is one, and carves the rest from training."""
    groups = dataset.groups
    rank = np.random.default_rng(config.split_seed).permutation(len(groups))[groups]
    rest = np.argsort(rank, kind="stable")  # shuffled, with each group's rows adjacent
    official = dataset.annotations.official_test if config.split == "auto" else None
    if official is None:
        test, rest = _take(rest, groups, config.test_fraction * len(groups))
        pool = len(groups)
    else:
        test = np.flatnonzero(official)
        rest = rest[~np.isin(groups[rest], groups[test])]  # also drops copies of test images
        pool = len(rest)
    marked = None if official is None else dataset.annotations.official_validation
    if marked is None:
        validation, rest = _take(rest, groups, config.validation_fraction * pool)
    else:
        validation = rest[marked[rest]]
        rest = rest[~np.isin(groups[rest], groups[validation])]
    if dropped := len(groups) - len(test) - len(validation) - len(rest):
        say(f"Leaving out {dropped:,} images that repeat a held-out image or person.")
    holdout, train = _take(rest, groups, config.holdout_fraction * pool)
    if min(len(train), len(validation), len(test)) < 2:
        raise SpecprivError(
            f"{len(groups)} images of {len(np.unique(groups))} distinct people or pictures are "
            "too few to split into training, validation and test data."
        )
    return Splits(*map(np.sort, (train, validation, holdout, test)))


def subsample(rows: np.ndarray, limit: int, seed: int = 0) -> np.ndarray:
    """At most `limit` of the rows, drawn at random and sorted."""
    return np.sort(np.random.default_rng(seed).permutation(rows)[:limit])


def _take(rows: np.ndarray, groups: np.ndarray, count: float) -> tuple[np.ndarray, np.ndarray]:
    """Cuts after `count` rows, or after the group that this would cut through."""
    cut = round(count)
    while 0 < cut < len(rows) and groups[rows[cut]] == groups[rows[cut - 1]]:
        cut += 1
    return rows[:cut], rows[cut:]

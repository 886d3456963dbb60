"""A run's data, as the stages of training and the audit get it."""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np

from specpriv_jax.data.records import Dataset, Splits, Transform


@dataclasses.dataclass(frozen=True)
class Corpus:
    """A data set with its splits, and a way back to the photos that it was decoded from.

    Attributes:
      key: A hash of the data and the splits.
      originals: `originals(transform, rows)` streams `transform(photo)` from the source, for
        ascending rows of the data set.
    """

    dataset: Dataset
    splits: Splits
    key: str
    originals: Callable[[Transform, np.ndarray], Iterator[np.ndarray]]

"""Many labels as one matrix of one-against-the-rest columns, for networks with many heads."""

import itertools
from collections.abc import Mapping

import numpy as np

from specpriv_jax.data.records import UNKNOWN, Label


def columns_of(label: Label) -> np.ndarray:
    """int8, with UNKNOWN kept. Two classes need only the second's column."""
    count = len(label.classes)
    classes = np.array([1]) if count == 2 else np.arange(count)
    values = label.values[:, None]
    return np.where(values == UNKNOWN, UNKNOWN, values == classes[None]).astype(np.int8)


def stack(labels: Mapping[str, Label]) -> tuple[np.ndarray, dict[str, slice]]:
    """The matrix, and the columns that each label occupies."""
    blocks = [columns_of(label) for label in labels.values()]
    ends = itertools.accumulate(block.shape[1] for block in blocks)
    spans = itertools.starmap(slice, itertools.pairwise([0, *ends]))
    return np.hstack(blocks), dict(zip(labels, spans, strict=True))


def prior_logits(targets: np.ndarray) -> np.ndarray:
    """Each column's smoothed log odds."""
    positives, negatives = (targets == 1).sum(0), (targets == 0).sum(0)
    return np.log((positives + 0.5) / (negatives + 0.5)).astype(np.float32)

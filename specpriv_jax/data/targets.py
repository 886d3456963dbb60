"""Many labels as one matrix of one-against-the-rest columns, for networks with many heads."""

import itertools
from collections.abc import Mapping

import numpy as np

from specpriv_jax.data.records import UNKNOWN, Label


def columns_of(label: Label) -> np.ndarray:
    """int8, with UNKNOWN kept. Two classes need only the second's column."""
    classes = np.arange(len(label.classes))[1 if len(label.classes) == 2 else 0 :]
    values = label.values[:, None]
    return np.where(values == UNKNOWN, UNKNOWN, values == classes[None]).astype(np.int8)


def stack(labels: Mapping[str, Label]) -> tuple[np.ndarray, dict[str, slice]]:
    """The matrix, and the columns that each label occupies."""
    blocks = [columns_of(label) for label in labels.values()]
    bounds = itertools.pairwise(np.cumsum([0, *(block.shape[1] for block in blocks)]).tolist())
    return np.hstack(blocks), {name: slice(*at) for name, at in zip(labels, bounds, strict=True)}


def prior_logits(targets: np.ndarray) -> np.ndarray:
    """Each column's smoothed log odds."""
    return np.log(((targets == 1).sum(0) + 0.5) / ((targets == 0).sum(0) + 0.5)).astype(np.float32)

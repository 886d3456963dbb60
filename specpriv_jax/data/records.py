"""The records that every source is read into."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

UNKNOWN = -1
MAX_CLASSES = 1024


class Label(NamedTuple):
    values: np.ndarray  # an index into `classes` for each image, or UNKNOWN
    classes: tuple[str, ...]


@dataclass(frozen=True)
class Annotations:
    """What is known about each image besides its pixels."""

    labels: Mapping[str, Label]
    identities: np.ndarray | None = None
    factors: np.ndarray | None = None  # generative factors, one column each, as class indices
    official_test: np.ndarray | None = None  # a mask, where the data set is whole and has one
    official_validation: np.ndarray | None = None


@dataclass(frozen=True)
class Source:
    """A data set before decoding. `images` yields `count` images, or their files, in order."""

    count: int
    images: Callable[[], Iterable[Image.Image | np.ndarray | Path]]
    annotations: Annotations


@dataclass(frozen=True)
class Dataset:
    images: np.ndarray  # uint8, (count, size, size, channels), memory-mapped
    annotations: Annotations
    groups: np.ndarray  # equal for images of one person and for identical images
    fingerprint: str

    @property
    def labels(self) -> Mapping[str, Label]:
        return self.annotations.labels


class Splits(NamedTuple):
    """Sorted row numbers. No training phase reads `holdout`: it is for the audit's attackers."""

    train: np.ndarray
    validation: np.ndarray
    holdout: np.ndarray
    test: np.ndarray


def numbered(values: np.ndarray, count: int) -> Label:
    return Label(values.astype(np.int32), tuple(str(index) for index in range(count)))

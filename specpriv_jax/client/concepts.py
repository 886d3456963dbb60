"""A policy of concepts. It is data, so a provider chooses among concepts and defines none."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class SentConcept(NamedTuple):
    """One value of an upload: how many of these `levels` the photo reaches. 0 is "absent"."""

    id: int
    levels: tuple[int, ...]


def values_of(concepts: Sequence[SentConcept], reached: np.ndarray) -> np.ndarray:
    """The values to upload, from the level that a photo `reached` of each concept there is."""
    return np.array([np.sum(reached[x.id] >= np.array(x.levels)) for x in concepts], np.int32)

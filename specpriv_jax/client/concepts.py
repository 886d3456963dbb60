"""A policy of concepts. It is data, so a provider chooses among concepts and defines none."""

import numbers
import reprlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from specpriv_jax.errors import SpecprivError

Ids = Iterable[int] | int | str | None  # text lists them with commas


class SentConcept(NamedTuple):
    """One value of an upload: how many of these `levels` the photo reaches. 0 is "absent"."""

    id: int
    levels: tuple[int, ...]


def values_of(concepts: Sequence[SentConcept], reached: np.ndarray) -> np.ndarray:
    """The values to upload, from the level that a photo `reached` of each concept there is."""
    return np.array([np.sum(reached[x.id] >= np.array(x.levels)) for x in concepts], np.int32)


def withheld_places(ids: Ids, concepts: Sequence[SentConcept] | None, dictionary: int) -> list[int]:
    """Where those of the `dictionary`'s concepts lie among the values of an upload."""
    named = ids.replace(",", " ").split() if isinstance(ids, str) else ids
    if named is None:
        return []
    wanted = list(named) if isinstance(named, Iterable) else [named]
    if wanted and concepts is None:
        raise SpecprivError(
            "This release is not made of concepts, so none can be withheld. Nothing was sent."
        )
    for concept in wanted:
        is_whole = isinstance(concept, numbers.Integral | str) and str(concept).isdecimal()
        if not is_whole or float(str(concept)) >= dictionary:
            raise SpecprivError(
                f"Cannot withhold {reprlib.repr(concept)}, an unknown concept. This client's "
                f"dictionary has the concepts 0 to {dictionary - 1}. Nothing was sent."
            )
    chosen = {float(str(concept)) for concept in wanted}
    return [at for at, x in enumerate(concepts or ()) if x.id in chosen]

"""The ways in which attackers look at an upload."""

from typing import NamedTuple

import numpy as np

from specpriv_jax.auditing.attacks import pixels, search
from specpriv_jax.auditing.attacks.base import FEW_VALUES, WIDE, Form, Standardiser, count_distinct
from specpriv_jax.auditing.sample import Sample


class View(NamedTuple):
    """Numbers (places, width) that follow from the uploads. The first view's `name` is empty."""

    name: str
    numbers: np.ndarray
    form: Form = "values"


def of_values(sample: Sample, values: np.ndarray) -> list[View]:
    """The values (places, width) as they are, and their principal components if they are wide."""
    if values.shape[1] <= WIDE:
        return [View("", values)]
    standardise = Standardiser(values[sample.parts.train])
    components = pixels.fit(sample, lambda places: standardise(values[places])).scores
    return [View("", values), View("components", components)]


def searched(
    values: np.ndarray, payload: np.ndarray, labels: np.ndarray, part: slice
) -> list[View]:
    """What a search of the rows `part` finds in the values and in their uint8 payload."""
    in_values, in_bytes = count_distinct(values[part]), count_distinct(payload[part])
    if max(in_values, in_bytes) <= FEW_VALUES:
        return [View("bytes", payload, "searched")] if in_bytes > in_values else []
    found = search.search(values[part], payload[part], labels[part])
    seen = [View("searched", found.take(values, payload, part), "searched")]
    if values.shape[1] > WIDE or len(found.bytes):  # the non-linear attackers have not seen these
        seen.append(View("picked", np.hstack([values[:, found.values], payload[:, found.bytes]])))
    return [view for view in seen if view.numbers.shape[1]]


def as_payload(values: np.ndarray) -> np.ndarray:
    """The bytes (places, count) that values (places, width) take in memory."""
    return np.ascontiguousarray(values).view(np.uint8)

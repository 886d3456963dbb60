"""Tells a column of measurements, such as ages, from a column of numbered classes."""

from collections.abc import Iterable

import numpy as np

from specpriv_jax.data.cells import heading_key, words_of
from specpriv_jax.data.records import MAX_CLASSES
from specpriv_jax.errors import unknown
from specpriv_jax.settings.data import DataConfig

FEW = 20  # a column with no more distinct values is a label
TAGS = "list of tags"
_CLASS_WORDS = {"category", "class", "code", "id", "idx", "index", "label", "labels", "unnamed"}
_MEASUREMENT_WORDS = {
    "age",
    "count",
    "days",
    "height",
    "months",
    "score",
    "weight",
    "year",
    "years",
}


def declared_kinds(headings: Iterable[str], config: DataConfig) -> dict[str, str]:
    """`label`, `number` or `list of tags`, for each heading that the settings name."""
    headings = list(headings)
    kinds = {
        find_heading(name, headings, "label_columns"): "label" for name in config.label_columns
    }
    for name in config.number_columns:
        kinds[find_heading(name, headings, "number_columns")] = "number"
    for name in config.tag_columns:
        kinds[find_heading(name, headings, "tag_columns")] = TAGS
    return kinds


def find_heading(name: str, headings: Iterable[str], setting: str) -> str:
    """The heading that `name`, which comes from `data.<setting>`, stands for."""
    by_key = {heading_key(heading): heading for heading in headings}
    if heading_key(name) not in by_key:
        raise unknown(f"column in data.{setting}", name, by_key.values())
    return by_key[heading_key(name)]


def is_measurement(heading: str, values: np.ndarray) -> bool:
    """Whether a numeric column, with NaN for unknown, holds quantities.

    Many whole numbers are classes if the heading says so, or if they count up from 0 or 1.
    """
    known = values[~np.isnan(values)]
    distinct = np.unique(known)
    if len(distinct) <= FEW:
        return False
    words = set(words_of(heading))
    if words & _MEASUREMENT_WORDS or (distinct % 1).any():
        return True
    if words & _CLASS_WORDS:
        return len(known) > len(distinct) > MAX_CLASSES
    counts_up = distinct[0] in (0, 1) and len(distinct) >= 0.9 * distinct[-1]
    return not counts_up or len(distinct) > MAX_CLASSES

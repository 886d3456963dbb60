"""A researcher's own arrays as a source."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from specpriv_jax.data.records import MAX_CLASSES, UNKNOWN, Annotations, Label, Source
from specpriv_jax.errors import SpecprivError, unknown


def read(data: Mapping[str, Any]) -> Source:
    """Takes {"images": array, "labels": {name: column}} and optionally "identities"."""
    for key in data:
        if key not in ("images", "labels", "identities"):
            raise unknown("key of data", key, ("images", "labels", "identities"))
    if "images" not in data or not isinstance(data.get("labels"), Mapping):
        raise SpecprivError("data needs 'images', and 'labels' as a mapping of name to column.")
    images = _as_bytes(np.asarray(data["images"]))
    labels = {
        str(name): _label(_column(values, len(images), f"Label '{name}'"), name)
        for name, values in data["labels"].items()
    }
    identities = data.get("identities")
    if identities is not None:
        people = _column(identities, len(images), "identities")
        identities = np.unique(people.astype(str), return_inverse=True)[1]
    return Source(len(images), lambda: images, Annotations(labels, identities))


def _as_bytes(images: np.ndarray) -> np.ndarray:
    if not images.size or not (images.ndim == 3 or images.shape[3:] in ((1,), (3,))):
        raise SpecprivError(
            f"images must have shape (count, height, width[, 1 or 3]), not {images.shape}."
        )
    if images.dtype == np.uint8:
        return images
    if not (images.min() >= 0 and images.max() <= 1):  # also catches NaN
        raise SpecprivError(
            f"images must be uint8, or lie in [0, 1]; these span {images.min()} to {images.max()}."
        )
    return (images * 255.0).round().astype(np.uint8)


def _column(values: Any, count: int, name: str) -> np.ndarray:
    column = np.asarray(values)
    if column.shape != (count,):
        raise SpecprivError(f"{name} has shape {column.shape}, but there are {count} images.")
    return column


def _label(column: np.ndarray, name: str) -> Label:
    """Each distinct value is a class. None and NaN mean unknown."""
    if column.dtype == bool:
        return Label(column.astype(np.int32), ("no", "yes"))
    known = np.array([value is not None and value == value for value in column.tolist()])
    classes, indices = np.unique(np.array(column[known].tolist()), return_inverse=True)
    if len(classes) > MAX_CLASSES:
        raise SpecprivError(
            f"Label '{name}' has {len(classes)} distinct values; the limit is {MAX_CLASSES}."
        )
    values = np.full(len(column), UNKNOWN, np.int32)
    values[known] = indices
    return Label(values, tuple(f"{c:g}" if isinstance(c, float) else str(c) for c in classes))

"""The images and labels that an audit works on, and what one method makes of them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from specpriv_jax.data import targets
from specpriv_jax.data.records import UNKNOWN, Dataset, Label, Splits
from specpriv_jax.data.splits import subsample
from specpriv_jax.settings.audit import AuditConfig

MAX_TEST = 50_000


class Parts(NamedTuple):
    """Where each split lies among the subject's rows."""

    train: slice
    validation: slice
    holdout: slice
    test: slice


@dataclasses.dataclass(frozen=True)
class Subject:
    """A sample of each split, end to end. Every array of an audit follows `rows`."""

    dataset: Dataset
    splits: Splits
    config: AuditConfig

    @functools.cached_property
    def _samples(self) -> list[np.ndarray]:
        most = self.config.max_examples
        limits = (most, max(most // 4, 100), most, MAX_TEST)
        return [subsample(rows, limit) for rows, limit in zip(self.splits, limits, strict=True)]

    @functools.cached_property
    def rows(self) -> np.ndarray:
        return np.concatenate(self._samples)

    @functools.cached_property
    def parts(self) -> Parts:
        ends = np.cumsum([0, *map(len, self._samples)]).tolist()
        return Parts(*map(slice, ends[:-1], ends[1:]))

    def places(self, part: slice) -> np.ndarray:
        return np.arange(part.start, part.stop)

    @functools.cached_property
    def labels(self) -> dict[str, Label]:
        return {k: Label(v.values[self.rows], v.classes) for k, v in self.dataset.labels.items()}

    @functools.cached_property
    def _stacked(self) -> tuple[np.ndarray, dict[str, slice]]:
        return targets.stack(self.labels) if self.labels else (np.zeros((len(self.rows), 0)), {})

    @property
    def targets(self) -> np.ndarray:
        return self._stacked[0]

    @property
    def columns(self) -> dict[str, slice]:
        return self._stacked[1]

    @functools.cached_property
    def usable(self) -> np.ndarray:
        """The columns with enough of both values to train, choose and measure an attacker."""
        least = self.config.min_positives
        needs = ((self.parts.train, least), (self.parts.validation, 1), (self.parts.test, least))
        enough = [(self.targets[part] == v).sum(0) >= need for part, need in needs for v in (0, 1)]
        return np.all(enough, axis=0)

    def usable_columns(self, name: str) -> np.ndarray:
        columns = np.arange(self.targets.shape[1])[self.columns[name]]
        return columns[self.usable[columns]]

    def measurable(self) -> list[str]:
        return [name for name in self.labels if len(self.usable_columns(name))]

    def known(self, name: str, part: slice) -> np.ndarray:
        return self.labels[name].values[part] != UNKNOWN

    @property
    def people(self) -> np.ndarray | None:
        identities = self.dataset.annotations.identities
        return None if identities is None else identities[self.rows]

    def images(self, places: Any) -> np.ndarray:
        return np.asarray(self.dataset.images[self.rows[places]])


@dataclasses.dataclass(frozen=True)
class Method:
    """One way to upload. Its functions are lazy, since a cached result needs none of them."""

    name: str
    key: Any  # equal keys mean equal uploads
    params: dict[str, Any]
    upload_bytes: int | None
    uploads: Callable[[], np.ndarray]  # features for every row of the subject
    answers: Callable[[], np.ndarray] | None = None  # the server's class on test rows
    pictures: Callable[[np.ndarray], np.ndarray] | None = None  # uint8, for the given places
    carrier: Callable[[], np.ndarray] | None = None  # the picture of the carrier alone
    kept_dims: list[int] | None = None
    hide: tuple[str, ...] = ()
    kind: str = "reference"  # or release, or baseline
    from_pixels: bool = False  # `uploads` are a picture's principal components
    shared: bool = False  # the uploads are the same for every task of the run


def as_bytes(images: np.ndarray) -> np.ndarray:
    return (np.clip(images, 0, 1) * 255).round().astype(np.uint8)

"""What the stages of training share."""

import dataclasses
import functools
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from scipy import special

from specpriv_jax import metrics
from specpriv_jax.data import cache, sources
from specpriv_jax.data.records import UNKNOWN, Dataset, Label, Splits
from specpriv_jax.data.splits import subsample
from specpriv_jax.engine.inference import map_rows
from specpriv_jax.nets.stack import Stack
from specpriv_jax.settings.schema import Config
from specpriv_jax.store import data as run_data
from specpriv_jax.store.models import Models

_FITTING_EXAMPLES = 8192


@dataclasses.dataclass(frozen=True)
class Sample:
    """Images as the frozen networks see them."""

    rows: np.ndarray
    mean: np.ndarray
    log_variance: np.ndarray
    teacher: np.ndarray  # the task model's probabilities on the raw image


@dataclasses.dataclass(frozen=True)
class Context:
    models: Models
    source: Dataset
    splits: Splits

    @classmethod
    def open(cls, models: Models, moved_to: str | Path | None = None) -> "Context":
        """With the data that the run was trained on, which may have moved."""
        config = models.config.data
        if moved_to is not None:
            config = dataclasses.replace(config, source=sources.named_by_user(moved_to))
        dataset = cache.read(run_data.locate(models.run, config))
        run_data.require_same(models.run, dataset, config.source)
        return cls(models, dataset, models.run.splits())

    @functools.cached_property
    def dataset(self) -> Dataset:
        """`source`, with an imported model's classes, and its answers if the task has no label."""
        models, logits = self.models, self.models.raw_logits
        if logits is None:
            return self.source
        values = logits.argmax(1)
        if label := self.source.labels.get(models.task):
            places = np.array(models.folder.task_model.results["label_classes"])
            values = np.where(label.values == UNKNOWN, UNKNOWN, places[label.values])
        labels = {**self.source.labels, models.task: Label(values.astype(np.int32), models.classes)}
        annotations = dataclasses.replace(self.source.annotations, labels=labels)
        return dataclasses.replace(self.source, annotations=annotations)

    @property
    def config(self) -> Config:
        return self.models.config

    @property
    def stack(self) -> Stack:
        return self.models.stack

    @property
    def truth(self) -> np.ndarray:
        return self.dataset.labels[self.models.task].values

    def labelled(self, rows: np.ndarray) -> np.ndarray:
        return rows[self.truth[rows] != UNKNOWN]

    def seed(self, purpose: str) -> int:
        """A stream of its own for each use of the run's seed."""
        return zlib.crc32(f"{self.config.seed}:{purpose}".encode()) >> 1

    def observe(self, rows: np.ndarray) -> Sample:
        teacher = special.softmax(self.raw_logits(rows), axis=1)
        return Sample(rows, *posterior(self.stack, self.dataset.images, rows), teacher)

    def raw_logits(self, rows: np.ndarray) -> np.ndarray:
        if (stored := self.models.raw_logits) is not None:
            return stored[rows]
        return map_rows(Stack.classify, self.stack, self.dataset.images, rows)

    @functools.cached_property
    def train(self) -> Sample:
        """Enough training images to fit carriers, codebooks and quantisers."""
        return self.observe(subsample(self.splits.train, _FITTING_EXAMPLES))

    @functools.cached_property
    def validation(self) -> Sample:
        return self.observe(subsample(self.labelled(self.splits.validation), _FITTING_EXAMPLES))

    def answers(self, z: Any) -> np.ndarray:
        """The server's class for each code."""
        return map_rows(Stack.serve, self.stack, np.asarray(z)).argmax(1)

    def score(self, answers: np.ndarray) -> float:
        """The balanced accuracy of answers for the validation sample."""
        return metrics.balanced_accuracy(self.truth[self.validation.rows], answers)


def posterior(stack: Stack, images: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return map_rows(Stack.encode, stack.replace(classifier_params=None), images, rows)

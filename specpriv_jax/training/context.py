"""What the stages of training share."""

import dataclasses
import functools
import zlib
from typing import Any

import jax
import numpy as np

from specpriv_jax import metrics
from specpriv_jax.data.records import UNKNOWN, Dataset, Splits
from specpriv_jax.data.splits import subsample
from specpriv_jax.engine.inference import map_rows
from specpriv_jax.nets.stack import Stack
from specpriv_jax.settings.schema import Config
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
    dataset: Dataset
    splits: Splits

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
        return Sample(rows, *map_rows(_observe, self.stack, self.dataset.images, rows))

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


def _observe(stack: Stack, images: jax.Array) -> tuple[jax.Array, ...]:
    return *stack.encode(images), jax.nn.softmax(stack.classify(images))

"""The one record of a task: its settings, data, encoder, task model and releases."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import special

from specpriv_jax.common import metrics
from specpriv_jax.data import targets
from specpriv_jax.data.corpus import Corpus
from specpriv_jax.data.records import UNKNOWN, Dataset
from specpriv_jax.data.splits import subsample
from specpriv_jax.engine.inference import map_rows
from specpriv_jax.engine.stage import StageFolder
from specpriv_jax.errors import SpecprivError, unknown
from specpriv_jax.models.encoders.base import Encoder
from specpriv_jax.models.providers.base import Brief, Given, Provider
from specpriv_jax.nets.lookup import Lookup
from specpriv_jax.nets.pure import Module
from specpriv_jax.nets.stack import Stack
from specpriv_jax.pipeline import data as run_data
from specpriv_jax.pipeline.layout import RunFolder, TaskFolder
from specpriv_jax.pipeline.rows import RowCache
from specpriv_jax.releases import imitation
from specpriv_jax.releases.fitted import Release
from specpriv_jax.settings.checks import encoder_kind, provider_kind
from specpriv_jax.settings.parse import parse
from specpriv_jax.settings.schema import Config

_SAMPLE_ROWS, _PROBES = 8192, 16


@dataclasses.dataclass(frozen=True)
class Supplied:
    """What a run does not store, and its user passes: code, arrays, or where the data is now."""

    encoder: Module | None = None
    decoder: Module | None = None
    task_model: Given | None = None
    loss: Callable[..., Any] | None = None
    selection: Callable[[np.ndarray], Sequence[int]] | None = None
    data: str | Path | Mapping[str, Any] | None = None


class Task:
    """One task of a run, or several that share an upload.

    Each part is read when it is first used, and refused if it is stale. What concerns one task
    model (`classes`, `provider`, `stack`, `truth` and so on) is on each of `members`.
    """

    def __init__(
        self,
        run: RunFolder,
        name: str,
        supplied: Supplied | None = None,
        config: Config | None = None,
        whole: "Task | None" = None,
    ) -> None:
        """`config` stands in for the stored settings. A member shares the data of its `whole`."""
        self.run, self.name, self.supplied = run, name, supplied or Supplied()
        self.folder: TaskFolder = run.task(name)
        self.config = config or self._stored_config()
        self._whole = whole

    @functools.cached_property
    def members(self) -> tuple["Task", ...]:
        """The single tasks that its uploads serve: itself, or several."""
        names = self.folder.record.get("members", [])
        return tuple(Task(self.run, name, self.supplied, whole=self) for name in names) or (self,)

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of the task model's classes."""
        return tuple(self.folder.record["classes"])

    def seed(self, purpose: str) -> int:
        """A stream of its own for each use of the run's seed."""
        return zlib.crc32(f"{self.config.seed}:{purpose}".encode()) >> 1

    # The models

    @functools.cached_property
    def encoder(self) -> Encoder:
        """The run's encoder."""
        return self._whole.encoder if self._whole else encoder_kind(self.config)(self)

    @functools.cached_property
    def provider(self) -> Provider:
        """The task model."""
        config, given = self.config, self.supplied.task_model
        brief = Brief(config.task_model, config.data, self.folder.task_model, given)
        return provider_kind(config)(brief)

    @property
    def provider_stage(self) -> StageFolder:
        """The task model's finished stage."""
        return self.current(self.folder.task_model)

    @property
    def lookup_stage(self) -> StageFolder | None:
        """Where its `Lookup` is stored; None if gradients reach the code through pictures."""
        _ = self.provider_stage
        if self.encoder.decodes and self.provider.has_gradients:
            return None
        return self.folder.stage("lookup")

    @functools.cached_property
    def stack(self) -> Stack:
        """The frozen networks, as pure functions take them."""
        network, params = self.encoder.network()
        stage = self.lookup_stage
        lookup = None if stage is None else Lookup(**self.current(stage).params())
        classifier, weights = self.provider.network(framed=lookup is not None)
        return Stack(network, classifier, params, weights, lookup)

    @functools.cached_property
    def imitation(self) -> imitation.Head:
        """A linear imitation of the task model on codes."""
        if self.lookup_stage and self.lookup_stage.hash and (lookup := self.stack.lookup):
            return imitation.Head(np.asarray(lookup.kernel), np.asarray(lookup.bias))
        return imitation.of_task(self)

    def release(self, name: str | None = None) -> Release:
        """A fitted release; by default the run's own choice."""
        name = self.config.default_release if name is None else name
        if name not in self.config.releases:
            raise unknown("release", name, self.config.releases)
        return Release.load(self, name)

    def current(self, stage: StageFolder) -> StageFolder:
        """The stage, provided that it is finished and built on what the run holds now."""
        again = f"Run `specpriv train` on {self.run.path} again"
        if not stage.hash:
            raise SpecprivError(f"{stage.folder} is not finished. {again} to finish it.")
        of_tasks = [other for member in self.members for other in member.folder.stages()]
        present = {other.hash for other in (*self.run.stages(), *of_tasks)}
        for name, value in stage.record["built_on"].items():
            if value not in present and value != self.run.record["data"]["hash"]:
                raise SpecprivError(f"{stage.folder} is stale: its {name} has changed. {again}.")
        return stage

    # The data. `rows` are row numbers of the whole data set.

    @functools.cached_property
    def corpus(self) -> Corpus:
        """The data that the run was trained on, and its splits."""
        if self._whole:
            return self._whole.corpus
        return run_data.open_corpus(self.run, self.config.data, self.supplied.data)

    @functools.cached_property
    def dataset(self) -> Dataset:
        """The corpus's data, with each task's label in its task model's classes."""
        source = self.corpus.dataset
        truths = {task.name: task.provider.truth(task.name, self.corpus) for task in self.members}
        annotations = dataclasses.replace(source.annotations, labels={**source.labels, **truths})
        return dataclasses.replace(source, annotations=annotations)

    @property
    def truth(self) -> np.ndarray:
        """Each row's true class, or UNKNOWN."""
        return self.dataset.labels[self.name].values

    @property
    def model_labelled(self) -> bool:
        """Whether a task model's answers stand in for a label that the data lacks."""
        return any(task.name not in self.corpus.dataset.labels for task in self.members)

    def columns(self, labels: Sequence[str]) -> np.ndarray:
        """Those labels as int8 columns of 0, 1 and UNKNOWN, (all rows, columns)."""
        return targets.stack({name: self.dataset.labels[name] for name in sorted(set(labels))})[0]

    @functools.cached_property
    def train_rows(self) -> np.ndarray:
        """Enough training rows to fit carriers, codebooks and quantisers."""
        return subsample(self.corpus.splits.train, _SAMPLE_ROWS)

    @functools.cached_property
    def validation_rows(self) -> np.ndarray:
        """The validation rows whose true class is known, or enough of them."""
        rows = self.corpus.splits.validation
        known = np.all([task.truth[rows] != UNKNOWN for task in self.members], axis=0)
        return subsample(rows[known], _SAMPLE_ROWS)

    @property
    def probes(self) -> np.ndarray:
        """A few made-up uint8 inputs of the encoder, on which to check an exported graph."""
        stack, generator = self.members[0].stack, np.random.default_rng(0)
        if self.encoder.decodes:
            z = generator.standard_normal((_PROBES, stack.latent), np.float32)
            pictures = map_rows(stack.autoencoder.decode, stack.autoencoder_params, z)
            return (pictures * 255).astype(np.uint8)
        size, channels = self.encoder.preprocessing.size, self.encoder.preprocessing.channels
        return generator.integers(0, 256, (_PROBES, size, size, channels), np.uint8)

    def posterior(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The codes' means and log variances, each (rows, latent)."""
        both = self._posteriors(rows)
        return np.ascontiguousarray(both[:, 0]), np.ascontiguousarray(both[:, 1])

    def codes(self, rows: np.ndarray) -> np.ndarray:
        """The codes (rows, latent)."""
        return self.posterior(rows)[0]

    def teacher_logits(self, rows: np.ndarray) -> np.ndarray:
        """The task model's logits (rows, classes) on the raw images."""
        return self._teacher_logits(rows)

    def teacher(self, rows: np.ndarray) -> np.ndarray:
        """The task model's probabilities (rows, classes) on the raw images."""
        return special.softmax(self.teacher_logits(rows), axis=1)

    def answers(self, z: Any) -> np.ndarray:
        """The server's class (n,) for codes (n, latent)."""
        return map_rows(Stack.answer, self.serving_stack, np.asarray(z)).argmax(1)

    def score(self, answers: np.ndarray) -> float:
        """The balanced accuracy of answers for `validation_rows`."""
        return metrics.balanced_accuracy(self.truth[self.validation_rows], answers)

    @property
    def serving_stack(self) -> Stack:
        """`stack` without the weights that serving never reads, which are costly to move."""
        if self.stack.lookup is None:
            return self.stack
        return self.stack.replace(autoencoder_params=None, classifier_params=None)

    @functools.cached_property
    def _posteriors(self) -> RowCache:
        if self._whole:
            return self._whole._posteriors
        count = len(self.corpus.dataset.images)
        return RowCache(lambda rows: np.stack(self.encoder.posterior(rows), axis=1), count)

    @functools.cached_property
    def _teacher_logits(self) -> RowCache:
        _ = self.provider_stage
        answers = functools.partial(self.provider.answers, self.corpus)
        return RowCache(answers, len(self.corpus.dataset.images))

    def _stored_config(self) -> Config:
        settings = {**self.run.record["settings"], **self.folder.record["settings"]}
        return parse(Config, {**settings, "task": self.name})

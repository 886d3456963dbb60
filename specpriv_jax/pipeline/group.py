"""The tasks that share an upload, as a run holds them. Each part is read when it is first used."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from specpriv_jax.data.corpus import Corpus
from specpriv_jax.data.records import UNKNOWN, Dataset, Label
from specpriv_jax.engine.inference import RowCache, map_rows
from specpriv_jax.engine.optimizers import Optimizer
from specpriv_jax.engine.records import Results
from specpriv_jax.engine.stage import Stage, StageFolder
from specpriv_jax.errors import SpecprivError, unknown
from specpriv_jax.models.encoders.base import EncoderBrief, Parts, RunEncoder, encoder_kind
from specpriv_jax.models.encoders.dictionary import CONCEPTS, DictionaryStages
from specpriv_jax.models.providers.base import PROVIDERS, Brief, Given, Provider, TaskModel
from specpriv_jax.nets.dictionary import Dictionary
from specpriv_jax.nets.stack import Stack
from specpriv_jax.pipeline import data as run_data
from specpriv_jax.pipeline.checks import parse_config
from specpriv_jax.pipeline.layout import RunFolder
from specpriv_jax.releases.abilities import NeedsTraining, UsesDictionary
from specpriv_jax.releases.base import RELEASES, Outcome, Prerequisite, Selection, Task
from specpriv_jax.releases.responders import Decoding, ImitatedStack, Responder, Stored
from specpriv_jax.settings.release import ReleaseSettings
from specpriv_jax.settings.schema import Config


@dataclasses.dataclass(frozen=True)
class Supplied:
    """What a run does not store, and its user passes: code, arrays, or where the data is now."""

    parts: Parts = dataclasses.field(default_factory=Parts)
    task_model: Given | None = None
    selection: Selection | None = None
    optimizers: Mapping[str, Optimizer] = dataclasses.field(default_factory=dict)
    data: str | Path | Mapping[str, object] | None = None

    def optimizers_of(self, phase: str) -> dict[str, Optimizer]:
        """The user's own for that phase, by the field of its `Problem`."""
        names = {"optimizer": phase}
        names |= {"discriminator_optimizer": "discriminator"} if phase == "autoencoder" else {}
        return {field: self.optimizers[x] for field, x in names.items() if x in self.optimizers}


class TaskGroup:
    """One task of a run or several, with the data and the encoder that they share."""

    def __init__(
        self, run: RunFolder, name: str, supplied: Supplied, config: Config | None = None
    ) -> None:
        """`config` stands in for the stored settings."""
        self.run, self.name, self.supplied, self.folder = run, name, supplied, run.task(name)
        self.config = config or _stored_config(run, name)
        brief = EncoderBrief(self.config, run.path, lambda: self.corpus, supplied.parts)
        self.encoder: RunEncoder = encoder_kind(self.config)(brief)
        self.report_folder = self.folder.path
        self.test_data: Results = {}  # what is known of other data that stands for the test split

    @functools.cached_property
    def members(self) -> tuple["Member", ...]:
        """Its tasks, in the upload's order."""
        names = self.folder.record.get("members", [self.name])
        return tuple(Member(self, name, place) for place, name in enumerate(names))

    @property
    def tasks(self) -> list[Task]:
        """The same, as a kind of release gets them."""
        return [member.task for member in self.members]

    @functools.cached_property
    def corpus(self) -> Corpus:
        """The data that the run was trained on, and its splits."""
        return run_data.open_corpus(self.run, self.config.data, self.supplied.data)

    @functools.cached_property
    def corpora(self) -> tuple[Corpus, ...]:
        """Those whose rows make up the corpus, in order."""
        return (self.corpus,)

    @functools.cached_property
    def dataset(self) -> Dataset:
        """The corpus's data, with each task's label in its task model's classes."""
        return _relabelled(self.corpus.dataset, {x.name: x.truth for x in self.members})

    @functools.cached_property
    def source_rows(self) -> np.ndarray | None:
        """Each row's place in the data's source, where that can be known."""
        config = run_data.moved(self.config.data, self.supplied.data)
        return run_data.source_rows(config, self.corpus.dataset)

    def plan_dictionary(self, settings: ReleaseSettings) -> tuple[Stage, ...]:
        """The run's stages that a release needs beyond the encoder, each built on the last."""
        if not isinstance(RELEASES.find(settings.kind), UsesDictionary):
            return ()
        return DictionaryStages(
            self.config, self.run.path, lambda: self.corpus, self.encoder
        ).plan()

    @property
    def has_dictionary(self) -> bool:
        """Whether any task's training has given the run its concepts."""
        return bool(self.run.stage(CONCEPTS).hash)

    @functools.cached_property
    def dictionary(self) -> Dictionary:
        """The run's concepts."""
        return Dictionary(**self.current(self.run.stage(CONCEPTS)).params())

    def posterior(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The codes' means and log variances, each (rows, latent)."""
        both = self._posteriors(rows)
        return np.ascontiguousarray(both[:, 0]), np.ascontiguousarray(both[:, 1])

    def encoded(
        self, compute: Callable[[RunEncoder, np.ndarray], np.ndarray], rows: np.ndarray
    ) -> np.ndarray:
        """`compute(encoder, rows)`, for rows of the corpus."""
        return compute(self.encoder, rows)

    def stages(self) -> dict[str, StageFolder]:
        """The stages that have begun, by name: `autoencoder`, `tuning/plain`, `releases/NAME`.

        Where several tasks share the upload, each one's own stages start with `TASK/`.
        """
        found = {stage.folder.name: stage for stage in self.run.stages()}
        for member in self.members:
            own = member.folder.named_stages().items()
            found |= {member.qualified(k, "/"): x for k, x in own if not k.startswith("releases/")}
        return found | self.folder.named_stages()

    def stage(self, name: str, release: str | None = None, place: int = 0) -> StageFolder:
        """One of `stages`. A short name means that of the task at `place`, and of `release`."""
        known, own = self.stages(), self.members[place].qualified(name, "/")
        found = [x for key, x in known.items() if key in (name, own) or key.startswith(f"{own}/")]
        fitted = self.folder.release(release or self.config.default_release)
        if len(found) > 1 and fitted.begun:
            found = [x for x in found if x.hash in fitted.record["built_on"].values()]
        if len(found) != 1:
            raise unknown("stage", name, known)
        return found[0]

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

    @functools.cached_property
    def _posteriors(self) -> RowCache:
        self.current(self.encoder.stage)
        count = len(self.corpus.dataset.images)
        both = functools.partial(self.encoded, lambda x, rows: np.stack(x.posterior(rows), axis=1))
        return RowCache(both, count)


class Member:
    """One task of a group: its settings, its task model and its server."""

    def __init__(self, group: TaskGroup, name: str, place: int) -> None:
        self.group, self.name, self.place, self.folder = group, name, place, group.run.task(name)
        self.config = _stored_config(group.run, name)
        self.given = group.supplied.task_model

    @functools.cached_property
    def task(self) -> Task:
        """What a kind of release gets."""
        return Task(
            self.name,
            tuple(self.folder.record["classes"]),
            self.config,
            self.group.posterior,
            lambda rows: self._logits(rows),
            lambda: self._corpus,
            lambda: self.model,
            lambda: self.stack,
            lambda: self.responder,
            self._outcome,
            lambda: self.group.dictionary,
            self.group.supplied.selection,
        )

    @functools.cached_property
    def provider(self) -> Provider:
        """What makes or imports its task model."""
        return provider_of(self.config, self.folder.task_model, self.given)

    def plan_model(self) -> Stage:
        """How the task model is trained, or its answers recorded."""
        seed = self.config.seed_for("task_model")
        return self.provider.plan(self.name, lambda: self.group.corpus, seed)

    def plan_prerequisites(self, settings: ReleaseSettings) -> list[Stage]:
        """What a release needs trained for this task, beyond the encoder and the task model."""
        kind = RELEASES.find(settings.kind)
        wanted: list[Prerequisite] = (
            kind.prerequisites(settings) if isinstance(kind, NeedsTraining) else []
        )
        return [
            Stage(
                needed.name,
                self.folder.stage(needed.name, *needed.variant),
                functools.partial(needed.train, self.task),
                ("seed", needed.name),
                problem=functools.partial(needed.problem, self.task),
            )
            for needed in wanted
        ]

    def phases(self, first: str | None = None) -> dict[str, Stage]:
        """The stages that train a phase, by name. Of several variants, that of release `first`."""
        releases = sorted(self.group.config.releases.items(), key=lambda item: item[0] == first)
        stages = [self.group.encoder.plan(), self.plan_model()]
        stages += [stage for _, x in releases for stage in self.plan_prerequisites(x)]
        stages += [stage for _, x in releases for stage in self.group.plan_dictionary(x)]
        return {stage.name: stage for stage in stages if stage.problem}

    def qualified(self, name: str, separator: str) -> str:
        """The name of something of its own, among those of all the group's tasks."""
        return name if self.name == self.group.name else f"{self.name}{separator}{name}"

    # The rest needs finished stages.

    @functools.cached_property
    def model(self) -> TaskModel:
        """The task model."""
        self.group.current(self.folder.task_model)
        return self.provider.open()

    @property
    def lookup_stage(self) -> StageFolder | None:
        """Where its server's pictures are stored; None if gradients pass through decoded ones."""
        decodes = self.group.encoder.decodes and self.model.has_gradients
        return None if decodes else self.folder.stage("lookup")

    @functools.cached_property
    def stack(self) -> Stack:
        """The frozen networks, as pure functions take them."""
        self.group.current(self.group.encoder.stage)
        (network, params), stage = self.group.encoder.network(), self.lookup_stage
        classifier, weights = self.model.network(stage is not None)
        if stage is None:
            return Stack(network, classifier, params, weights)
        stored = Stored(**self.group.current(stage).params(), place=self.place)
        return ImitatedStack(network, classifier, params, weights, stored)

    @property
    def responder(self) -> Responder:
        """The server's half."""
        stack = self.stack
        return stack.stored if isinstance(stack, ImitatedStack) else Decoding(stack, self.place)

    @functools.cached_property
    def truth(self) -> Label:
        """The task's label in its model's classes, or the model's answers if the data has none."""
        dataset, classes = self.group.corpus.dataset, self.task.classes
        if self.name not in dataset.labels:
            answers = self._logits(np.arange(len(dataset.images))).argmax(1)
            return Label(answers.astype(np.int32), classes)
        results = self.group.current(self.folder.task_model).results
        places = np.array([*results.get("label_classes", range(len(classes))), UNKNOWN], np.int32)
        return Label(places[dataset.labels[self.name].values], classes)  # UNKNOWN is the last

    @functools.cached_property
    def _corpus(self) -> Corpus:
        dataset = _relabelled(self.group.corpus.dataset, {self.name: self.truth})
        return dataclasses.replace(self.group.corpus, dataset=dataset)

    @functools.cached_property
    def _logits(self) -> RowCache:
        images, model = self.group.corpus.dataset.images, self.model
        if model.answers is not None:
            return RowCache(model.answers.__getitem__, len(images))
        return RowCache(functools.partial(map_rows, *model.network(False), images), len(images))

    def _outcome(self, needed: Prerequisite) -> Outcome:
        stage = self.group.current(self.folder.stage(needed.name, *needed.variant))
        return Outcome(stage.params(), stage.results, str(stage.hash))


def provider_of(config: Config, stage: StageFolder, given: Given | None) -> Provider:
    """The kind of task model that the settings ask for, on that stage."""
    kind = PROVIDERS.find(config.task_model.architecture)
    return kind(Brief(config.task_model, config.data, stage, given))


def _stored_config(run: RunFolder, name: str) -> Config:
    return parse_config(
        {**run.record["settings"], **run.task(name).record["settings"], "task": name}
    )


def _relabelled(dataset: Dataset, labels: Mapping[str, Label]) -> Dataset:
    annotations = dataclasses.replace(dataset.annotations, labels={**dataset.labels, **labels})
    return dataclasses.replace(dataset, annotations=annotations)

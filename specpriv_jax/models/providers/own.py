"""The part of a provider that is the same for every model that a user brings."""

import abc
import difflib
import functools
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np

from specpriv_jax.common.console import say
from specpriv_jax.data.corpus import Corpus
from specpriv_jax.data.records import UNKNOWN, Label
from specpriv_jax.engine.stage import Results
from specpriv_jax.errors import SpecprivError, unknown
from specpriv_jax.models.providers import head
from specpriv_jax.models.providers.base import Given
from specpriv_jax.models.providers.framing import Framing
from specpriv_jax.models.providers.review import review
from specpriv_jax.settings.task_model import TaskModelConfig

UNNAMED_TASK = "answer"
_ROWS = 1024  # of outputs that become logits at once


class Own(Framing):
    """A model whose answers on the original photos are stored in the stage."""

    trains = False
    sees_originals = True

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """What tells this model from others."""

    @property
    @abc.abstractmethod
    def width(self) -> int:
        """How many outputs it has."""

    @staticmethod
    def check(settings: TaskModelConfig) -> None:
        """Refuses a description that contradicts itself."""
        if len(settings.size) > 2:
            raise SpecprivError("task_model.size must be one number, or a height and a width.")
        if head.groups_of(settings) and settings.classes:
            raise SpecprivError("task_model.groups names the classes, so leave out its classes.")

    def identity(self) -> dict[str, str]:
        """The model's `name`."""
        return {"model": self.name}

    def name_task(self, labels: Mapping[str, Label], asked: str | None) -> str | None:
        """A task need not be a label, but a near miss of one is taken for a typing mistake."""
        if asked is None:
            return None if labels else UNNAMED_TASK
        if asked not in labels and difflib.get_close_matches(asked, labels, cutoff=0.8):
            raise unknown("task", asked, labels)
        return asked

    def classes(self, task: str, label: Label | None) -> tuple[str, ...]:
        """The task's classes, once the model is found to fit its description."""
        head.check_width(self.brief.settings, self.width)
        return self._align(task, label).classes

    @property
    def has_gradients(self) -> bool:
        """What `fit` found. A stage that does not say is from when every model had them."""
        return self.brief.stage.results.get("has_gradients", True)

    def answers(self, corpus: Corpus, rows: np.ndarray) -> np.ndarray:
        """Its stored logits (rows, classes) on the original photos."""
        return self._answers[rows]

    def truth(self, task: str, corpus: Corpus) -> Label:
        """The task's label in the model's classes, or the model's answers if the data has none."""
        label = corpus.dataset.labels.get(task)
        classes, _, places = self._align(task, label)
        if label is None:
            values = self._answers.argmax(1)
        else:
            values = np.where(label.values == UNKNOWN, UNKNOWN, np.array(places)[label.values])
        return Label(values.astype(np.int32), classes)

    def _names(self, label: Label | None) -> tuple[str, ...]:
        """The model's classes in its own order, if anything names them."""
        return head.names_of(self.brief.settings, label)

    def _align(self, task: str, label: Label | None) -> head.Alignment:
        return head.align(self._names(label), self.width, task, label)

    def _record(self, task: str, corpus: Corpus, outputs: np.ndarray) -> Results:
        """Stores the logits for the outputs (images, width), and says how good they are."""
        alignment = self._align(task, corpus.dataset.labels.get(task))
        kind, warnings = head.kind_of(outputs, self.brief.settings)
        read = jax.jit(self._head_of(kind, alignment.order))
        parts = [read(np.array(outputs[at : at + _ROWS])) for at in range(0, len(outputs), _ROWS)]
        logits = np.concatenate(parts)
        self.brief.stage.save({"answers": logits})
        score, doubts = review(logits.argmax(1), task, alignment, corpus, self.brief.data)
        for warning in warnings + doubts:
            say(f"Warning: {warning}")
        return {
            "model": self.name,
            "output": kind,
            "order": alignment.order,
            "label_classes": alignment.places,
            "width": self.width,
            "validation_balanced_accuracy": score,
            "warnings": warnings + doubts,
        }

    def _head_of(self, kind: str, order: list[int]) -> head.Head:
        return head.Head(kind, tuple(order), tuple(head.groups_of(self.brief.settings).values()))

    @functools.cached_property
    def _head(self) -> head.Head:
        results = self.brief.stage.results
        return self._head_of(results["output"], results["order"])

    @functools.cached_property
    def _answers(self) -> np.ndarray:
        return self.brief.stage.params()["answers"]

    @property
    def _stored_name(self) -> str:
        """The model that the stage was begun with; empty if it has not begun."""
        return self.brief.stage.custom.get("model", "")

    def _given_or_kept(self, name: str) -> Given | None:
        """The file that was passed, or else the stage's copy of that `name`."""
        copy = self.brief.stage.folder / name
        return self.brief.given or (copy if copy.exists() else None)

    def _path_of(self, file: Given | None) -> Path:
        if file is None:
            raise self._not_passed()
        return Path(str(file)).expanduser()

    def _require_intact(self, path: Path, name: str) -> None:
        """Refuses a stage's copy whose content has another `name` than the stage recorded."""
        if self.brief.given is None and name != self._stored_name:
            raise SpecprivError(f"{path} is damaged: it is not the model that was imported.")

    @staticmethod
    def _not_passed() -> SpecprivError:
        return SpecprivError(
            "This task uses your own model: pass it as --task-model, or task_model=... in Python."
        )

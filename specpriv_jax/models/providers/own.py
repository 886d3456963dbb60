"""What is the same for every model that a user brings: its stage holds its answers."""

import difflib
from collections.abc import Callable, Mapping
from pathlib import Path

import jax
import numpy as np

from specpriv_jax.common.console import say
from specpriv_jax.data.corpus import Corpus
from specpriv_jax.data.records import Label
from specpriv_jax.engine.records import Results
from specpriv_jax.engine.stage import Stage, StageFolder
from specpriv_jax.errors import SpecprivError, unknown
from specpriv_jax.models.providers import common, head
from specpriv_jax.models.providers.base import Brief, Given
from specpriv_jax.models.providers.review import review
from specpriv_jax.settings.task_model import TaskModelConfig

_UNNAMED_TASK = "answer"
_ROWS = 1024  # of outputs that become logits at once


def check(settings: TaskModelConfig) -> None:
    """Refuses a description that contradicts itself."""
    if len(settings.size) > 2:
        raise SpecprivError("task_model.size must be one number, or a height and a width.")
    if head.groups_of(settings) and settings.classes:
        raise SpecprivError("task_model.groups names the classes, so leave out its classes.")


def task_name(labels: Mapping[str, Label], asked: str | None) -> str:
    """A task need not be a label, but a near miss of one is taken for a typing mistake."""
    if asked is None:
        return common.only_label(labels) if labels else _UNNAMED_TASK
    if asked not in labels and difflib.get_close_matches(asked, labels, cutoff=0.8):
        raise unknown("task", asked, labels)
    return asked


def stage(brief: Brief, fit: Callable[[], Results], identity: Mapping[str, str]) -> Stage:
    """The stage that records the answers of the model with this `identity`."""
    return Stage("task_model", brief.stage, lambda loop: fit(), ("task_model",), identity)


def record(
    brief: Brief, task: str, corpus: Corpus, outputs: np.ndarray, alignment: head.Alignment
) -> Results:
    """Stores the logits for the outputs (images, width), and says how good they are."""
    kind, warnings = head.kind_of(outputs, brief.settings)
    read = jax.jit(reader(brief.settings, kind, alignment.order))
    parts = [read(np.array(outputs[at : at + _ROWS])) for at in range(0, len(outputs), _ROWS)]
    logits = np.concatenate(parts)
    brief.stage.save({"answers": logits})
    score, doubts = review(logits.argmax(1), task, alignment, corpus, brief.data)
    for warning in warnings + doubts:
        say(f"Warning: {warning}")
    return {
        "output": kind,
        "order": alignment.order,
        "label_classes": alignment.places,
        "validation_balanced_accuracy": score,
        "warnings": warnings + doubts,
    }


def reader(settings: TaskModelConfig, kind: str, order: list[int]) -> head.OutputReader:
    """From outputs of that `kind` to logits."""
    return head.OutputReader(kind, tuple(order), tuple(head.groups_of(settings).values()))


def has_gradients(finished: StageFolder) -> bool:
    """A stage that does not say is from when every model had them."""
    return finished.results.get("has_gradients", True)


def given_or_kept(brief: Brief, name: str) -> Given | None:
    """The file that was passed, or else the stage's copy of that `name`."""
    copy = brief.stage.folder / name
    return brief.given or (copy if copy.exists() else None)


def path_of(file: Given | None) -> Path:
    """Where the file is, provided that there is one."""
    if file is None:
        raise not_passed()
    return Path(str(file)).expanduser()


def require_intact(brief: Brief, path: Path, name: str) -> None:
    """Refuses a stage's copy whose content has another `name` than the stage recorded."""
    if brief.given is None and name != brief.stage.custom.get("model"):
        raise SpecprivError(f"{path} is damaged: it is not the model that was imported.")


def not_passed() -> SpecprivError:
    """The error for a model that is needed and that the run does not hold."""
    return SpecprivError(
        "This task uses your own model: pass it as --task-model, or task_model=... in Python."
    )

"""A task model that is known only by a table of its answers on the photos."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from specpriv_jax.common.console import say
from specpriv_jax.common.files import digest, write_bytes
from specpriv_jax.data import cells, matching, table
from specpriv_jax.data.corpus import Corpus
from specpriv_jax.data.records import UNKNOWN, Label
from specpriv_jax.engine.stage import Results, Stage
from specpriv_jax.errors import SpecprivError
from specpriv_jax.models.providers import common, head, own
from specpriv_jax.models.providers.base import Brief, Given, TaskModel
from specpriv_jax.models.providers.calling import Absent
from specpriv_jax.models.providers.view import Layout, View, sides
from specpriv_jax.settings.task_model import TaskModelConfig

TABLE_FILE = "answers.csv"  # the run's own copy, in the stage's folder
_CONFIDENCE = 0.98  # the probability that stands for a bare answer
_LEAST = 1e-6  # the probability that stands for one that was rounded to zero
_ONLY_RECORDED = "The task model is a table of recorded answers, so it cannot see a new picture."


class _Sheet(NamedTuple):
    table: table.Table
    names: tuple[str, ...]  # of the outputs
    scores: np.ndarray  # (the table's rows, outputs), with NaN where one is missing
    is_bare: bool = False  # it holds answers; then a last score stands for any class never given


class Recorded:
    """A `file` column, and either a column of scores for each class or one column `answer`."""

    claims = staticmethod(common.is_table)

    def __init__(self, brief: Brief) -> None:
        self.brief = brief

    @staticmethod
    def check(settings: TaskModelConfig) -> None:
        own.check(settings)
        common.refuse_changes(settings, ["output_name"], "to an ONNX file or an endpoint")

    def reopened(self) -> Given | None:
        return own.given_or_kept(self.brief, TABLE_FILE)

    def name_task(
        self, labels: Mapping[str, Label], asked: str | None
    ) -> tuple[str, tuple[str, ...]]:
        task = own.task_name(labels, asked)
        own.require_intact(self.brief, self._sheet.table.path, self._name)
        head.check_width(self.brief.settings, self._width)
        return task, self._align(task, labels.get(task)).classes

    def plan(self, task: str, corpus: Callable[[], Corpus], seed: int) -> Stage:
        return own.stage(self.brief, lambda: self._fit(task, corpus()), {"model": self._name})

    def open(self) -> TaskModel:
        settings, data, stage, _ = self.brief
        view = View(settings, data, Layout(*sides(settings, data.size), data.channels))
        absent, answers = (Absent(_ONLY_RECORDED), None), stage.params()["answers"]
        return TaskModel(view, lambda framed: absent, None, None, answers, has_gradients=False)

    @property
    def _name(self) -> str:
        """A hash of the answers, however the file spells them."""
        sheet = self._sheet
        order = np.argsort(sheet.table.files, kind="stable")
        content = {"files": sorted(sheet.table.files), "classes": sheet.names}
        return f"answers:{digest(content | {'scores': sheet.scores[order]})[:16]}"

    @property
    def _width(self) -> int:
        return self._sheet.scores.shape[1] - self._sheet.is_bare

    def _fit(self, task: str, corpus: Corpus) -> Results:
        """Keeps a copy of the table, and finds each photo's row in it."""
        sheet, names = self._sheet, corpus.dataset.names
        if names is None:
            raise SpecprivError(
                "Recorded answers name files, so the data must be a folder of them."
            )
        for note in sheet.table.notes:
            say(note)
        outputs = np.full((len(names), sheet.scores.shape[1]), np.nan, np.float32)
        rows = matching.match(sheet.table, names).rows
        outputs[list(rows)] = sheet.scores[list(rows.values())]
        missing = [names[row] for row in np.flatnonzero(np.isnan(outputs).any(1)).tolist()]
        if missing:
            raise SpecprivError(
                f"{sheet.table.path} has no answer for {len(missing):,} of {len(names):,} photos, "
                f"such as {', '.join(missing[:3])}. Add them, or take those photos out of the data."
            )
        write_bytes(self.brief.stage.folder / TABLE_FILE, sheet.table.path.read_bytes())
        alignment = self._align(task, corpus.dataset.labels.get(task))
        results = own.record(self.brief, task, corpus, outputs, alignment)
        return results | {"model": self._name, "width": self._width, "has_gradients": False}

    def _names(self, label: Label | None) -> tuple[str, ...]:
        names = head.names_of(self.brief.settings, label) or self._sheet.names
        if len(names) == 1:  # one column, which may be named after the class that it scores
            other, scored = head.pair_with(names[0], label)
            return () if other == f"not {scored}" else (other, scored)
        return names

    def _align(self, task: str, label: Label | None) -> head.Alignment:
        """A model need not have given every one of the label's classes as a bare answer."""
        keys = [cells.class_key(name) for name in label.classes] if label else []
        given = [cells.class_key(name) for name in self._names(label)]
        if label and self._sheet.is_bare and set(given) < set(keys):
            order = [given.index(key) if key in given else len(given) for key in keys]
            return head.Alignment(label.classes, order, list(range(len(keys))))
        return head.align(self._names(label), self._width, task, label)

    @functools.cached_property
    def _sheet(self) -> _Sheet:
        path = own.path_of(self.reopened())
        if not path.is_file():
            raise SpecprivError(f"The recorded answers {path} do not exist.")
        return _read(path)


def _read(path: Path) -> _Sheet:
    found = table.read(path)
    answers = [name for name in found.columns if cells.heading_key(name) == "answer"]
    if answers:
        label = cells.label_of(found.columns[answers[0]])
        if len(label.classes) < 2:
            raise SpecprivError(f"{path} must hold at least two different answers.")
        return _Sheet(found, label.classes, _nearly_certain(label), is_bare=True)
    if not found.columns:
        raise SpecprivError(f"{path} needs a column of scores for each class, or one named answer.")
    columns = []
    for heading, column in found.columns.items():
        try:
            columns.append(cells.numbers_of(column))
        except ValueError as error:
            raise SpecprivError(
                f"In column {heading} of {path}, {error}. It needs a column of scores for each "
                "class, or one named answer."
            ) from error
    scores = np.stack(columns, 1)
    return _Sheet(found, tuple(found.columns), _normalised(scores) if len(columns) > 1 else scores)


def _nearly_certain(label: Label) -> np.ndarray:
    """Probabilities (n, classes + 1) for bare answers."""
    others = (1 - _CONFIDENCE) / len(label.classes)
    chosen = label.values[:, None] == np.arange(len(label.classes) + 1)[None]
    scores = np.where(chosen, _CONFIDENCE, others)
    scores[label.values == UNKNOWN] = np.nan
    return scores


def _normalised(scores: np.ndarray) -> np.ndarray:
    """Rounded probabilities or percentages as probabilities. Anything else is left as it is."""
    whole = scores[~np.isnan(scores).any(1)]
    for total in (1, 100):
        if (whole >= 0).all() and np.allclose(whole.sum(1), total, rtol=0.1):
            shares = np.maximum(scores / total, _LEAST)
            return shares / shares.sum(1, keepdims=True)
    return scores

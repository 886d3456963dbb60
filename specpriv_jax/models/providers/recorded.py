"""A task model that is known only by a table of its answers on the photos."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from specpriv_jax.common.console import say
from specpriv_jax.common.files import digest, write_bytes
from specpriv_jax.data import cells, matching, table
from specpriv_jax.data.corpus import Corpus
from specpriv_jax.data.records import UNKNOWN, Label
from specpriv_jax.engine.loop import Loop
from specpriv_jax.engine.stage import Results
from specpriv_jax.errors import SpecprivError
from specpriv_jax.models.providers import common, head
from specpriv_jax.models.providers.base import Classify, Given, Served
from specpriv_jax.models.providers.calling import Absent
from specpriv_jax.models.providers.own import Own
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


class Recorded(Own):
    """A `file` column, and either a column of scores for each class or one column `answer`."""

    can_be_asked = False

    @staticmethod
    def claims(given: Given) -> bool:
        """A file that ends in .csv or .tsv."""
        return common.is_table(given)

    @staticmethod
    def check(settings: TaskModelConfig) -> None:
        """Refuses what the table's headings say already."""
        Own.check(settings)
        common.refuse_changes(settings, ["output_name"], "to an ONNX file or an endpoint")

    @functools.cached_property
    def name(self) -> str:
        """A hash of the answers, however the file spells them."""
        sheet = self._sheet
        order = np.argsort(sheet.table.files, kind="stable")
        content = {"files": sorted(sheet.table.files), "classes": sheet.names}
        return f"answers:{digest(content | {'scores': sheet.scores[order]})[:16]}"

    @functools.cached_property
    def view(self) -> View:
        """The size of a gallery's pictures."""
        settings, data = self.brief.settings, self.brief.data
        return View(settings, data, Layout(*sides(settings, data.size), data.channels))

    @property
    def width(self) -> int:
        """How many scores a photo has."""
        return self._sheet.scores.shape[1] - self._sheet.is_bare

    def reopened(self) -> Given | None:
        """The file that was passed, or else the stage's copy."""
        return self._given_or_kept(TABLE_FILE)

    def classes(self, task: str, label: Label | None) -> tuple[str, ...]:
        """The task's classes, once the table is found to be whole."""
        self._require_intact(self._sheet.table.path, self.name)
        return super().classes(task, label)

    def fit(self, task: str, corpus: Corpus, loop: Loop, seed: int) -> Results:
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
        return self._record(task, corpus, outputs) | {"has_gradients": False}

    def network(self, framed: bool = False) -> tuple[Classify, Any]:
        """A function that refuses to run."""
        return Absent(_ONLY_RECORDED), {}

    def ask(self, pictures: np.ndarray) -> np.ndarray:
        """Refuses."""
        raise SpecprivError(_ONLY_RECORDED)

    def export(self, framed: bool = False) -> Served | None:
        """None: there is no model to ship."""
        return None

    def _names(self, label: Label | None) -> tuple[str, ...]:
        names = super()._names(label) or self._sheet.names
        if len(names) == 1:  # one column, which may be named after the class that it scores
            other, own = head.pair_with(names[0], label)
            return () if other == f"not {own}" else (other, own)
        return names

    def _align(self, task: str, label: Label | None) -> head.Alignment:
        """A model need not have given every one of the label's classes as a bare answer."""
        keys = [cells.class_key(name) for name in label.classes] if label else []
        given = [cells.class_key(name) for name in self._names(label)]
        if label and self._sheet.is_bare and set(given) < set(keys):
            order = [given.index(key) if key in given else len(given) for key in keys]
            return head.Alignment(label.classes, order, list(range(len(keys))))
        return super()._align(task, label)

    @functools.cached_property
    def _sheet(self) -> _Sheet:
        path = self._path_of(self.reopened())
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

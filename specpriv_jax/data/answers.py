"""Reads a table of a model's recorded answers into the names of its classes and their scores."""

import contextlib
import dataclasses
import fnmatch
import re
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from specpriv_jax.common.files import digest
from specpriv_jax.data import cells, scores, table
from specpriv_jax.data.records import UNKNOWN, Label
from specpriv_jax.errors import SpecprivError, listed, unknown
from specpriv_jax.settings.data import NEWEST_READER, DataConfig

_CONFIDENCE = 0.98  # the probability that stands for a bare answer
_LEAST = 1e-6  # the probability that stands for one that was rounded to zero
_BETWEEN = re.compile(r"[;| ]+|, *(?=-?\d*\.)")  # the numbers of a list without brackets
_FIRST_RULES, _RULES = "answers:", "table:"  # how a stored identity begins


@dataclasses.dataclass(frozen=True)
class Recording:
    """A model's outputs on the files that a table names.

    Attributes:
      names: Of the outputs.
      scores: (the table's rows, outputs), with NaN where one is missing.
      is_bare: Whether only winning classes are given. Then a last score stands for any other.
      is_literal: Whether it was read by the first rules, under which each heading is a class.
    """

    sheet: table.Sheet
    names: tuple[str, ...]
    scores: np.ndarray
    is_bare: bool = False
    is_literal: bool = False

    @property
    def identity(self) -> str:
        """The rules, and a hash of the answers however the file spells them. Runs store it."""
        order = np.argsort(self.sheet.files, kind="stable")
        content = {"files": sorted(self.sheet.files), "classes": self.names}
        rules = _FIRST_RULES if self.is_literal else _RULES
        return rules + digest(content | {"scores": self.scores[order]})[:16]

    def names_beside(self, label: Label | None) -> tuple[str, ...]:
        """The outputs' classes as the label spells them. Numbers meet words in their order."""
        if self.is_literal:
            return self.names
        own = {_key(name): name for name in label.classes} if label else {}
        names = tuple(map(scores.class_in, self.names))
        if self.is_bare or set(names) & set(self.names):  # then `first class` is a class's name
            names = self.names
        for spelling in (self.names, names, _without_shared_start(names)):
            if len(keys := set(map(_key, spelling))) == len(names) and keys <= own.keys():
                return tuple(own[_key(name)] for name in spelling)
        if label and all(map(str.isdecimal, names)) and not any(map(cells.looks_numeric, own)):
            places = np.array(names, float)
            places -= places.min() if len(names) == len(label.classes) else 0  # may count from 1
            if 0 < places.max() < len(label.classes):
                return tuple(label.classes[int(place)] for place in places)
        return names


def read(path: Path, data: DataConfig, chosen: str | None, stored: Collection[str]) -> Recording:
    """Reads the columns that `task_model.output_name` has `chosen`, or else those that fit.

    Answers that a run has `stored` under the first rules go on being read by those.
    """
    if not path.is_file():
        raise SpecprivError(f"The recorded answers {path} do not exist.")
    if not chosen and any(identity.startswith(_FIRST_RULES) for identity in stored):
        with contextlib.suppress(SpecprivError, ValueError):  # then this is another table
            if (first := _literal(table.read(path, DataConfig(reader=2)))).identity in stored:
                return first
    config = dataclasses.replace(data, reader=NEWEST_READER)
    try:
        sheet = table.read(path, config)
    except table.NoFileColumnError:  # the setting may be meant for the labels alone
        sheet = table.read(path, dataclasses.replace(config, file_column=None))
    try:
        return _by_the_rules(_without_totals(sheet), chosen)
    except scores.UnclearError as error:
        raise SpecprivError(
            f"The answers in {path} are unclear: {error}. List their columns in "
            "task_model.output_name, where * stands for any letters."
        ) from error


def _literal(sheet: table.Sheet) -> Recording:
    """The column `answer`, or else each column as a class."""
    if heading := _answer_heading(sheet.columns):
        label = cells.label_of(sheet.columns[heading])
        return Recording(sheet, label.classes, _nearly_certain(label), True, is_literal=True)
    values = np.stack([cells.numbers_of(column) for column in sheet.columns.values()], 1)
    return Recording(sheet, tuple(sheet.columns), _normalised(values), is_literal=True)


def _without_totals(sheet: table.Sheet) -> table.Sheet:
    """Empties a row of totals, or a repeated header, which would hide what the columns are."""
    no_files = {"", "total", "sum", cells.folded(sheet.file_heading)}
    is_photo = [cells.folded(cell) not in no_files for cell in sheet.files]
    columns = {name: np.where(is_photo, own, "").tolist() for name, own in sheet.columns.items()}
    return sheet._replace(columns=columns)


def _by_the_rules(sheet: table.Sheet, chosen: str | None) -> Recording:
    columns = _matching(sheet.columns, chosen) if chosen else sheet.columns
    numbers: dict[str, np.ndarray] = {}
    if heading := _answer_heading(columns):
        choice = scores.AnswerColumns(winner=heading)
    else:
        parsed = {name: _numbers(sheet, name) for name in columns}
        numbers = {name: values for name, values in parsed.items() if values is not None}
        choice = scores.choose(columns, numbers, bool(chosen))
    found = [numbers[name] for name in choice.scores]
    if choice.winner:
        label = _winning_classes(sheet, choice.winner)
        names = label.classes
        values = _with_confidence(label, found[0], choice) if found else _nearly_certain(label)
        used = " and its probability in ".join([f"the class in {choice.winner}", *choice.scores])
    else:
        values = _normalised(np.column_stack(found))
        names = tuple(choice.scores if found[0].ndim == 1 else map(str, range(values.shape[1])))
        used = f"the scores in {listed(choice.scores)}"
    unused = [name for name in sheet.columns if name not in (choice.winner, *choice.scores)]
    note = f"Recorded answers: {used}." + (f" Not used: {listed(unused)}." if unused else "")
    return Recording(sheet._replace(notes=[*sheet.notes, note]), names, values, bool(choice.winner))


def _matching(columns: scores.Columns, patterns: str) -> scores.Columns:
    chosen: dict[str, Sequence[str]] = {}
    for pattern in [patterns] if patterns in columns else map(str.strip, patterns.split(",")):
        key = cells.heading_key(pattern).replace("[", "[[]")
        found = [name for name in columns if fnmatch.fnmatchcase(cells.heading_key(name), key)]
        if not found:
            raise unknown("column in task_model.output_name", pattern, columns)
        chosen |= {name: columns[name] for name in found}
    return chosen


def _answer_heading(columns: scores.Columns) -> str | None:
    return next((name for name in columns if cells.heading_key(name) == "answer"), None)


def _numbers(sheet: table.Sheet, heading: str) -> np.ndarray | None:
    """Numbers (rows,) or lists of them (rows, length), or None for a column of words."""
    column = sheet.columns[heading]
    known = [cell for cell in dict.fromkeys(column) if not cells.is_unknown(cell)]
    with contextlib.suppress(ValueError):  # of words, or of lists that differ in length
        lists = np.array([cells.items_of(cell) or _BETWEEN.split(cell) for cell in known], float)
        if lists.ndim == 2 and lists.shape[1] > 1:
            by_cell = dict(zip(known, np.where(np.isfinite(lists), lists, np.nan), strict=True))
            return np.stack([by_cell.get(cell, lists[0] * np.nan) for cell in column])
    if 2 * sum(cells.looks_numeric(cell.strip("[%]")) for cell in known) <= len(known):
        return None  # but a stray word does not turn scores into words
    try:
        values = cells.numbers_of([cell.strip("[%]") for cell in column])
    except ValueError as error:
        raise SpecprivError(f"In column {heading} of {sheet.path}, {error}.") from error
    return values / 100 if any("%" in cell for cell in known) else values


def _winning_classes(sheet: table.Sheet, heading: str) -> Label:
    label = cells.label_of(sheet.columns[heading])
    if len(label.classes) < 2:
        raise SpecprivError(f"{sheet.path} must hold at least two different answers.")
    # 0 and 1 may be two of a model's numbered classes, and -1 and 1 two of -1, 0 and 1.
    given = {cells.canonical(cell) for cell in set(sheet.columns[heading])} - {""}
    if given == {"-1", "1"} or (given == {"0", "1"} and cells.heading_key(heading) != "answer"):
        return label._replace(classes=tuple(sorted(given)))
    return label


def _nearly_certain(label: Label) -> np.ndarray:
    """Probabilities (n, classes + 1) for bare answers."""
    others = (1 - _CONFIDENCE) / len(label.classes)
    chosen = label.values[:, None] == np.arange(len(label.classes) + 1)[None]
    values = np.where(chosen, _CONFIDENCE, others)
    values[label.values == UNKNOWN] = np.nan
    return values


def _with_confidence(label: Label, chance: np.ndarray, choice: scores.AnswerColumns) -> np.ndarray:
    """Probabilities (n, classes + 1). The other classes share what the winner leaves."""
    count, is_known = len(label.classes), (label.values != UNKNOWN) & ~np.isnan(chance)
    if np.nanmax(chance) > 50:
        chance = chance / 100
    if np.nanmin(chance) < 0 or np.nanmax(chance) > 1:
        raise scores.UnclearError(f"{choice.scores[0]} is not the probability of {choice.winner}")
    if count == 2 and np.nanmin(chance) < 0.5:  # then it is one class's, whichever wins
        is_clear = is_known & (chance != 0.5)
        if len(np.unique(label.values[is_clear] == (chance[is_clear] > 0.5))) > 1:
            raise scores.UnclearError(f"{choice.winner} does not follow from {choice.scores[0]}")
        chance = np.maximum(chance, 1 - chance)
    top = np.maximum(chance, _LEAST)[:, None]
    others = np.minimum((1 - top) / (count - 1), 0.999 * top)
    values = np.where(label.values[:, None] == np.arange(count)[None], top, others)
    values = np.maximum(np.pad(values / values.sum(1, keepdims=True), ((0, 0), (0, 1))), _LEAST)
    values[~is_known] = np.nan
    return values


def _normalised(values: np.ndarray) -> np.ndarray:
    """Rounded probabilities or percentages as probabilities. Anything else is left as it is."""
    whole = values[~np.isnan(values).any(1)]
    for total in (1, 100) if values.shape[1] > 1 else ():
        if (whole >= 0).all() and np.allclose(whole.sum(1), total, rtol=0.1):
            shares = np.maximum(values / total, _LEAST)
            return shares / shares.sum(1, keepdims=True)
    return values


def _without_shared_start(names: Sequence[str]) -> list[str]:
    """`cat` and `dog` for `resnet_cat` and `resnet_dog`."""
    words = [re.findall(r"[^\W_]+", name) for name in names]
    start = next((at for at, same in enumerate(zip(*words, strict=False)) if len({*same}) > 1), 0)
    return [" ".join(each[start:]) for each in words]


def _key(name: str) -> str:
    """Equal for `Golden retriever` and `golden_retriever`."""
    return re.sub(r"(?<=\w)[\s_-]+", " ", cells.canonical(name))

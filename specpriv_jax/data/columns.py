"""Gives each column of a table its role: label, tags, measurement, person, split, or none."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from specpriv_jax.data import cells, measurements, split_names, tags
from specpriv_jax.data.listing import Listing
from specpriv_jax.data.records import MAX_CLASSES, Annotations, Label
from specpriv_jax.errors import SpecprivError, listed
from specpriv_jax.settings.data import DataConfig

Columns = Mapping[str, Sequence[str]]
_PEOPLE = "(identity|patient|participant|subject|person|individual|user)"
_IDENTITY = re.compile(rf"{_PEOPLE}_?(id|no|nr|num|number|name|code)|patient|participant")
_PERHAPS_IDENTITY = re.compile(rf"{_PEOPLE}s?|name|owner|pid|.*_id")
_OTHER_SPLITS = ("set", "subset", "partition", "dataset", "data_set", "usage", "fold")
_NUMBERED_SPLITS = ("split", "set", "subset", "partition")
_LEAST_TRAINING = 0.4  # of the rows are 0, where 0, 1 and 2 are splits. Three folds have a third.


def annotate(rows: Listing, config: DataConfig) -> tuple[Annotations, list[str]]:
    """The annotations, and notes on the roles that were given."""
    columns: dict[str, Sequence[str]] = dict(rows.columns)
    kinds = measurements.declared_kinds(columns, config)
    undeclared = {name: column for name, column in columns.items() if name not in kinds}
    identities, parts, notes = None, rows.parts, []
    if heading := _identity_heading(undeclared, config):
        identities = _people(columns.pop(heading), config.reader)
        count = identities.max() + 1
        notes.append(f"Identity column: {heading}, with {count:,} people. None is in two splits.")
    else:
        notes += _identity_hints(undeclared)
    if heading := split_heading(columns, config):
        values = _split_values(heading, columns[heading], config)
        parts = _parts(columns.pop(heading), values, rows)
        told = "".join(f", {value} for {part}" for value, part in values.items())
        notes.append(f"Split column: {heading}{told}.")
    labels: dict[str, Label] = {}
    numbers, left_out = {}, {}
    for name, column in columns.items():
        kind = kinds.get(name)
        lists = _tag_lists(name, column, kind, config.reader)
        if lists and (kind or max(map(len, lists.values())) > 1):
            found = tags.labels_of(name, column, lists, [*columns, *labels])
            labels |= found
            left_out[name] = f"it lists tags, which are labels of their own ({listed(found)})"
            continue
        if lists:  # of one class at most
            column = ["".join(lists.get(cell, ())) for cell in column]
        meaning = _meaning(name, column, kind, config.reader)
        if isinstance(meaning, Label):
            labels[name] = meaning
        elif isinstance(meaning, np.ndarray):
            numbers[name] = meaning
        elif name in kinds:
            raise SpecprivError(f"The column {name} cannot be a {kinds[name]}, as {meaning}.")
        else:
            left_out[name] = meaning
    masks = split_names.held_out(parts)
    return Annotations(labels, identities, None, *masks, numbers, left_out), notes


def is_nobody(cell: str) -> bool:
    """Whether an identity stands for an unknown person."""
    return cells.is_unknown(cell) or cells.canonical(cell) == "-1"


def _people(column: Sequence[str], reader: int) -> np.ndarray:
    """A number for each person. Each row whose person is unknown gets one of its own."""
    known = ["" if reader > 1 and is_nobody(cell) else cells.canonical(cell) for cell in column]
    people = [person or f" {row}" for row, person in enumerate(known)]
    return np.unique(people, return_inverse=True)[1]


def _tag_lists(name: str, column: Sequence[str], kind: str | None, reader: int) -> tags.Lists:
    """Free text has too many different parts to pass for tags."""
    if kind != measurements.TAGS and (kind or reader < 3):
        return {}
    lists = tags.lists_in(name, column, is_declared=bool(kind))
    count = len(tags.names_in(lists))
    if kind and count > MAX_CLASSES:
        raise SpecprivError(f"The column {name} has {count:,} tags; the limit is {MAX_CLASSES:,}.")
    return lists if count <= _most_classes(column, kind) else {}


def _most_classes(column: Sequence[str], kind: str | None) -> int:
    return MAX_CLASSES if kind else min(MAX_CLASSES, measurements.FEW + len(column) // 2)


def _meaning(
    name: str, column: Sequence[str], kind: str | None, reader: int
) -> Label | np.ndarray | str:
    """The column as a label or as measurements, or else the reason why it is neither.

    A stray word spoils a column of many numbers: it does not make each number a class.
    """
    label = cells.label_of(column)
    count, obstacle, is_spoilt = len(label.classes), "", False
    if kind == "number" or (kind is None and reader > 1 and count > measurements.FEW):
        try:
            values = cells.numbers_of(column)
        except ValueError as error:
            obstacle = f", and {error}"
            is_spoilt = sum(map(cells.looks_numeric, label.classes)) > 0.8 * count
        else:
            if kind == "number" or measurements.is_measurement(name, values):
                return values
    if kind != "number" and count <= _most_classes(column, kind) and not is_spoilt:
        return label
    return f"it has {count:,} different values{obstacle}"


def _identity_heading(columns: Columns, config: DataConfig) -> str | None:
    if config.identity_column:
        return measurements.find_heading(config.identity_column, columns, "identity_column")
    by_key = {cells.heading_key(name): name for name in columns}
    if "identity" in by_key or config.reader == 1:
        return by_key.get("identity")
    likely = (name for key, name in by_key.items() if _IDENTITY.fullmatch(key))
    return next((name for name in likely if not _is_yes_or_no(columns[name])), None)


def _identity_hints(columns: Columns) -> list[str]:
    """Points to columns whose repeated values may be people."""
    names = [
        name
        for name, column in columns.items()
        if _PERHAPS_IDENTITY.fullmatch(cells.heading_key(name))
        and 2 < len(set(column)) < len(column)
    ]
    hint = (
        f"If {' or '.join(names)} names people, set data.identity_column to keep each in one split."
    )
    return [f"No identity column. {hint}" if names else "No identity column."]


def _is_yes_or_no(column: Sequence[str]) -> bool:
    return cells.label_of(column).classes == ("no", "yes")


def split_heading(columns: Columns, config: DataConfig) -> str | None:
    """The column that assigns splits, if there is one."""
    by_key = {cells.heading_key(name): name for name in columns if name not in config.label_columns}
    if "split" in by_key or config.reader == 1:
        return by_key.get("split")
    for name in (by_key[key] for key in _OTHER_SPLITS if key in by_key):
        parts = {split_names.split_within(cell) for cell in set(columns[name]) if cell.strip()}
        is_worded = len(parts) > 1 and not parts & {None, split_names.UNLABELLED}
        if is_worded or _split_values(name, columns[name], config):
            return name
    if config.split_values:
        raise SpecprivError("data.split_values needs a column named split.")
    return None


def _split_values(heading: str, column: Sequence[str], config: DataConfig) -> dict[str, str]:
    """The splits that `data.split_values`, or else the numbers 0, 1 and 2, stand for."""
    values = tuple(map(cells.canonical, config.split_values))
    if not values and config.reader > 2 and cells.heading_key(heading) in _NUMBERED_SPLITS:
        given = [cells.canonical(cell) for cell in column if cell.strip()]
        if set(given) == {"0", "1", "2"} and given.count("0") > _LEAST_TRAINING * len(given):
            values = ("0", "1", "2")
    if len(values) not in (0, 2, 3) or len(set(values)) < len(values):
        raise SpecprivError("data.split_values must be two or three different values.")
    parts = ("train", "validation", "test") if len(values) == 3 else ("train", "test")
    return dict(zip(values, parts, strict=False))


def _parts(column: Sequence[str], values: Mapping[str, str], rows: Listing) -> list[int | None]:
    """Each row's split. A table that is held out stays so."""
    words = {cell: values.get(cells.canonical(cell), cell.strip() or "train") for cell in {*column}}
    parts = {cell: split_names.split_within(word) for cell, word in words.items()}
    for cell, origin in zip(column, rows.origins, strict=True):
        if parts[cell] in (None, split_names.UNLABELLED):
            raise SpecprivError(
                f"{origin}: split must be train, validation or test, not '{cell}'. List other "
                "values in data.split_values, in that order."
            )
    return [
        parts[cell] if part in (None, split_names.TRAIN) else part
        for cell, part in zip(column, rows.parts, strict=True)
    ]

"""A user's own photos: listed in tables, in a folder for each class, or without labels."""

import collections
import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from specpriv_jax.data import columns, layouts, listing, split_names
from specpriv_jax.data.cells import folded
from specpriv_jax.data.records import MAX_CLASSES, UNKNOWN, Annotations, Label, Source
from specpriv_jax.data.table import NoFileColumnError
from specpriv_jax.errors import SpecprivError, listed
from specpriv_jax.settings.data import DataConfig

CLASS_LABEL = "class"
_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".xls", ".xlsx")


def read_folders(root: Path, files: Sequence[Path], config: DataConfig) -> Source:
    """Reads classes and splits from the files' folders. Classes are in ImageFolder's order."""
    for setting in ("file_column", "identity_column", "label_columns", "number_columns"):
        if getattr(config, setting):
            raise SpecprivError(f"data.{setting} needs a table, and {root} has no labels.csv.")
    names = [file.relative_to(root).as_posix() for file in files]
    layout = layouts.understand(names) if config.reader > 1 else layouts.literal(names)
    annotations, notes = _from_layout(layout, config), layout.notes
    if tables := sorted(path.name for path in root.glob("[!._]*") if _is_table(path)):
        notes.append(f"Not read: {listed(tables)}. To use a table, pass it as --data, in CSV.")
    return _source(root, list(layout.places), annotations, notes)


def read_tables(
    root: Path, tables: Sequence[Path], files: Sequence[Path], config: DataConfig
) -> Source:
    """`files` are the images under `root`. A table can name only those under its own folder."""
    try:
        rows = listing.read(root, tables, files, config)
    except NoFileColumnError:
        is_named = Path(config.source) in tables or config.file_column
        if is_named or any(table.stem.lower() != "metadata" for table in tables):
            raise
        return read_folders(root, files, config)  # that name is also used for other things
    annotations, roles = columns.annotate(rows.columns, rows.origins, config)
    notes = rows.notes + roles
    if config.reader > 1:
        annotations = _completed_by_folders(annotations, rows, notes, config)
    return _source(root, rows.names, annotations, notes)


def _is_table(path: Path) -> bool:
    return path.suffix.lower() in _TABLE_SUFFIXES


def _source(root: Path, names: list[str], annotations: Annotations, notes: list[str]) -> Source:
    return Source(len(names), lambda: (root / name for name in names), annotations, names, notes)


def _from_layout(layout: layouts.Layout, config: DataConfig) -> Annotations:
    parts, folders = zip(*layout.places.values(), strict=True)
    label = _class_label(folders, merge_spellings=config.reader > 1)
    if len(label.classes) > MAX_CLASSES:
        raise SpecprivError(
            f"{config.source} has {len(label.classes)} class folders; the limit is {MAX_CLASSES}."
        )
    labels = {CLASS_LABEL: label} if len(label.classes) > 1 else {}
    return Annotations(labels, None, None, *split_names.held_out(parts))


def _completed_by_folders(
    annotations: Annotations, rows: listing.Listing, notes: list[str], config: DataConfig
) -> Annotations:
    """Takes splits and classes from the folders where the table has none, and adds to `notes`."""
    try:
        layout = layouts.understand(rows.names)
        folders = _from_layout(layout, config)
    except SpecprivError:  # with a table, folders need not mean anything
        return annotations
    if len(layout.places) < len(rows.names):
        return annotations
    if columns.split_heading(rows.columns, config) is None and folders.official_test is not None:
        test, validation = folders.official_test, folders.official_validation
        annotations = dataclasses.replace(
            annotations, official_test=test, official_validation=validation
        )
        notes.append("The splits are those of the photos' folders.")
    if folders.labels and not annotations.labels and CLASS_LABEL not in annotations.numbers:
        annotations = dataclasses.replace(annotations, labels=folders.labels)
        notes.append("The classes are the photos' folders.")
    return annotations


def _class_label(folders: Sequence[str | None], merge_spellings: bool) -> Label:
    """Folders that differ in letter case or Unicode form are one class, as most files spell it."""
    usual: dict[str, str] = {}
    spelling = {}
    for name, _ in collections.Counter(filter(None, folders)).most_common():
        spelling[name] = usual.setdefault(folded(name) if merge_spellings else name, name)
    index = {name: number for number, name in enumerate(sorted(usual.values()))}
    values = [index[spelling[name]] if name else UNKNOWN for name in folders]
    return Label(np.array(values, np.int32), tuple(index))

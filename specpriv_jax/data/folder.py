"""A user's own photos: listed in tables, in a folder for each class, or without labels."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from specpriv_jax.data import arrow, columns, copies, layouts, listing, split_names, table
from specpriv_jax.data.cells import folded
from specpriv_jax.data.records import MAX_CLASSES, UNKNOWN, Annotations, Embedded, Label, Source
from specpriv_jax.errors import SpecprivError, listed
from specpriv_jax.settings.data import DataConfig

CLASS_LABEL = "class"
_TABLE_SETTINGS = (
    *("file_column", "identity_column", "split_values"),
    *("label_columns", "number_columns", "tag_columns"),
)


def read_folders(root: Path, files: Sequence[Path], config: DataConfig) -> Source:
    """Reads classes and splits from the files' folders. Classes are in ImageFolder's order."""
    for setting in _TABLE_SETTINGS:
        if getattr(config, setting):
            raise SpecprivError(f"data.{setting} needs a table, and {root} has no labels.csv.")
    made = copies.among(root, files) if config.reader > 2 else set()
    names = [file.relative_to(root).as_posix() for file in files if file not in made]
    layout = layouts.understand(names) if config.reader > 1 else layouts.literal(names)
    annotations, notes = _from_layout(layout, config), layout.notes
    if made:
        first = min(made).relative_to(root).as_posix()
        notes.append(f"Left out {len(made):,} mask(s) or thumbnail(s), such as {first}.")
    suffixes = (*table.SUFFIXES, ".json", ".xls", ".xlsx")
    if tables := sorted(x.name for x in root.glob("[!.]*") if x.suffix.lower() in suffixes):
        notes.append(
            f"Not read: {listed(tables)}. To use a table in CSV, JSON Lines or Parquet, pass it "
            "as --data."
        )
    return _source(root, list(layout.places), annotations, notes)


def read_tables(
    root: Path, tables: Sequence[Path], files: Sequence[Path], config: DataConfig
) -> Source:
    """`files` are the images under `root`."""
    try:
        sheets = [table.read(path, config) for path in tables]
    except table.NoFileColumnError:
        is_named = Path(config.source) in tables or config.file_column or config.tables
        if is_named or not files or any(path.stem.lower() != "metadata" for path in tables):
            raise
        return read_folders(root, files, config)  # that name is also used for other things
    notes = []
    labelled = [sheet for sheet in sheets if any(map(any, sheet.columns.values()))]
    if config.reader > 2 and 0 < len(labelled) < len(sheets):  # as a competition's test table is
        kept = {sheet.path for sheet in labelled}
        bare = listed(path.relative_to(root).as_posix() for path in tables if path not in kept)
        notes, sheets = [f"Left out {bare}, without any labels."], labelled
    holds_photos = all(sheet.holds_photos for sheet in sheets)
    if holds_photos:
        rows = listing.of_contents(root, sheets, config.reader)
    else:
        made = copies.among(root, files) if config.reader > 2 else set()
        rows = listing.of_files(root, sheets, files, made, config.reader)
    annotations, roles = columns.annotate(rows, config)
    notes = rows.notes + notes + roles
    annotations = _in_order(annotations, sheets[0].classes)
    if holds_photos:
        return Source(len(rows.names), lambda: _contents(sheets), annotations, rows.names, notes)
    if config.reader > 1:
        annotations = _completed_by_folders(annotations, rows, notes, config)
    return _source(root, rows.names, annotations, notes)


def _contents(sheets: Sequence[table.Sheet]) -> Iterator[Embedded]:
    for sheet in sheets:
        for row, content in enumerate(arrow.photos_in(sheet.path, sheet.file_heading)):
            yield Embedded(f"{sheet.origin(row)},", content)


def _in_order(annotations: Annotations, classes: Mapping[str, Sequence[str]]) -> Annotations:
    """Where a table numbers its classes, a model's outputs follow those numbers."""
    labels = dict(annotations.labels)
    for name in labels.keys() & classes.keys():
        values, own = labels[name]
        ordered = tuple(word for word in dict.fromkeys(classes[name]) if word in own)
        if len(ordered) == len(own):
            places = np.array([*map(ordered.index, own), UNKNOWN], np.int32)
            labels[name] = Label(places[values], ordered)
    return dataclasses.replace(annotations, labels=labels)


def _source(root: Path, names: list[str], annotations: Annotations, notes: list[str]) -> Source:
    return Source(len(names), lambda: (root / name for name in names), annotations, names, notes)


def _from_layout(layout: layouts.Hierarchy, config: DataConfig) -> Annotations:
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
    is_split = annotations.official_test is not None or columns.split_heading(rows.columns, config)
    if not is_split and folders.official_test is not None:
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

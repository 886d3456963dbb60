"""A user's own photos: listed in a table, in a folder for each class, or without labels."""

import collections
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from specpriv_jax.console import say
from specpriv_jax.data import columns, layouts, matching, split_names, table
from specpriv_jax.data.cells import folded
from specpriv_jax.data.records import MAX_CLASSES, UNKNOWN, Annotations, Label, Source
from specpriv_jax.errors import SpecprivError
from specpriv_jax.settings.data import DataConfig

CLASS_LABEL = "class"
_NAMED = 20  # missing files are named up to this many


def find_table(path: Path) -> Path | None:
    if path.is_file():
        return path if path.suffix.lower() in (".csv", ".tsv") else None
    tables = (p for p in sorted(path.iterdir()) if p.name.lower() in ("labels.csv", "labels.tsv"))
    return next(tables, None)


def read_folders(root: Path, files: Sequence[Path], config: DataConfig) -> Source:
    """Reads classes and splits from the files' folders. Classes are in ImageFolder's order."""
    names = _names(root, files)
    layout = layouts.understand(names) if config.reader > 1 else layouts.literal(names)
    kept = list(layout.places)
    folders = [place.class_folder for place in layout.places.values()]
    label = _class_label(folders, merge_spellings=config.reader > 1)
    if len(label.classes) > MAX_CLASSES:
        raise SpecprivError(
            f"{root} has {len(label.classes)} class folders; the limit is {MAX_CLASSES}."
        )
    labels = {CLASS_LABEL: label} if len(label.classes) > 1 else {}
    masks = split_names.held_out([place.part for place in layout.places.values()])
    return Source(
        len(kept),
        lambda: (root / name for name in kept),
        Annotations(labels, None, None, *masks),
        kept,
        layout.notes,
    )


def read_table(path: Path, files: Sequence[Path], config: DataConfig) -> Source:
    """`files` are the images under the table's folder. No row can name any other."""
    contents, names = table.read(path, config), _names(path.parent, files)
    matches = matching.match(contents, names, config.reader)
    missing = [
        f"line {contents.lines[row]} of {path} names '{contents.files[row]}', which is not an "
        "image there."
        for row in matches.unmatched[:_NAMED]
    ]
    if not matches.rows:
        raise SpecprivError(
            f"No listed image was found: {missing[0]} If {contents.file_heading} is not the "
            "column of files, set data.file_column."
        )
    for message in missing:
        say(f"Skipped: {message}")
    annotations, roles = columns.annotate(contents, list(matches.rows.values()), config)
    notes = [f"Layout: {path.name}, whose column {contents.file_heading} names the photos."]
    notes += contents.notes + roles
    if missing:
        notes.append(f"Left out {len(matches.unmatched):,} row(s) whose photos are missing.")
    if unlisted := len(files) - len(matches.rows):
        notes.append(f"Left out {unlisted:,} photo(s) that {path.name} does not list.")
    kept = [names[place] for place in matches.rows]
    return Source(
        len(kept), lambda: (path.parent / name for name in kept), annotations, kept, notes
    )


def _names(root: Path, files: Sequence[Path]) -> list[str]:
    return [file.relative_to(root).as_posix() for file in files]


def _class_label(folders: Sequence[str | None], merge_spellings: bool) -> Label:
    """Folders that differ in letter case or Unicode form are one class, as most files spell it."""
    usual: dict[str, str] = {}
    spelling = {}
    for name, _ in collections.Counter(filter(None, folders)).most_common():
        spelling[name] = usual.setdefault(folded(name).strip() if merge_spellings else name, name)
    index = {name: number for number, name in enumerate(sorted(usual.values()))}
    values = [index[spelling[name]] if name else UNKNOWN for name in folders]
    return Label(np.array(values, np.int32), tuple(index))

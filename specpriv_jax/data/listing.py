"""Finds a photo folder's tables, and joins their rows to its photos."""

import collections
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from specpriv_jax.common.console import say
from specpriv_jax.data import matching, table
from specpriv_jax.data.cells import heading_key
from specpriv_jax.data.split_names import split_within
from specpriv_jax.errors import SpecprivError, listed
from specpriv_jax.settings.data import DataConfig

_FIRST_NAMES = ("labels.csv", "labels.tsv")
_NAMES = (*_FIRST_NAMES, "metadata.csv")  # the first one present is used
_DEPTH = 3  # of the folders that are searched for tables
_NAMED = 20  # missing files are named up to this many


class Listing(NamedTuple):
    """The photos that the tables list, in the order of their paths, so sorting changes nothing.

    Attributes:
      names: Their paths from the data's folder.
      origins: The table and line of each.
      columns: Their cells, by heading.
    """

    names: list[str]
    origins: list[str]
    columns: dict[str, list[str]]
    notes: list[str]


def table_at(path: Path, reader: int) -> Path | None:
    """`path` if it is a table, or else the table that lies directly in it."""
    if path.is_file():
        return path if path.suffix.lower() in (".csv", ".tsv") else None
    names = _NAMES if reader > 1 else _FIRST_NAMES
    found = sorted(file for file in path.iterdir() if file.name.lower() in names)
    return min(found, key=lambda file: file.name.lower() not in _FIRST_NAMES, default=None)


def tables_below(root: Path, files: Sequence[Path]) -> list[Path]:
    """The table in a folder that wraps nearly all of the photos, or one in each split folder."""
    folders = [file.relative_to(root).parts[:-1] for file in files]
    for depth in range(1, _DEPTH + 1):
        counts = collections.Counter(folder[:depth] for folder in folders if len(folder) >= depth)
        eligible = (
            root.joinpath(*steps)
            for steps, count in counts.items()
            if count > 0.8 * len(files) or split_within(steps[-1]) is not None
        )
        if tables := [found for folder in eligible if (found := table_at(folder, reader=2))]:
            return tables
    return []


def read(root: Path, tables: Sequence[Path], files: Sequence[Path], config: DataConfig) -> Listing:
    """Joins the tables' rows. A column that one table lacks is unknown for its photos."""
    listing = Listing([], [], {}, [])
    headings: dict[str, str] = {}
    for path in tables:
        contents = table.read(path, config)
        rows = _rows_by_photo(contents, files, config)
        for heading, cells in contents.columns.items():
            name = headings.setdefault(heading_key(heading), heading)
            column = listing.columns.setdefault(name, [""] * len(listing.names))
            column.extend(cells[row] for row in rows.found.values())
        listing.names.extend(file.relative_to(root).as_posix() for file in rows.found)
        listing.origins.extend(f"{path}, line {contents.lines[row]}" for row in rows.found.values())
        listing.notes.extend(contents.notes + rows.notes)
        for column in listing.columns.values():
            column.extend([""] * (len(listing.names) - len(column)))
    paths = listed(path.relative_to(root).as_posix() for path in tables)
    listing.notes.insert(0, f"Layout: {paths}, whose column {contents.file_heading} names photos.")
    if unlisted := len(files) - len(listing.names):
        listing.notes.append(f"Left out {unlisted:,} photo(s) that no row names.")
    return listing


class _Rows(NamedTuple):
    found: dict[Path, int]
    notes: list[str]


def _rows_by_photo(contents: table.Table, files: Sequence[Path], config: DataConfig) -> _Rows:
    path = contents.path
    reachable = [file for file in files if file.is_relative_to(path.parent)]
    names = [file.relative_to(path.parent).as_posix() for file in reachable]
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
    note = f"Left out {len(matches.unmatched):,} row(s) of {path.name} whose photos are missing."
    found = {reachable[place]: row for place, row in matches.rows.items()}
    return _Rows(found, [note] if missing else [])

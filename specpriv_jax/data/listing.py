"""Joins the rows of a data set's tables to its photos."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from specpriv_jax.common.console import say
from specpriv_jax.data import matching, split_names
from specpriv_jax.data.cells import ABSENT, heading_key
from specpriv_jax.data.table import Sheet
from specpriv_jax.errors import SpecprivError, listed

_NAMED = 20  # missing files are named up to this many


class Listing(NamedTuple):
    """The photos that the tables list.

    Attributes:
      names: Their paths from the data's folder.
      origins: The table and line of each.
      parts: The split that each one's table is for, or None.
      columns: Their cells, by heading. A column that one table lacks is unknown for its photos.
    """

    names: list[str]
    origins: list[str]
    parts: list[int | None]
    columns: dict[str, list[str]]
    notes: list[str]


class _Row(NamedTuple):
    name: str
    sheet: Sheet
    number: int


def of_files(
    root: Path,
    sheets: Sequence[Sheet],
    files: Sequence[Path],
    copies: Collection[Path],
    reader: int,
) -> Listing:
    """In the order of the photos' paths, so that sorting a table changes nothing.

    A row means one of `copies`, which are masks or thumbnails, only if no photo fits it.
    """
    rows: dict[Path, _Row] = {}
    notes = [_layout(root, sheets, "names")]
    for sheet in sheets:
        for file, number in _rows_by_photo(root, sheet, files, copies, reader, notes).items():
            row = _Row(file.relative_to(root).as_posix(), sheet, number)
            if (first := rows.setdefault(file, row)) is not row:
                raise SpecprivError(
                    f"{row.name} is in two tables: {first.sheet.origin(first.number)}, and "
                    f"{sheet.origin(number)}. Remove one row, or choose with data.tables."
                )
    if unlisted := len(files) - len(rows):
        notes.append(f"Left out {unlisted:,} photo(s) that no row names.")
    return _joined(root, sheets, [rows[file] for file in files if file in rows], notes, reader)


def of_contents(root: Path, sheets: Sequence[Sheet], reader: int) -> Listing:
    """For tables that hold their photos, in the rows' order. A nameless photo is numbered."""
    rows = [
        _Row(f"{sheet.path.relative_to(root).as_posix()}/{name or number}", sheet, number)
        for sheet in sheets
        for number, name in enumerate(sheet.files)
    ]
    return _joined(root, sheets, rows, [_layout(root, sheets, "holds")], reader)


def _layout(root: Path, sheets: Sequence[Sheet], verb: str) -> str:
    paths = listed(sheet.path.relative_to(root).as_posix() for sheet in sheets)
    return f"Layout: {paths}, whose column {sheets[-1].file_heading} {verb} photos."


def _joined(
    root: Path, sheets: Sequence[Sheet], rows: Sequence[_Row], notes: list[str], reader: int
) -> Listing:
    cells: dict[str, dict[Path, Sequence[str]]] = {}
    headings: dict[str, str] = {}
    for sheet in sheets:
        for heading, column in sheet.columns.items():
            name = headings.setdefault(heading_key(heading), heading)
            cells.setdefault(name, {})[sheet.path] = column
    columns = {name: _column(by_table, rows) for name, by_table in cells.items()}
    parts = {sheet.path: split_names.of_table(sheet.path.relative_to(root)) for sheet in sheets}
    if reader < 3 or len(set(parts.values())) < 2:
        parts = {}
    elif {split_names.VALIDATION, split_names.TEST} & {*parts.values()}:
        notes.append("The splits are those of the tables.")
    return Listing(
        [row.name for row in rows],
        [row.sheet.origin(row.number) for row in rows],
        [parts.get(row.sheet.path) for row in rows],
        columns,
        notes,
    )


def _column(by_table: Mapping[Path, Sequence[str]], rows: Sequence[_Row]) -> list[str]:
    found = ((by_table.get(row.sheet.path), row.number) for row in rows)
    return [cells[number] if cells else ABSENT for cells, number in found]


def _rows_by_photo(
    root: Path,
    sheet: Sheet,
    files: Sequence[Path],
    copies: Collection[Path],
    reader: int,
    notes: list[str],
) -> dict[Path, int]:
    """A table names the photos under its own folder or, if there are none, under `root`."""
    path, base = sheet.path, sheet.path.parent
    reachable = [file for file in files if file.is_relative_to(base)]
    if not reachable:
        reachable, base = list(files), root
    names = [file.relative_to(base).as_posix() for file in reachable]
    part = split_names.of_table(path.relative_to(root)) if reader > 2 else None

    def rank(place: int) -> int:
        own = part is None or part in map(split_names.split_within, names[place].split("/")[:-1])
        return 2 * (reachable[place] in copies) + (not own)

    matches = matching.match(sheet, names, reader, rank)
    missing = [
        f"{sheet.origin(row)}, names '{sheet.files[row]}', which is not an image there."
        for row in matches.unmatched[:_NAMED]
    ]
    if not matches.rows:
        raise SpecprivError(
            f"No listed image was found: {missing[0]} If {sheet.file_heading} is not the "
            "column of files, set data.file_column."
        )
    for message in missing:
        say(f"Skipped: {message}")
    notes += sheet.notes + matches.notes
    if missing:
        count = len(matches.unmatched)
        notes.append(f"Left out {count:,} row(s) of {path.name} whose photos are missing.")
    return {reachable[place]: row for place, row in matches.rows.items()}

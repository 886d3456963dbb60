"""Reads a table with a row for each file, as people and spreadsheets save it."""

import collections
import csv
import io
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from specpriv_jax.client.photos import IMAGE_SUFFIXES
from specpriv_jax.data.cells import class_key, heading_key
from specpriv_jax.errors import SpecprivError
from specpriv_jax.settings.data import NEWEST_READER, DataConfig

__all__ = ["NoFileColumnError", "Table", "class_key", "read"]

FILE_COLUMNS = ("path", "file", "filename", "image", "image_id")
MAX_BYTES = 500_000_000
_OTHER_FILE_COLUMNS = re.compile(
    r".*(path|file_?name|file)s?|(image|img|photo|pic|picture)s?(_?(name|id|index|url))?"
    r"|fname|name|id"
)
_HEADER_WITHIN = 50  # lines
_DELIMITERS = ",;\t|"
_USUAL = DataConfig(reader=NEWEST_READER)


class NoFileColumnError(SpecprivError):
    """The file has no header that names a column of files."""


class Table(NamedTuple):
    """Cells as text, without the spaces around them.

    Attributes:
      lines: Where each row is in the file.
      files: The cells of the column that names files, whose heading is `file_heading`.
      columns: The other columns, by their headings.
      notes: What the user should know about how it was read.
    """

    path: Path
    lines: list[int]
    file_heading: str
    files: Sequence[str]
    columns: dict[str, Sequence[str]]
    notes: list[str]


class _Header(NamedTuple):
    cells: list[str]
    delimiter: str
    end: int  # how many lines come before the rows


def read(path: Path, config: DataConfig = _USUAL) -> Table:
    """Of `config`, only `encoding`, `file_column` and `reader` matter."""
    if path.stat().st_size > MAX_BYTES:
        raise SpecprivError(f"{path} is over the limit of {MAX_BYTES // 10**6} MB.")
    text, notes = _text(path, config)
    lines = io.StringIO(text.removeprefix("\ufeff"), newline="").readlines()
    try:
        header = _find_header(path, lines, config)
        rows = _rows(path, lines, header)
    except csv.Error as error:
        raise SpecprivError(f"{path} is not a valid table: {error}") from error
    if not rows:
        raise SpecprivError(f"{path} has no rows below its header.")
    for key, count in collections.Counter(map(heading_key, header.cells)).items():
        if key and count > 1:
            raise SpecprivError(f"{path} has two columns named '{key}'.")
    columns = dict(zip(header.cells, zip(*rows.values(), strict=True), strict=True))
    candidates = _file_headings(header.cells, config)
    if config.reader > 1:  # a stable sort, so the usual headings win a tie
        candidates.sort(key=lambda name: not any(map(_names_an_image, columns[name][:100])))
    others: dict[str, Sequence[str]] = {
        name: cells
        for name, cells in columns.items()
        if name != candidates[0] and heading_key(name) not in ("", *FILE_COLUMNS)
    }
    return Table(path, list(rows), candidates[0], columns[candidates[0]], others, notes)


def _text(path: Path, config: DataConfig) -> tuple[str, list[str]]:
    """The file's text, and a note if its encoding was a guess."""
    import charset_normalizer

    if config.encoding:
        try:
            return path.read_bytes().decode(config.encoding), []
        except (LookupError, ValueError) as error:
            raise SpecprivError(f"{path} cannot be read with data.encoding: {error}") from error
    encodings, is_first = ["utf_8", "utf_16", "cp1252"], config.reader == 1
    matches = charset_normalizer.from_path(
        path,
        cp_isolation=encodings,
        threshold=1 if is_first else math.inf,  # however odd the text looks
        preemptive_behaviour=is_first,
    )
    fitting = {name: match for match in matches for name in match.could_be_from_charset}
    in_order = (fitting[name] for name in encodings if name in fitting)
    match = matches.best() if is_first else next(in_order, None)
    advice = "save it as CSV in UTF-8, or name its encoding in data.encoding, such as cp1251"
    if match is None:
        raise SpecprivError(f"{path} is not text in UTF-8: {advice}.")
    if "utf_8" in match.could_be_from_charset:
        return str(match), []
    read_as = "UTF-16" if match.encoding == "utf_16" else "Windows-1252"
    note = f"{path.name} is not UTF-8, and was read as {read_as}. If names look wrong, {advice}."
    return str(match), [note]


def _file_headings(headings: Sequence[str], config: DataConfig) -> list[str]:
    """Those that may head the column of files, the likeliest first."""
    by_key = {heading_key(name): name for name in headings}
    wanted = [heading_key(config.file_column)] if config.file_column else list(FILE_COLUMNS)
    if config.reader > 1 and not config.file_column:
        others = filter(_OTHER_FILE_COLUMNS.fullmatch, by_key)
        wanted += sorted(others, key=lambda key: key in ("name", "id"))
    return [by_key[key] for key in dict.fromkeys(wanted) if key in by_key]


def _names_an_image(cell: str) -> bool:
    return cell.lower().endswith(tuple(IMAGE_SUFFIXES))


def _find_header(path: Path, lines: list[str], config: DataConfig) -> _Header:
    """The fullest of the first rows that name a file column, by any delimiter."""

    def merit(header: _Header) -> tuple[bool, int]:
        filled = sum(map(bool, header.cells))
        is_usual = any(heading_key(cell) in FILE_COLUMNS for cell in header.cells)
        return is_usual and filled > 1, filled

    headers = [row for row in _first_rows(lines, config) if _file_headings(row.cells, config)]
    if headers:
        return max(headers, key=merit)
    named = f"'{config.file_column}'" if config.file_column else ", ".join(FILE_COLUMNS)
    raise NoFileColumnError(
        f"{path} needs a header row with a column named {named}, or another that "
        "data.file_column names. It must be CSV text such as UTF-8, not a workbook."
    )


def _first_rows(lines: list[str], config: DataConfig) -> Iterator[_Header]:
    """Each way to read a row of headings near the top. One in quotes may span several lines."""
    span = 1 if config.reader == 1 else _HEADER_WITHIN
    for start, delimiter in itertools.product(range(len(lines[:_HEADER_WITHIN])), _DELIMITERS):
        reader = csv.reader(lines[start : start + span], delimiter=delimiter, skipinitialspace=True)
        cells = [re.sub(r"\s*[\r\n]\s*", " ", cell.strip()) for cell in next(reader)]
        if config.reader == 1 or not any(map(_names_an_image, cells)):
            yield _Header(cells, delimiter, start + reader.line_num)


def _rows(path: Path, lines: list[str], header: _Header) -> dict[int, list[str]]:
    """The rows that are not blank, as wide as the header, by their line numbers."""
    reader = csv.reader(
        lines[header.end :], delimiter=header.delimiter, skipinitialspace=True, strict=True
    )
    rows, width = {}, len(header.cells)
    for row in reader:
        cells, number = [cell.strip() for cell in row], header.end + reader.line_num
        if any(cells[width:]):
            raise SpecprivError(
                f"{path}, line {number}, has {len(cells)} cells under {width} headings."
            )
        if any(cells):
            rows[number] = (cells + [""] * width)[:width]
    return rows

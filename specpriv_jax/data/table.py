"""Reads a table with a row for each file, as people, spreadsheets and programs save it."""

import collections
import contextlib
import csv
import io
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from specpriv_jax.client.photos import IMAGE_SUFFIXES
from specpriv_jax.data import arrow
from specpriv_jax.data.cells import heading_key
from specpriv_jax.errors import SpecprivError, listed
from specpriv_jax.settings.data import DataConfig

DELIMITED, JSON_LINES, PARQUET = (".csv", ".tsv"), (".jsonl", ".ndjson"), (".parquet",)
SUFFIXES = (*DELIMITED, *JSON_LINES, *PARQUET)
FILE_COLUMNS = ("path", "file", "filename", "image", "image_id")
MAX_BYTES = 500_000_000
_OTHER_FILE_COLUMNS = re.compile(
    r".*(path|file_?name|file)s?|(image|img|photo|pic|picture)s?(_?(name|id|index|url))?"
    r"|fname|name|id"
)
_HEADER_WITHIN = 50  # lines
_DELIMITERS = ",;\t|"
_UNNAMED = re.compile(r"unnamed:.*|\.\.\.\d+|_index_level_\d+_")  # as pandas and R head row names


class NoFileColumnError(SpecprivError):
    """The file has no header that names a column of files."""


class Sheet(NamedTuple):
    """Cells as text, without the spaces around them.

    Attributes:
      lines: Where each row is in the file.
      files: The cells of the column that names files, whose heading is `file_heading`.
      columns: The other columns, by their headings.
      notes: What the user should know about how it was read.
      holds_photos: Whether the column `file_heading` holds the files themselves. Then `files`
        has their names, which may be empty.
      classes: The classes of some columns, in the order in which the file numbers them.
    """

    path: Path
    lines: list[int]
    file_heading: str
    files: Sequence[str]
    columns: dict[str, Sequence[str]]
    notes: list[str]
    holds_photos: bool = False
    classes: arrow.Numbering = MappingProxyType({})

    @property
    def unit(self) -> str:
        """What `lines` counts."""
        return "line" if self.path.suffix.lower() in DELIMITED else "row"

    def origin(self, row: int) -> str:
        """Where a row is, for a message."""
        return f"{self.path}, {self.unit} {self.lines[row]}"


class _Header(NamedTuple):
    cells: list[str]
    delimiter: str
    end: int  # how many lines come before the rows


def read(path: Path, config: DataConfig) -> Sheet:
    """Of `config`, only `encoding`, `file_column` and `reader` matter."""
    notes: list[str] = []
    lines: list[int] = []
    if path.suffix.lower() in PARQUET:
        contents = arrow.read_parquet(path)
    else:
        text, notes = _text(path, config)
        text = text.removeprefix("\ufeff")
        if path.suffix.lower() in JSON_LINES:
            contents = arrow.read_json_lines(path, text)
        else:
            contents, lines = _read_delimited(path, text, config)
    if not contents.height:
        raise SpecprivError(f"{path} has no rows below its header.")
    keys = collections.Counter(heading_key(name) for name, _ in contents.columns)
    if twice := [key for key, count in keys.items() if key and count > 1]:
        raise SpecprivError(f"{path} has two columns named '{twice[0]}'.")
    columns = dict(contents.columns)
    is_named = config.file_column and _file_headings(list(columns), config)
    if holds_photos := bool(contents.photos) and not is_named:
        heading = _photo_heading(path, contents.photos, config)
        beside = heading.removesuffix("bytes") + "path"
        naming = [beside, *(name for name in columns if _has_an_image(columns[name][:100]))]
        found = [columns.pop(name) for name in dict.fromkeys(naming) if name in columns]
        files = next(filter(any, found), [""] * contents.height)
    else:
        heading = _file_heading(path, columns, config)
        files = columns.pop(heading)
    others = {name: cells for name, cells in columns.items() if not _is_spare(name, config)}
    lines = lines or list(range(1, contents.height + 1))
    return Sheet(path, lines, heading, files, others, notes, holds_photos, contents.classes)


def _is_spare(heading: str, config: DataConfig) -> bool:
    """Whether a column only names the rows again."""
    key = heading_key(heading)
    return key in ("", *FILE_COLUMNS) or (config.reader > 2 and bool(_UNNAMED.fullmatch(key)))


def _text(path: Path, config: DataConfig) -> tuple[str, list[str]]:
    """The file's text, and a note if its encoding was a guess."""
    import charset_normalizer

    if path.stat().st_size > MAX_BYTES:
        raise SpecprivError(f"{path} is over the limit of {MAX_BYTES // 10**6} MB.")
    if config.reader > 2:  # one setting serves all tables, and some may be in UTF-8
        with contextlib.suppress(UnicodeDecodeError):
            if "\0" not in (text := path.read_bytes().decode()):
                return text, []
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


def _file_heading(path: Path, columns: Mapping[str, Sequence[str]], config: DataConfig) -> str:
    """Among the likely headings, one above images' names comes first."""
    if not (likely := _file_headings(list(columns), config)):
        raise _no_file_column(path, config)
    naming = [name for name in likely if config.reader > 1 and _has_an_image(columns[name][:100])]
    names = {tuple(re.split(r"[/\\]", cell)[-1] for cell in columns[name]) for name in naming}
    if config.reader > 2 and len(names) > 1 and heading_key(naming[0]) not in FILE_COLUMNS:
        raise _several(path, naming)
    return (naming or likely)[0]


def _photo_heading(path: Path, headings: Sequence[str], config: DataConfig) -> str:
    """The only column of bytes, or else `image` or the one in `data.file_column`."""
    by_key = {heading_key(name.removesuffix(".bytes")): name for name in headings}
    wanted = heading_key(config.file_column or "image")
    if len(headings) > 1 and wanted not in by_key:
        raise _several(path, list(by_key))
    return by_key.get(wanted, headings[0])


def _has_an_image(cells: Sequence[str]) -> bool:
    return any(cell.lower().endswith(tuple(IMAGE_SUFFIXES)) for cell in cells)


def _several(path: Path, headings: Sequence[str]) -> SpecprivError:
    return SpecprivError(
        f"{path} has photos in the columns {listed(headings)}. Choose with data.file_column."
    )


def _no_file_column(path: Path, config: DataConfig) -> NoFileColumnError:
    named = f"'{config.file_column}'" if config.file_column else ", ".join(FILE_COLUMNS)
    return NoFileColumnError(
        f"{path} needs a header row with a column named {named}, or another that "
        "data.file_column names. It must be CSV, JSON Lines or Parquet, not a workbook."
    )


def _read_delimited(path: Path, text: str, config: DataConfig) -> tuple[arrow.Contents, list[int]]:
    """The columns, and each row's line.

    pyarrow's parser will not do here. It refuses short rows, keeps quotes that follow a space,
    and takes all the rows after an unclosed quote for one cell.
    """
    lines = io.StringIO(text, newline="").readlines()
    try:
        header = _find_header(path, lines, config)
        rows = _rows(path, lines, header)
    except csv.Error as error:
        raise SpecprivError(f"{path} is not a valid table: {error}") from error
    columns = zip(header.cells, zip(*rows.values(), strict=True), strict=False)
    return arrow.Contents(len(rows), list(columns)), list(rows)


def _find_header(path: Path, lines: list[str], config: DataConfig) -> _Header:
    """The fullest of the first rows that name a file column, by any delimiter."""

    def merit(header: _Header) -> tuple[bool, int]:
        filled = sum(map(bool, header.cells))
        is_usual = any(heading_key(cell) in FILE_COLUMNS for cell in header.cells)
        return is_usual and filled > 1, filled

    headers = [row for row in _first_rows(lines, config) if _file_headings(row.cells, config)]
    if not headers:
        raise _no_file_column(path, config)
    return max(headers, key=merit)


def _first_rows(lines: list[str], config: DataConfig) -> Iterator[_Header]:
    """Each way to read a row of headings near the top. One in quotes may span several lines."""
    span = 1 if config.reader == 1 else _HEADER_WITHIN
    for start, delimiter in itertools.product(range(len(lines[:_HEADER_WITHIN])), _DELIMITERS):
        reader = csv.reader(lines[start : start + span], delimiter=delimiter, skipinitialspace=True)
        cells = [re.sub(r"\s*[\r\n]\s*", " ", cell.strip()) for cell in next(reader)]
        if config.reader == 1 or not _has_an_image(cells):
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

"""Reads labels.csv as people and spreadsheets save it."""

import collections
import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from specpriv_jax.data.records import UNKNOWN, Label
from specpriv_jax.errors import SpecprivError

FILE_COLUMNS = ("path", "file", "filename", "image", "image_id")  # the first one present is used
MAX_BYTES = 500_000_000
_HEADER_WITHIN = 50
_ANSWERS = dict.fromkeys(("0", "-1", "no", "n", "false"), "no") | dict.fromkeys(
    ("1", "yes", "y", "true"), "yes"
)
_PLACEHOLDERS = {"-", "?", "#n/a", "n/a", "na", "nan", "none", "null"}


class Table(NamedTuple):
    lines: list[int]  # where each row is in the file
    files: Sequence[str]
    columns: dict[str, Sequence[str]]  # the others, by their heading


def read(path: Path) -> Table:
    import charset_normalizer

    if path.stat().st_size > MAX_BYTES:
        raise SpecprivError(f"{path} is over the limit of {MAX_BYTES // 10**6} MB.")
    encodings = ["utf_8", "utf_16", "cp1252"]
    text = charset_normalizer.from_path(path, cp_isolation=encodings, threshold=1).best()
    try:
        header, rows = _rows(path, str(text or "").removeprefix("\ufeff"))
    except csv.Error as error:
        raise SpecprivError(f"{path} is not a valid table: {error}") from error
    if not rows:
        raise SpecprivError(f"{path} has no rows below its header.")
    keys = [heading_key(name) for name in header]
    if repeated := [key for key, count in collections.Counter(keys).items() if key and count > 1]:
        raise SpecprivError(f"{path} has two columns named '{repeated[0]}'.")
    cells = list(zip(*rows.values(), strict=True))
    files = cells[next(keys.index(name) for name in FILE_COLUMNS if name in keys)]
    named = zip(header, keys, cells, strict=True)
    others = {name: column for name, key, column in named if key and key not in FILE_COLUMNS}
    return Table(list(rows), files, others)  # type: ignore[arg-type]


def heading_key(name: str) -> str:
    key = re.sub(r"[\s_-]+", "_", name.casefold())
    return "filename" if key == "file_name" else key


def folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def canonical(cell: str) -> str:
    """One spelling for a value: no letter case, and whole numbers without sign or decimals."""
    text = " ".join(folded(cell).replace("\N{MINUS SIGN}", "-").split())
    whole = re.fullmatch(r"([+-]?\d{1,18})(?:\.0+|,00?)?", text)
    if not whole and re.fullmatch(r"[+-]?\d(\.\d+)?e\+?0\d", text) and float(text).is_integer():
        return str(int(float(text)))  # as numpy.savetxt writes labels
    return str(int(whole[1])) if whole else text


def class_key(name: str) -> str:
    """Equal for two names of one class, such as `1` and `Yes`."""
    return _ANSWERS.get(canonical(name), canonical(name))


def label_of(cells: Sequence[str]) -> Label:
    """Yes and no in any notation, numbers in their order, or words in alphabetical order."""
    spellings = collections.Counter(cells)
    keys = {cell: canonical(cell) for cell in spellings}
    values = set(keys.values()) - {""}
    plain = values - _PLACEHOLDERS  # among words, "none" or "NA" may well be a class
    if plain <= _ANSWERS.keys() and not {"0", "-1"} <= plain:
        classes, index = ["no", "yes"], {value: int(_ANSWERS[value] == "yes") for value in plain}
    elif all(re.fullmatch(r"-?\d{1,18}", value) for value in plain):
        classes = sorted(plain, key=int)
        index = {value: place for place, value in enumerate(classes)}
    else:
        commonest = {keys[cell]: cell for cell, _ in spellings.most_common()[::-1]}
        index = {value: place for place, value in enumerate(sorted(values))}
        classes = [commonest[value] for value in index]
    return Label(np.array([index.get(keys[c], UNKNOWN) for c in cells], np.int32), tuple(classes))


def _rows(path: Path, text: str) -> tuple[list[str], dict[int, list[str]]]:
    """The header is the fullest of the first lines that name a file column, by any delimiter."""
    lines = io.StringIO(text, newline="").readlines()
    candidates = [
        (sum(map(bool, cells)), -number, delimiter, cells)
        for (number, line), delimiter in itertools.product(
            enumerate(lines[:_HEADER_WITHIN]), ",;\t|"
        )
        for row in csv.reader([line], delimiter=delimiter, skipinitialspace=True)
        for cells in [[cell.strip() for cell in row]]
        if any(heading_key(cell) in FILE_COLUMNS for cell in cells)
    ]
    if not candidates:
        raise SpecprivError(
            f"{path} needs a header row with a column named {', '.join(FILE_COLUMNS[:-1])} or "
            f"{FILE_COLUMNS[-1]}. It must be text (CSV), not a workbook."
        )
    _, before, delimiter, header = max(candidates, key=lambda candidate: candidate[:2])
    reader = csv.reader(
        lines[1 - before :], delimiter=delimiter, skipinitialspace=True, strict=True
    )
    rows = {}
    for row in reader:
        cells, number = [cell.strip() for cell in row], reader.line_num + 1 - before
        if any(cells[len(header) :]):
            raise SpecprivError(
                f"{path}, line {number}, has {len(cells)} cells under {len(header)} headings."
            )
        if any(cells):
            rows[number] = (cells + [""] * len(header))[: len(header)]
    return header, rows

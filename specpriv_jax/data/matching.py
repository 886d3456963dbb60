"""Finds the photo that each row of a table names."""

import collections
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from specpriv_jax.data.cells import canonical, folded
from specpriv_jax.data.table import Table
from specpriv_jax.errors import SpecprivError
from specpriv_jax.settings.data import NEWEST_READER


class Matches(NamedTuple):
    rows: dict[int, int]  # from a place in `names`, ascending, to the table's row for it
    unmatched: list[int]  # the table's rows that name none of them


def match(table: Table, names: Sequence[str], reader: int = NEWEST_READER) -> Matches:
    """Matches the table's file column to `names`, which are paths with forward slashes.

    A cell may give a whole name or its last parts, in any letter case, with or without the
    extension, or a longer path from another machine. A cell that fits two names is refused, as are
    two rows that disagree about one.
    """
    finder = _Finder(table, names)
    rows: dict[int, int] = {}
    unmatched = []
    for row, cell in enumerate(table.files):
        places = finder.find(cell) or (finder.find_moved(cell) if reader > 1 else [])
        if len(places) > 1:
            raise SpecprivError(
                f"{table.path}, line {table.lines[row]}: '{cell}' could be {names[places[0]]} or "
                f"{names[places[1]]}. Give its path from the data's folder."
            )
        if not places:
            unmatched.append(row)
        elif (first := rows.setdefault(places[0], row)) != row:
            _require_agreement(table, first, row)
    return Matches(dict(sorted(rows.items())), unmatched)


class _Finder:
    def __init__(self, table: Table, names: Sequence[str]) -> None:
        self._root = table.path.parent
        self._exact = {name: place for place, name in enumerate(names)}
        self._by_tail = collections.defaultdict(list)
        self._folders: set[str] = set()
        for place, name in enumerate(names):
            self._folders.update(folded(name).split("/")[:-1])
            for tail in _tails(name):
                self._by_tail[tail].append(place)
                self._by_tail[tail.rpartition(".")[0]].append(place)
        paths = {folded(cell).replace("\\", "/") for cell in table.files}
        self._listed = collections.Counter(tail for path in paths for tail in _tails(path))

    def find(self, cell: str) -> list[int]:
        """The names that the cell spells, or is the end of."""
        path = PurePosixPath(cell.replace("\\", "/"))
        if path.is_absolute() and (real := Path(path).parent.resolve()).is_relative_to(self._root):
            path = PurePosixPath(real.relative_to(self._root).as_posix(), path.name)
        name = str(path)
        if name not in self._exact:
            name = name.removeprefix(f"{self._root.name}/")
        return [self._exact[name]] if name in self._exact else self._by_tail.get(folded(name), [])

    def find_moved(self, cell: str) -> list[int]:
        """The names that share the longest end with the cell's path.

        There are none if the path seems to be a missing namesake's: another row ends the same
        way, or the folder just before that end exists here and lacks the file.
        """
        parts = folded(cell).replace("\\", "/").split("/")
        for start in range(1, len(parts)):
            tail = "/".join(parts[start:])
            if tail in self._by_tail:
                is_namesake = self._listed[tail] > 1 or parts[start - 1] in self._folders
                return [] if is_namesake else self._by_tail[tail]
        return []


def _tails(path: str) -> Iterator[str]:
    """`a/b/c`, `b/c` and `c`, folded."""
    parts = folded(path).split("/")
    return ("/".join(parts[start:]) for start in range(len(parts)))


def _require_agreement(table: Table, first: int, second: int) -> None:
    for heading, column in table.columns.items():
        if canonical(column[first]) != canonical(column[second]):
            raise SpecprivError(
                f"{table.path} lists {table.files[second]} on lines {table.lines[first]} and "
                f"{table.lines[second]}, with different values of {heading}."
            )

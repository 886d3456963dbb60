"""Chooses, among the tables in a folder, those that label its photos or hold them."""

import collections
import contextlib
import fnmatch
import re
from collections.abc import Sequence
from pathlib import Path

from specpriv_jax.data import split_names, table
from specpriv_jax.errors import SpecprivError, listed, unknown
from specpriv_jax.settings.data import DataConfig

_FIRST_NAMES = ("labels.csv", "labels.tsv")
_NAMES = {  # by `data.reader`
    1: {*_FIRST_NAMES},
    2: {*_FIRST_NAMES, "metadata.csv"},
    3: {stem + suffix for stem in ("labels", "metadata") for suffix in table.SUFFIXES},
}
_DEPTH = 3  # of the folders that are searched for tables


def at(path: Path, reader: int) -> Path | None:
    """`path` if it is a table, or else the table of a usual name that lies directly in it."""
    if path.is_file():
        return path if path.suffix.lower() in table.SUFFIXES else None
    found = sorted(file for file in path.iterdir() if file.name.lower() in _NAMES[reader])
    return min(found, key=lambda file: file.stem.lower() != "labels", default=None)


def below(root: Path, files: Sequence[Path], reader: int) -> list[Path]:
    """Those of a usual name in a folder that wraps nearly all photos, or in split folders."""
    folders = [file.relative_to(root).parts[:-1] for file in files]
    for depth in range(1, _DEPTH + 1):
        counts = collections.Counter(folder[:depth] for folder in folders if len(folder) >= depth)
        eligible = (
            root.joinpath(*steps)
            for steps, count in counts.items()
            if count > 0.8 * len(files) or split_names.split_within(steps[-1]) is not None
        )
        if tables := [found for folder in eligible if (found := at(folder, reader))]:
            return tables
    return []


def named(root: Path, tables: Sequence[Path], patterns: Sequence[str]) -> list[Path]:
    """Those that `data.tables` names."""
    by_name = {path.relative_to(root).as_posix(): path for path in tables}
    chosen: set[str] = set()
    for pattern in patterns:
        if not (found := fnmatch.filter(by_name, pattern)):
            raise unknown("table in data.tables", pattern, by_name)
        chosen.update(found)
    return sorted(by_name[name] for name in chosen)


def by_split(root: Path, tables: Sequence[Path], config: DataConfig) -> list[Path]:
    """The one set of tables whose paths differ only in their split and their number.

    They must hold photos, or else name them for training and for another split.
    """
    sets: dict[tuple[tuple[str, ...], ...], dict[Path, int | None]] = collections.defaultdict(dict)
    for path in tables:
        place = path.relative_to(root)
        steps = (*place.parts[:-1], re.sub(r"-\d+-of-\d+.*", "", place.stem), place.suffix)
        if (part := split_names.of_table(place)) != split_names.UNLABELLED:
            sets[tuple(map(split_names.rest_of, steps))][path] = part
    fitting = [list(parts) for parts in sets.values() if _is_data_set(parts, config)]
    if len(fitting) > 1:
        firsts = listed(paths[0].relative_to(root).as_posix() for paths in fitting)
        raise SpecprivError(
            f"{root} has several sets of tables, such as {firsts}. List those to read in "
            "data.tables, where * stands for any letters."
        )
    return fitting[0] if fitting else []


def _is_data_set(parts: dict[Path, int | None], config: DataConfig) -> bool:
    first, has_splits = next(iter(parts)), {split_names.TRAIN} < set(parts.values())
    if has_splits or first.suffix.lower() in table.PARQUET:
        with contextlib.suppress(table.NoFileColumnError):
            return table.read(first, config).holds_photos or has_splits
    return False

"""A user's own photos: listed in labels.csv, in a folder for each class, or without labels."""

import collections
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from specpriv_jax.console import say
from specpriv_jax.data import table
from specpriv_jax.data.records import MAX_CLASSES, UNKNOWN, Annotations, Label, Source
from specpriv_jax.errors import SpecprivError

CLASS_LABEL = "class"
_TRAIN, _VALIDATION, _TEST = range(3)
_SPLITS = {
    **dict.fromkeys(("", "train", "training"), _TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev"), _VALIDATION),
    **dict.fromkeys(("test", "testing"), _TEST),
}
_NAMED = 20  # missing files are named up to this many


def find_table(path: Path) -> Path | None:
    if path.is_file():
        return path if path.suffix.lower() in (".csv", ".tsv") else None
    tables = (p for p in sorted(path.iterdir()) if p.name.lower() in ("labels.csv", "labels.tsv"))
    return next(tables, None)


def read_folders(root: Path, files: Sequence[Path]) -> Source:
    """`root/[split/]class/...`. Classes are in the order of PyTorch's ImageFolder."""
    places = [file.relative_to(root).parts[:-1] for file in files]
    masks: tuple = (None, None)
    if all(place and place[0].casefold() in _SPLITS for place in places):
        masks = _split_masks(np.array([_SPLITS[place[0].casefold()] for place in places]))
        places = [place[1:] for place in places]
    classes = sorted({place[0] for place in places if place})
    if len(classes) > MAX_CLASSES:
        raise SpecprivError(f"{root} has {len(classes)} class folders; the limit is {MAX_CLASSES}.")
    index = {name: number for number, name in enumerate(classes)}
    values = np.array([index[place[0]] if place else UNKNOWN for place in places], np.int32)
    labels = {CLASS_LABEL: Label(values, tuple(classes))} if len(classes) > 1 else {}
    return Source(len(files), lambda: files, Annotations(labels, None, None, *masks))


def read_table(path: Path, files: Sequence[Path]) -> Source:
    """`files` are the images under the table's folder. No row can name any other."""
    contents = table.read(path)
    rows = _rows_by_file(path, contents, files)
    if len(rows) < len(files):
        say(f"Leaving out {len(files) - len(rows):,} images that {path} does not list.")
    labels, identities, most_classes = {}, None, min(MAX_CLASSES, 20 + len(rows) // 2)
    masks: tuple = (None, None)
    for name, column in contents.columns.items():
        cells, key = [column[row] for row in rows.values()], table.heading_key(name)
        if key == "identity":
            people = [table.canonical(cell) or f" {row}" for row, cell in enumerate(cells)]
            identities = np.unique(people, return_inverse=True)[1]
        elif key == "split":
            masks = _split_masks(_splits(path, cells, [contents.lines[r] for r in rows.values()]))
        elif len((label := table.label_of(cells)).classes) <= most_classes:
            labels[name] = label
        else:
            say(f"Column '{name}' is not used as a label: it has {len(label.classes):,} values.")
    return Source(len(rows), lambda: rows, Annotations(labels, identities, None, *masks))


def _rows_by_file(path: Path, contents: table.Table, files: Sequence[Path]) -> dict[Path, int]:
    """In the order of the files, so that sorting the table changes nothing."""
    look_up, missing = _finder(path.parent, files), []
    rows: dict[Path, int] = {}
    for row, (line, cell) in enumerate(zip(contents.lines, contents.files, strict=True)):
        matches = look_up(cell)
        if len(matches) > 1:
            raise SpecprivError(
                f"{path}, line {line}: '{cell}' could be {matches[0]} or {matches[1]}. Give its "
                "path from the table's folder."
            )
        if not matches:
            missing.append(f"line {line} of {path} names '{cell}', which is not an image there.")
            continue
        first = rows.setdefault(matches[0], row)
        for name, column in contents.columns.items() if first != row else ():
            if table.canonical(column[first]) != table.canonical(column[row]):
                raise SpecprivError(
                    f"{path} lists {cell} on lines {contents.lines[first]} and {line}, with "
                    f"different values of {name}."
                )
    if not rows:
        raise SpecprivError(f"No listed image was found: {missing[0]}")
    for message in missing[:_NAMED]:
        say(f"Skipped: {message}")
    if len(missing) > _NAMED:
        say(f"Skipped: {len(missing) - _NAMED:,} more rows whose images are missing.")
    return dict(sorted(rows.items()))


def _finder(root: Path, files: Sequence[Path]) -> Callable[[str], list[Path]]:
    """Matches a path from `root`; failing that its end, in any case, with or without extension."""
    exact = {file.relative_to(root).as_posix(): file for file in files}
    loose = collections.defaultdict(list)
    for name, file in exact.items():
        parts = table.folded(name).split("/")
        for tail in ("/".join(parts[start:]) for start in range(len(parts))):
            loose[tail].append(file)
            loose[tail.rpartition(".")[0]].append(file)

    def look_up(cell: str) -> list[Path]:
        path = PurePosixPath(cell.replace("\\", "/"))
        if path.is_absolute() and (real := Path(path).parent.resolve()).is_relative_to(root):
            path = PurePosixPath(real.relative_to(root).as_posix(), path.name)
        name = str(path).removeprefix(f"{root.name}/") if str(path) not in exact else str(path)
        return [exact[name]] if name in exact else loose.get(table.folded(name), [])

    return look_up


def _splits(path: Path, cells: Sequence[str], lines: Sequence[int]) -> np.ndarray:
    for cell, line in zip(cells, lines, strict=True):
        if cell.casefold() not in _SPLITS:
            raise SpecprivError(
                f"{path}, line {line}: split must be train, validation or test, not '{cell}'."
            )
    return np.array([_SPLITS[cell.casefold()] for cell in cells])


def _split_masks(splits: np.ndarray) -> tuple[np.ndarray | None, np.ndarray | None]:
    """The test and validation masks. A single held-out part serves as the test set."""
    masks = [splits == part for part in (_TEST, _VALIDATION) if (splits == part).any()]
    return (*masks, None, None)[:2]  # type: ignore[return-value]

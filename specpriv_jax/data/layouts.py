"""Reads each photo's class and split from the folders in its path."""

from collections.abc import Sequence
from typing import NamedTuple

from specpriv_jax.data.split_names import TRAIN, plain_split


class Place(NamedTuple):
    part: int | None
    class_folder: str | None


class Layout(NamedTuple):
    places: dict[str, Place]  # by the names of the photos that are used
    notes: list[str]


def literal(names: Sequence[str]) -> Layout:
    """`[SPLIT/]CLASS/...` and nothing else, as `data.reader` 1 has it."""
    folders = {name: name.split("/")[:-1] for name in names}
    has_splits = all(path and plain_split(path[0]) is not None for path in folders.values())
    places = {}
    for name, path in folders.items():
        part = plain_split(path.pop(0)) if has_splits else TRAIN
        places[name] = Place(part, path[0] if path else None)
    return Layout(places, [])


understand = literal

"""Turns a column that lists each photo's tags into a label of no and yes for each tag."""

from collections.abc import Collection, Sequence

import numpy as np

from specpriv_jax.data import cells
from specpriv_jax.data.records import UNKNOWN, Label

Lists = dict[str, list[str]]  # the tags in each different cell


def lists_in(heading: str, column: Sequence[str], is_declared: bool) -> Lists:
    """Empty if the column does not list tags.

    Brackets mark a list, as do bars and semicolons if a part recurs. Commas and spaces also occur
    in the names of classes, so they need the heading `tags`, or parts that mostly stand alone.
    """
    known = [cell for cell in dict.fromkeys(column) if not cells.is_unknown(cell)]
    bracketed = {cell: items for cell in known if (items := cells.items_of(cell)) is not None}
    mark = next((mark for mark in "|;, " if any(mark in cell for cell in known)), "|")
    if bracketed:
        lists = {cell: bracketed.get(cell, [cell]) for cell in known}
    else:
        lists = {cell: list(filter(None, map(str.strip, cell.split(mark)))) for cell in known}
    alone = {items[0] for items in lists.values() if len(items) == 1}
    parts = {item for items in lists.values() if len(items) > 1 for item in items}
    is_marked = mark in "|;" or cells.heading_key(heading) in ("tag", "tags")
    is_marked &= len(alone | parts) < sum(map(len, lists.values()))
    # Numbers with decimal commas, or boxes and other vectors, have one length.
    are_numbers = all(map(cells.looks_numeric, parts)) and (
        len(set(map(len, lists.values()))) == 1 or all(map(cells.looks_numeric, known))
    )
    are_joined = parts and (bracketed or is_marked or 2 * len(parts & alone) > len(parts))
    is_list = (are_joined or len(bracketed) == len(known)) and not (parts and are_numbers)
    return lists if is_declared or is_list else {}


def names_in(lists: Lists) -> dict[str, str]:
    """Each tag's first spelling in the alphabet, by its canonical one, in order."""
    spellings = sorted({tag for tags in lists.values() for tag in tags}, reverse=True)
    return dict(sorted({cells.canonical(tag): tag for tag in spellings}.items()))


def labels_of(
    heading: str, column: Sequence[str], lists: Lists, taken: Collection[str]
) -> dict[str, Label]:
    """An empty cell has no tag. A tag that is a number or is `taken` is named `heading_tag`."""
    distinct, rows = np.unique(column, return_inverse=True)
    sets = [set(map(cells.canonical, lists.get(cell, ()))) for cell in distinct.tolist()]
    is_known = [cell in lists or cell.lower() in ("", "-", "none") for cell in distinct.tolist()]
    used, labels = set(map(cells.heading_key, taken)), {}
    for key, tag in names_in(lists).items():
        values = np.where(is_known, [key in tags for tags in sets], UNKNOWN)
        is_free = cells.heading_key(tag) not in used and not cells.looks_numeric(tag)
        name = tag if is_free else f"{heading}_{tag}"
        labels[name] = Label(values[rows].astype(np.int32), ("no", "yes"))
    return labels

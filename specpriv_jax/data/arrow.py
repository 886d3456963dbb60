"""Reads JSON Lines and Parquet with pyarrow, into the same cells of text that a CSV file has."""

import contextlib
import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple

from specpriv_jax.data.integrity import reading
from specpriv_jax.errors import SpecprivError

if TYPE_CHECKING:
    import pyarrow
    import pyarrow.parquet

MAX_VALUES = 100_000_000  # in a Parquet file, whose size says little of what it unpacks to
_PHOTOS_AT_ONCE, _BUFFER_BYTES = 16, 2**20
# Python writes NaN for a missing value, which is not JSON.
_STRING_OR_NAN = re.compile(r'("(?:[^"\\\n]|\\.)*+")|NaN|-?Infinity')
Numbering = Mapping[str, Sequence[str]]  # by heading, the classes that 0, 1, 2... stand for


class Contents(NamedTuple):
    """A table before any column has a meaning. A nested column is headed as in `image.path`."""

    height: int
    columns: list[tuple[str, Sequence[str]]]
    photos: Sequence[str] = ()  # the headings of further columns, which hold bytes
    classes: Numbering = MappingProxyType({})


def read_json_lines(path: Path, text: str) -> Contents:
    """`text` is the content of `path`."""
    import pyarrow.json

    content = _STRING_OR_NAN.sub(lambda found: found[1] or "null", text).encode()
    options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(content) + 1)
    try:
        table = pyarrow.json.read_json(io.BytesIO(content), options)
    except pyarrow.ArrowException as error:
        raise SpecprivError(
            f"{path} must have one JSON object on each line, and one type in each column. "
            f"{error} (rows count from 0)."
        ) from error
    return Contents(table.num_rows, _as_text(table, {}))


def read_parquet(path: Path) -> Contents:
    """Leaves the columns of bytes on disk."""
    with _opened(path) as file:
        wanted = {at: leaf.path for at, leaf in enumerate(file.schema) if not _is_binary(leaf)}
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        values = sum(group.column(at).num_values for group in groups for at in wanted)
        if max(values, file.metadata.num_rows) > MAX_VALUES:
            raise SpecprivError(f"{path} is over the limit of {MAX_VALUES:,} values.")
        classes = _named_classes(file.schema_arrow.metadata or {})
        columns = _as_text(file.read(list(wanted.values()), use_threads=False), classes)
        flat = (leaf for leaf in file.schema if not leaf.max_repetition_level)
        photos = [leaf.path for leaf in flat if _is_binary(leaf)]
        return Contents(file.metadata.num_rows, columns, photos, classes)


def photos_in(path: Path, heading: str) -> Iterator[bytes]:
    """Streams a column of files. What is in memory is a few of them, and a page of the column."""
    import pyarrow

    with _opened(path) as file:
        for batch in file.iter_batches(_PHOTOS_AT_ONCE, columns=[heading], use_threads=False):
            column = _flat(pyarrow.Table.from_batches([batch])).column(0)
            yield from (content or b"" for content in column.to_pylist())


@contextlib.contextmanager
def _opened(path: Path) -> Iterator["pyarrow.parquet.ParquetFile"]:
    import pyarrow.parquet

    with reading(path):
        try:
            # Without these two, a row group is read whole, and one may hold every photo.
            options = {"buffer_size": _BUFFER_BYTES, "pre_buffer": False}
            with pyarrow.parquet.ParquetFile(path, **options) as file:
                yield file
        except (pyarrow.ArrowException, OverflowError) as error:
            raise ValueError(error) from error


def _is_binary(leaf: "pyarrow.parquet.ColumnSchema") -> bool:
    return leaf.physical_type == "BYTE_ARRAY" and leaf.logical_type.type == "NONE"


def _named_classes(metadata: Mapping[bytes, bytes]) -> Numbering:
    """Hugging Face's `datasets` stores classes as numbers, and their names in the schema."""
    with contextlib.suppress(AttributeError, KeyError, RecursionError, TypeError, ValueError):
        named = {}
        for name, kind in json.loads(metadata[b"huggingface"])["info"]["features"].items():
            kind = kind[0] if isinstance(kind, list) else kind.get("feature", kind)
            if kind.get("_type") == "ClassLabel":
                named[name] = [str(word).strip() for word in kind["names"]]
        return named
    return {}


def _flat(table: "pyarrow.Table") -> "pyarrow.Table":
    import pyarrow

    while any(map(pyarrow.types.is_struct, table.schema.types)):
        table = table.flatten()
    return table


def _as_text(table: "pyarrow.Table", classes: Numbering) -> list[tuple[str, Sequence[str]]]:
    import pyarrow

    table, columns = _flat(table), []
    for name, column in zip(table.column_names, table.columns, strict=True):
        if pyarrow.types.is_temporal(column.type):
            column = column.cast(pyarrow.string())
        cells = (_cell(value, classes.get(name, ())) for value in column.to_pylist())
        columns.append((name.strip(), tuple(cells)))
    return list(columns)


def _cell(value: object, classes: Sequence[str]) -> str:
    if isinstance(value, list):
        items = [_cell(item, classes) for item in value] if classes else value
        return json.dumps(items, ensure_ascii=False, default=str)
    if classes and isinstance(value, int):
        return classes[value] if 0 <= value < len(classes) else ""
    return "" if value is None or value != value else str(value).strip()

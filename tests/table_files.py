"""Writes one table in any format, and small photos that differ."""

import csv
import io
import json

import numpy as np
import pyarrow.parquet
from PIL import Image

FORMATS = ("csv", "tsv", "jsonl", "parquet")


def photo(seed, side=28):
    """The file of a noisy picture, whose first value is `seed`."""
    pixels = np.random.RandomState(seed).randint(256, size=(side, side, 3)).astype(np.uint8)
    pixels[0, 0, 0], file = seed, io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def write(path, columns, metadata=None, **options):
    """`columns` has a list of Python values for each heading. The suffix chooses the format."""
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = list(zip(*columns.values(), strict=True))
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.table(columns, metadata=metadata), path, **options)
    elif path.suffix == ".jsonl":
        lines = (json.dumps(dict(zip(columns, row, strict=True))) for row in rows)
        path.write_text("\n".join(lines))
    else:
        with path.open("w", encoding="utf-8", newline="") as file:
            delimiter = "\t" if path.suffix == ".tsv" else ","
            csv.writer(file, delimiter=delimiter).writerows([list(columns), *rows])
    return path

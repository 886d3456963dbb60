"""Decoded data sets on disk: raw pixels to memory-map, and their annotations."""

import hashlib
import itertools
import shutil
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from specpriv_jax.client.preprocess import Preprocessing, open_image
from specpriv_jax.console import progress, say
from specpriv_jax.data.records import Annotations, Dataset, Label, Source
from specpriv_jax.errors import SpecprivError
from specpriv_jax.files import digest, read_json, write_json

VERSION = 1
_OPTIONAL = ("identities", "factors", "official_test", "official_validation")


def pictures(
    source: Source,
    transform: Callable[[Any], np.ndarray],
    limit: int | None,
    report: Callable = say,
) -> Iterator[tuple[int, np.ndarray]]:
    """The rows and transformed images of the source, or of `limit` spread evenly over it.

    A file that cannot be read is reported and left out.
    """
    chosen = np.zeros(source.count, bool)
    count = min(source.count, limit or source.count)
    chosen[np.linspace(0, source.count - 1, count).round().astype(np.int64)] = True
    for row, image in itertools.compress(enumerate(source.images()), chosen):
        try:
            opened = open_image(image, str(image)) if isinstance(image, Path) else image
        except SpecprivError as error:
            report(f"Skipped: {error}")
        else:
            yield row, transform(opened)


def write(source: Source, preprocessing: Preprocessing, limit: int | None, folder: Path) -> None:
    """Decodes the source into the new `folder`."""
    scratch = folder.with_name(f".{folder.name}.tmp")
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    most, count = min(source.count, limit or source.count), 0
    rows, hashes = np.zeros(most, np.int64), np.zeros(most, np.uint64)
    # Plain writes, since a writable mapping would count against the process's memory.
    with (scratch / "images.bin").open("wb") as file, progress("decoding", most) as bar:
        for row, picture in pictures(source, preprocessing, limit):
            pixels = picture.tobytes()
            file.write(pixels)
            rows[count], hashes[count] = row, int.from_bytes(hashlib.sha256(pixels).digest()[:8])
            count += 1
            bar.update()
    if not count:
        raise SpecprivError("None of the images could be read.")
    rows, hashes = rows[:count], hashes[:count]
    annotations = source.annotations
    arrays = {"hashes": hashes}
    for index, label in enumerate(annotations.labels.values()):
        arrays[f"label_{index}"] = label.values[rows]
    for name in _OPTIONAL:
        if getattr(annotations, name) is not None:
            arrays[name] = getattr(annotations, name)[rows]
    classes = {name: label.classes for name, label in annotations.labels.items()}
    np.savez(scratch / "annotations.npz", allow_pickle=False, **arrays)
    write_json(
        scratch / "dataset.json",
        {
            "version": VERSION,
            "shape": [count, preprocessing.size, preprocessing.size, preprocessing.channels],
            "classes": classes,
            "fingerprint": digest({"arrays": arrays, "classes": classes}),
        },
    )
    scratch.rename(folder)


def read(folder: Path) -> Dataset:
    record = read_json(folder / "dataset.json", "shape", "classes", "fingerprint")
    try:
        images = np.memmap(folder / "images.bin", np.uint8, "r", shape=tuple(record["shape"]))
        with np.load(folder / "annotations.npz", allow_pickle=False) as archive:
            arrays = dict(archive)
    except (EOFError, OSError, ValueError, zipfile.BadZipFile) as error:
        raise SpecprivError(
            f"The decoded data in {folder} is damaged ({error}). Delete that folder and try again."
        ) from error
    labels = {
        name: Label(arrays[f"label_{index}"], tuple(classes))
        for index, (name, classes) in enumerate(record["classes"].items())
    }
    annotations = Annotations(labels, *(arrays.get(name) for name in _OPTIONAL))
    groups = _groups(arrays["hashes"], annotations.identities)
    return Dataset(images, annotations, groups, record["fingerprint"])


def _groups(hashes: np.ndarray, identities: np.ndarray | None) -> np.ndarray:
    """Names each set of images that equal pixels or a person link by its first row.

    The names, and so the splits, then do not depend on the size or the crop.
    """
    links = np.unique(hashes, return_inverse=True)[1]
    if identities is not None:
        people = np.unique(identities, return_inverse=True)[1] + len(links)
        edges = (np.ones(len(links), bool), (links, people))
        graph = sparse.coo_array(edges, shape=(2 * len(links),) * 2)
        links = sparse.csgraph.connected_components(graph, directed=False)[1][links]
    _, first, group = np.unique(links, return_index=True, return_inverse=True)
    return first[group]

"""Decoded data sets on disk: raw pixels to memory-map, and their annotations."""

import hashlib
import itertools
import shutil
import zipfile
from pathlib import Path

import numpy as np
from scipy import sparse

from specpriv_jax.client.preprocess import Preprocessing
from specpriv_jax.console import progress
from specpriv_jax.data.records import Annotations, Dataset, Label, Source
from specpriv_jax.errors import SpecprivError
from specpriv_jax.files import digest, read_json, write_json

VERSION = 1
_OPTIONAL = ("identities", "factors", "official_test")


def write(source: Source, preprocessing: Preprocessing, limit: int | None, folder: Path) -> None:
    """Decodes the source, or `limit` images spread evenly over it, into the new `folder`."""
    count = min(source.count, limit or source.count)
    rows = np.linspace(0, source.count - 1, count).round().astype(np.int64)
    chosen = np.zeros(source.count, bool)
    chosen[rows] = True
    scratch = folder.with_name(f".{folder.name}.tmp")
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    hashes = np.zeros(count, np.uint64)
    # Plain writes, since a writable mapping would count against the process's memory.
    with (scratch / "images.bin").open("wb") as file, progress("decoding", count) as bar:
        for row, image in enumerate(itertools.compress(source.images(), chosen)):
            pixels = preprocessing(image).tobytes()
            file.write(pixels)
            hashes[row] = int.from_bytes(hashlib.sha256(pixels).digest()[:8])
            bar.update()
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

"""Recognises the kind of data that `data.source` names."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from specpriv_jax.client.finding import files_under, is_passed_over
from specpriv_jax.client.photos import IMAGE_SUFFIXES
from specpriv_jax.data import (
    celeba,
    choosing,
    download,
    dsprites,
    folder,
    mnist,
    sprites,
    table,
    tfds,
)
from specpriv_jax.data.records import Source
from specpriv_jax.errors import SpecprivError
from specpriv_jax.settings.data import DataConfig

OWN_FOLDER = "<folder>"  # the `folder` preset's source, until --data names one
NAMES = ("sprites", "mnist", "dsprites", "celeba", OWN_FOLDER)
_MAX_WRAPPERS = 4
_LATER_SUFFIXES = {".heics", ".heifs", ".hif"}  # of photos, from reader 3


class Recognised(NamedTuple):
    files: list[Path]  # a change to any of them changes the data
    read: Callable[[], Source]


def recognise(config: DataConfig) -> Recognised:
    """Finds the source's files, or downloads them, and reads none of its images."""
    source = config.source
    if source == OWN_FOLDER:
        raise SpecprivError("Name your folder of images with --data.")
    if source == "sprites":
        return Recognised([], lambda: sprites.read(config.size, config.max_images or sprites.COUNT))
    if source.startswith("tfds:"):
        prepared = tfds.locate(source.removeprefix("tfds:"))
        return Recognised(sorted(prepared.iterdir()), lambda: tfds.read(prepared, config.reader))
    if source == "celeba":
        path = download.download_dir(source)
        if not celeba.locate(path):
            raise SpecprivError(celeba.instructions(path))
    else:
        path = download.fetch(source) if source in download.OFFICIAL else Path(source)
    if not path.exists():
        raise SpecprivError(f"The data source {path} does not exist.")
    return _recognise_path(path, config)


def is_present(source: str) -> bool:
    """Whether the source can be read without a download. An unmounted drive is an empty folder."""
    if source == "sprites":
        return True
    if source.startswith("tfds:"):
        return tfds.find_prepared(source.removeprefix("tfds:")) is not None
    path = download.download_dir(source) if source in NAMES else Path(source)
    return path.is_file() or any(path.glob("[!.]*"))


def _recognise_path(path: Path, config: DataConfig) -> Recognised:
    if path.is_file() and path.suffix.lower() == ".npz":
        return Recognised([path], lambda: dsprites.read(path))
    root = path if path.is_dir() else path.parent
    inner = list(_wrapped(root, config.reader)) if config.reader > 1 else []
    outer = celeba.enclosing(root)[: None if config.reader > 1 else 1]
    for place in (root, *outer, *inner):
        if celeba.find_table(place, celeba.ATTRIBUTES):
            return _celeba(place)
    if config.tables:
        files, tables = _files(root, config.reader)
        return _tables(root, choosing.named(root, tables, config.tables), files, config)
    if usual := choosing.at(path, config.reader):
        return _tables(root, [usual], _files(root, config.reader)[0], config)
    if celeba.locate(root):
        return _celeba(root)  # which says what is lacking
    for place in (root, *inner):
        if any(file.exists() for file in mnist.locate(place)):
            return _mnist(place)
    files, tables = _files(path, config.reader)
    archives = sorted(path.glob("*.npz"))
    if files:
        archives = list(filter(dsprites.is_archive, archives))
    if len(archives) == 1:
        return Recognised(archives, lambda: dsprites.read(archives[0]))
    if archives:
        names = ", ".join(archive.name for archive in archives)
        raise SpecprivError(f"{path} holds several archives ({names}); pass one of them as --data.")
    if config.reader > 1 and (found := choosing.below(root, files, config.reader)):
        return _tables(root, found, files, config)
    if config.reader > 2 and (found := choosing.by_split(root, tables, config)):
        return _tables(root, found, files, config)
    if files:
        return Recognised(files, lambda: folder.read_folders(root, files, config))
    raise SpecprivError(
        f"{path} is not a known kind of data. Expected a folder of images, a table, MNIST's IDX "
        f"files, a dSprites .npz, or CelebA's images with {celeba.ATTRIBUTES}.txt."
    )


def _files(root: Path, reader: int) -> tuple[list[Path], list[Path]]:
    """The photos and the tables under `root`."""
    images = IMAGE_SUFFIXES if reader > 2 else IMAGE_SUFFIXES - _LATER_SUFFIXES
    found = files_under(root, {*images, *table.SUFFIXES}, with_bins=reader < 3)
    photos = [path for path in found if path.suffix.lower() in images]
    return photos, [path for path in found if path.suffix.lower() not in images]


def _wrapped(root: Path, reader: int) -> Iterator[Path]:
    """The only folder in `root`, the only folder in that, and so on."""
    for _ in range(_MAX_WRAPPERS):
        visible = (path for path in root.glob("*/") if not is_passed_over(path.name, reader < 3))
        folders = list(itertools.islice(visible, 2))
        if len(folders) != 1:
            return
        yield (root := folders[0])


def _celeba(root: Path) -> Recognised:
    files = celeba.locate(root)
    pictures = sorted(picture for file in files if file.is_dir() for picture in file.iterdir())
    return Recognised(files + pictures, lambda: celeba.read(root))


def _mnist(root: Path) -> Recognised:
    return Recognised(mnist.locate(root), lambda: mnist.read(root))


def _tables(root: Path, tables: list[Path], files: list[Path], config: DataConfig) -> Recognised:
    return Recognised(tables + files, lambda: folder.read_tables(root, tables, files, config))

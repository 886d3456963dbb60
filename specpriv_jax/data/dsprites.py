"""dSprites' npz archive, official or a subset. Pixels are streamed, never held in memory."""

import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from specpriv_jax.data.integrity import reading
from specpriv_jax.data.records import Annotations, Label, Source, numbered
from specpriv_jax.errors import SpecprivError

FILE = "dsprites_ndarray_co1sh3sc6or40x32y32_64x64.npz"
_ARRAYS = ("imgs", "latents_classes", "latents_values")


def is_archive(path: Path) -> bool:
    """Whether the file is dSprites, by its name or its arrays, and not some other npz."""
    try:
        with zipfile.ZipFile(path) as archive:
            return all(f"{name}.npy" in archive.namelist() for name in _ARRAYS)
    except (OSError, zipfile.BadZipFile):
        return path.name == FILE


def read(path: Path) -> Source:
    """The sprites, as uint8 arrays of 0 and 255, with their factors."""
    with reading(path), zipfile.ZipFile(path) as archive:
        missing = [name for name in _ARRAYS if f"{name}.npy" not in archive.namelist()]
        if missing:
            raise SpecprivError(f"{path} is not dSprites: it lacks {', '.join(missing)}.")
        # The archive's `metadata` is a pickle and is never opened.
        classes, values = (
            np.lib.format.read_array(archive.open(f"{name}.npy"), allow_pickle=False)
            for name in _ARRAYS[1:]
        )
        count = _header(archive.open("imgs.npy"))[0]
        if not classes.shape == values.shape in ((count, 5), (count, 6)):
            raise ValueError(f"{count} images do not match factors of shape {classes.shape}")
    classes, values = classes[:, -5:], values[:, -5:]  # the official file starts with colour
    labels = factor_labels(
        Label(classes[:, 0].astype(np.int32), ("square", "ellipse", "heart")),
        classes[:, 1],
        values[:, 2:] / (2 * math.pi, 1, 1),
    )
    return Source(count, lambda: _images(path), Annotations(labels, factors=classes))


def factor_labels(shape: Label, scale: np.ndarray, pose: np.ndarray) -> dict[str, Label]:
    """`pose` holds orientation, x and y in [0, 1]; each is cut into four equal bins."""
    bins = np.clip(pose * 4, 0, 3).astype(np.int32)
    names = ("orientation", "x_position", "y_position")
    binned = {name: numbered(column, 4) for name, column in zip(names, bins.T, strict=True)}
    return {"shape": shape, "scale": numbered(scale, int(scale.max()) + 1), **binned}


def _header(member: IO[bytes]) -> tuple[int, ...]:
    """The shape of the images in an npy file, which is left at their first pixel."""
    if np.lib.format.read_magic(member) == (1, 0):
        shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(member)
    else:
        shape, fortran_order, dtype = np.lib.format.read_array_header_2_0(member)
    if len(shape) != 3 or fortran_order or dtype.itemsize != 1:
        raise ValueError(f"imgs should be a stack of byte images, not {dtype} of shape {shape}")
    return shape


def _images(path: Path) -> Iterator[np.ndarray]:
    with reading(path), zipfile.ZipFile(path) as archive, archive.open("imgs.npy") as member:
        count, height, width = _header(member)
        for start in range(0, count, 1024):
            rows = min(1024, count - start)
            pixels = np.frombuffer(member.read(rows * height * width), np.uint8)
            yield from (pixels.reshape(rows, height, width) > 0) * np.uint8(255)

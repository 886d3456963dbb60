"""Finds the image files among what a user names."""

import os
from collections.abc import Iterable
from pathlib import Path

from specpriv_jax.client.photos import IMAGE_SUFFIXES
from specpriv_jax.errors import SpecprivError


def images_under(folder: Path, skip: Path | None = None) -> list[Path]:
    """Sorted, at any depth, apart from hidden files, runs and `skip`. Links are followed."""
    found, seen = [], {skip and skip.resolve()}
    for root, folders, names in os.walk(folder, followlinks=True):
        place = Path(root)
        if place.resolve() in seen or {"run.json", "splits.npz"} <= {*names}:
            folders.clear()
            continue
        seen.add(place.resolve())
        folders[:] = sorted(n for n in folders if not n.startswith(".") and n != "__MACOSX")
        files = (place / name for name in names if not name.startswith("."))
        found += [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
    return sorted(found)


def find_images(inputs: Iterable[Path], out: Path | None = None) -> list[Path]:
    """The named files, and the images under the named folders apart from `out`."""
    found = []
    for path in inputs:
        if not path.exists():
            raise SpecprivError(f"{path} does not exist.")
        if out and path.resolve() == out.resolve():
            raise SpecprivError(f"--out must be another folder than the input {path}.")
        found += images_under(path, out) if path.is_dir() else [path]
    if not found:
        raise SpecprivError(f"No images found. Looked for {', '.join(sorted(IMAGE_SUFFIXES))}.")
    return found

"""`specpriv protect`: image files in, uploads and the server's view of them out."""

import io
import itertools
import os
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
from PIL import Image

from specpriv_jax.console import progress, say
from specpriv_jax.data.cells import folded
from specpriv_jax.errors import SpecprivError
from specpriv_jax.files import write_bytes
from specpriv_jax.run import Run

_BATCH = 32
_MAX_STEM_BYTES = 255 - len(".upload")  # file systems allow names of 255


def protect_files(run: Run, files: Sequence[Path], out: Path) -> int:
    """Writes `<stem>.upload` and `<stem>.png` for each file. Returns how many were unreadable."""
    out.mkdir(parents=True, exist_ok=True)
    taken = {folded(path.stem) for path in out.iterdir() if path.suffix in (".upload", ".png")}
    protect, restore, failures = jax.jit(run.protect), jax.jit(run.restore), 0
    with progress("protecting", len(files)) as bar:
        for start in range(0, len(files), _BATCH):
            batch, images = files[start : start + _BATCH], []
            for file in batch:
                try:
                    images.append((file, run.preprocess(file)))
                except SpecprivError as error:
                    say(f"Skipped: {error}")
                    failures += 1
            if images:
                values = np.asarray(protect(_padded([image for _, image in images])))
                uploads = [run.to_bytes(row) for row in values[: len(images)]]
                views = np.asarray(restore(_padded([run.from_bytes(x) for x in uploads])))
                for (file, _), upload, view in zip(images, uploads, views, strict=False):
                    stem = _free_stem(file, taken)
                    write_bytes(out / f"{stem}.png", _png(view))
                    write_bytes(out / f"{stem}.upload", upload)
            bar.update(len(batch))
    return failures


def _padded(rows: list[np.ndarray]) -> np.ndarray:
    """A full batch, so that one compilation serves all."""
    return np.stack(rows + rows[-1:] * (_BATCH - len(rows)))


def _free_stem(file: Path, taken: set[str]) -> str:
    """The file's stem, shortened or numbered where it must be. It is added to `taken`."""
    endings = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    stems = (_shortened(file.stem, _MAX_STEM_BYTES - len(ending)) + ending for ending in endings)
    stem = next(stem for stem in stems if folded(stem) not in taken)
    taken.add(folded(stem))
    if stem != file.stem:
        say(f"{file} is written as {stem}, since its own name is taken or too long.")
    return stem


def _shortened(name: str, most_bytes: int) -> str:
    while len(os.fsencode(name)) > most_bytes:
        name = name[:-1]
    return name


def _png(image: np.ndarray) -> bytes:
    pixels, file = (image * 255).round().astype(np.uint8), io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels).save(file, "PNG")
    return file.getvalue()

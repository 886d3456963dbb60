"""`specpriv protect`: image files in, uploads and the server's view of them out."""

import io
import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np
from PIL import Image

from specpriv_jax.common.console import progress, say
from specpriv_jax.common.files import write_bytes, writing
from specpriv_jax.data.cells import folded
from specpriv_jax.errors import SpecprivError
from specpriv_jax.pipeline.run import Run

_BATCH = 32
_MAX_STEM_BYTES = 255 - len(".upload")  # file systems allow names of 255


def protect_files(run: Run, files: Sequence[Path], out: Path) -> int:
    """Writes `<stem>.upload` and `<stem>.png` for each file. Returns how many were unreadable.

    The picture is what the server's model sees; with several tasks, each one's, side by side.
    """
    with writing(out):
        out.mkdir(parents=True, exist_ok=True)
    taken = {folded(path.stem) for path in out.iterdir() if path.suffix in (".upload", ".png")}
    protect = jax.jit(run.protect)
    restorers = [jax.jit(run.for_task(task).restore) for task in run.tasks]
    failures = 0
    with progress("protecting", len(files)) as bar:
        for start in range(0, len(files), _BATCH):
            batch = files[start : start + _BATCH]
            readable, images = _preprocess(run, batch)
            failures += len(batch) - len(readable)
            if readable:
                uploads = [run.to_bytes(row) for row in _apply(protect, images)]
                received = [run.from_bytes(upload) for upload in uploads]
                views = [_apply(restore, received) for restore in restorers]
                for row, file in enumerate(readable):
                    stem = _free_stem(file, taken)
                    write_bytes(out / f"{stem}.png", _png([view[row] for view in views]))
                    write_bytes(out / f"{stem}.upload", uploads[row])
            bar.update(len(batch))
    return failures


def _preprocess(run: Run, files: Sequence[Path]) -> tuple[list[Path], list[np.ndarray]]:
    """The files that can be read, and their images. The others are named."""
    readable, images = [], []
    for file in files:
        try:
            images.append(run.preprocess(file))
            readable.append(file)
        except SpecprivError as error:
            say(f"Skipped: {error}")
    return readable, images


def _apply(function: Callable[[np.ndarray], jax.Array], rows: list[np.ndarray]) -> np.ndarray:
    """Pads the rows to a full batch, so that one compilation serves all."""
    padded = np.stack(rows + rows[-1:] * (_BATCH - len(rows)))
    return np.asarray(function(padded))[: len(rows)]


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


def _png(views: Sequence[np.ndarray]) -> bytes:
    """Pictures in [0, 1], each (height, width, channels), in a row on white."""
    height, _, channels = np.max([view.shape for view in views], axis=0)
    strip = np.ones((height, sum(view.shape[1] for view in views), channels), np.float32)
    left = 0
    for view in views:
        strip[: view.shape[0], left : left + view.shape[1]] = view
        left += view.shape[1]
    pixels, file = (strip * 255).round().astype(np.uint8), io.BytesIO()
    Image.fromarray(pixels[..., 0] if channels == 1 else pixels).save(file, "PNG")
    return file.getvalue()

"""`specpriv protect`: image files in, uploads and the server's view of them out."""

import io
import itertools
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
from PIL import Image

from specpriv_jax.console import progress, say
from specpriv_jax.errors import SpecprivError
from specpriv_jax.run import Run

_BATCH = 32


def protect_files(run: Run, files: Sequence[Path], out: Path) -> int:
    """Writes `<stem>.upload` and `<stem>.png` for each file. Returns how many were unreadable."""
    out.mkdir(parents=True, exist_ok=True)
    taken = {path.stem.lower() for path in out.iterdir() if path.suffix in (".upload", ".png")}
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
                    (out / f"{stem}.upload").write_bytes(upload)
                    (out / f"{stem}.png").write_bytes(_png(view))
            bar.update(len(batch))
    return failures


def _padded(rows: list[np.ndarray]) -> np.ndarray:
    return np.stack(rows + rows[-1:] * (_BATCH - len(rows)))


def _free_stem(file: Path, taken: set[str]) -> str:
    stems = itertools.chain([file.stem], (f"{file.stem}-{n}" for n in itertools.count(2)))
    stem = next(stem for stem in stems if stem.lower() not in taken)
    taken.add(stem.lower())
    if stem != file.stem:
        say(f"{file} is written as {stem}, since its own name is taken.")
    return stem


def _png(image: np.ndarray) -> bytes:
    pixels, file = (image * 255).round().astype(np.uint8), io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels).save(file, "PNG")
    return file.getvalue()

"""Fetches the official MNIST and dSprites files into the cache."""

import http.client
import os
import urllib.request
from pathlib import Path

from filelock import FileLock

from specpriv_jax.console import progress
from specpriv_jax.data import dsprites, mnist
from specpriv_jax.data.integrity import is_web_page
from specpriv_jax.errors import SpecprivError
from specpriv_jax.files import cache_dir

OFFICIAL = {
    "mnist": (
        "https://storage.googleapis.com/cvdf-datasets/mnist",
        [f"{name}.gz" for name in mnist.FILES],
    ),
    "dsprites": (
        "https://github.com/google-deepmind/dsprites-dataset/raw/master",
        [dsprites.FILE],
    ),
}


def download_dir(name: str) -> Path:
    return cache_dir() / "downloads" / name


def fetch(name: str) -> Path:
    """The folder with the data set's files. SPECPRIV_MIRROR replaces the official address."""
    base, files = OFFICIAL[name]
    base = os.environ.get("SPECPRIV_MIRROR", base).rstrip("/")
    folder = download_dir(name)
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        for file in files:
            if not (folder / file).exists():
                _fetch_file(f"{base}/{file}", folder / file)
    return folder


def _fetch_file(url: str, target: Path) -> None:
    partial = target.with_name(f"{target.name}.part")
    try:
        with urllib.request.urlopen(url, timeout=60) as response, partial.open("wb") as file:
            size = int(response.headers.get("Content-Length", 0))
            with progress(target.name, size or None, unit="B", unit_scale=True) as bar:
                while block := response.read(1 << 16):
                    bar.update(file.write(block))
        if partial.stat().st_size < size:
            raise OSError(f"the connection ended after {partial.stat().st_size} of {size} bytes")
        if is_web_page(partial):
            raise OSError("the server sent an HTML page instead of the file")
        partial.replace(target)
    except (OSError, ValueError, http.client.HTTPException) as error:
        partial.unlink(missing_ok=True)
        raise SpecprivError(
            f"Could not download {url}: {error}. Try again, put the file in {target.parent}, or "
            "pass a local copy as --data."
        ) from error

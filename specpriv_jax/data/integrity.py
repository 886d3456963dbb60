"""Clear errors for data files that are missing, cut short, or a web page in disguise."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from specpriv_jax.errors import SpecprivError


def is_web_page(path: Path) -> bool:
    """Whether the file starts as HTML or XML does."""
    with path.open("rb") as file:
        return file.read(512).lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml"))


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns what goes wrong while `path` is read into one message that names it."""
    if not path.is_file():
        raise SpecprivError(f"{path} is missing.")
    if is_web_page(path):
        raise SpecprivError(
            f"{path} is an HTML page, not data. The download probably saved a sign-in or quota "
            "page; download it again in a browser."
        )
    try:
        yield
    except (EOFError, OSError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise SpecprivError(f"{path} is truncated or damaged: {error}") from error

"""Finds copies of photos by their content, also where they were resized or compressed again."""

import functools
import itertools
from collections.abc import Iterable, Iterator

import numpy as np
from PIL import Image

from specpriv_jax.data.records import Picture

_SIDE, _BATCH, _MOST_PAIRS = 16, 1024, 8_000_000
# A copy's sketch differs from its original's, in root mean square, by at most so many grey levels,
# and by at most this share of its own contrast, so that faint pictures are still told apart.
_MOST_LEVELS, _MOST_SHARE, _ROUNDING = 4.0, 0.8, 0.1


def sketch(picture: Picture) -> np.ndarray:
    """The whole picture in grey, squeezed into (_SIDE**2,) levels of 255."""
    if isinstance(picture, np.ndarray):
        picture = Image.fromarray(picture[..., 0] if picture.shape[2:] == (1,) else picture)
    return np.asarray(picture.convert("F").resize((_SIDE, _SIDE), Image.Resampling.BICUBIC)).ravel()


def any_copy(sketches: Iterable[np.ndarray], originals: Iterable[np.ndarray]) -> bool:
    """Whether any of a few thousand `sketches` shows one of a stream of others."""
    held = np.array(list(sketches), np.float64)
    return any(found.any() for found in _matches(held, originals, _MOST_LEVELS))


def copies(sketches: Iterable[np.ndarray], originals: Iterable[np.ndarray]) -> np.ndarray:
    """Which of any number of `sketches` show one of a stream of others.

    Both were cropped and shrunk alike, so they must agree more closely than `any_copy` asks.
    """
    held = np.array(list(sketches), np.float64)
    found = _matches(held, originals, _MOST_LEVELS / 2)
    return functools.reduce(np.logical_or, found, np.zeros(len(held), bool))


def _matches(
    held: np.ndarray, originals: Iterable[np.ndarray], levels: float
) -> Iterator[np.ndarray]:
    """For each batch of the originals, which of the `held` sketches show one of them."""
    stream, size = iter(originals), int(np.clip(_MOST_PAIRS // len(held), 1, _BATCH))
    lengths = (held**2).sum(1)[:, None]
    allowed = np.minimum(levels, _MOST_SHARE * held.std(1)) + _ROUNDING
    while batch := list(itertools.islice(stream, size)):
        others = np.array(batch, np.float64)
        squares = lengths - held @ (2 * others.T) + (others**2).sum(1)[None]
        yield squares.min(1) / _SIDE**2 <= allowed**2

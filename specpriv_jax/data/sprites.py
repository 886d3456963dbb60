"""The built-in data: squares, ellipses and triangles drawn from known factors."""

from collections.abc import Iterator

import numpy as np

from specpriv_jax.data.dsprites import factor_labels
from specpriv_jax.data.records import Annotations, Label, Source

COUNT = 20_000
_SHAPES = ("square", "ellipse", "triangle")
_LEVELS = (len(_SHAPES), 6, 40, 32, 32)  # shape, scale, orientation, x, y


def read(size: int, count: int = COUNT) -> Source:
    """`count` sprites of `size` pixels, the same every time."""
    factors = np.random.default_rng(0).integers(0, _LEVELS, (count, len(_LEVELS)))
    shape = Label(factors[:, 0].astype(np.int32), _SHAPES)
    labels = factor_labels(shape, factors[:, 1], factors[:, 2:] / _LEVELS[2:])

    def images() -> Iterator[np.ndarray]:
        for start in range(0, count, 256):
            yield from render(factors[start : start + 256], size)

    return Source(count, images, Annotations(labels, factors=factors))


def render(factors: np.ndarray, size: int) -> np.ndarray:
    """Draws one antialiased uint8 image for each row of factor indices."""
    shape, scale, orientation, x, y = factors.T[..., None, None].astype(np.float32)
    radius = 0.09 + 0.015 * scale
    angle = 2 * np.pi * orientation / _LEVELS[2]
    grid = (np.arange(size, dtype=np.float32) + 0.5) / size
    dx = grid[None, None, :] - (0.22 + 0.56 * x / (_LEVELS[3] - 1))
    dy = grid[None, :, None] - (0.22 + 0.56 * y / (_LEVELS[4] - 1))
    u = (dx * np.cos(angle) + dy * np.sin(angle)) / radius
    v = (dy * np.cos(angle) - dx * np.sin(angle)) / radius
    outside = np.select(  # roughly the signed distance to the outline, in radii
        [shape == 0, shape == 1],
        [np.maximum(abs(u), abs(v)) - 0.8, (np.hypot(u / 1.2, v / 0.65) - 1) * 0.8],
        np.maximum(v, 0.866 * abs(u) - 0.5 * v) - 0.62,
    )
    return (np.clip(0.5 - outside * radius * size, 0, 1) * 255).round().astype(np.uint8)

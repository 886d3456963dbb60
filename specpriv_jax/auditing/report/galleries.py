"""Rows of example images as PNG files."""

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image

_GAP, _SIDE = 2, 96


def png(rows: Sequence[np.ndarray]) -> bytes:
    """Rows of uint8 images (n, size, size, 1 or 3) as one picture, enlarged without smoothing."""
    grid = np.stack(rows).repeat(3 // rows[0].shape[-1], axis=-1)
    zoom = max(1, _SIDE // grid.shape[2])
    grid = grid.repeat(zoom, axis=2).repeat(zoom, axis=3)
    grid = np.pad(grid, ((0, 0), (0, 0), (0, _GAP), (0, _GAP), (0, 0)), constant_values=255)
    file = io.BytesIO()
    Image.fromarray(np.vstack([np.hstack(row) for row in grid])).save(file, "PNG")
    return file.getvalue()

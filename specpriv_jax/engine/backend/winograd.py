"""3x3 convolutions of stride 1 with a quarter of the products (Lavin and Gray 2016).

Along each axis, fixed matrices take a tile of the image and the kernel to a few points. There the
convolution is one matrix product for each pair of points, and a third matrix leads back. It pays
where there are enough channels for those products to outweigh the three changes of basis.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from specpriv_jax.engine.backend.slicing import dividing

_FEWEST_CHANNELS, _FEWEST_TILES = 64, 32  # the tiles of a whole batch share the kernel's change


class _Basis(NamedTuple):
    image: np.ndarray  # (points, pixels of a tile and the one on either side)
    kernel: np.ndarray  # (points, 3)
    output: np.ndarray  # (pixels of a tile, points)


# Four pixels from the points 0, 1, -1, 2, -2 and infinity.
_FOUR = _Basis(
    np.array(
        [
            [4, 0, -5, 0, 1, 0],
            [0, -4, -4, 1, 1, 0],
            [0, 4, -4, -1, 1, 0],
            [0, -2, -1, 2, 1, 0],
            [0, 2, -1, -2, 1, 0],
            [0, 4, 0, -5, 0, 1],
        ]
    ),
    np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24,
    np.array([[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]),
)
# A whole side of two pixels, whose neighbours are both zero, needs only three points.
_TWO = _Basis(
    np.array([[0, 1, 0, 0], [0, 1, 1, 0], [0, 0, 1, 0]]),
    np.array([[1, -1, 0], [0, 1, 0], [0, -1, 1]]),
    np.array([[0, 1, 1], [1, 1, 0]]),
)
_ONE = _Basis(np.array([[0, 1, 0]]), np.array([[0, 1, 0]]), np.array([[1]]))


def suits(images: Array, kernel_shape: tuple[int, ...], stride: int, pad: int) -> bool:
    """Whether this form applies, and at least halves the work. `images` is the input or output."""
    side, _, inputs, outputs = kernel_shape
    count, height, width, _ = images.shape
    if (side, stride, pad) != (3, 1, 1) or height != width or images.dtype != jnp.float32:
        return False
    points, tiles, _ = _along(height).image.shape
    if min(inputs, outputs) < _FEWEST_CHANNELS or count * tiles**2 < _FEWEST_TILES:
        return False
    changes = points * tiles * height * (height + points * tiles) * (inputs + outputs)
    products = (points * tiles) ** 2 * inputs * outputs
    return 2 * (changes + products) <= height**2 * math.prod(kernel_shape)


def forward(x: Array, w: Array) -> Array:
    """Convolves `x` (n, side, side, inputs) by `w` (3, 3, inputs, outputs), keeping its size."""
    basis = _along(x.shape[1])
    kernel = jnp.asarray(np.kron(basis.kernel, basis.kernel)) @ w.reshape(9, -1)
    kernel = kernel.reshape(-1, *w.shape[2:])

    def of_slice(part: Array) -> Array:
        products = [row @ kernel for row in _to_points(basis.image, part)]
        return _to_pixels(basis.output, products)

    # A row's points then stay in the cache, yet are enough to repay reading the kernel's.
    most = max(w.shape[2:]) // 2
    return lax.map(of_slice, _sliced(x, most)).reshape(*x.shape[:3], -1)


def input_gradient(y: Array, w: Array) -> Array:
    """The adjoint of `forward` in its input: a convolution by the mirrored kernel."""
    return forward(y, lax.optimization_barrier(w[::-1, ::-1].swapaxes(2, 3)))


def kernel_gradient(x: Array, y: Array) -> Array:
    """The adjoint of `forward` in its kernel."""
    basis, shape = _along(x.shape[1]), (3, 3, x.shape[3], y.shape[3])

    def add(total: Array, parts: tuple[Array, Array]) -> tuple[Array, None]:
        rows = _to_points(basis.image, parts[0]), _to_points(basis.output, parts[1])
        for inputs, outputs in zip(*rows, strict=True):
            total += jnp.einsum("pti,pto->pio", inputs, outputs)
        return total, None

    most = 2 * max(shape[2:])  # each row of tiles rewrites the whole total, so it should be long
    zeros = jnp.zeros((len(basis.kernel) ** 2, *shape[2:]), x.dtype)
    total, _ = lax.scan(add, zeros, (_sliced(x, most), _sliced(y, most)))
    to_taps = jnp.asarray(np.kron(basis.kernel, basis.kernel).T)
    return (to_taps @ total.reshape(len(total), -1)).reshape(shape)


def _sliced(images: Array, most: int) -> Array:
    """Slices of the batch, with at most `most` tiles in a row of all their images."""
    tiles = _along(images.shape[1]).image.shape[1]
    return images.reshape(-1, dividing(most // tiles, len(images)), *images.shape[1:])


def _to_points(matrix: np.ndarray, images: Array) -> list[Array]:
    """From (n, side, side, channels) to (pairs of points, tiles, channels) for each row of tiles.

    With the pixels' axes in front, every change of basis is a product over long rows, and its
    result needs no transposition.
    """
    points, tiles, side = matrix.shape
    shape = (points**2, -1, images.shape[3])
    pixels = lax.optimization_barrier(images.transpose(1, 2, 0, 3))
    if tiles == 1:
        return [(np.kron(matrix[:, 0], matrix[:, 0]) @ pixels.reshape(side**2, -1)).reshape(shape)]
    rows = []
    for down, lines in _rows_of_tiles(matrix):
        halfway = down @ pixels[lines].reshape(down.shape[1], -1)
        across = _times_each(matrix.reshape(-1, side), halfway.reshape(points, side, -1))
        rows.append(across.reshape(shape))
    return rows


def _to_pixels(matrix: np.ndarray, rows: list[Array]) -> Array:
    """The adjoint of `_to_points`, for a matrix whose tiles do not overlap."""
    points, tiles, side = matrix.shape
    if tiles == 1:
        both_axes = jnp.asarray(np.kron(matrix[:, 0], matrix[:, 0]).T)
        pixels = both_axes @ rows[0].reshape(points**2, -1)
    else:
        bands = []
        for (down, _), row in zip(_rows_of_tiles(matrix), rows, strict=True):
            halfway = _times_each(
                matrix.reshape(-1, side).T, row.reshape(points, points * tiles, -1)
            )
            bands.append(down.T @ halfway.reshape(points, -1))
        pixels = jnp.concatenate(bands)
    pixels = lax.optimization_barrier(pixels.reshape(side, side, -1, rows[0].shape[2]))
    return pixels.transpose(2, 0, 1, 3)


def _rows_of_tiles(matrix: np.ndarray) -> Iterator[tuple[np.ndarray, slice]]:
    """For each row of tiles: its matrix (points, lines), and which lines of the image it reads."""
    for part in matrix.swapaxes(0, 1):
        used = np.flatnonzero(part.any(0))
        lines = slice(int(used[0]), int(used[-1]) + 1)
        yield part[:, lines], lines


def _times_each(matrix: np.ndarray, stack: Array) -> Array:
    # Without the broadcast, XLA transposes `stack` to make one product of it.
    return jnp.broadcast_to(matrix, (len(stack), *matrix.shape)) @ stack


@functools.cache
def _along(side: int) -> _Basis:
    """For a whole side: `image` and `output` are (points, tiles, side), padding included."""
    basis = {1: _ONE, 2: _TWO}.get(side, _FOUR)
    width, points = basis.output.shape
    tiles = -(-side // width)
    image = np.zeros((points, tiles, tiles * width + 2), np.float32)
    output = np.zeros((points, tiles, tiles * width), np.float32)
    for tile, first in enumerate(range(0, side, width)):
        image[:, tile, first : first + width + 2] = basis.image
        output[:, tile, first : first + width] = basis.output.T
    return _Basis(image[..., 1 : side + 1], basis.kernel.astype(np.float32), output[..., :side])

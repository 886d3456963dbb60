"""3x3 convolutions of stride 1 with a quarter of the products (Lavin and Gray 2016).

Along each axis, fixed matrices take a tile of the image and the kernel to a few points. There the
convolution is one matrix product for each pair of points, and a third matrix leads back. It pays
where there are enough channels for those products to outweigh the three changes of basis.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from specpriv_jax.backend.slicing import dividing

Array = jax.Array
_FEWEST_CHANNELS, _FEWEST_TILES = 64, 32  # the tiles of a whole batch share the kernel's change
_SLICE_VALUES = 2**18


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
    return _through_points(x, w, basis.image, "pti,pio->pto", basis.output)


def input_gradient(y: Array, w: Array) -> Array:
    """The adjoint of `forward` in its input."""
    basis = _along(y.shape[1])
    return _through_points(y, w, basis.output, "pto,pio->pti", basis.image)


def kernel_gradient(x: Array, y: Array) -> Array:
    """The adjoint of `forward` in its kernel."""
    basis, shape = _along(x.shape[1]), (3, 3, x.shape[3], y.shape[3])

    def add(total: Array, parts: tuple[Array, Array]) -> tuple[Array, None]:
        inputs, outputs = _to_points(basis.image, parts[0]), _to_points(basis.output, parts[1])
        return total + jnp.einsum("pti,pto->pio", inputs, outputs), None

    zeros = jnp.zeros((len(basis.kernel) ** 2, *shape[2:]), x.dtype)
    total, _ = lax.scan(add, zeros, (_sliced(x, shape), _sliced(y, shape)))
    to_taps = jnp.asarray(np.kron(basis.kernel, basis.kernel).T)
    return (to_taps @ total.reshape(len(total), -1)).reshape(shape)


def _through_points(
    images: Array, w: Array, there: np.ndarray, product: str, back: np.ndarray
) -> Array:
    """To points by `there`, through the kernel by the einsum `product`, and to pixels by `back`."""
    matrix = _along(images.shape[1]).kernel
    kernel = jnp.asarray(np.kron(matrix, matrix)) @ w.reshape(9, -1)
    kernel = kernel.reshape(-1, *w.shape[2:])

    def of_slice(part: Array) -> Array:
        return _to_pixels(back, jnp.einsum(product, _to_points(there, part), kernel))

    return lax.map(of_slice, _sliced(images, w.shape)).reshape(*images.shape[:3], -1)


def _sliced(images: Array, kernel_shape: tuple[int, ...]) -> Array:
    """Slices whose points stay in the cache, or are at least as many as the kernel's."""
    points, tiles, _ = _along(images.shape[1]).image.shape
    channels = max(kernel_shape[2:])
    most = max(_SLICE_VALUES // (points**2 * channels), channels) // tiles**2
    return images.reshape(-1, dividing(most, len(images)), *images.shape[1:])


def _to_points(matrix: np.ndarray, images: Array) -> Array:
    """From (n, side, side, channels) to (pairs of points, tiles of all images, channels)."""
    points, tiles, side = matrix.shape
    flat = matrix.reshape(-1, side)
    down = flat @ _laid_out(images.transpose(1, 2, 0, 3), side)
    across = flat @ _laid_out(down.reshape(len(flat), side, -1).swapaxes(0, 1), side)
    by_points = across.reshape(points, tiles, points, tiles, -1).transpose(2, 0, 1, 3, 4)
    return _laid_out(by_points, points**2).reshape(points**2, -1, images.shape[3])


def _to_pixels(matrix: np.ndarray, values: Array) -> Array:
    """The adjoint of `_to_points`."""
    points, tiles, side = matrix.shape
    flat = matrix.reshape(-1, side)
    by_columns = values.reshape(points, points, tiles, tiles, -1).transpose(1, 2, 0, 3, 4)
    across = flat.T @ _laid_out(by_columns, len(flat))
    down = flat.T @ _laid_out(across.reshape(side, len(flat), -1).swapaxes(0, 1), len(flat))
    return _laid_out(down, side).reshape(side, side, -1, values.shape[2]).transpose(2, 0, 1, 3)


def _laid_out(x: Array, rows: int) -> Array:
    """As a matrix in memory, so that XLA does not fold its transposition into a slow product."""
    return lax.optimization_barrier(x.reshape(rows, -1))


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

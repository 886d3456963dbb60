"""3x3 convolutions of stride 1 with a quarter of the products (Lavin and Gray 2016).

Along each axis, fixed matrices take a tile of the image and the kernel to a few points. There the
convolution is one matrix product for each pair of points, and a third matrix leads back. It pays
where there are enough channels for those products to outweigh the three changes of basis.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from specpriv_jax.engine.backend.arithmetic import combined, joined, padded, windows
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
    tiles, points = _tiles(height), len(_basis(height).kernel)
    enough = min(inputs, outputs) >= _FEWEST_CHANNELS and count * tiles**2 >= _FEWEST_TILES
    return enough and 2 * (points * tiles) ** 2 <= (side * height) ** 2


def forward(x: Array, w: Array) -> Array:
    """Convolves `x` (n, side, side, inputs) by `w` (3, 3, inputs, outputs), keeping its size."""
    side, basis, tiles = x.shape[1], _basis(x.shape[1]), _tiles(x.shape[1])
    width, points = basis.output.shape
    kernel = (_from_taps(basis) @ w.reshape(9, -1)).reshape(-1, *w.shape[2:])

    def of_slice(part: Array) -> Array:
        products = _to_points(basis.image, part, pad=1) @ kernel
        products = products.reshape(points, points, len(part), tiles, tiles, -1)
        lines = jnp.stack(combined(basis.output, products), axis=4)
        y = joined(combined(basis.output, lines), axis=2)
        return y.reshape(len(part), tiles * width, tiles * width, -1)[:, :side, :side]

    return lax.map(of_slice, _sliced(x, w.shape)).reshape(*x.shape[:3], -1)


def input_gradient(y: Array, w: Array) -> Array:
    """The adjoint of `forward` in its input: a convolution by the mirrored kernel."""
    return forward(y, lax.optimization_barrier(w[::-1, ::-1].swapaxes(2, 3)))


def kernel_gradient(x: Array, y: Array) -> Array:
    """The adjoint of `forward` in its kernel."""
    basis, shape = _basis(x.shape[1]), (3, 3, x.shape[3], y.shape[3])

    def add(total: Array, parts: tuple[Array, Array]) -> tuple[Array, None]:
        inputs = _to_points(basis.image, parts[0], pad=1)
        outputs = _to_points(basis.output.T, parts[1], pad=0)
        return total + jnp.einsum("pti,pto->pio", inputs, outputs), None

    zeros = jnp.zeros((len(basis.kernel) ** 2, *shape[2:]), x.dtype)
    total, _ = lax.scan(add, zeros, (_sliced(x, shape), _sliced(y, shape)))
    return (_from_taps(basis).T @ total.reshape(len(total), -1)).reshape(shape)


def _basis(side: int) -> _Basis:
    return {1: _ONE, 2: _TWO}.get(side, _FOUR)


def _tiles(side: int) -> int:
    return -(-side // len(_basis(side).output))


def _sliced(images: Array, kernel_shape: tuple[int, ...]) -> Array:
    """Slices whose points stay in the cache, yet are enough to repay reading the kernel's."""
    most = 2 * max(kernel_shape[2:]) // _tiles(images.shape[1]) ** 2
    return images.reshape(-1, dividing(most, len(images)), *images.shape[1:])


def _to_points(matrix: np.ndarray, images: Array, pad: int) -> Array:
    """From (n, side, side, channels) to (pairs of points, tiles, channels).

    `matrix` reads a tile and `pad` pixels on either side. A pair's point along the width is first.
    """
    length = matrix.shape[1]
    width = length - 2 * pad
    wide = padded(images, pad, pad + -images.shape[1] % width)
    down = jnp.stack(combined(matrix, windows(wide, length, width, axis=1)))
    across = jnp.stack(combined(matrix, windows(down, length, width, axis=3)))
    return across.reshape(len(matrix) ** 2, -1, images.shape[3])


def _from_taps(basis: _Basis) -> Array:
    """The matrix from a kernel's nine taps to its pairs of points."""
    both_axes = np.einsum("pi,qj->qpij", basis.kernel, basis.kernel)
    return jnp.asarray(both_axes.reshape(-1, 9), jnp.float32)

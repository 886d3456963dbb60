"""A convolutional layer for inference, in the forms that run fastest on a CPU."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

from specpriv_jax.engine.backend import compute
from specpriv_jax.engine.backend.conv import convolve
from specpriv_jax.engine.backend.cpu_conv import LAYOUT

Array = jax.Array
_WIDE = 64  # channels, from which these forms pay
_SMALL = 4  # the side of a map on which transforming the kernel costs more than it saves


class FrozenConv(nn.Module):
    """A square convolution of NHWC images with a bias, padded to divide their sides by `stride`."""

    shape: tuple[int, int, int, int]  # of the kernel, HWIO
    stride: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.param("kernel", nn.initializers.zeros, self.shape)
        bias = self.param("bias", nn.initializers.zeros, self.shape[-1:])
        plain = compute.native() or compute.precision.value != "float32" or len(bias) < _WIDE
        y = _plain(x, kernel, self.stride) if plain else _fastest(x, kernel, self.stride)
        return y + bias[None, None, None]


def _plain(x: Array, w: Array, stride: int) -> Array:
    return convolve(x, w, stride, len(w) // 2)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _fastest(x: Array, w: Array, stride: int) -> Array:
    if (len(w), stride) == (7, 2):
        return _folded(x, w)
    if (len(w), stride) == (3, 1) and x.shape[1] > _SMALL:
        return _winograd(x, w)
    return _plain(x, w, stride)


@_fastest.defjvp
def _tangent(stride: int, given: tuple[Array, Array], changes: tuple[Array, Array]) -> tuple:
    """The plain form has the faster derivatives."""
    plain = functools.partial(_plain, stride=stride)
    return _fastest(*given, stride), jax.jvp(plain, given, changes)[1]


def _folded(x: Array, w: Array) -> Array:
    """7 x 7 at stride 2, as 4 x 4 at stride 1 over squares of four pixels."""

    def squares(y: Array) -> Array:
        count, height, width = y.shape[:3]
        y = y.reshape(count, height // 2, 2, width // 2, -1).swapaxes(2, 3)
        return lax.optimization_barrier(y.reshape(count, height // 2, width // 2, -1))

    margins = [(3, 3 + side % 2) for side in x.shape[1:3]]
    x = lax.optimization_barrier(jnp.pad(x, [(0, 0), *margins, (0, 0)]))
    kernel = squares(jnp.pad(w, ((0, 1), (0, 1), (0, 0), (0, 0)))[None])
    return convolve(squares(x), kernel.reshape(4, 4, -1, w.shape[-1]), 1, 0)


def _winograd(x: Array, w: Array) -> Array:
    """3 x 3 by Winograd's F(2, 3): two rows of the output from four products, instead of six."""
    count, height, width, _ = x.shape
    pairs = -(-height // 2)
    x = jnp.pad(x, ((0, 0), (1, 1 + height % 2), (0, 0), (0, 0)))
    a, b, c, d = (lax.slice_in_dim(x, i, i + 2 * pairs - 1, 2, axis=1) for i in range(4))
    rows = (a - c, b + c, c - b, b - d)
    kernels = (w[0], (w[0] + w[1] + w[2]) / 2, (w[0] - w[1] + w[2]) / 2, w[2])
    p, q, r, s = (
        lax.conv_general_dilated(row, kernel[None], (1, 1), [(0, 0), (1, 1)], None, None, LAYOUT)
        for row, kernel in zip(rows, kernels, strict=True)
    )
    y = jnp.stack([p + q + r, q - r - s], axis=2)
    return y.reshape(count, 2 * pairs, width, -1)[:, :height]

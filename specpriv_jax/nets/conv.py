"""Convolutional layers, native or in the CPU's fast forms. Both share one set of weights."""

import flax.linen as nn
import jax
from jax import lax

from specpriv_jax.backend import compute
from specpriv_jax.backend.cpu_conv import LAYOUT, fast_conv, fast_conv_transpose

Array = jax.Array


def native_conv(x: Array, w: Array, stride: int, pad: int) -> Array:
    return lax.conv_general_dilated(x, w, (stride,) * 2, [(pad, pad)] * 2, dimension_numbers=LAYOUT)


def native_conv_transpose(y: Array, w: Array, stride: int, pad: int) -> Array:
    """The adjoint of `native_conv` with the same kernel; it enlarges by `stride`."""
    before = w.shape[0] - 1 - pad
    kernel = w[::-1, ::-1].swapaxes(2, 3)
    padding = [(before, stride - 1 + pad)] * 2
    return lax.conv_general_dilated(
        y, kernel, (1, 1), padding, lhs_dilation=(stride, stride), dimension_numbers=LAYOUT
    )


def convolve(x: Array, w: Array, stride: int, pad: int) -> Array:
    """A square convolution of NHWC by HWIO, in the form that suits the device."""
    return compute.mixed(native_conv if compute.native() else fast_conv, x, w, stride, pad)


class Conv(nn.Module):
    """A square convolution, padded to divide the image's sides by `stride`."""

    features: int
    side: int = 3
    stride: int = 1
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = (self.side, self.side, x.shape[-1], self.features)
        kernel = self.param("kernel", nn.initializers.he_uniform(), shape)
        y = convolve(x, kernel, self.stride, (self.side - 1) // 2)
        if not self.use_bias:
            return y
        return y + self.param("bias", nn.initializers.zeros, (self.features,))[None, None, None]


class Upsample(nn.Module):
    """A 4x4 transposed convolution that doubles the image's sides."""

    features: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = (4, 4, self.features, x.shape[-1])
        kernel = self.param("kernel", nn.initializers.he_uniform(in_axis=-1, out_axis=-2), shape)
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        enlarge = native_conv_transpose if compute.native() else fast_conv_transpose
        return compute.mixed(enlarge, x, kernel, 2, 1) + bias[None, None, None]

"""Convolutions with a fast path for CPUs. Both paths share one set of weights.

XLA's own gradients of a convolution are very slow on a CPU. The fast path writes each of them as
a plain forward convolution in the one layout (NHWC, HWIO) that has a tuned kernel. It is a
`custom_vjp`, so it offers reverse-mode differentiation only.
"""

import functools
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

Array = jax.Array
_LAYOUT = ("NHWC", "HWIO", "NHWC")


def _plain(
    x: Array, w: Array, stride: int, padding: Sequence[tuple[int, int]], dilation: int = 1
) -> Array:
    return lax.conv_general_dilated(
        x, w, (stride, stride), padding, rhs_dilation=(dilation,) * 2, dimension_numbers=_LAYOUT
    )


def _tuned(
    x: Array, w: Array, stride: int, padding: Sequence[tuple[int, int]], dilation: int = 1
) -> Array:
    # XLA swaps a kernel with an input that is no larger, into a form with no tuned CPU kernel.
    if w.shape[0] * w.shape[1] >= x.shape[1] * x.shape[2]:
        margins = [(0, 0, 0), *((low, high, 0) for low, high in padding), (0, 0, 0)]
        x = lax.optimization_barrier(lax.pad(x, jnp.zeros((), x.dtype), margins))
        padding = [(0, 0)] * 2
    return _plain(x, w, stride, padding, dilation)


def native_conv(x: Array, w: Array, stride: int, pad: int) -> Array:
    return _plain(x, w, stride, [(pad, pad)] * 2)


def native_conv_transpose(y: Array, w: Array, stride: int, pad: int) -> Array:
    """The adjoint of `native_conv` with the same kernel; it enlarges by `stride`."""
    before = w.shape[0] - 1 - pad
    kernel = w[::-1, ::-1].swapaxes(2, 3)
    padding = [(before, stride - 1 + pad)] * 2
    return lax.conv_general_dilated(
        y, kernel, (1, 1), padding, lhs_dilation=(stride, stride), dimension_numbers=_LAYOUT
    )


def _adjoint(y: Array, w: Array, stride: int, pad: int, size: Sequence[int]) -> Array:
    """The input gradient: a stride-1 convolution for all sub-pixel phases, then depth-to-space."""
    side, _, inputs, outputs = w.shape
    taps = -(-side // stride)
    spare = taps * stride - side
    kernel = jnp.pad(w, ((0, spare), (0, spare), (0, 0), (0, 0)))
    kernel = kernel.reshape(taps, stride, taps, stride, inputs, outputs)[::-1, :, ::-1]
    kernel = kernel.transpose(0, 2, 5, 1, 3, 4).reshape(taps, taps, outputs, -1)
    skipped, offset = divmod(pad, stride)
    padding = [
        (taps - 1 - skipped, -(-(pad + wanted) // stride) - given)
        for wanted, given in zip(size, y.shape[1:3], strict=True)
    ]
    phases = _tuned(y, lax.optimization_barrier(kernel), 1, padding)
    count, height, width, _ = phases.shape
    x = phases.reshape(count, height, width, stride, stride * inputs).swapaxes(2, 3)
    x = x.reshape(count, height * stride, width * stride, inputs)
    return x[:, offset : offset + size[0], offset : offset + size[1]]


def _kernel_gradient(x: Array, y: Array, side: int, stride: int, pad: int) -> Array:
    """Convolves the input with the output gradient, batch and channel axes exchanged."""
    padding = [
        (pad, (produced - 1) * stride + side - given - pad)
        for given, produced in zip(x.shape[1:3], y.shape[1:3], strict=True)
    ]
    # The barriers stop XLA from folding the transposes back into a slow layout.
    x = lax.optimization_barrier(x.transpose(3, 1, 2, 0))
    y = lax.optimization_barrier(y.transpose(1, 2, 0, 3))
    return lax.optimization_barrier(_tuned(x, y, 1, padding, stride)).transpose(1, 2, 0, 3)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def fast_conv(x: Array, w: Array, stride: int, pad: int) -> Array:
    return _tuned(x, w, stride, [(pad, pad)] * 2)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def fast_conv_transpose(y: Array, w: Array, stride: int, pad: int) -> Array:
    return _adjoint(y, w, stride, pad, (y.shape[1] * stride, y.shape[2] * stride))


def _conv_backward(stride: int, pad: int, saved: tuple[Array, Array], g: Array) -> tuple:
    x, w = saved
    return _adjoint(g, w, stride, pad, x.shape[1:3]), _kernel_gradient(x, g, len(w), stride, pad)


def _transpose_backward(stride: int, pad: int, saved: tuple[Array, Array], g: Array) -> tuple:
    y, w = saved
    return fast_conv(g, w, stride, pad), _kernel_gradient(g, y, len(w), stride, pad)


fast_conv.defvjp(lambda x, w, s, p: (fast_conv(x, w, s, p), (x, w)), _conv_backward)
fast_conv_transpose.defvjp(
    lambda y, w, s, p: (fast_conv_transpose(y, w, s, p), (y, w)), _transpose_backward
)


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
        convolve = fast_conv if jax.default_backend() == "cpu" else native_conv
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
        convolve = fast_conv_transpose if jax.default_backend() == "cpu" else native_conv_transpose
        return convolve(x, kernel, 2, 1) + bias[None, None, None]

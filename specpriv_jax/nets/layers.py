"""The layers that networks share. Their weights are the same on every kind of device."""

import functools
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from specpriv_jax.engine.backend import compute
from specpriv_jax.engine.backend.conv import convolve, convolve_transposed

Dense = functools.partial(
    nn.Dense, dot_general=functools.partial(compute.mixed, jax.lax.dot_general)
)


def as_float(images: Array) -> Array:
    """uint8 pixels scaled to [0, 1]; floats are taken to be so already."""
    return images / jnp.float32(255) if images.dtype == jnp.uint8 else jnp.asarray(images)


def rectify(x: Array, negative_slope: float) -> Array:
    """A leaky ReLU, or at a slope of 0 the plain one, which costs less."""
    return nn.leaky_relu(x, negative_slope) if negative_slope else nn.relu(x)


class Conv(nn.Module):
    """A square convolution of NHWC images, padded to divide their sides by `stride`."""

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
    """A 4x4 transposed convolution that doubles the sides of NHWC images."""

    features: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = (4, 4, self.features, x.shape[-1])
        kernel = self.param("kernel", nn.initializers.he_uniform(in_axis=-1, out_axis=-2), shape)
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        return convolve_transposed(x, kernel, stride=2, pad=1) + bias[None, None, None]


class Mlp(nn.Module):
    """Dense layers from anything of shape (n, ...) to (n, outputs)."""

    hidden: Sequence[int]
    outputs: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = x.reshape(len(x), -1)
        for width in self.hidden:
            x = nn.silu(Dense(width)(x))  # ReLUs die for good under a high KL weight
        return Dense(self.outputs)(x)


class Pyramid(nn.Module):
    """One halving convolution of NHWC images for each width, flattened to (n, features)."""

    widths: Sequence[int]
    side: int = 3
    negative_slope: float = 0.0

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for index, width in enumerate(self.widths):
            side = self.side if index else 4
            x = Conv(width, side if x.shape[1] > 1 else 1, stride=2)(x)
            x = rectify(x, self.negative_slope)
        return x.reshape(len(x), -1)

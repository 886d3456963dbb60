"""Convolutional layers. Their weights are the same on every device."""

import flax.linen as nn
import jax

from specpriv_jax.engine.backend.conv import convolve, convolve_transposed

__all__ = ["Conv", "Upsample", "convolve"]
Array = jax.Array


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

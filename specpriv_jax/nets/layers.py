"""Stacks of layers that several networks share."""

import functools
from collections.abc import Sequence

import flax.linen as nn
import jax

from specpriv_jax.engine.backend import compute
from specpriv_jax.nets.conv import Conv

Array = jax.Array
Dense = functools.partial(
    nn.Dense, dot_general=functools.partial(compute.mixed, jax.lax.dot_general)
)


def rectify(x: Array, negative_slope: float) -> Array:
    """A leaky ReLU, or at a slope of 0 the plain one, which costs less."""
    return nn.leaky_relu(x, negative_slope) if negative_slope else nn.relu(x)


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

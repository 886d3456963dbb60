"""Plain operations, in forms that XLA runs well on a CPU."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from specpriv_jax.engine.backend import compute


def example_sums(x: Array) -> Array:
    """The sum over all axes but the first: (n, ...) to (n,)."""
    # XLA's CPU sum runs along the short channel axis, and would take most of a small model's step.
    rows = x.reshape(len(x), -1)
    return jnp.dot(rows, jnp.ones(rows.shape[1]), precision="highest")


@jax.custom_jvp
def softplus(x: Array) -> Array:
    """log(1 + e^x)"""
    # XLA vectorises log on a CPU but not log1p, which would take half of a small model's step.
    return jnp.maximum(x, 0) + jnp.log(1 + jnp.exp(-jnp.abs(x)))


softplus.defjvps(lambda tangent, _, x: tangent * jax.nn.sigmoid(x))


def max_pool(x: Array) -> Array:
    """The largest value of each 3x3 window of NHWC images, at stride 2 and padded by 1."""
    # On a CPU, XLA's own gradient of it costs as much as three of ResNet's convolutions.
    if compute.native():
        return nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
    return _along(_along(x, axis=2), axis=1)


def _along(x: Array, axis: int) -> Array:
    """Of equal values the first one gets the gradient, as in XLA's own."""

    def padded(x: Array, before: int, after: int) -> Array:
        margins = [(before, after, 0) if each == axis else (0, 0, 0) for each in range(x.ndim)]
        return jax.lax.pad(x, jnp.array(-jnp.inf, x.dtype), margins)

    x = padded(x, 0, x.shape[axis] % 2)
    pairs = x.reshape(*x.shape[:axis], -1, 2, *x.shape[axis + 1 :])
    centre, following = jnp.unstack(pairs, axis=axis + 1)
    preceding = padded(following, 1, -1)
    best = jnp.where(preceding >= centre, preceding, centre)
    return jnp.where(following > best, following, best)

"""ResNet's pooling. On a CPU, XLA's gradient of it costs as much as three of its convolutions."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from specpriv_jax.engine.backend import compute

Array = jax.Array


def max_pool(x: Array) -> Array:
    """The largest value of each 3x3 window of NHWC images, at stride 2 and padded by 1."""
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

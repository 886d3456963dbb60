"""Plain operations, in forms that XLA runs well on a CPU."""

from collections.abc import Iterable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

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


def padded(x: Array, before: int, after: int) -> Array:
    """NHWC images with zeros `before` and `after` their rows and columns."""
    # `jnp.pad` would be fused with whatever makes `x`, and keep that from being vectorised.
    for axis in (2, 1):
        shapes = [(*x.shape[:axis], length, *x.shape[axis + 1 :]) for length in (before, after)]
        first, last = (jnp.zeros(shape, x.dtype) for shape in shapes)
        x = jnp.concatenate([first, x, last], axis)
    return x


def joined(parts: Sequence[Array], axis: int) -> Array:
    """`parts` one after another, each with its axes from `axis` on flattened into one."""
    # Along any but the last axis, XLA would fuse the joining into what follows, as slow branches.
    return jnp.concatenate([part.reshape(*part.shape[:axis], -1) for part in parts], axis)


def shifted(x: Array, by: int, axis: int) -> Array:
    """`x` moved `by` places towards the end of `axis`, with zeros moving in."""
    margins = [(by, -by, 0) if each == axis else (0, 0, 0) for each in range(x.ndim)]
    return lax.pad(x, jnp.zeros((), x.dtype), margins)


def windows(x: Array, length: int, step: int, axis: int) -> list[Array]:
    """The first elements of all windows along `axis`, then their second ones, and so on."""
    span = x.shape[axis] - length + 1
    return [lax.slice_in_dim(x, first, first + span, step, axis) for first in range(length)]


def combined(matrix: np.ndarray, parts: Iterable[Array]) -> list[Array]:
    """A small `matrix` times `parts`, as sums. Stacked, they are one vectorised pass."""
    parts, sums = list(parts), []
    for row in matrix.tolist():
        first, *rest = (factor * x for factor, x in zip(row, parts, strict=True) if factor)
        sums.append(sum(rest, first))
    return sums


def max_pool(x: Array) -> Array:
    """The largest value of each 3x3 window of NHWC images, at stride 2 and padded by 1."""
    # On a CPU, XLA's own gradient of it costs as much as three of ResNet's convolutions.
    if compute.native():
        return nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
    return _along(_along(x, axis=2), axis=1)


def _along(x: Array, axis: int) -> Array:
    """Of equal values the first one gets the gradient, as in XLA's own."""

    def widened(x: Array, before: int, after: int) -> Array:
        margins = [(before, after, 0) if each == axis else (0, 0, 0) for each in range(x.ndim)]
        return lax.pad(x, jnp.array(-jnp.inf, x.dtype), margins)

    x = widened(x, 0, x.shape[axis] % 2)
    pairs = x.reshape(*x.shape[:axis], -1, 2, *x.shape[axis + 1 :])
    centre, following = jnp.unstack(pairs, axis=axis + 1)
    preceding = widened(following, 1, -1)
    best = jnp.where(preceding >= centre, preceding, centre)
    return jnp.where(following > best, following, best)

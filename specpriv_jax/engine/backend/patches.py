"""Convolution as one matrix product of patches, whose gradients are matrix products too.

On a CPU it beats a true convolution where the patches are cheap to gather: where the output has
few pixels, and for the gradient by an input of few channels.
"""

import jax.numpy as jnp
from jax import Array, lax

from specpriv_jax.engine.backend.thin import THIN


def patch_conv(x: Array, w: Array, stride: int, pad: int) -> Array:
    """Convolves `x` (n, height, width, inputs) by `w` (side, side, inputs, outputs)."""
    rows, columns = ((size + 2 * pad - len(w)) // stride + 1 for size in x.shape[1:3])
    x = _padded(x, pad)
    if stride > 1 and x.shape[-1] <= THIN:  # copying a few channels at a time is slow
        w = _fold(w[None], stride)[0]
        x, stride = lax.optimization_barrier(_fold(x, stride)), 1
    reach = (rows - 1) * stride + 1, (columns - 1) * stride + 1
    taps = [
        lax.slice(
            x,
            (0, i, j, 0),
            (len(x), i + reach[0], j + reach[1], x.shape[3]),
            (1, stride, stride, 1),
        )
        for i in range(len(w))
        for j in range(len(w))
    ]
    patches = lax.optimization_barrier(jnp.concatenate(taps, axis=3).reshape(-1, w[..., 0].size))
    return (patches @ w.reshape(-1, w.shape[-1])).reshape(len(x), rows, columns, -1)


def _padded(x: Array, pad: int) -> Array:
    # `jnp.pad` would be fused with whatever makes `x`, and keep that from being vectorised.
    count, height, width, channels = x.shape
    zeros = jnp.zeros((count, height + 2 * pad, width + 2 * pad, channels), x.dtype)
    return lax.dynamic_update_slice(lax.optimization_barrier(zeros), x, (0, pad, pad, 0))


def _fold(x: Array, stride: int) -> Array:
    """Space to depth: each square of `stride` pixels along axes 1 and 2 goes into axis 3."""
    margins = [(0, -size % stride if axis in (1, 2) else 0) for axis, size in enumerate(x.shape)]
    x = jnp.pad(x, margins)
    count, height, width, channels, *rest = x.shape
    x = x.reshape(count, height // stride, stride, width // stride, stride * channels, *rest)
    return x.swapaxes(2, 3).reshape(count, height // stride, width // stride, -1, *rest)

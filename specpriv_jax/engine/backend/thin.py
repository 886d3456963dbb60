"""Convolutions of pictures, whose few channels do not fill the CPU's vectors."""

import jax.numpy as jnp
from jax import Array, lax

from specpriv_jax.engine.backend.slicing import dividing

THIN = 4  # channels
_FULL_OUTPUTS = 64  # with fewer, XLA's kernel for thin inputs is four times slower with AVX-512


def forward(x: Array, w: Array, stride: int, pad: int) -> Array:
    """Convolves `x` (n, height, width, inputs) by `w` (side, side, inputs, outputs).

    Neighbouring output pixels become channels of one, through shifted copies of the kernel.
    """
    columns = (x.shape[2] + 2 * pad - len(w)) // stride + 1
    group = dividing(-(-_FULL_OUTPUTS // w.shape[3]), columns)
    spare = (group - 1) * stride
    shifts = range(0, spare + 1, stride)
    copies = [jnp.pad(w, ((0, 0), (shift, spare - shift), (0, 0), (0, 0))) for shift in shifts]
    y = lax.conv_general_dilated(
        x,
        lax.optimization_barrier(jnp.concatenate(copies, axis=3)),
        (stride, stride * group),
        [(pad, pad)] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )
    return y.reshape(*y.shape[:2], columns, -1)


def kernel_gradient(x: Array, y: Array, stride: int, pad: int, side: int) -> Array:
    """The adjoint of `forward` in its kernel, as a product of patches.

    They are cut from a plane for each channel and sub-pixel phase, so whole lines are copied.
    """
    (count, rows, columns, outputs), channels = y.shape, x.shape[3]
    taps = -(-side // stride)
    height, width = rows + taps - 1, columns + taps - 1
    margins = (
        (0, 0, 0),
        (pad, height * stride - x.shape[1] - pad, 0),
        (pad * channels, (width * stride - x.shape[2] - pad) * channels, 0),
    )
    lines = lax.pad(x.reshape(*x.shape[:2], -1), jnp.zeros((), x.dtype), margins)
    phases = lax.optimization_barrier(lines).reshape(count, height, stride, width, -1)
    planes = lax.optimization_barrier(phases.transpose(2, 4, 0, 1, 3))
    planes = planes.reshape(-1, count, height, width)
    cuts = [planes[..., i : i + rows, j : j + columns] for i in range(taps) for j in range(taps)]
    patches = lax.optimization_barrier(jnp.concatenate(cuts))
    w = patches.reshape(len(patches), -1) @ y.reshape(-1, outputs)
    w = w.reshape(taps, taps, stride, stride, channels, outputs).swapaxes(1, 2)
    return w.reshape(taps * stride, taps * stride, channels, outputs)[:side, :side]

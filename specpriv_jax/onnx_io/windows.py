"""ONNX's convolution and pooling. They take and give NCHW, and compute in NHWC."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from specpriv_jax.backend.cpu_conv import LAYOUT
from specpriv_jax.nets.conv import convolve

Array = jax.Array


class Window(NamedTuple):
    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    padding: Sequence[tuple[int, int]]

    @property
    def spans(self) -> list[int]:
        return (np.subtract(self.kernel, 1) * self.dilations + 1).tolist()

    def rounded_up(self, x: Array) -> "Window":
        """Adds a last, partial window, unless it would start in the padding."""
        wider, axes = [], zip(x.shape[1:3], self.spans, self.strides, self.padding, strict=True)
        for size, span, stride, (low, high) in axes:
            last = -(-(size + low + high - span) // stride) * stride
            wider.append((low, high if last >= size + low else last + span - size - low))
        return self._replace(padding=wider)

    def taps(self, x: Array, fill: float) -> list[Array]:
        """For each place in the window, the input there for every output pixel."""
        x = jnp.pad(x, [(0, 0), *self.padding, (0, 0)], constant_values=fill)
        reach, found = np.array(x.shape[1:3]) - self.spans + 1, []
        for place in itertools.product(*map(range, self.kernel)):
            start = np.multiply(place, self.dilations)
            limit = (len(x), *(start + reach).tolist(), x.shape[3])
            found.append(lax.slice(x, (0, *start.tolist(), 0), limit, (1, *self.strides, 1)))
        return found


def conv(x: Array, w: Array, bias: Array | None = None, *, group: int = 1, **rest: Any) -> Array:
    x, w = _channels_last(x), w.transpose(2, 3, 1, 0)
    rest["kernel_shape"] = w.shape[:2]
    kernel, strides, dilations, padding = window = _window(x, **rest)
    square = all(len(set(pair)) == 1 for pair in (kernel, strides, [*padding[0], *padding[1]]))
    if group == 1 and square and max(dilations) == 1:
        y = convolve(x, w, strides[0], padding[0][0])
    elif group == x.shape[-1] == w.shape[-1]:  # XLA's depthwise convolution is very slow on a CPU
        y = functools.reduce(jnp.add, map(jnp.multiply, window.taps(x, 0), w.reshape(-1, group)))
    else:
        y = lax.conv_general_dilated(x, w, strides, padding, None, dilations, LAYOUT, group)
    return (y if bias is None else y + bias).transpose(0, 3, 1, 2)


def max_pool(x: Array, *, ceil_mode: int = 0, storage_order: int = 0, **rest: Any) -> Array:
    x = _channels_last(x)
    window = _window(x, **rest)
    taps = (window.rounded_up(x) if ceil_mode else window).taps(x, -np.inf)
    # `maximum` would split the gradient between ties; PyTorch gives it to the first.
    return functools.reduce(lambda a, b: jnp.where(b > a, b, a), taps).transpose(0, 3, 1, 2)


def average_pool(x: Array, *, ceil_mode: int = 0, count_include_pad: int = 0, **rest: Any) -> Array:
    x = _channels_last(x)
    given = _window(x, **rest)
    window = given.rounded_up(x) if ceil_mode else given
    ones = jnp.ones((1, *x.shape[1:3], 1))
    counted = jnp.pad(ones, [(0, 0), *given.padding, (0, 0)], constant_values=count_include_pad)
    extra = [(0, wide[1] - own[1]) for wide, own in zip(window.padding, given.padding, strict=True)]
    total = functools.reduce(jnp.add, window.taps(x, 0))
    count = functools.reduce(jnp.add, window._replace(padding=extra).taps(counted, 0))
    return (total / count).transpose(0, 3, 1, 2)


def _channels_last(x: Array) -> Array:
    if x.ndim != 4:
        raise ValueError("only two-dimensional convolution and pooling are supported")
    return x.transpose(0, 2, 3, 1)


def _window(
    x: Array,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (1, 1),
    dilations: Sequence[int] = (1, 1),
    pads: Sequence[int] = (0, 0, 0, 0),
    auto_pad: str = "NOTSET",
) -> Window:
    window = Window(kernel_shape, strides, dilations, list(zip(pads[:2], pads[2:], strict=True)))
    if auto_pad == "NOTSET":
        return window
    rule = auto_pad.removesuffix("_UPPER")
    return window._replace(padding=lax.padtype_to_pads(x.shape[1:3], window.spans, strides, rule))

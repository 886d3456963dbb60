"""ONNX's convolution and pooling. They take and give NCHW, and compute in NHWC."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from specpriv_jax.engine.backend.cpu_conv import LAYOUT
from specpriv_jax.nets.conv import convolve

Array = jax.Array
_MOST_TAPS = 25  # places of a max pool's window that are written out one by one


class Window(NamedTuple):
    """A sliding window. Each field has a value for the height and one for the width."""

    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    padding: Sequence[tuple[int, int]]

    @property
    def spans(self) -> list[int]:
        """How many pixels it reaches over."""
        return (np.subtract(self.kernel, 1) * self.dilations + 1).tolist()

    def clipped(self, x: Array) -> "Window":
        """No larger than the padded input. Some exports pool globally by a huge window."""
        padded = np.add(x.shape[1:3], np.sum(self.padding, axis=1))
        fitting = (padded - 1) // self.dilations + 1
        return self._replace(kernel=np.minimum(self.kernel, fitting).tolist())

    def rounded_up(self, x: Array) -> "Window":
        """Adds a last, partial window, unless it would start in the padding."""
        wider, axes = [], zip(x.shape[1:3], self.spans, self.strides, self.padding, strict=True)
        for size, span, stride, (low, high) in axes:
            last_start = math.ceil((size + low + high - span) / stride) * stride
            is_inside = last_start < size + low
            wider.append((low, last_start + span - size - low if is_inside else high))
        return self._replace(padding=wider)

    def reduce(self, x: Array, start: float, combine: Callable[..., Array]) -> Array:
        """Combines the values under each window of x (n, height, width, channels)."""
        kernel, strides, dilations = ((1, *pair, 1) for pair in self[:3])
        padding = [(0, 0), *self.padding, (0, 0)]
        return lax.reduce_window(x, start, combine, kernel, strides, padding, None, dilations)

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
    """Conv, with a kernel `w` of shape (outputs, inputs / group, height, width)."""
    x, w = _channels_last(x), w.transpose(2, 3, 1, 0)
    rest["kernel_shape"] = w.shape[:2]
    kernel, strides, dilations, padding = window = _window(x, **rest)
    margins = [*padding[0], *padding[1]]
    is_square = all(len(set(values)) == 1 for values in (kernel, strides, margins))
    if group == 1 and is_square and max(dilations) == 1:
        y = convolve(x, w, strides[0], margins[0])
    elif group == x.shape[-1] == w.shape[-1]:  # XLA's depthwise convolution is very slow on a CPU
        products = map(jnp.multiply, window.taps(x, 0), w.reshape(-1, group))
        y = functools.reduce(jnp.add, products)
    else:
        y = lax.conv_general_dilated(x, w, strides, padding, None, dilations, LAYOUT, group)
    return _channels_first(y if bias is None else y + bias)


def max_pool(x: Array, *, ceil_mode: int = 0, storage_order: int = 0, **rest: Any) -> Array:
    """MaxPool, without its indices."""
    x = _channels_last(x)
    window = _window(x, **rest).clipped(x)
    window = window.rounded_up(x) if ceil_mode else window
    if math.prod(window.kernel) > _MOST_TAPS:
        return _channels_first(window.reduce(x, -np.inf, lax.max))
    # On a CPU, the gradient of this is many times faster than that of `reduce_window`. Of equal
    # values the first gets it, as in PyTorch.
    largest, *others = window.taps(x, -np.inf)
    for tap in others:
        largest = jnp.where(tap > largest, tap, largest)
    return _channels_first(largest)


def average_pool(x: Array, *, ceil_mode: int = 0, count_include_pad: int = 0, **rest: Any) -> Array:
    """AveragePool. The padding may count towards the mean; what `ceil_mode` adds never does."""
    x = _channels_last(x)
    given = _window(x, **rest).clipped(x)
    window = given.rounded_up(x) if ceil_mode else given
    ones = np.ones((1, *x.shape[1:3], 1), np.float32)
    counted = np.pad(ones, [(0, 0), *given.padding, (0, 0)], constant_values=count_include_pad)
    added = [(0, wide[1] - own[1]) for wide, own in zip(window.padding, given.padding, strict=True)]
    counts = window._replace(padding=added).reduce(jnp.asarray(counted), 0.0, lax.add)
    return _channels_first(window.reduce(x, 0.0, lax.add) / counts)


def _channels_last(x: Array) -> Array:
    if x.ndim != 4:
        raise ValueError("only two-dimensional convolution and pooling are supported")
    return x.transpose(0, 2, 3, 1)


def _channels_first(x: Array) -> Array:
    return x.transpose(0, 3, 1, 2)


def _window(
    x: Array,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (1, 1),
    dilations: Sequence[int] = (1, 1),
    pads: Sequence[int] = (0, 0, 0, 0),
    auto_pad: str = "NOTSET",
) -> Window:
    """The window that a node's attributes describe."""
    window = Window(kernel_shape, strides, dilations, list(zip(pads[:2], pads[2:], strict=True)))
    if auto_pad == "NOTSET":
        return window
    rule = auto_pad.removesuffix("_UPPER")
    return window._replace(padding=lax.padtype_to_pads(x.shape[1:3], window.spans, strides, rule))

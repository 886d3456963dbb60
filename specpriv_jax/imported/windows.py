"""ONNX's convolution and pooling. They take and give NCHW, and compute in NHWC."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from specpriv_jax.nets import conv as convolutions

Array = jax.Array
Padding = list[tuple[int, int]]


def conv(x: Array, w: Array, bias: Array | None = None, *, group: int = 1, **window: Any) -> Array:
    x, w = _channels_last(x), w.transpose(2, 3, 1, 0)
    kernel, strides, dilations, padding = _window(x, **{**window, "kernel_shape": w.shape[:2]})
    square = all(len(set(pair)) == 1 for pair in (kernel, strides, [*padding[0], *padding[1]]))
    if group == 1 and square and dilations == (1, 1):
        y = convolutions.convolve(x, w, strides[0], padding[0][0])
    elif group == x.shape[-1] == w.shape[-1]:  # XLA's depthwise convolution is very slow on a CPU
        taps = zip(
            _taps(x, kernel, strides, dilations, padding, 0), w.reshape(-1, group), strict=True
        )
        y = functools.reduce(jnp.add, (tap * weight for tap, weight in taps))
    else:
        layout = ("NHWC", "HWIO", "NHWC")
        y = lax.conv_general_dilated(x, w, strides, padding, None, dilations, layout, group)
    return (y if bias is None else y + bias).transpose(0, 3, 1, 2)


def max_pool(x: Array, *, ceil_mode: int = 0, storage_order: int = 0, **window: Any) -> Array:
    x = _channels_last(x)
    *shape, padding = _window(x, **window)
    padding = _rounded_up(x, *shape, padding) if ceil_mode else padding
    # `maximum` would split the gradient between ties; PyTorch gives it to the first.
    taps = _taps(x, *shape, padding, -np.inf)
    return functools.reduce(lambda a, b: jnp.where(b > a, b, a), taps).transpose(0, 3, 1, 2)


def average_pool(
    x: Array, *, ceil_mode: int = 0, count_include_pad: int = 0, **window: Any
) -> Array:
    x = _channels_last(x)
    *shape, given = _window(x, **window)
    padding = _rounded_up(x, *shape, given) if ceil_mode else given
    ones = jnp.ones((1, *x.shape[1:3], 1))
    counted = jnp.pad(ones, [(0, 0), *given, (0, 0)], constant_values=count_include_pad)
    extra = [(0, wide[1] - narrow[1]) for wide, narrow in zip(padding, given, strict=True)]
    total, count = sum(_taps(x, *shape, padding, 0)), sum(_taps(counted, *shape, extra, 0))
    return jnp.transpose(total / count, (0, 3, 1, 2))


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
) -> tuple[Any, Any, Any, Any]:
    padding: Any = list(zip(pads[:2], pads[2:], strict=True))
    if auto_pad != "NOTSET":
        rule = auto_pad.removesuffix("_UPPER")
        padding = lax.padtype_to_pads(x.shape[1:3], _spans(kernel_shape, dilations), strides, rule)
    return tuple(kernel_shape), tuple(strides), tuple(dilations), padding


def _spans(kernel: Sequence[int], dilations: Sequence[int]) -> list[int]:
    return [(side - 1) * dilation + 1 for side, dilation in zip(kernel, dilations, strict=True)]


def _rounded_up(x: Array, kernel: Any, strides: Any, dilations: Any, padding: Padding) -> Padding:
    """Adds a last, partial window, unless it would start in the padding."""
    wider = []
    axes = zip(x.shape[1:3], _spans(kernel, dilations), strides, padding, strict=True)
    for size, span, stride, (low, high) in axes:
        last = -(-(size + low + high - span) // stride) * stride
        wider.append((low, high if last >= size + low else last + span - size - low))
    return wider


def _taps(
    x: Array, kernel: Any, strides: Any, dilations: Any, padding: Padding, fill: float
) -> Iterator[Array]:
    """For each place in the window, the input there for every output pixel."""
    x = jnp.pad(x, [(0, 0), *padding, (0, 0)], constant_values=fill)
    reach = np.array(x.shape[1:3]) - _spans(kernel, dilations) + 1
    for place in itertools.product(*map(range, kernel)):
        start = np.multiply(place, dilations)
        limit = (len(x), *(start + reach).tolist(), x.shape[3])
        yield lax.slice(x, (0, *start.tolist(), 0), limit, (1, *strides, 1))

"""ONNX's normalising layers. Channels are on axis 1."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

Array = jax.Array


def _per_channel(values: Array, x: Array) -> Array:
    return values.reshape(-1, *[1] * (x.ndim - 2))


def _standardised(x: Array, first_axis: int, epsilon: float) -> Array:
    """`x` with mean 0 and variance 1 over the axes from `first_axis` on."""
    axes = tuple(range(first_axis, x.ndim))
    centred = x - x.mean(axes, keepdims=True)
    return centred * lax.rsqrt(x.var(axes, keepdims=True) + epsilon)


def _batch_norm(
    x: Array, scale: Array, bias: Array, mean: Array, variance: Array, *,
    epsilon: float = 1e-5, momentum: float = 0.9, training_mode: int = 0, spatial: int = 1,
) -> Array:  # fmt: skip
    if training_mode:  # as exporters write a convolution that standardises its own weights
        axes = (0, *range(2, x.ndim))
        mean, variance = x.mean(axes), x.var(axes)
    gain = scale * lax.rsqrt(variance + epsilon)
    return x * _per_channel(gain, x) + _per_channel(bias - mean * gain, x)


def _instance_norm(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    return _standardised(x, 2, epsilon) * _per_channel(scale, x) + _per_channel(bias, x)


def _group_norm(
    x: Array, scale: Array, bias: Array, *, num_groups: int, epsilon: float = 1e-5, **_: Any
) -> Array:
    """Before opset 21 a scale and a bias serve a whole group, and from then on one channel."""
    y = _standardised(x.reshape(len(x), num_groups, -1), 2, epsilon).reshape(x.shape)
    repeats = x.shape[1] // len(scale)
    return y * _per_channel(scale.repeat(repeats), x) + _per_channel(bias.repeat(repeats), x)


def _layer_norm(
    x: Array, scale: Array, bias: Any = None, *, axis: int = -1, epsilon: float = 1e-5, **_: Any
) -> Array:
    y = _standardised(x, axis % x.ndim, epsilon) * scale
    return y if bias is None else y + bias


def _local_response(
    x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Array:
    window, padding = [1] * x.ndim, [(0, 0)] * x.ndim
    window[1], padding[1] = size, ((size - 1) // 2, math.ceil((size - 1) / 2))
    energy = lax.reduce_window(jnp.square(x), 0.0, lax.add, window, [1] * x.ndim, padding)
    return x / (bias + alpha / size * energy) ** beta


NORMALISATIONS: dict[str, Callable[..., Any]] = {
    "BatchNormalization": _batch_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _instance_norm,
    "LRN": _local_response,
    "LayerNormalization": _layer_norm,
}

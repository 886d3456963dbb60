"""ONNX operators in JAX. Inputs are positional and attributes are keywords.

Where an opset moved an attribute to an input, such as `axes`, one parameter serves both.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from onnx import helper

from specpriv_jax.onnx_io import windows

Array = jax.Array


def _ints(values: Any) -> list[int]:
    return np.asarray(values).ravel().tolist()


def _per_channel(values: Array, x: Array) -> Array:
    return values.reshape(-1, *[1] * (x.ndim - 2))


def _batch_norm(
    x: Array, scale: Array, bias: Array, mean: Array, variance: Array, *,
    epsilon: float = 1e-5, momentum: float = 0.9, training_mode: int = 0, spatial: int = 1,
) -> Array:  # fmt: skip
    if training_mode:
        raise ValueError("it is in training mode; call model.eval() before exporting")
    gain = scale * jax.lax.rsqrt(variance + epsilon)
    return x * _per_channel(gain, x) + _per_channel(bias - mean * gain, x)


def _standardised(x: Array, first_axis: int, epsilon: float) -> Array:
    axes = tuple(range(first_axis, x.ndim))
    return (x - x.mean(axes, keepdims=True)) * jax.lax.rsqrt(x.var(axes, keepdims=True) + epsilon)


def _instance_norm(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    y = _standardised(x, 2, epsilon)
    return y * _per_channel(scale, x) + _per_channel(bias, x)


def _layer_norm(
    x: Array, scale: Array, bias: Any = None, *, axis: int = -1, epsilon: float = 1e-5, **_: Any
) -> Array:
    y = _standardised(x, axis % x.ndim, epsilon) * scale
    return y if bias is None else y + bias


def _gemm(
    a: Array, b: Array, c: Any = None, *, alpha: float = 1, beta: float = 1, **turn: int
) -> Array:
    y = alpha * ((a.T if turn.get("transA") else a) @ (b.T if turn.get("transB") else b))
    return y if c is None else y + beta * c


def _reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    def reduce(x: Array, axes: Any = (), keepdims: int = 1, noop_with_empty_axes: int = 0) -> Array:
        chosen = () if axes is None else tuple(_ints(axes))
        return function(
            x, chosen or (() if noop_with_empty_axes else None), keepdims=bool(keepdims)
        )

    return reduce


def _reshape(x: Array, shape: Any, *, allowzero: int = 0) -> Array:
    return x.reshape([n if n or allowzero else x.shape[i] for i, n in enumerate(_ints(shape))])


def _slice(x: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array:
    index, count = [slice(None)] * x.ndim, len(_ints(starts))
    axes = range(count) if axes is None else _ints(axes)
    steps = [1] * count if steps is None else _ints(steps)
    for axis, start, end, step in zip(axes, _ints(starts), _ints(ends), steps, strict=True):
        index[axis] = slice(start, end, step)
    return x[tuple(index)]


def _pad(
    x: Array, pads: Any, value: Any = None, axes: Any = None, *, mode: str = "constant"
) -> Array:
    widths = np.zeros((x.ndim, 2), int)
    widths[slice(None) if axes is None else _ints(axes)] = np.reshape(pads, (2, -1)).T
    options = {"constant_values": 0 if value is None else value} if mode == "constant" else {}
    return jnp.pad(x, widths.tolist(), mode, **options)


def _split(x: Array, split: Any = None, *, axis: int = 0, num_outputs: int) -> list[Array]:
    sizes = [-(-x.shape[axis] // num_outputs)] * num_outputs if split is None else _ints(split)
    return jnp.split(x, np.cumsum(sizes)[:-1].tolist(), axis)


def _divide(a: Array, b: Array) -> Array:
    whole = jnp.issubdtype(a.dtype, jnp.integer)
    return jnp.sign(a) * jnp.sign(b) * (abs(a) // abs(b)) if whole else jnp.divide(a, b)


def _dropout(x: Array, ratio: Any = None, training: Any = None, **_: Any) -> Array:
    if training:
        raise ValueError("it is in training mode; call model.eval() before exporting")
    return x


def _cast(x: Array, *, to: int, **_: Any) -> Array:
    dtype = helper.tensor_dtype_to_np_dtype(to)
    return x.astype(dtype if isinstance(x, np.ndarray) else jax.dtypes.canonicalize_dtype(dtype))


def _constant(**attributes: Any) -> np.ndarray:
    ((kind, value),) = attributes.items()
    return np.asarray(value, np.float32 if "float" in kind else None)


def _spatial(function: Callable[..., Array]) -> Callable[[Array], Array]:
    return lambda x: function(x, tuple(range(2, x.ndim)), keepdims=True)


OPERATORS: dict[str, Callable[..., Any]] = {
    "Abs": jnp.abs,
    "Add": jnp.add,
    "AveragePool": windows.average_pool,
    "BatchNormalization": _batch_norm,
    "Cast": _cast,
    "Clip": lambda x, min=None, max=None: jnp.clip(x, min, max),
    "Concat": lambda *parts, axis: jnp.concatenate(parts, axis),
    "Constant": _constant,
    "ConstantOfShape": lambda shape, value=None: np.full(
        _ints(shape), np.float32(0) if value is None else value[0]
    ),
    "Conv": windows.conv,
    "Div": _divide,
    "Dropout": _dropout,
    "Elu": jax.nn.elu,
    "Equal": jnp.equal,
    "Erf": jax.lax.erf,
    "Exp": jnp.exp,
    "Expand": lambda x, to: jnp.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(_ints(to)))),
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Gather": lambda x, indices, axis=0: jnp.take(x, indices, axis),
    "Gelu": lambda x, approximate="none": jax.nn.gelu(x, approximate == "tanh"),
    "Gemm": _gemm,
    "GlobalAveragePool": _spatial(jnp.mean),
    "GlobalMaxPool": _spatial(jnp.max),
    "Greater": jnp.greater,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: jnp.clip(alpha * x + beta, 0, 1),
    "HardSwish": jax.nn.hard_swish,
    "Identity": lambda x: x,
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda x, alpha=0.01: jax.nn.leaky_relu(x, alpha),
    "Less": jnp.less,
    "Log": jnp.log,
    "LogSoftmax": jax.nn.log_softmax,
    "MatMul": jnp.matmul,
    "Max": lambda *values: functools.reduce(jnp.maximum, values),
    "MaxPool": windows.max_pool,
    "Min": lambda *values: functools.reduce(jnp.minimum, values),
    "Mish": jax.nn.mish,
    "Mul": jnp.multiply,
    "Neg": jnp.negative,
    "PRelu": lambda x, slope: jnp.where(x < 0, slope * x, x),
    "Pad": _pad,
    "Pow": jnp.power,
    "Reciprocal": jnp.reciprocal,
    "ReduceMax": _reduction(jnp.max),
    "ReduceMean": _reduction(jnp.mean),
    "ReduceSum": _reduction(jnp.sum),
    "Relu": jax.nn.relu,
    "Reshape": _reshape,
    "Shape": lambda x, start=0, end=None: np.array(x.shape[start:end], np.int64),
    "Sigmoid": jax.nn.sigmoid,
    "Slice": _slice,
    "Softmax": jax.nn.softmax,
    "Softplus": jax.nn.softplus,
    "Split": _split,
    "Sqrt": jnp.sqrt,
    "Squeeze": lambda x, axes=None: x.squeeze(None if axes is None else tuple(_ints(axes))),
    "Sub": jnp.subtract,
    "Tanh": jnp.tanh,
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "Unsqueeze": lambda x, axes: jnp.expand_dims(x, _ints(axes)),
    "Where": jnp.where,
}

"""ONNX operators in JAX. Inputs are positional and attributes are keywords.

Where an opset moved an attribute to an input, such as `axes`, one parameter serves both. Where it
changed an operator's meaning, `EARLIER` holds the one from before.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from specpriv_jax.models.onnx_io import resizing, windows
from specpriv_jax.models.onnx_io.arrangement import ARRANGEMENTS, integers
from specpriv_jax.models.onnx_io.normalisation import NORMALISATIONS

Array = jax.Array
Operator = Callable[..., Any]


def _gemm(
    a: Array, b: Array, c: Any = None, *, alpha: float = 1, beta: float = 1, **turn: int
) -> Array:
    left = a.T if turn.get("transA") else a
    right = b.T if turn.get("transB") else b
    product = alpha * (left @ right)
    return product if c is None else product + beta * c


def _reduction(function: Operator) -> Operator:
    """An operator over the given axes, or over all if none is given."""

    def reduce(x: Array, axes: Any = (), keepdims: int = 1, noop_with_empty_axes: int = 0) -> Array:
        chosen = () if axes is None else tuple(integers(axes))
        everything = not chosen and not noop_with_empty_axes
        return function(x, axis=None if everything else chosen, keepdims=bool(keepdims))

    return reduce


def _length(x: Array, axis: tuple[int, ...] | None, keepdims: bool) -> Array:
    """The Euclidean norm over any axes, with a finite gradient at zero."""
    squares = jnp.square(x).sum(axis, keepdims=keepdims)
    return jnp.where(squares > 0, jnp.sqrt(jnp.where(squares > 0, squares, 1)), 0)


def _spatial(function: Operator) -> Operator:
    """An operator over all axes after the channels."""
    return lambda x: function(x, tuple(range(2, x.ndim)), keepdims=True)


def _folded(function: Operator) -> Operator:
    """An operator of any number of inputs, from one of two."""
    return lambda *values: functools.reduce(function, values)


def _flattened(function: Operator) -> Operator:
    """An operator over all axes from `axis` on, taken as one."""
    return lambda x, axis=1: function(x.reshape(math.prod(x.shape[:axis]), -1)).reshape(x.shape)


def _divide(a: Array, b: Array) -> Array:
    if jnp.issubdtype(a.dtype, jnp.integer):  # the quotient is rounded towards zero
        return jnp.sign(a) * jnp.sign(b) * (abs(a) // abs(b))
    return jnp.divide(a, b)


def _dropout(x: Array, ratio: Any = None, training: Any = None, **_: Any) -> Array:
    if training:
        raise ValueError("it is in training mode; call model.eval() before exporting")
    return x


def _selu(x: Array, alpha: float = 1.6732632, gamma: float = 1.050701) -> Array:
    return gamma * jax.nn.elu(x, alpha)


OPERATORS: dict[str, Operator] = {
    **ARRANGEMENTS,
    **NORMALISATIONS,
    "Abs": jnp.abs,
    "Add": jnp.add,
    "And": jnp.logical_and,
    "AveragePool": windows.average_pool,
    "Ceil": jnp.ceil,
    "Clip": lambda x, min=None, max=None: jnp.clip(x, min, max),
    "Conv": windows.conv,
    "Cos": jnp.cos,
    "Div": _divide,
    "Dropout": _dropout,
    "Einsum": lambda *values, equation: jnp.einsum(equation.replace(" ", ""), *values),
    "Elu": jax.nn.elu,
    "Equal": jnp.equal,
    "Erf": jax.lax.erf,
    "Exp": jnp.exp,
    "Floor": jnp.floor,
    "Gelu": lambda x, approximate="none": jax.nn.gelu(x, approximate == "tanh"),
    "Gemm": _gemm,
    "GlobalAveragePool": _spatial(jnp.mean),
    "GlobalMaxPool": _spatial(jnp.max),
    "Greater": jnp.greater,
    "GreaterOrEqual": jnp.greater_equal,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: jnp.clip(alpha * x + beta, 0, 1),
    "HardSwish": jax.nn.hard_swish,
    "IsNaN": jnp.isnan,
    "LeakyRelu": lambda x, alpha=0.01: jax.nn.leaky_relu(x, alpha),
    "Less": jnp.less,
    "LessOrEqual": jnp.less_equal,
    "Log": jnp.log,
    "LogSoftmax": jax.nn.log_softmax,
    "MatMul": jnp.matmul,
    "Max": _folded(jnp.maximum),
    "MaxPool": windows.max_pool,
    "Mean": lambda *values: _folded(jnp.add)(*values) / len(values),
    "Min": _folded(jnp.minimum),
    "Mish": jax.nn.mish,
    "Mod": lambda a, b, fmod=0: jnp.fmod(a, b) if fmod else jnp.mod(a, b),
    "Mul": jnp.multiply,
    "Neg": jnp.negative,
    "Not": jnp.logical_not,
    "Or": jnp.logical_or,
    "PRelu": lambda x, slope: jnp.where(x < 0, slope * x, x),
    "Pow": lambda x, exponent: jnp.power(x, exponent).astype(x.dtype),
    "Reciprocal": jnp.reciprocal,
    "ReduceL2": _reduction(_length),
    "ReduceLogSumExp": _reduction(jax.nn.logsumexp),
    "ReduceMax": _reduction(jnp.max),
    "ReduceMean": _reduction(jnp.mean),
    "ReduceMin": _reduction(jnp.min),
    "ReduceProd": _reduction(jnp.prod),
    "ReduceSum": _reduction(jnp.sum),
    "Relu": jax.nn.relu,
    "Resize": resizing.resize,
    "Selu": _selu,
    "Sigmoid": jax.nn.sigmoid,
    "Sin": jnp.sin,
    "Softmax": jax.nn.softmax,
    "Softplus": jax.nn.softplus,
    "Sqrt": jnp.sqrt,
    "Sub": jnp.subtract,
    "Sum": _folded(jnp.add),
    "Tanh": jnp.tanh,
    "Upsample": resizing.upsample,
}


class Earlier(NamedTuple):
    """What an operator meant `before` an opset."""

    before: int
    operator: Operator


EARLIER = {
    "LogSoftmax": Earlier(13, _flattened(jax.nn.log_softmax)),
    "Resize": Earlier(11, resizing.upsample),
    "Softmax": Earlier(13, _flattened(jax.nn.softmax)),
}

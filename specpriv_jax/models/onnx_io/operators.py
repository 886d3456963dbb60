"""ONNX operators in JAX. Inputs are positional and attributes are keywords.

Where an opset moved an attribute to an input, such as `axes`, one parameter serves both. Where it
changed an operator's meaning, `EARLIER` holds the one from before.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from onnx import helper

from specpriv_jax.models.onnx_io import layers
from specpriv_jax.models.onnx_io.layers import Array, Ints

Operator = Callable[..., Array | np.ndarray | list[Array]]
_ENDLESS = (2**31 - 1, 2**63 - 1)  # to onnxruntime, the end of a Slice in either direction


def _integers(values: Ints) -> list[int]:
    """An attribute or a constant tensor as a list."""
    return np.asarray(values).ravel().tolist()


def _reshape(x: Array, shape: Ints, *, allowzero: int = 0) -> Array:
    """A zero stands for the input's own size on that axis."""
    sizes = [size if size or allowzero else x.shape[at] for at, size in enumerate(_integers(shape))]
    return x.reshape(sizes)


def _slice(
    x: Array, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Array:
    starts, ends = _integers(starts), _integers(ends)
    axes = range(len(starts)) if axes is None else _integers(axes)
    steps = [1] * len(starts) if steps is None else _integers(steps)
    index = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if step < 0 and end in _ENDLESS:
            end = -x.shape[axis] - 1
        index[axis] = slice(max(start, -x.shape[axis]), end, step)  # Python would start before it
    return x[tuple(index)]


def _pad(
    x: Array,
    pads: Ints,
    value: ArrayLike | None = None,
    axes: Ints | None = None,
    *,
    mode: str = "constant",
) -> Array:
    widths = np.zeros((x.ndim, 2), int)
    widths[slice(None) if axes is None else _integers(axes)] = np.reshape(pads, (2, -1)).T
    options = {"constant_values": 0 if value is None else value} if mode == "constant" else {}
    return jnp.pad(x, widths.tolist(), mode, **options)


def _split(x: Array, split: Ints | None = None, *, axis: int = 0, num_outputs: int) -> list[Array]:
    even = [math.ceil(x.shape[axis] / num_outputs)] * num_outputs
    sizes = even if split is None else _integers(split)
    return jnp.split(x, np.cumsum(sizes)[:-1].tolist(), axis)


def _converted(x: Array, dtype: np.dtype) -> Array:
    """Real numbers of any precision are float32 here."""
    dtype = np.dtype(np.float32) if dtype.kind == "f" else dtype
    return x.astype(dtype if isinstance(x, np.ndarray) else jax.dtypes.canonicalize_dtype(dtype))


def _constant(**attributes: ArrayLike) -> np.ndarray:
    ((kind, value),) = attributes.items()
    return np.asarray(value, np.float32 if "float" in kind else None)


def _constant_of_shape(shape: Ints, value: np.ndarray | None = None) -> np.ndarray:
    return np.full(_integers(shape), np.float32(0) if value is None else value[0])


def _expand(x: Array, shape: Ints) -> Array:
    return jnp.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(_integers(shape))))


def _flatten(x: Array, axis: int = 1) -> Array:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _gather_nd(x: Array, indices: Array, batch_dims: int = 0) -> Array:
    if batch_dims:
        return jax.vmap(lambda row, at: _gather_nd(row, at, batch_dims - 1))(x, indices)
    return jnp.asarray(x)[tuple(jnp.moveaxis(indices, -1, 0))]


def _gemm(
    a: Array, b: Array, c: Array | None = None, *, alpha: float = 1, beta: float = 1, **turn: int
) -> Array:
    left = a.T if turn.get("transA") else a
    right = b.T if turn.get("transB") else b
    product = alpha * (left @ right)
    return product if c is None else product + beta * c


def _reduction(function: Callable[..., Array]) -> Operator:
    """An operator over the given axes, or over all if none is given."""

    def reduce(
        x: Array, axes: Ints | None = (), keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Array:
        chosen = () if axes is None else tuple(_integers(axes))
        everything = not chosen and not noop_with_empty_axes
        return function(x, axis=None if everything else chosen, keepdims=bool(keepdims))

    return reduce


def _length(x: Array, axis: tuple[int, ...] | None, keepdims: bool) -> Array:
    """The Euclidean norm over any axes, with a finite gradient at zero."""
    squares = jnp.square(x).sum(axis, keepdims=keepdims)
    return jnp.where(squares > 0, jnp.sqrt(jnp.where(squares > 0, squares, 1)), 0)


def _spatial(function: Callable[..., Array]) -> Operator:
    """An operator over all axes after the channels."""
    return lambda x: function(x, tuple(range(2, x.ndim)), keepdims=True)


def _folded(function: Callable[..., Array]) -> Operator:
    """An operator of any number of inputs, from one of two."""
    return lambda *values: functools.reduce(function, values)


def _flattened(function: Callable[..., Array]) -> Operator:
    """An operator over all axes from `axis` on, taken as one."""
    return lambda x, axis=1: function(x.reshape(math.prod(x.shape[:axis]), -1)).reshape(x.shape)


def _divide(a: Array, b: Array) -> Array:
    if jnp.issubdtype(a.dtype, jnp.integer):  # the quotient is rounded towards zero
        return jnp.sign(a) * jnp.sign(b) * (abs(a) // abs(b))
    return jnp.divide(a, b)


def _dropout(x: Array, ratio: object = None, training: object = None, **_: object) -> Array:
    if training:
        raise ValueError("it is in training mode; call model.eval() before exporting")
    return x


def _selu(x: Array, alpha: float = 1.6732632, gamma: float = 1.050701) -> Array:
    return gamma * jax.nn.elu(x, alpha)


OPERATORS: dict[str, Operator] = {
    "Abs": jnp.abs,
    "Add": jnp.add,
    "And": jnp.logical_and,
    "AveragePool": layers.average_pool,
    "BatchNormalization": layers.batch_norm,
    "Cast": lambda x, to, **_: _converted(x, helper.tensor_dtype_to_np_dtype(to)),
    "CastLike": lambda x, like, **_: _converted(x, like.dtype),
    "Ceil": jnp.ceil,
    "Clip": lambda x, min=None, max=None: jnp.clip(x, min, max),
    "Concat": lambda *parts, axis: jnp.concatenate(parts, axis),
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Conv": layers.conv,
    "Cos": jnp.cos,
    "Div": _divide,
    "Dropout": _dropout,
    "Einsum": lambda *values, equation: jnp.einsum(equation.replace(" ", ""), *values),
    "Elu": jax.nn.elu,
    "Equal": jnp.equal,
    "Erf": jax.lax.erf,
    "Exp": jnp.exp,
    "Expand": _expand,
    "Flatten": _flatten,
    "Floor": jnp.floor,
    "Gather": lambda x, indices, axis=0: jnp.take(x, indices, axis),
    "GatherElements": lambda x, indices, axis=0: jnp.take_along_axis(x, indices, axis),
    "GatherND": _gather_nd,
    "Gelu": lambda x, approximate="none": jax.nn.gelu(x, approximate == "tanh"),
    "Gemm": _gemm,
    "GlobalAveragePool": _spatial(jnp.mean),
    "GlobalMaxPool": _spatial(jnp.max),
    "Greater": jnp.greater,
    "GreaterOrEqual": jnp.greater_equal,
    "GroupNormalization": layers.group_norm,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: jnp.clip(alpha * x + beta, 0, 1),
    "HardSwish": jax.nn.hard_swish,
    "Identity": lambda x: x,
    "InstanceNormalization": layers.instance_norm,
    "IsNaN": jnp.isnan,
    "LRN": layers.local_response,
    "LayerNormalization": layers.layer_norm,
    "LeakyRelu": lambda x, alpha=0.01: jax.nn.leaky_relu(x, alpha),
    "Less": jnp.less,
    "LessOrEqual": jnp.less_equal,
    "Log": jnp.log,
    "LogSoftmax": jax.nn.log_softmax,
    "MatMul": jnp.matmul,
    "Max": _folded(jnp.maximum),
    "MaxPool": layers.max_pool,
    "Mean": lambda *values: functools.reduce(jnp.add, values) / len(values),
    "Min": _folded(jnp.minimum),
    "Mish": jax.nn.mish,
    "Mod": lambda a, b, fmod=0: jnp.fmod(a, b) if fmod else jnp.mod(a, b),
    "Mul": jnp.multiply,
    "Neg": jnp.negative,
    "Not": jnp.logical_not,
    "Or": jnp.logical_or,
    "PRelu": lambda x, slope: jnp.where(x < 0, slope * x, x),
    "Pad": _pad,
    "Pow": lambda x, exponent: jnp.power(x, exponent).astype(x.dtype),
    "Range": lambda start, limit, step, **_: np.arange(start, limit, step, dtype=start.dtype),
    "Reciprocal": jnp.reciprocal,
    "ReduceL2": _reduction(_length),
    "ReduceLogSumExp": _reduction(jax.nn.logsumexp),
    "ReduceMax": _reduction(jnp.max),
    "ReduceMean": _reduction(jnp.mean),
    "ReduceMin": _reduction(jnp.min),
    "ReduceProd": _reduction(jnp.prod),
    "ReduceSum": _reduction(jnp.sum),
    "Relu": jax.nn.relu,
    "Reshape": _reshape,
    "Resize": layers.resize,
    "Selu": _selu,
    "Shape": lambda x, start=0, end=None: np.array(x.shape[start:end], np.int64),
    "Sigmoid": jax.nn.sigmoid,
    "Sin": jnp.sin,
    "Size": lambda x: np.array(x.size, np.int64),
    "Slice": _slice,
    "Softmax": jax.nn.softmax,
    "Softplus": jax.nn.softplus,
    "Split": _split,
    "Sqrt": jnp.sqrt,
    "Squeeze": lambda x, axes=None: x.squeeze(None if axes is None else tuple(_integers(axes))),
    "Sub": jnp.subtract,
    "Sum": _folded(jnp.add),
    "Tanh": jnp.tanh,
    "Tile": lambda x, repeats: jnp.tile(x, _integers(repeats)),
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "Unsqueeze": lambda x, axes: jnp.expand_dims(x, _integers(axes)),
    "Upsample": layers.upsample,
    "Where": jnp.where,
}


# What an operator meant before an opset.
EARLIER: dict[str, tuple[int, Operator]] = {
    "LogSoftmax": (13, _flattened(jax.nn.log_softmax)),
    "Resize": (11, layers.upsample),
    "Softmax": (13, _flattened(jax.nn.softmax)),
}

"""The ONNX operators that make tensors, or move their values about."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from onnx import helper

Array = jax.Array


def integers(values: Any) -> list[int]:
    """An attribute or a constant tensor as a list."""
    return np.asarray(values).ravel().tolist()


def _reshape(x: Array, shape: Any, *, allowzero: int = 0) -> Array:
    """A zero stands for the input's own size on that axis."""
    sizes = [size if size or allowzero else x.shape[at] for at, size in enumerate(integers(shape))]
    return x.reshape(sizes)


def _slice(x: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array:
    starts, ends = integers(starts), integers(ends)
    axes = range(len(starts)) if axes is None else integers(axes)
    steps = [1] * len(starts) if steps is None else integers(steps)
    index = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        index[axis] = slice(start, end, step)
    return x[tuple(index)]


def _pad(
    x: Array, pads: Any, value: Any = None, axes: Any = None, *, mode: str = "constant"
) -> Array:
    widths = np.zeros((x.ndim, 2), int)
    widths[slice(None) if axes is None else integers(axes)] = np.reshape(pads, (2, -1)).T
    options = {"constant_values": 0 if value is None else value} if mode == "constant" else {}
    return jnp.pad(x, widths.tolist(), mode, **options)


def _split(x: Array, split: Any = None, *, axis: int = 0, num_outputs: int) -> list[Array]:
    even = [math.ceil(x.shape[axis] / num_outputs)] * num_outputs
    sizes = even if split is None else integers(split)
    return jnp.split(x, np.cumsum(sizes)[:-1].tolist(), axis)


def _converted(x: Array, dtype: np.dtype) -> Array:
    """Real numbers of any precision are float32 here."""
    dtype = np.dtype(np.float32) if dtype.kind == "f" else dtype
    return x.astype(dtype if isinstance(x, np.ndarray) else jax.dtypes.canonicalize_dtype(dtype))


def _constant(**attributes: Any) -> np.ndarray:
    ((kind, value),) = attributes.items()
    return np.asarray(value, np.float32 if "float" in kind else None)


def _constant_of_shape(shape: Any, value: Any = None) -> np.ndarray:
    return np.full(integers(shape), np.float32(0) if value is None else value[0])


def _expand(x: Array, shape: Any) -> Array:
    return jnp.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(integers(shape))))


def _flatten(x: Array, axis: int = 1) -> Array:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _gather_nd(x: Array, indices: Array, batch_dims: int = 0) -> Array:
    if batch_dims:
        return jax.vmap(lambda row, at: _gather_nd(row, at, batch_dims - 1))(x, indices)
    return jnp.asarray(x)[tuple(jnp.moveaxis(indices, -1, 0))]


ARRANGEMENTS: dict[str, Callable[..., Any]] = {
    "Cast": lambda x, to, **_: _converted(x, helper.tensor_dtype_to_np_dtype(to)),
    "CastLike": lambda x, like, **_: _converted(x, like.dtype),
    "Concat": lambda *parts, axis: jnp.concatenate(parts, axis),
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": lambda x, indices, axis=0: jnp.take(x, indices, axis),
    "GatherElements": lambda x, indices, axis=0: jnp.take_along_axis(x, indices, axis),
    "GatherND": _gather_nd,
    "Identity": lambda x: x,
    "Pad": _pad,
    "Range": lambda start, limit, step, **_: np.arange(start, limit, step, dtype=start.dtype),
    "Reshape": _reshape,
    "Shape": lambda x, start=0, end=None: np.array(x.shape[start:end], np.int64),
    "Size": lambda x: np.array(x.size, np.int64),
    "Slice": _slice,
    "Split": _split,
    "Squeeze": lambda x, axes=None: x.squeeze(None if axes is None else tuple(integers(axes))),
    "Tile": lambda x, repeats: jnp.tile(x, integers(repeats)),
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "Unsqueeze": lambda x, axes: jnp.expand_dims(x, integers(axes)),
    "Where": jnp.where,
}

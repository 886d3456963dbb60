"""ONNX's Resize, to the nearest pixel or linearly."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Array = jax.Array
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def resize(
    x: Array, roi: Any = None, scales: Any = None, sizes: Any = None, *,
    axes: Any = None, mode: str = "nearest", nearest_mode: str = "round_prefer_floor",
    coordinate_transformation_mode: str = "half_pixel", antialias: int = 0,
    keep_aspect_ratio_policy: str = "stretch", **_: Any,
) -> Array:  # fmt: skip
    """`x` with its `axes` at the given `sizes`, or else multiplied by `scales`."""
    if mode not in ("nearest", "linear") or antialias or keep_aspect_ratio_policy != "stretch":
        raise ValueError("only plain nearest and linear resizing are supported")
    for at, axis in enumerate(axes or range(x.ndim)):
        length = x.shape[axis]
        if sizes is not None and np.size(sizes):
            count, scale = int(sizes[at]), int(sizes[at]) / length
        else:
            count, scale = int(length * scales[at]), float(scales[at])
        if scale == 1:
            continue
        first, step = _grid(coordinate_transformation_mode, length, count, scale)
        if mode == "linear":
            x = _linear(x, axis % x.ndim, count, first, step)
        else:
            places = (first + step * np.arange(count)).round(6)  # so that exact ties stay ties
            x = jnp.take(x, _ROUNDINGS[nearest_mode](places).clip(0, length - 1).astype(int), axis)
    return x


def upsample(x: Array, scales: Any, *, mode: str = "nearest") -> Array:
    """Upsample, and Resize before opset 11."""
    grid: dict[str, Any] = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return resize(x, None, scales, mode=mode, **grid)


def _grid(convention: str, length: int, count: int, scale: float) -> tuple[float, float]:
    """Where the first sample lies and how far apart they are, in input pixels."""
    if convention == "asymmetric":
        return 0, 1 / scale
    if convention in ("align_corners", "pytorch_half_pixel") and count == 1:
        return 0, 1
    if convention == "align_corners":
        return 0, max(length - 1, 1e-6) / (count - 1)
    if convention in ("half_pixel", "pytorch_half_pixel"):
        return 0.5 / scale - 0.5, 1 / scale
    raise ValueError(f"{convention} coordinates are not supported")


def _linear(x: Array, axis: int, count: int, first: float, step: float) -> Array:
    # ONNX repeats the edge where `jax.image` gives zero, so one pixel of it is added first.
    padded = jnp.pad(x, [(1, 1) if at == axis else (0, 0) for at in range(x.ndim)], "edge")
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    scale, shift = jnp.array([1 / step]), jnp.array([0.5 - (first + 1.5) / step])
    return jax.image.scale_and_translate(padded, shape, (axis,), scale, shift, "linear", False)

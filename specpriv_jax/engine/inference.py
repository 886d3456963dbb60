"""Applies a function to many rows, in batches of one shape, over all local devices."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

_SLICE, _SLICES = 32, 4


def map_rows(
    function: Callable[[Any, Any], Any], fixed: Any, inputs: Any, rows: np.ndarray | None = None
) -> Any:
    """`function(fixed, inputs[rows])` as NumPy arrays. `inputs` is an array or a tree of them.

    Pass a module-level function, so that its compilation is reused.
    """
    rows = np.arange(len(jax.tree.leaves(inputs)[0])) if rows is None else rows
    layout = (jax.local_device_count(), _SLICES, _SLICE)
    size = int(np.prod(layout))
    fixed = _replicate(jax.tree.map(lambda x: np.stack([np.asarray(x)] * layout[0]), fixed))
    outputs = None
    for start in range(0, max(len(rows), 1), size):
        part = rows[start : start + size]
        padded = np.resize(part, size).reshape(layout)
        batch = jax.tree.map(lambda column, at=padded: np.asarray(column[at]), inputs)
        leaves, structure = jax.tree.flatten(_compile(function)(fixed, batch))
        outputs = outputs or [np.empty((len(rows), *x.shape[3:]), x.dtype) for x in leaves]
        for output, leaf in zip(outputs, leaves, strict=True):
            if leaf.size:  # JAX cannot fetch an empty array from several devices
                flat = np.asarray(leaf).reshape(size, *leaf.shape[3:])
                output[start : start + size] = flat[: len(part)]
    return jax.tree.unflatten(structure, outputs or [])


_replicate = jax.pmap(lambda tree: tree, "rows")


@functools.lru_cache(maxsize=64)
def _compile(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return jax.pmap(lambda fixed, x: jax.lax.map(lambda part: function(fixed, part), x), "rows")

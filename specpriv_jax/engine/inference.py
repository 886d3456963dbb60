"""Applies a function to many rows, in batches of one shape, over all local devices."""

import functools
import math
import threading
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from specpriv_jax.common.console import progress
from specpriv_jax.engine import devices
from specpriv_jax.engine.backend.slicing import inference_slices
from specpriv_jax.engine.devices import AXIS
from specpriv_jax.engine.trees import PyTree

_QUIET_SECONDS = 3


def map_rows(
    function: Callable[[PyTree, PyTree], PyTree],
    fixed: PyTree,
    inputs: PyTree,
    rows: np.ndarray | None = None,
    description: str | None = None,
) -> PyTree:
    """`function(fixed, inputs[rows])` as NumPy arrays. `inputs` is an array or a tree of them.

    `function` treats each row on its own. Pass a module-level one, so that it is compiled once for
    any number of rows. With a `description`, a progress bar appears after a few seconds.
    """
    columns = jax.tree.leaves(inputs)
    rows = np.arange(len(columns[0])) if rows is None else rows
    mesh = Mesh(np.array(devices.local()), (AXIS,))
    slices, length = inference_slices(sum(math.prod(column.shape[1:]) for column in columns))
    size = mesh.size * slices * length
    fixed = jax.device_put(fixed, NamedSharding(mesh, PartitionSpec()))

    def submit(start: int) -> tuple[PyTree, int]:
        """Queues a batch. Each device computes only the first `filled` of its slices."""
        own = rows[start : start + size]
        filled = -(-len(own) // (mesh.size * length))
        places = np.resize(own, (mesh.size, filled, length))
        batch = jax.tree.map(lambda column: _widened(np.asarray(column[places]), slices), inputs)
        return _compile(function, mesh)(fixed, batch, np.int32(filled)), filled

    ahead = submit(0)
    leaves, structure = jax.tree.flatten(ahead[0])
    outputs = [np.empty((len(rows), *leaf.shape[3:]), leaf.dtype) for leaf in leaves]
    with progress(
        description or "", len(rows), disable=not description, delay=_QUIET_SECONDS
    ) as bar:
        for start in range(0, len(rows), size):
            (results, filled), count = ahead, min(size, len(rows) - start)
            if start + size < len(rows):
                ahead = submit(start + size)
            for output, leaf in zip(outputs, jax.tree.leaves(results), strict=True):
                if leaf.size:  # JAX cannot fetch an empty array from several devices
                    flat = np.asarray(leaf)[:, :filled].reshape(-1, *leaf.shape[3:])
                    output[start : start + count] = flat[:count]
            bar.update(count)
    return jax.tree.unflatten(structure, outputs)


class RowCache:
    """`compute(rows)` gives an array with a row for each. No row is ever computed twice."""

    def __init__(self, compute: Callable[[np.ndarray], np.ndarray], count: int) -> None:
        self._compute = compute
        self._known = np.zeros(count, bool)
        self._values: np.ndarray | None = None
        self._lock = threading.Lock()

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        with self._lock:
            missing = np.unique(rows[~self._known[rows]])
            if self._values is None:
                missing = np.union1d(missing, [0]) if not len(missing) else missing
                first = self._compute(missing)
                # The operating system backs only the pages that are written to.
                self._values = np.empty((len(self._known), *first.shape[1:]), first.dtype)
                self._values[missing] = first
            elif len(missing):
                self._values[missing] = self._compute(missing)
            self._known[missing] = True
            return self._values[rows]


def _widened(batch: np.ndarray, slices: int) -> np.ndarray:
    """From (devices, filled, ...) to (devices, slices, ...)."""
    if batch.shape[1] == slices:
        return batch
    wide = np.zeros((len(batch), slices, *batch.shape[2:]), batch.dtype)
    wide[:, : batch.shape[1]] = batch
    return wide


@functools.lru_cache(maxsize=64)
def _compile(function: Callable[[PyTree, PyTree], PyTree], mesh: Mesh) -> jax.stages.Wrapped:
    def on_one_device(fixed: PyTree, batch: PyTree, filled: jax.Array) -> PyTree:
        @jax.jit  # so that finding the outputs' shapes and running share one trace
        def of_slice(index: jax.Array) -> PyTree:
            return function(fixed, jax.tree.map(lambda x: x[0, index], batch))

        def fill(index: jax.Array, outputs: PyTree) -> PyTree:
            return jax.tree.map(lambda x, part: x.at[0, index].set(part), outputs, of_slice(index))

        leading = jax.tree.leaves(batch)[0].shape[:2]
        shapes = of_slice.eval_shape(filled)
        empty = jax.tree.map(lambda part: jnp.zeros((*leading, *part.shape), part.dtype), shapes)
        return jax.lax.fori_loop(jnp.int32(0), filled, fill, empty)

    whole, split = PartitionSpec(), PartitionSpec(AXIS)
    specs = (whole, split, whole)
    return jax.jit(
        jax.shard_map(on_one_device, mesh=mesh, in_specs=specs, out_specs=split, check_vma=False)
    )

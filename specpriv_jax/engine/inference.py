"""Applies a function to many rows, in batches of one shape, over all local devices."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from specpriv_jax.backend import compute
from specpriv_jax.engine import devices
from specpriv_jax.engine.devices import AXIS

_CPU_SLICES, _ACCELERATOR_SLICES = (4, 32), (1, 256)  # how many a device takes, and their size


def map_rows(
    function: Callable[[Any, Any], Any], fixed: Any, inputs: Any, rows: np.ndarray | None = None
) -> Any:
    """`function(fixed, inputs[rows])` as NumPy arrays. `inputs` is an array or a tree of them.

    Pass a module-level function, so that its compilation is reused.
    """
    rows = np.arange(len(jax.tree.leaves(inputs)[0])) if rows is None else rows
    mesh = Mesh(np.array(devices.local()), (AXIS,))
    slices, length = _CPU_SLICES if compute.on_cpu() else _ACCELERATOR_SLICES
    size = mesh.size * slices * length
    fixed = jax.device_put(fixed, NamedSharding(mesh, PartitionSpec()))

    def submit(start: int) -> Any:
        padded = np.resize(rows[start : start + size], (mesh.size * slices, length))
        return _compile(function, mesh)(
            fixed, jax.tree.map(lambda x: np.asarray(x[padded]), inputs)
        )

    ahead = submit(0)
    leaves, structure = jax.tree.flatten(ahead)
    outputs = [np.empty((len(rows), *leaf.shape[2:]), leaf.dtype) for leaf in leaves]
    for start in range(0, len(rows), size):
        leaves = jax.tree.leaves(ahead)
        ahead = submit(start + size) if start + size < len(rows) else None
        for output, leaf in zip(outputs, leaves, strict=True):
            if leaf.size:  # JAX cannot fetch an empty array from several devices
                flat = np.asarray(leaf).reshape(size, *leaf.shape[2:])
                output[start : start + size] = flat[: len(rows) - start]
    return jax.tree.unflatten(structure, outputs)


@functools.lru_cache(maxsize=64)
def _compile(function: Callable[[Any, Any], Any], mesh: Mesh) -> Callable[[Any, Any], Any]:
    def sliced(fixed: Any, x: Any) -> Any:
        return jax.lax.map(lambda part: function(fixed, part), x)

    whole, split = PartitionSpec(), PartitionSpec(AXIS)
    return jax.jit(
        jax.shard_map(sliced, mesh=mesh, in_specs=(whole, split), out_specs=split, check_vma=False)
    )

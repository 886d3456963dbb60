"""Losses evaluated a few examples at a time, so that activations stay in the CPU's cache."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend import core

from specpriv_jax.engine.backend import compute
from specpriv_jax.engine.trees import PyTree

Batch = TypeVar("Batch")
Extras = TypeVar("Extras")
# (what the loss closed over, a slice's arrays) -> (the sum of its losses, its extras)
_OpenLoss = Callable[[Sequence[Array], Sequence[Array]], tuple[Array, PyTree]]
_CACHED_VALUES = 2**18  # in a slice's largest activation
_WEIGHTS_PER_VALUE = 4  # each slice reads all weights again, so more of them call for larger slices


def sliced_mean(loss: Callable[[Batch], Array], batch: Batch) -> Array:
    """`loss(batch).mean()`, with the same derivatives by `batch` and what `loss` closes over.

    `batch` is a tree of arrays with a row for each example. `loss` gives a value for each example,
    of shape (n,), which must not depend on the other examples. On a CPU each slice of the batch
    then runs forward and backward before the next one starts.
    """
    return sliced_mean_with(lambda part: (loss(part), None), batch)[0]


def sliced_mean_with(
    loss: Callable[[Batch], tuple[Array, Extras]], batch: Batch, independent: bool = True
) -> tuple[Array, Extras]:
    """The same for a `loss` that also returns extras with a row for each example, as constants.

    Where the examples are not `independent`, `loss` gets them all, and any extras will do.
    """
    rows = len(jax.tree.leaves(batch)[0])
    size = _slice_size(loss, batch, rows) if independent and compute.on_cpu() else rows
    if size == rows:
        values, extras = loss(batch)
        return values.mean(), lax.stop_gradient(extras)
    open_loss, closed_over = _opened(loss, batch, size)
    slices = [x.reshape(rows // size, size, *x.shape[1:]) for x in jax.tree.leaves(batch)]
    total, extras = _sum_of_slices(open_loss, closed_over, slices)
    return total / rows, jax.tree.map(lambda x: x.reshape(rows, *x.shape[2:]), extras)


def sliced_map(function: Callable[[Batch], Extras], batch: Batch) -> Extras:
    """`function(batch)`, where each row of the results depends on that row of `batch` alone."""
    rows = len(jax.tree.leaves(batch)[0])
    size = _slice_size(function, batch, rows) if compute.on_cpu() else rows
    if size == rows:
        return function(batch)
    slices = jax.tree.map(lambda x: x.reshape(rows // size, size, *x.shape[1:]), batch)
    # Only products are kept for the gradient. XLA reads a ReLU's kept mask one value at a time.
    function = jax.checkpoint(function, prevent_cse=False, policy=_is_product)
    return jax.tree.map(lambda x: x.reshape(rows, *x.shape[2:]), lax.map(function, slices))


def _is_product(primitive: core.Primitive, *operands: object, **options: object) -> bool:
    return primitive.name in ("dot_general", "conv_on_cpu")


def inference_slices(values: int) -> tuple[int, int]:
    """How many slices a device takes at a time, and of how many rows, if a row has `values` values.

    Large rows come in short slices, so that memory stays bounded.
    """
    slices, longest, most_values = (4, 32, 2**20) if compute.on_cpu() else (1, 256, 2**24)
    return slices, dividing(most_values // max(values, 1), longest)


def dividing(most: int, rows: int) -> int:
    """The largest slice that divides `rows` evenly and, if it can, holds at most `most`."""
    return max(n for n in range(1, max(1, min(most, rows)) + 1) if rows % n == 0)


def _equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Every operation of a traced function, and of the functions that it calls."""
    yield from jaxpr.eqns
    for inner in core.subjaxprs(jaxpr):
        yield from _equations(inner)


def _slice_size(loss: Callable[[Batch], object], batch: Batch, rows: int) -> int:
    """Read off the loss's own arrays. Without convolutions, a whole batch is fastest."""
    traced = jax.make_jaxpr(loss)(batch)
    operations = list(_equations(traced.jaxpr))
    if not any("conv_" in operation.primitive.name for operation in operations):
        return rows
    shapes = [getattr(var.aval, "shape", ()) for each in operations for var in each.outvars]
    widest = max(int(np.prod(shape[1:])) for shape in shapes if shape[:1] == (rows,))
    weights = sum(np.size(constant) for constant in traced.consts)
    return dividing((_CACHED_VALUES + weights // _WEIGHTS_PER_VALUE) // widest, rows)


def _opened(
    loss: Callable[[Batch], tuple[Array, PyTree]], batch: Batch, size: int
) -> tuple[_OpenLoss, list[Array]]:
    """`loss` for slices of `size`, taking what it closed over as an argument, and those arrays."""
    one_slice = jax.tree.map(lambda x: jax.ShapeDtypeStruct((size, *x.shape[1:]), x.dtype), batch)
    traced, outputs = jax.make_jaxpr(loss, return_shape=True)(one_slice)
    jaxpr, structure = traced.jaxpr, jax.tree.structure(outputs)

    def open_loss(closed_over: Sequence[Array], part: Sequence[Array]) -> tuple[Array, PyTree]:
        leaves = jax.core.eval_jaxpr(jaxpr, closed_over, *part)
        values, extras = jax.tree.unflatten(structure, leaves)
        return values.sum(), extras

    return open_loss, [jnp.asarray(x) if np.ndim(x) else x for x in traced.consts]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _sum_of_slices(
    loss: _OpenLoss, shared: list[Array], slices: list[Array]
) -> tuple[Array, PyTree]:
    sums, extras = lax.map(lambda part: loss(shared, part), slices)
    return sums.sum(), extras


def _sum_of_slices_jvp(loss: _OpenLoss, primals: tuple, tangents: tuple) -> tuple[PyTree, PyTree]:
    """Finds the gradient slice by slice. A scalar's tangent is the gradient's dot with the inputs'.

    Only the inputs that vary get a gradient, so frozen weights cost nothing.
    """
    shared, slices = primals
    shared_tangents, slice_tangents = (
        {place: t for place, t in enumerate(group) if not isinstance(t, SymbolicZero)}
        for group in tangents
    )
    varying_shared = {place: shared[place] for place in shared_tangents}

    def accumulate(total: dict[int, Array], part: list[Array]) -> tuple[dict[int, Array], PyTree]:
        def of_varying(some_shared: dict[int, Array], some_part: dict[int, Array]) -> PyTree:
            return loss(_replaced(shared, some_shared), _replaced(part, some_part))

        varying_part = {place: part[place] for place in slice_tangents}
        gradient = jax.value_and_grad(of_varying, argnums=(0, 1), has_aux=True)
        outputs, (by_shared, by_part) = gradient(varying_shared, varying_part)
        return jax.tree.map(jnp.add, total, by_shared), (outputs, by_part)

    zeros = jax.tree.map(jnp.zeros_like, varying_shared)
    by_shared, ((sums, extras), by_slices) = lax.scan(accumulate, zeros, slices)
    products = jax.tree.map(_dot, (by_shared, by_slices), (shared_tangents, slice_tangents))
    tangent = sum(jax.tree.leaves(products), jnp.zeros((), sums.dtype))
    return (sums.sum(), extras), (tangent, zero_from_primal(extras, symbolic_zeros=True))


_sum_of_slices.defjvp(_sum_of_slices_jvp, symbolic_zeros=True)


def _replaced(arrays: list[Array], changes: dict[int, Array]) -> list[Array]:
    return [changes.get(place, array) for place, array in enumerate(arrays)]


def _dot(gradient: Array, tangent: Array) -> Array:
    return (gradient * tangent).real.sum()

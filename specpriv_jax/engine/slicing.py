"""Losses evaluated a few examples at a time, so that activations stay in the CPU's cache."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from specpriv_jax.engine import compute

Array = jax.Array
Loss = Callable[[Any, Any, Any], Array]
_SLICE_PIXELS = 16 * 64 * 64


def slice_size(image_side: int) -> int:
    return max(1, _SLICE_PIXELS // image_side**2)


def sliced_mean(loss: Loss, inputs: Any, batch: Any, size: int | None, codes: Any = None) -> Array:
    """The mean of `loss(inputs, batch, codes)`, which returns one value for each example.

    On a CPU each slice of at most `size` examples runs forward and backward before the next
    starts. Gradients reach `inputs` (shared by all examples) and `codes` (a row for each), and
    neither `batch` nor anything that `loss` closes over.
    """
    rows = len(jax.tree.leaves(batch)[0])
    size = dividing(size or rows, rows)
    if size == rows or not compute.on_cpu():
        return loss(inputs, batch, codes).mean()
    batch, codes = jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), (batch, codes))
    return _sliced_sum(loss, inputs, batch, codes) / rows


def dividing(most: int, rows: int) -> int:
    """The largest slice that divides `rows` evenly and, if it can, holds at most `most`."""
    return max(n for n in range(1, max(1, min(most, rows)) + 1) if rows % n == 0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sliced_sum(loss: Loss, inputs: Any, batch: Any, codes: Any) -> Array:
    return lax.map(lambda part: loss(inputs, *part).sum(), (batch, codes)).sum()


def _forward(loss: Loss, inputs: Any, batch: Any, codes: Any) -> tuple[Array, Any]:
    gradient = jax.value_and_grad(lambda *arguments: loss(*arguments).sum(), argnums=(0, 2))

    def accumulate(total: Any, part: Any) -> tuple[Any, Any]:
        value, (by_inputs, by_codes) = gradient(inputs, *part)
        return jax.tree.map(jnp.add, total, by_inputs), (value, by_codes)

    zeros = jax.tree.map(jnp.zeros_like, inputs)
    by_inputs, (values, by_codes) = lax.scan(accumulate, zeros, (batch, codes))
    return values.sum(), (by_inputs, by_codes)


def _backward(_: Loss, gradients: Any, g: Array) -> tuple[Any, None, Any]:
    by_inputs, by_codes = jax.tree.map(lambda x: g * x, gradients)
    return by_inputs, None, by_codes


_sliced_sum.defvjp(_forward, _backward)

"""Losses evaluated a few examples at a time, so that activations stay in the CPU's cache."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from specpriv_jax.backend import compute

Array = jax.Array
Loss = Callable[[Any, Any, Any], Array]
LossWith = Callable[[Any, Any, Any], tuple[Array, Any]]
_SLICE_PIXELS = 8 * 64 * 64


def slice_size(image_side: int, dense: bool = False) -> int:
    """Twice as many where large `dense` layers must be read again for every slice."""
    return max(1, (1 + dense) * _SLICE_PIXELS // image_side**2)


def serving_slice(stack: Any) -> int | None:
    """How many codes to take through `stack.serve` and back at a time."""
    if stack.lookup is not None:
        return None
    return slice_size(stack.autoencoder.size, stack.autoencoder.config.decoder != "conv")


def sliced_mean(loss: Loss, inputs: Any, batch: Any, size: int | None, codes: Any = None) -> Array:
    """The mean of `loss(inputs, batch, codes)`, which returns one value for each example.

    On a CPU each slice of at most `size` examples runs forward and backward before the next
    starts. Gradients reach `inputs` (shared by all examples) and `codes` (a row for each), and
    neither `batch` nor anything that `loss` closes over.
    """
    return sliced_mean_with(lambda *given: (loss(*given), None), inputs, batch, size, codes)[0]


def sliced_mean_with(
    loss: LossWith, inputs: Any, batch: Any, size: int | None, codes: Any = None
) -> tuple[Array, Any]:
    """The same for a `loss` that also returns extras with a row for each example, as constants."""
    rows = len(jax.tree.leaves(batch)[0])
    size = dividing(size or rows, rows)
    if size == rows or not compute.on_cpu():
        values, extras = loss(inputs, batch, codes)
        return values.mean(), lax.stop_gradient(extras)

    def summed(*given: Any) -> tuple[Array, Any]:
        values, extras = loss(*given)
        return values.sum(), extras

    batch, codes = jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), (batch, codes))
    total, extras = _sliced_sum(summed, inputs, batch, codes)
    return total / rows, jax.tree.map(lambda x: x.reshape(rows, *x.shape[2:]), extras)


def dividing(most: int, rows: int) -> int:
    """The largest slice that divides `rows` evenly and, if it can, holds at most `most`."""
    return max(n for n in range(1, max(1, min(most, rows)) + 1) if rows % n == 0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sliced_sum(loss: LossWith, inputs: Any, batch: Any, codes: Any) -> tuple[Array, Any]:
    values, extras = lax.map(lambda part: loss(inputs, *part), (batch, codes))
    return values.sum(), extras


def _forward(loss: LossWith, inputs: Any, batch: Any, codes: Any) -> tuple[Any, Any]:
    gradient = jax.value_and_grad(loss, argnums=(0, 2), has_aux=True)

    def accumulate(total: Any, part: Any) -> tuple[Any, Any]:
        outputs, (by_inputs, by_codes) = gradient(inputs, *part)
        return jax.tree.map(jnp.add, total, by_inputs), (outputs, by_codes)

    zeros = jax.tree.map(jnp.zeros_like, inputs)
    by_inputs, ((values, extras), by_codes) = lax.scan(accumulate, zeros, (batch, codes))
    return (values.sum(), extras), (by_inputs, by_codes)


def _backward(_: LossWith, gradients: Any, g: tuple[Array, Any]) -> tuple[Any, None, Any]:
    by_inputs, by_codes = jax.tree.map(lambda x: g[0] * x, gradients)
    return by_inputs, None, by_codes


_sliced_sum.defvjp(_forward, _backward)

"""Calls NumPy code from a JAX computation."""

from collections.abc import Callable

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from specpriv_jax.engine.backend import compute


def call_on_host(run: Callable[[np.ndarray], np.ndarray], x: jax.Array, width: int) -> jax.Array:
    """`run(x)`, which is float32 (len(x), width), with no gradients. `run` may change its input."""

    def on_copy(given: object) -> np.ndarray:
        return run(np.asarray(given).copy())

    def fill(context: object, result: object, given: object) -> None:
        np.asarray(result)[...] = on_copy(given)

    result = jax.ShapeDtypeStruct((len(x), width), np.float32)
    if compute.on_cpu():  # there `pure_callback` can wait for ever on its own thread pool
        return buffer_callback(fill, result, vmap_method="sequential")(x)
    return jax.pure_callback(on_copy, result, x, vmap_method="sequential")

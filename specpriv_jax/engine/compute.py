"""How layers compute: on what kind of device, and at what precision."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

Array = jax.Array
precision = jax.make_user_context("float32")  # a context manager that jit's cache respects


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def mixed(product: Callable[..., Array], x: Array, w: Array, *rest: Any, **options: Any) -> Array:
    """A layer's product at `precision`. Its weights, its result and all around it stay float32."""
    if precision.value == "float32":
        return product(x, w, *rest, **options)
    dtype = jnp.dtype(precision.value)
    return product(x.astype(dtype), w.astype(dtype), *rest, **options).astype(jnp.float32)

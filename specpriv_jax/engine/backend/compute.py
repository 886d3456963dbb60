"""How layers compute: on what kind of device, and at what precision."""

import contextlib
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax import Array

# Context managers that jit's cache respects.
precision = jax.make_user_context("float32")
exporting = jax.make_user_context(False)


def on_cpu() -> bool:
    """Whether JAX's default device is a CPU."""
    return jax.default_backend() == "cpu"


def native() -> bool:
    """Whether convolutions keep their plain form, which all but XLA on a CPU run best."""
    return exporting.value or not on_cpu()


@contextlib.contextmanager
def products_in(name: str) -> Iterator[None]:
    """Products are true `float32`, `tensorfloat32` or `bfloat16`, whatever the device prefers."""
    # JAX's own `bfloat16` means TF32 on a GPU and float32 on a CPU, so the layers cast too.
    casting = name if name == "bfloat16" else "float32"
    with jax.default_matmul_precision(name), precision(casting):
        yield


def mixed(
    product: Callable[..., Array], x: Array, w: Array, *rest: object, **options: object
) -> Array:
    """A layer's product at `precision`. Its weights, its result and all around it stay float32."""
    if precision.value == "float32":
        return product(x, w, *rest, **options)
    dtype = jnp.dtype(precision.value)
    return product(x.astype(dtype), w.astype(dtype), *rest, **options).astype(jnp.float32)

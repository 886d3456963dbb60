"""Plain operations, in forms that XLA runs well on a CPU."""

import jax
import jax.numpy as jnp

Array = jax.Array


def example_sums(x: Array) -> Array:
    """The sum over all axes but the first: (n, ...) to (n,)."""
    # XLA's CPU sum runs along the short channel axis, and would take most of a small model's step.
    rows = x.reshape(len(x), -1)
    return jnp.dot(rows, jnp.ones(rows.shape[1]), precision="highest")


@jax.custom_jvp
def softplus(x: Array) -> Array:
    """log(1 + e^x)"""
    # XLA vectorises log on a CPU but not log1p, which would take half of a small model's step.
    return jnp.maximum(x, 0) + jnp.log(1 + jnp.exp(-jnp.abs(x)))


softplus.defjvps(lambda tangent, _, x: tangent * jax.nn.sigmoid(x))

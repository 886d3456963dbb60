"""The Indicator (equations 6 to 8 and Algorithm 1), and the carrier (section 3.4).

Its parameters are beta (latent,). Codes, means, log variances and noise have shape (n, latent).
"""

import functools

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

EXPLAINED = 0.9  # calibration puts this share of the task's sensitivity under psi = 1


def variance_bias(beta: ArrayLike, delta: ArrayLike = 1.0) -> Array:
    """Equation 7: xi = delta (1 - e^-beta^2) / (1 + e^-beta^2) = delta tanh(beta^2 / 2)."""
    return jnp.tanh(jnp.square(beta) / 2) * delta


def widened_sample(mean: Array, log_variance: Array, xi: Array, noise: Array) -> Array:
    """Equation 6: z~ = mu + (sigma + xi) epsilon, for standard normal `noise`."""
    return mean + (jnp.exp(log_variance / 2) + xi[None]) * noise


def norm(x: Array) -> Array:
    """The Euclidean norm over the last axis, with gradient 0 rather than NaN at 0."""
    return optax.safe_norm(x, 0.0, axis=-1)


def output_distance(clean: Array, noisy: Array, squared: bool = True) -> Array:
    """L2(TM(Dec(z)), TM(Dec(z~))) of shape (n,), from two sets of outputs (n, classes)."""
    chex.assert_equal_shape([clean, noisy])
    return ((clean - noisy) ** 2).sum(-1) if squared else norm(clean - noisy)


def indicator_loss(distance: Array, beta: Array, lam: ArrayLike, delta: ArrayLike) -> Array:
    """Equation 8: distance - lambda sum_i f(beta_i) + ||beta||. Algorithm 1 omits lambda."""
    chex.assert_rank([distance, beta], [0, 1])
    return distance - lam * variance_bias(beta, delta).sum() + norm(beta)


def keep(beta: ArrayLike, psi: ArrayLike) -> Array:
    """Algorithm 1, lines 12 to 17: the mask |beta| < psi of the dimensions that the task needs."""
    return jnp.abs(beta) < psi


def splice(z: ArrayLike, carrier: ArrayLike, mask: ArrayLike) -> Array:
    """Section 3.4: codes `z` where the `mask` (latent,) keeps them, and the `carrier` elsewhere.

    The carrier is one code (latent,), or one for each of `z`.
    """
    return jnp.where(mask, z, carrier)


@functools.partial(jax.jit, static_argnames="squared")
def calibrate(sensitivity: Array, delta: ArrayLike, squared: bool = True) -> tuple[Array, Array]:
    """A lambda in the task model's own units, and the beta (latent,) that it should lead to.

    To first order the squared distance is sum_i g_i xi_i^2, where g is `sensitivity`, so each
    xi_i settles in proportion to 1 / g_i. The result puts |beta| = 1 just after the fewest
    dimensions that hold EXPLAINED of the sum of g.
    """
    g = sensitivity + 1e-9 * sensitivity.max() + 1e-30
    ranked = jnp.sort(g, descending=True)
    last = (jnp.cumsum(ranked) < EXPLAINED * g.sum()).sum()
    following = jnp.append(ranked[1:], ranked[-1] / 4)[last]
    pivot = jnp.sqrt(ranked[last]) * jnp.sqrt(following)  # their product could underflow
    share = jnp.tanh(0.5 * pivot / g).clip(1e-3, 0.98)  # xi / delta
    slope = 2 * pivot * variance_bias(1.0, delta)
    lam = slope if squared else slope / (2 * delta * jnp.sqrt((g * share**2).sum()))
    return lam, jnp.sqrt(2 * jnp.arctanh(share))

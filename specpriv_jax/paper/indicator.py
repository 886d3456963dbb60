"""The Indicator (equations 6 to 8), and the calibration of its lambda."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

Array = jax.Array
EXPLAINED = 0.9  # calibration puts this share of the task's sensitivity under psi = 1


def variance_bias(beta: Array, delta: float) -> Array:
    """Equation 7: delta (1 - e^-beta^2) / (1 + e^-beta^2) = delta tanh(beta^2 / 2)."""
    return delta * jnp.tanh(beta**2 / 2)


def norm(x: Array) -> Array:
    """The Euclidean norm over the last axis, with gradient 0 rather than NaN at 0."""
    return optax.safe_norm(x, 0.0, axis=-1)


def output_distance(clean: Array, noisy: Array, squared: bool) -> Array:
    """L2(TM(Dec(z)), TM(Dec(z~))) of shape (n,), from two sets of outputs (n, classes)."""
    chex.assert_equal_shape([clean, noisy])
    return ((clean - noisy) ** 2).sum(-1) if squared else norm(clean - noisy)


def indicator_loss(distance: Array, beta: Array, lam: float, delta: float) -> Array:
    """Equation 8: distance - lambda sum_i f(beta_i) + ||beta||. Algorithm 1 omits lambda."""
    chex.assert_rank([distance, beta], [0, 1])
    return distance - lam * variance_bias(beta, delta).sum() + norm(beta)


def calibrate(sensitivity: np.ndarray, delta: float, squared: bool) -> tuple[float, np.ndarray]:
    """A lambda in the task model's own units, and the beta (latent,) that it should lead to.

    To first order the squared distance is sum_i g_i xi_i^2, where g is `sensitivity`, so each
    xi_i settles in proportion to 1 / g_i. The result puts |beta| = 1 just after the fewest
    dimensions that hold EXPLAINED of the sum of g.
    """
    g = sensitivity.astype(np.float64) + 1e-9 * sensitivity.max() + 1e-30
    ranked = np.sort(g)[::-1]
    last = int(np.searchsorted(np.cumsum(ranked), EXPLAINED * g.sum()))
    following = ranked[last + 1] if last + 1 < len(ranked) else ranked[-1] / 4
    pivot = np.sqrt(ranked[last] * following)
    at_pivot = delta * np.tanh(0.5)
    xi = delta * np.tanh(0.5 * pivot / g).clip(1e-3, 0.98)
    slope = 2 * pivot * at_pivot
    lam = slope if squared else slope / (2 * np.sqrt((g * xi**2).sum()))
    return float(lam), np.sqrt(2 * np.arctanh(xi / delta)).astype(np.float32)

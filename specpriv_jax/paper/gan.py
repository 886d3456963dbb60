"""Adversarial losses on logits (n,). Equations 4 and 5 are misprinted; these are the usual forms.

Each returns one value per example.
"""

import chex
import jax
from jax import Array


def discriminator_loss(real: Array, fake: Array) -> Array:
    """-log D(x) - log(1 - D(x')). At its optimum the logit is log p(real) / p(fake)."""
    chex.assert_equal_shape([real, fake])
    return jax.nn.softplus(-real) + jax.nn.softplus(fake)


def generator_loss(fake: Array) -> Array:
    """-log D(x'), which does not saturate while the discriminator is winning."""
    return jax.nn.softplus(-fake)


def feature_error(fake: Array, real: Array) -> Array:
    """|h(x') - h(x)|^2 / |h(x)|^2 in the discriminator's features h, after Larsen et al. 2016.

    Both have shape (n, features). Dividing keeps its weight's meaning while they grow in training.
    """
    chex.assert_equal_shape([fake, real])
    return ((fake - real) ** 2).sum(1) / ((real**2).sum(1) + 1e-6)

"""The VAE family (equations 1 to 3). Losses are in nats, one value per example.

Images have shape (n, size, size, channels), and codes, means and log variances (n, latent).
"""

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from specpriv_jax.engine.backend.arithmetic import example_sums, softplus
from specpriv_jax.nets.layers import as_float


def beta_vae_loss(error: Array, kl: Array, beta: ArrayLike = 1.0) -> Array:
    """Equation 2: -log p(x|z) + beta KL(q(z|x) || p(z)). At beta = 1 it is equation 1."""
    return error + beta * kl


def factor_vae_loss(error: Array, kl: Array, correlation: Array, beta: ArrayLike) -> Array:
    """-log p(x|z) + KL + beta TC, with a critic's estimate of TC (Kim and Mnih 2018)."""
    return error + kl + beta * correlation


def beta_tcvae_loss(error: Array, kl: Array, correlation: Array, beta: ArrayLike) -> Array:
    """-log p(x|z) + KL + (beta - 1) TC, since KL already holds TC once (Chen et al. 2018)."""
    return error + kl + (beta - 1) * correlation


def sample(mean: ArrayLike, log_variance: ArrayLike, noise: ArrayLike) -> Array:
    """z = mu + sigma epsilon, for standard normal `noise`."""
    return jnp.exp(log_variance / 2) * noise + mean


def bernoulli_error(logits: Array, images: Array) -> Array:
    """-log p(x|z), summed over pixels."""
    chex.assert_equal_shape([logits, images])
    return example_sums(softplus(logits) - logits * as_float(images))


def pixel_error(pixels: Array, images: Array, noise_scale: float) -> Array:
    """sum (x' - x)^2 / (2 s^2)"""
    chex.assert_equal_shape([pixels, images])
    return example_sums((as_float(pixels) - as_float(images)) ** 2) / (2 * noise_scale**2)


def spectral_error(spectra: Array, gains: Array, noise_scale: float) -> Array:
    """sum_f gain_f^2 |F(x' - x)_f|^2 / (2 s^2), from the half spectrum of the error.

    With gains of 1 it equals `pixel_error`, by Parseval's theorem.
    """
    chex.assert_shape(gains, spectra.shape[1:])
    columns = jnp.arange(spectra.shape[-1])
    mirrored = (columns > 0) & (2 * columns < spectra.shape[-2])  # these stand for two bins each
    weights = gains**2 * (1 + mirrored)[None, None]
    energy = spectra.real**2 + spectra.imag**2
    return (energy * weights[None]).sum((1, 2, 3)) / (2 * noise_scale**2)


def kl_by_dimension(mean: ArrayLike, log_variance: ArrayLike) -> Array:
    """KL(N(mean, variance) || N(0, 1)) of each dimension."""
    chex.assert_equal_shape([mean, log_variance])
    return (jnp.square(mean) + jnp.exp(log_variance) - 1 - log_variance) / 2


def total_correlation(
    z: Array, mean: Array, log_variance: Array, own: Array, dataset_size: int
) -> Array:
    """log q(z) - sum_j log q(z_j), estimated from a batch (Chen et al. 2018).

    `mean` and `log_variance` are the whole batch's posteriors; `z[i]` was drawn from number
    `own[i]`. In the mixture q, that one weighs 1/N and the others share the rest evenly.
    """
    chex.assert_rank([z, mean, log_variance, own], [2, 2, 2, 1])
    batch = len(mean)
    total = jnp.maximum(jnp.float32(dataset_size), batch)
    distance = (z[:, None] - mean[None]) ** 2 * jnp.exp(-log_variance)[None]
    log_density = -(distance + log_variance[None] + jnp.log(2 * jnp.pi)) / 2
    log_weight = jnp.where(
        own[:, None] == jnp.arange(batch)[None],
        -jnp.log(total),
        jnp.log((total - 1) / (total * (batch - 1))),
    )
    joint = jax.nn.logsumexp(log_density.sum(2) + log_weight, axis=1)
    marginals = jax.nn.logsumexp(log_density + log_weight[..., None], axis=1)
    return joint - marginals.sum(1)


def non_gaussianity(z: Array) -> Array:
    """sum_j |E z_j^4 - 3 (E z_j^2)^2| over a batch: the classical contrast of independent component
    analysis, which is largest where the axes follow independent factors."""
    chex.assert_rank(z, 2)
    squares = (z - z.mean(0, keepdims=True)) ** 2
    fourth_cumulants = (squares**2).mean(0) - 3 * squares.mean(0) ** 2
    return jnp.abs(fourth_cumulants).sum()


def permute_dimensions(key: Array, z: Array) -> Array:
    """Samples of the product of marginals: each dimension shuffled over the batch on its own."""
    chex.assert_rank(z, 2)
    return jax.random.permutation(key, z, axis=0, independent=True)


def kl_weight(progress: Array, start: float, end: float, ramp: float) -> Array:
    """Moves linearly from `start` to `end` over the first `ramp` of training."""
    remaining = jnp.where(progress < ramp, 1 - progress / jnp.maximum(ramp, 1e-9), 0)
    return end + (start - end) * remaining

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_trees_close

from specpriv_jax.paper import fourier, gan, indicator, vae
from specpriv_jax.phases import tuning

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("correlation", [0.0, 0.9])
def test_total_correlation_of_gaussians(correlation):
    rng, variance = np.random.default_rng(1), 0.25
    covariance = np.full((3, 3), correlation) + (1 - correlation) * np.eye(3)
    mean = rng.multivariate_normal(np.zeros(3), covariance, 2000).astype("f4")
    z = mean + variance**0.5 * rng.standard_normal(mean.shape, "f4")
    total = covariance + variance * np.eye(3)
    expected = (np.log(np.diag(total)).sum() - np.linalg.slogdet(total)[1]) / 2
    log_variance = np.full_like(mean, np.log(variance))
    estimate = vae.total_correlation(z, mean, log_variance, np.arange(2000), 2000).mean()
    assert estimate == pytest.approx(expected, abs=0.06)


def test_total_correlation_weighs_each_examples_own_posterior_by_one_over_n():
    mean = np.float32([[0, 0, 0], [50, 50, 50], [-50, -50, -50]])
    estimate = vae.total_correlation(mean[1:], mean, np.zeros_like(mean), np.array([1, 2]), 100)
    np.testing.assert_allclose(estimate, 2 * np.log(100), rtol=1e-5)


def test_kl_and_its_schedule():
    kl = vae.kl_by_dimension(jnp.array([0.0, 2.0]), jnp.log(jnp.array([1.0, 4.0])))
    np.testing.assert_allclose(kl, [0, 3.5 - np.log(2)], atol=1e-6)
    np.testing.assert_allclose(vae.kl_weight(jnp.array([0, 0.15, 0.9]), 40, 16, 0.3), [40, 28, 16])


def test_bernoulli_error_matches_optax():
    logits, images = np.float32([[[[-90, -1, 0, 3, 90]]]]), np.float32([[[[0, 0.2, 1, 1, 0]]]])
    mine = jax.value_and_grad(lambda x: vae.bernoulli_error(x, images).sum())(logits)
    theirs = jax.value_and_grad(lambda x: optax.sigmoid_binary_cross_entropy(x, images).sum())
    assert_trees_close(mine, theirs(logits), atol=1e-5)


@pytest.mark.parametrize("size", [8, 9])
def test_unweighted_spectral_error_is_pixel_error(size):
    first, second = RNG.random((2, 4, size, size, 3), "f4")
    spectra = fourier.transform(fourier.fit(first), first - second)
    error = vae.spectral_error(spectra, jnp.ones(spectra.shape[1:]), 0.1)
    np.testing.assert_allclose(error, ((first - second) ** 2).sum((1, 2, 3)) / 0.02, rtol=1e-4)


def test_permuting_keeps_marginals_and_breaks_dependence():
    z = np.repeat(RNG.standard_normal((500, 1), "f4"), 2, axis=1)
    shuffled = vae.permute_dimensions(jax.random.key(0), z)
    np.testing.assert_array_equal(np.sort(shuffled, 0), np.sort(z, 0))
    assert abs(np.corrcoef(shuffled.T)[0, 1]) < 0.15


def test_gan_losses():
    real, fake = jnp.log(jnp.array([4.0])), jnp.log(jnp.array([1 / 3]))  # D = 0.8 and 0.25
    np.testing.assert_allclose(gan.discriminator_loss(real, fake), -np.log(0.8 * 0.75), rtol=1e-6)
    np.testing.assert_allclose(gan.generator_loss(fake), -np.log(0.25), rtol=1e-6)
    features = np.array([[3.0, 4.0], [1.0, 0.0]])
    np.testing.assert_allclose(gan.feature_error(features + 1, features), [2 / 25, 2], rtol=1e-5)


def test_equations_7_and_8():
    beta = np.float32([0, -3, 4])
    printed = 0.7 * (1 - np.exp(-(beta**2))) / (np.exp(-(beta**2)) + 1)
    np.testing.assert_allclose(indicator.variance_bias(beta, 0.7), printed, rtol=1e-6)
    loss = indicator.indicator_loss(jnp.float32(1.5), beta, 2, 0.7)
    assert loss == pytest.approx(1.5 - 2 * printed.sum() + 5)
    assert jax.grad(indicator.norm)(jnp.zeros(3)).tolist() == [0, 0, 0]


def test_calibration_follows_the_output_scale():
    sensitivity = np.array([100, 0.1, 60, 0.2])
    lam, beta = indicator.calibrate(sensitivity, 1, squared=True)
    assert np.flatnonzero(beta < 1).tolist() == [0, 2]
    assert indicator.calibrate(9 * sensitivity, 1, squared=True)[0] == pytest.approx(9 * lam)


def test_unknown_targets_cost_nothing():
    error = tuning.many_heads_error(jnp.array([[0.0, 9.0]]), jnp.array([[1, -1]]))
    np.testing.assert_allclose(error, np.log(2), rtol=1e-6)

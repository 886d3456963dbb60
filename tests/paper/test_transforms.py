"""Each public function against its closed form, under each of JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import KEY
from support import assert_trees_close

from specpriv_jax import SpecprivError, paper
from specpriv_jax.paper import gan, indicator, vae
from specpriv_jax.releases.indicator import IndicatorPolicy
from specpriv_jax.settings.training import AutoencoderConfig

RNG = np.random.default_rng(0)
BYTES = RNG.integers(256, size=(2, 8, 8, 3), dtype=np.uint8)
IMAGES = BYTES / np.float32(255)
A, B, C = RNG.uniform(0.5, 2, (3, 3, 4)).astype("f4")
MASK = np.array([True, False, False, True])


def low_frequencies(x):
    bins = np.fft.fft2(x.transpose(0, 3, 1, 2))[:, :, [0, 1, 2, -2, -1], :3] / 8
    return bins.real + 2 * bins.imag


def spectrum(x):
    bins = paper.spectrum(x, band=3)
    return bins.real + 2 * bins.imag


def xi(beta):
    return 0.7 * (1 - np.exp(-(beta**2))) / (1 + np.exp(-(beta**2)))


def calibrated_lambda(g):
    """For two dimensions, of which the first holds over 90%."""
    return 2 * np.sqrt(g[0] * g[1]) * 0.7 * np.tanh(0.5)


# name: (an input, the function, its closed form in NumPy)
FORMS = {
    "spectrum": (IMAGES, spectrum, low_frequencies),
    "bernoulli": (
        IMAGES,
        lambda x: vae.bernoulli_error(jnp.full(x.shape, np.log(3)), x),
        lambda x: -(x * np.log(0.75) + (1 - x) * np.log(0.25)).sum((1, 2, 3)),
    ),
    "pixel": (
        IMAGES,
        lambda x: vae.pixel_error(jnp.ones(x.shape), x, 0.5),
        lambda x: 2 * ((1 - x) ** 2).sum((1, 2, 3)),
    ),
    "kl": (
        A,
        lambda x: vae.kl_by_dimension(B, jnp.log(x)),
        lambda x: (B**2 + x - 1 - np.log(x)) / 2,
    ),
    "sample": (A, lambda x: vae.sample(B, jnp.log(x), C), lambda x: B + x**0.5 * C),
    "beta-VAE": (A, lambda x: vae.beta_vae_loss(B, x, 4), lambda x: B + 4 * x),
    "FactorVAE": (A, lambda x: vae.factor_vae_loss(B, C, x, 4), lambda x: B + C + 4 * x),
    "beta-TCVAE": (A, lambda x: vae.beta_tcvae_loss(B, C, x, 4), lambda x: B + C + 3 * x),
    "discriminator": (
        A,
        lambda x: gan.discriminator_loss(jnp.log(x), jnp.log(B)),
        lambda x: -np.log(x / (1 + x)) - np.log(1 / (1 + B)),
    ),
    "generator": (A, lambda x: gan.generator_loss(jnp.log(x)), lambda x: -np.log(x / (1 + x))),
    "variance bias": (A, lambda x: paper.variance_bias(x, 0.7), xi),
    "widened sample": (
        A[0],
        lambda x: indicator.widened_sample(A, jnp.log(B), x, C),
        lambda x: A + (B**0.5 + x) * C,
    ),
    "distance": (A, lambda x: indicator.output_distance(B, x), lambda x: ((B - x) ** 2).sum(1)),
    "indicator": (
        A[0],
        lambda x: indicator.indicator_loss(jnp.float32(5), x, 2, 0.7),
        lambda x: 5 - 2 * xi(x).sum() + np.sqrt(x @ x),
    ),
    "calibration": (
        np.float32([50, 2]),
        lambda x: indicator.calibrate(x, 0.7)[0],
        calibrated_lambda,
    ),
    "selection and carrier": (
        A,
        lambda x: paper.splice(x, B[0], paper.keep(jnp.array([0.4, -0.6, 0.5, -0.1]), 0.5)),
        lambda x: x * MASK + B[0] * ~MASK,
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_it_has_its_closed_form_under_jit_vmap_pmap_and_grad(name):
    x, function, closed = FORMS[name]
    close = {"rtol": 1e-4, "atol": 1e-4}
    np.testing.assert_allclose(jax.jit(function)(x), closed(x), **close)
    both = jax.jit(jax.vmap(function))(np.stack([x, x / 2]))
    np.testing.assert_allclose(both, [closed(x), closed(x / 2)], **close)
    np.testing.assert_allclose(jax.pmap(function)(x[None])[0], closed(x), **close)
    step = 1e-5 * np.random.default_rng(1).standard_normal(x.shape)
    change = ((closed(x + step) ** 2).sum() - (closed(x - step) ** 2).sum()) / 2
    gradient = jax.jit(jax.grad(lambda x: (function(x) ** 2).sum()))(x)
    assert (np.asarray(gradient) * step).sum() == pytest.approx(change, rel=1e-3)
    if x is IMAGES:
        np.testing.assert_allclose(jax.jit(function)(BYTES), closed(x), **close)


NETWORKS = {
    "encoder": (paper.Encoder(3, "hybrid", (4,), (2,)), IMAGES, ((2, 3), (2, 3))),
    "decoder": (paper.Decoder(8, 3, "conv", (4,), (2,)), A[:2], (2, 8, 8, 3)),
    "discriminator": (paper.Discriminator((8,)), IMAGES, (2,)),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_runs_on_its_own_under_each_transformation(name):
    network, x, shapes = NETWORKS[name]
    weights = jax.jit(network.init)(KEY, x)
    output = jax.jit(network.apply)(weights, x)
    assert jax.tree.map(np.shape, output) == shapes
    for mapping in (jax.vmap, jax.pmap):
        mapped = mapping(network.apply, in_axes=(None, 0))(weights, x[None])
        assert_trees_close(jax.tree.map(lambda y: y[0], mapped), output, atol=1e-5)
    if x is IMAGES:
        assert_trees_close(jax.jit(network.apply)(weights, BYTES), output, atol=1e-5)

    @jax.jit
    def total(scale):
        return jnp.sum(jax.tree.leaves(network.apply(weights, scale * x))[0])

    slope = float(total(1.001) - total(0.999)) / 0.002
    assert jax.grad(total)(1.0) == pytest.approx(slope, rel=0.05, abs=1e-3)


def test_the_default_networks_take_the_weights_that_training_makes():
    model = paper.Autoencoder(AutoencoderConfig(band=3), 8, 3)
    params = jax.jit(model.init)(KEY, paper.fourier.fit(BYTES))
    vector = paper.fourier.as_vector(paper.spectrum(BYTES, params["front_end"], band=3))
    posterior = paper.Encoder().apply({"params": params["encoder"]}, BYTES, vector)
    assert_trees_close(posterior, model.encode(params, BYTES), atol=1e-5)
    departure = paper.Decoder(8, 3).apply({"params": params["decoder"]}, posterior[0])
    around = jax.scipy.special.logit(IMAGES.mean(0, keepdims=True).clip(1e-3, 1 - 1e-3))
    np.testing.assert_allclose(around + departure, model.render(params, posterior[0]), atol=1e-3)


def test_a_release_splices_as_the_paper_does():
    policy = IndicatorPolicy(B[0], (3, 0))
    np.testing.assert_array_equal(policy.received(A), paper.splice(A, B[0], MASK))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: paper.spectrum(IMAGES, band=5), "from 2 to 4"),
        (lambda: paper.Encoder(kind="cnn").init(KEY, IMAGES), "encoder 'cnn'"),
        (lambda: paper.Decoder(kind="hybrid").init(KEY, A), "decoder 'hybrid'"),
    ],
)
def test_a_wrong_argument_is_named(mistake, message):
    with pytest.raises(SpecprivError, match=message):
        mistake()

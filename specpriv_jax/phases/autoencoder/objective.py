"""The autoencoder's loss (equations 1 to 3): terms of each example, and terms that join them."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from specpriv_jax.engine import devices
from specpriv_jax.engine.backend.slicing import chained_mean
from specpriv_jax.engine.optimizers import Metrics
from specpriv_jax.paper import fourier, gan, vae
from specpriv_jax.paper.autoencoder import Params, orthogonal
from specpriv_jax.phases.autoencoder import critic, refinement
from specpriv_jax.phases.autoencoder.problem import Problem, State
from specpriv_jax.phases.training_mode import TrainingMode

Array = jax.Array


class Examples(NamedTuple):
    images: Array  # (n, size, size, channels) in [0, 1]
    noise: Array  # (n, latent), standard normal


class Posterior(NamedTuple):
    mean: Array  # (n, latent)
    log_variance: Array  # (n, latent)
    z: Array  # (n, latent), a sample
    renewed: Params  # the encoder's next state


class Outcome(NamedTuple):
    """What a step needs beside the loss."""

    z: Array
    metrics: Metrics
    renewed: Params  # both networks' next state


def objective(
    problem: Problem, state: State, examples: Examples, key: Array, axis_name: str | None
) -> tuple[Array, Outcome]:
    """The mean loss of this device's examples under `state.params`. `key` drives any dropout."""
    model, config, params = problem.model, problem.model.config, state.params
    encoding, decoding = (TrainingMode(own, axis_name) for own in jax.random.split(key))
    progress = state.step / problem.steps
    weight = vae.kl_weight(progress, config.kl_start, config.kl_end, config.kl_ramp)
    kl_factor = weight * config.beta if config.objective == "beta_vae" else weight

    def infer(part: Examples) -> Posterior:
        (mean, log_variance), renewed = model.encode_with_state(params, part.images, encoding)
        return Posterior(mean, log_variance, mean + jnp.exp(log_variance / 2) * part.noise, renewed)

    def own_terms(part: Examples, posterior: Posterior) -> tuple[Array, tuple[Metrics, Params]]:
        mean, log_variance, z, _ = posterior
        output, renewed = model.render_with_state(params, z, decoding)
        kl = vae.kl_by_dimension(mean, log_variance).sum(1)
        if problem.loss is not None:
            losses = problem.loss(part.images, model.pixels(output), mean, log_variance)
            return losses, ({"kl": kl}, renewed)
        error = _reconstruction_error(problem, state, output, part.images)
        return error + kl_factor * kl, ({"reconstruction": error, "kl": kl}, renewed)

    joined = problem.loss is None and (config.objective != "beta_vae" or config.rotation)
    joint_terms = functools.partial(_joint_terms, problem, state, axis_name) if joined else None
    value, posterior, extras, metrics = chained_mean(
        infer, own_terms, joint_terms, examples, independent=model.built_in and problem.loss is None
    )
    terms, renewed = extras
    metrics |= {name: term.mean() for name, term in terms.items()}
    if problem.loss is None:
        metrics["kl_weight"] = weight
    return value, Outcome(posterior.z, metrics, posterior.renewed | renewed)


def _joint_terms(
    problem: Problem, state: State, axis_name: str | None, posterior: Posterior
) -> tuple[Array, Metrics]:
    """The rotation's contrast and the penalty on total correlation, where they are in use."""
    config, value, metrics = problem.model.config, jnp.float32(0), {}
    if config.rotation:
        # Only the rotation learns from this term. The encoder could meet it by warping the code.
        turn = orthogonal(state.params["rotation"])
        unturned = lax.stop_gradient(devices.gather(posterior.mean, axis_name) @ turn.T)
        metrics["non_gaussianity"] = contrast = vae.non_gaussianity(unturned @ turn)
        value -= config.rotation * (contrast - lax.stop_gradient(contrast))  # gradient only
    if config.objective != "beta_vae":
        correlation = _total_correlation(problem, state, posterior, axis_name).mean()
        # In the beta-TCVAE, the KL term already holds it once.
        penalty = config.beta - 1 if config.objective == "beta_tcvae" else config.beta
        metrics["total_correlation"] = correlation
        value += penalty * correlation
    return value, metrics


def _total_correlation(
    problem: Problem, state: State, posterior: Posterior, axis_name: str | None
) -> Array:
    """An estimate (n,) at each sample: the critic's, or else from all devices' posteriors."""
    if state.critic is not None:
        return critic.log_ratio(state.critic.params, posterior.z)
    mean = devices.gather(posterior.mean, axis_name)
    log_variance = devices.gather(posterior.log_variance, axis_name)
    own = devices.share(jnp.arange(len(mean)), axis_name)
    return vae.total_correlation(posterior.z, mean, log_variance, own, problem.dataset_size)


def _reconstruction_error(problem: Problem, state: State, output: Array, images: Array) -> Array:
    """The error (n,) in the image, and if asked for also in the discriminator's features."""
    error, weight = _image_error(problem, output, images), problem.model.config.gan.features
    if not weight or state.discriminator is None:
        return error
    fake = refinement.features(problem, state.discriminator.params, problem.model.pixels(output))
    real = refinement.features(problem, state.discriminator.params, images)
    return error + weight * gan.feature_error(fake, real)


def _image_error(problem: Problem, output: Array, images: Array) -> Array:
    config = problem.model.config
    if config.reconstruction == "bernoulli":
        return vae.bernoulli_error(output, images)
    if config.reconstruction == "pixel":
        return vae.pixel_error(output, images, config.noise_scale)
    gains = fourier.gains(problem.statistics, config.band, config.spectral_exponent)
    spectra = fourier.transform(problem.statistics, output - images)
    return vae.spectral_error(spectra, gains, config.noise_scale)

"""Trains the task-agnostic autoencoder (section 3.2). A batch holds `images`, and no labels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct

from specpriv_jax.backend.slicing import slice_size, sliced_mean, sliced_mean_with
from specpriv_jax.engine import devices, optimizers
from specpriv_jax.engine.optimizers import Metrics
from specpriv_jax.nets import principal, spectrum
from specpriv_jax.nets.autoencoder import Autoencoder, Params, orthogonal
from specpriv_jax.nets.classifiers import Cnn
from specpriv_jax.nets.layers import Mlp
from specpriv_jax.objectives import gan, vae
from specpriv_jax.phases.augment import augment

Array = jax.Array
_CRITIC = Mlp((256, 256), 1)  # FactorVAE's estimator of total correlation
_CRITIC_OPTIMIZER = optax.adam(1e-3, b1=0.5, b2=0.9)


class Problem(struct.PyTreeNode):
    """`statistics` is `spectrum.fit` of training images, of which there are `dataset_size`.

    A researcher's own `loss(images, decoded, mean, log_variance)` returns one value per example
    and replaces the whole VAE objective.
    """

    model: Autoencoder = struct.field(pytree_node=False)
    statistics: spectrum.Statistics
    dataset_size: int = struct.field(pytree_node=False)
    steps: int = struct.field(pytree_node=False)
    loss: Callable[..., Array] | None = struct.field(pytree_node=False, default=None)


class State(NamedTuple):
    params: Params
    optimizer: optax.OptState
    step: Array
    critic: optimizers.State | None
    discriminator: optimizers.State | None
    adversarial: optax.OptState | None  # the decoder's optimiser in the GAN update


def init(problem: Problem, key: Array, images: Array | None = None) -> State:
    """`start: principal` takes effect where it is given training `images` and built-in networks."""
    model, config = problem.model, problem.model.config
    model_key, critic_key, gan_key = jax.random.split(key, 3)
    params = model.init(model_key, problem.statistics)
    built_in = model.encoder is None and model.decoder is None
    if config.start == "principal" and images is not None and built_in:
        params = principal.start(model, params, images, key)
    optimizer = optimizers.build(config, problem.steps)
    critic = discriminator = adversarial = None
    if config.objective == "factor_vae":
        weights = _CRITIC.init(critic_key, jnp.zeros((1, config.latent)))
        critic = optimizers.start(_CRITIC_OPTIMIZER, weights)
    if config.gan.weight:
        weights = Cnn(config.gan.widths, 1).init(gan_key, problem.statistics["mean"][None])
        discriminator = optimizers.start(optimizers.build(config.gan, problem.steps), weights)
        adversarial = _adversarial_optimizer(problem).init(params["decoder"])
    inner = optimizer.init(_trainable(params))
    return State(params, inner, jnp.int32(0), critic, discriminator, adversarial)


def step(
    problem: Problem,
    state: State,
    batch: dict[str, Array],
    key: Array,
    axis_name: str | None = None,
) -> tuple[State, Metrics]:
    """The VAE update, then FactorVAE's critic and the GAN where they are in use."""
    config = problem.model.config
    noise_key, critic_key, augment_key = jax.random.split(key, 3)
    images = augment(config, batch["images"], augment_key, axis_name)
    shape = (len(images), config.latent)
    noise = devices.draw(jax.random.normal, noise_key, shape, axis_name)

    def loss(trainable: Params) -> tuple[Array, Any]:
        if config.objective == "beta_vae" and not (config.rotation or problem.loss):
            return _separable_objective(problem, state, trainable, images, noise)
        return _objective(problem, state, {**state.params, **trainable}, images, noise, axis_name)

    optimizer = optimizers.build(config, problem.steps)
    trained = optimizers.State(_trainable(state.params), state.optimizer)
    trained, value, (z, metrics) = optimizers.descend(optimizer, trained, loss, axis_name)
    metrics = {"loss": value, **devices.mean(metrics, axis_name)}
    params = {**state.params, **trained.params}
    state = state._replace(params=params, optimizer=trained.optimizer, step=state.step + 1)
    if state.critic is not None:
        critic, metrics["critic"] = _critic_update(state.critic, z, critic_key, axis_name)
        state = state._replace(critic=critic)
    if state.discriminator is not None:
        state, gan_metrics = gan_update(problem, state, images, z, axis_name)
        metrics |= gan_metrics
    return state, metrics


def gan_update(
    problem: Problem, state: State, images: Array, z: Array, axis_name: str | None = None
) -> tuple[State, Metrics]:
    """Updates the discriminator and then the decoder. The codes `z` are constants here."""
    assert state.discriminator is not None and state.adversarial is not None
    model, config = problem.model, problem.model.config
    network: Any = Cnn(config.gan.widths, 1)
    size = slice_size(model.size)

    def judging(weights: Any, part: tuple[Array, Array], _: None) -> Array:
        return gan.discriminator_loss(*(network.apply(weights, x)[:, 0] for x in part))

    pairs = (images, model.decode(state.params, z))
    judge, judge_loss, _ = optimizers.descend(
        optimizers.build(config.gan, problem.steps),
        state.discriminator,
        lambda weights: (sliced_mean(judging, weights, pairs, size), None),
        axis_name,
    )

    def errors(decoder: Any, codes: Array, _: None) -> Array:
        fakes = model.decode({**state.params, "decoder": decoder}, codes)
        return gan.generator_loss(network.apply(judge.params, fakes)[:, 0])

    def fooling(decoder: Any) -> tuple[Array, None]:
        return sliced_mean(errors, decoder, z, _slice_size(model)), None

    decoder = optimizers.State(state.params["decoder"], state.adversarial)
    optimizer = _adversarial_optimizer(problem)
    decoder, decoder_loss, _ = optimizers.descend(optimizer, decoder, fooling, axis_name)
    params = {**state.params, "decoder": decoder.params}
    state = state._replace(params=params, discriminator=judge, adversarial=decoder.optimizer)
    return state, {"discriminator": judge_loss, "generator": decoder_loss}


def _trainable(params: Params) -> Params:
    return {name: part for name, part in params.items() if name != "front_end"}


def _adversarial_optimizer(problem: Problem) -> optax.GradientTransformation:
    # The weight scales the update, since an adaptive optimiser would cancel a weight on the loss.
    config = problem.model.config
    return optax.chain(optimizers.build(config, problem.steps), optax.scale(config.gan.weight))


def _objective(
    problem: Problem, state: State, params: Params, images: Array, noise: Array, axis: str | None
) -> tuple[Array, tuple[Array, Metrics]]:
    model, config = problem.model, problem.model.config
    mean, log_variance = model.encode(params, images)
    z = mean + jnp.exp(log_variance / 2) * noise
    kl = vae.kl_by_dimension(mean, log_variance).sum(1).mean()
    if problem.loss is not None:
        value = problem.loss(images, model.decode(params, z), mean, log_variance).mean()
        return value, (z, {"kl": kl})

    def errors(decoding: Params, part: Array, codes: Array) -> Array:
        output = model.render({**state.params, **decoding}, codes)
        return _reconstruction_error(problem, state, output, part)

    decoding = {name: params[name] for name in ("decoder", "rotation") if name in params}
    error = sliced_mean(errors, decoding, images, _slice_size(model), z)
    weight = _kl_weight(problem, state)
    metrics = {"reconstruction": error, "kl": kl, "kl_weight": weight}
    if config.rotation:
        # Only the rotation learns from this term. The encoder could meet it by warping the code.
        turn = orthogonal(params["rotation"])
        unturned = jax.lax.stop_gradient(devices.gather(mean, axis) @ turn.T)
        metrics["non_gaussianity"] = contrast = vae.non_gaussianity(unturned @ turn)
        error -= config.rotation * (contrast - jax.lax.stop_gradient(contrast))  # gradient only
    if config.objective == "beta_vae":
        return error + weight * config.beta * kl, (z, metrics)
    if state.critic is not None:
        ratio: Any = _CRITIC.apply(state.critic.params, z)
        correlation, penalty = ratio.mean(), config.beta
    else:
        posteriors = devices.gather(mean, axis), devices.gather(log_variance, axis)
        own = devices.share(jnp.arange(len(posteriors[0])), axis)
        correlation = vae.total_correlation(z, *posteriors, own, problem.dataset_size).mean()
        penalty = config.beta - 1  # the KL term already holds it once
    metrics["total_correlation"] = correlation
    return error + weight * kl + penalty * correlation, (z, metrics)


def _separable_objective(
    problem: Problem, state: State, trainable: Params, images: Array, noise: Array
) -> tuple[Array, tuple[Array, Metrics]]:
    """No term of the beta-VAE's loss joins two examples, so the encoder can be sliced as well."""
    model, weight = problem.model, _kl_weight(problem, state)

    def losses(trainable: Params, part: tuple[Array, Array], _: None) -> tuple[Array, Any]:
        params = {**state.params, **trainable}
        mean, log_variance = model.encode(params, part[0])
        z = mean + jnp.exp(log_variance / 2) * part[1]
        error = _reconstruction_error(problem, state, model.render(params, z), part[0])
        kl = vae.kl_by_dimension(mean, log_variance).sum(1)
        return error + weight * model.config.beta * kl, (z, error, kl)

    size = None if model.encoder else _slice_size(model)  # a researcher's own may join them
    value, (z, error, kl) = sliced_mean_with(losses, trainable, (images, noise), size)
    return value, (z, {"reconstruction": error.mean(), "kl": kl.mean(), "kl_weight": weight})


def _slice_size(model: Autoencoder) -> int | None:
    return slice_size(model.size) if model.config.decoder == "conv" else None


def _kl_weight(problem: Problem, state: State) -> Array:
    config, progress = problem.model.config, state.step / problem.steps
    return vae.kl_weight(progress, config.kl_start, config.kl_end, config.kl_ramp)


def _reconstruction_error(problem: Problem, state: State, output: Array, images: Array) -> Array:
    error, config = _image_error(problem, output, images), problem.model.config.gan
    if not config.features or state.discriminator is None:
        return error
    network: Any = Cnn(config.widths, 1)
    sown = (
        network.apply(state.discriminator.params, x, mutable="intermediates")[1]["intermediates"]
        for x in (problem.model.pixels(output), images)
    )
    return error + config.features * gan.feature_error(*(x["features"][0] for x in sown))


def _image_error(problem: Problem, output: Array, images: Array) -> Array:
    config = problem.model.config
    if config.reconstruction == "bernoulli":
        return vae.bernoulli_error(output, images)
    if config.reconstruction == "pixel":
        return vae.pixel_error(output, images, config.noise_scale)
    gains = spectrum.gains(problem.statistics, config.band, config.spectral_exponent)
    spectra = spectrum.transform(problem.statistics, output - images)
    return vae.spectral_error(spectra, gains, config.noise_scale)


def _critic_update(
    critic: optimizers.State, z: Array, key: Array, axis_name: str | None
) -> tuple[optimizers.State, Array]:
    shuffled = devices.share(vae.permute_dimensions(key, devices.gather(z, axis_name)), axis_name)

    def loss(weights: Any) -> tuple[Array, None]:
        logits: list[Any] = [_CRITIC.apply(weights, codes) for codes in (z, shuffled)]
        return gan.discriminator_loss(*logits).mean(), None

    return optimizers.descend(_CRITIC_OPTIMIZER, critic, loss, axis_name)[:2]

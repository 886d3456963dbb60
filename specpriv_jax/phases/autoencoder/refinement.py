"""The GAN that refines the decoder (equations 4 and 5). It never reaches the encoder."""

from typing import Any

import jax
import optax

from specpriv_jax.engine import devices, optimizers
from specpriv_jax.engine.backend.slicing import sliced_map, sliced_mean
from specpriv_jax.engine.optimizers import Metrics
from specpriv_jax.nets.classifiers import Cnn
from specpriv_jax.paper import gan
from specpriv_jax.paper.autoencoder import Params
from specpriv_jax.phases.autoencoder.problem import Problem, State

Array = jax.Array


def init(problem: Problem, key: Array, params: Params) -> tuple[optimizers.State, optax.OptState]:
    """The discriminator, and the decoder's own optimiser for these updates."""
    weights = _discriminator(problem).init(key, problem.statistics["mean"][None])
    optimizer = optimizers.build(problem.model.config.gan, problem.steps)
    return optimizers.start(optimizer, weights), _decoder_optimizer(problem).init(params["decoder"])


def features(problem: Problem, weights: Any, images: Array) -> Array:
    """The discriminator's last feature map (n, features) of images in [0, 1]."""
    _, sown = _discriminator(problem).apply(weights, images, mutable="intermediates")
    return sown["intermediates"]["features"][0]


def gan_update(
    problem: Problem, state: State, images: Array, z: Array, axis_name: str | None = None
) -> tuple[State, Metrics]:
    """Updates the discriminator and then the decoder, which runs as the server will run it.

    The codes `z` (n, latent) of `images` (n, size, size, channels) are constants here.
    """
    assert state.discriminator is not None and state.adversarial is not None
    model = problem.model

    def realness(weights: Any, pictures: Array) -> Array:
        logits: Any = _discriminator(problem).apply(weights, pictures)
        return logits[:, 0]

    def decoded(decoder: Any) -> Array:
        return sliced_map(
            lambda codes: model.decode({**state.params, "decoder": decoder}, codes), z
        )

    # Both updates see the same pictures, so the decoder runs once.
    fakes, to_decoder = jax.vjp(decoded, state.params["decoder"])

    def judging(weights: Any) -> tuple[Array, None]:
        def errors(pair: tuple[Array, Array]) -> Array:
            return gan.discriminator_loss(*(realness(weights, pictures) for pictures in pair))

        return sliced_mean(errors, (images, fakes)), None

    optimizer = optimizers.build(model.config.gan, problem.steps)
    judge, judge_loss, _ = optimizers.descend(optimizer, state.discriminator, judging, axis_name)

    def fooling(pictures: Array) -> Array:
        return sliced_mean(lambda part: gan.generator_loss(realness(judge.params, part)), pictures)

    decoder_loss, by_fakes = jax.value_and_grad(fooling)(fakes)
    decoder_loss, (gradients,) = devices.mean((decoder_loss, to_decoder(by_fakes)), axis_name)
    decoder = optimizers.State(state.params["decoder"], state.adversarial)
    decoder = optimizers.update(_decoder_optimizer(problem), decoder, gradients)
    params = {**state.params, "decoder": decoder.params}
    state = state._replace(params=params, discriminator=judge, adversarial=decoder.optimizer)
    return state, {"discriminator": judge_loss, "generator": decoder_loss}


def _discriminator(problem: Problem) -> Cnn:
    return Cnn(problem.model.config.gan.widths, 1)


def _decoder_optimizer(problem: Problem) -> optax.GradientTransformation:
    # The weight scales the update, since an adaptive optimiser would cancel a weight on the loss.
    config = problem.model.config
    return optax.chain(optimizers.build(config, problem.steps), optax.scale(config.gan.weight))

"""The GAN that refines the decoder (equations 4 and 5). It never reaches the encoder."""

from typing import Any

import jax
import optax

from specpriv_jax.backend.slicing import sliced_mean
from specpriv_jax.engine import optimizers
from specpriv_jax.engine.optimizers import Metrics
from specpriv_jax.nets.autoencoder import Params
from specpriv_jax.nets.classifiers import Cnn
from specpriv_jax.objectives import gan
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

    def judging(weights: Any) -> tuple[Array, None]:
        def errors(part: tuple[Array, Array]) -> Array:
            real, fake = part[0], model.decode(state.params, part[1])
            return gan.discriminator_loss(realness(weights, real), realness(weights, fake))

        return sliced_mean(errors, (images, z)), None

    optimizer = optimizers.build(model.config.gan, problem.steps)
    judge, judge_loss, _ = optimizers.descend(optimizer, state.discriminator, judging, axis_name)

    def fooling(decoder: Any) -> tuple[Array, None]:
        def errors(codes: Array) -> Array:
            fake = model.decode({**state.params, "decoder": decoder}, codes)
            return gan.generator_loss(realness(judge.params, fake))

        return sliced_mean(errors, z), None

    decoder = optimizers.State(state.params["decoder"], state.adversarial)
    optimizer = _decoder_optimizer(problem)
    decoder, decoder_loss, _ = optimizers.descend(optimizer, decoder, fooling, axis_name)
    params = {**state.params, "decoder": decoder.params}
    state = state._replace(params=params, discriminator=judge, adversarial=decoder.optimizer)
    return state, {"discriminator": judge_loss, "generator": decoder_loss}


def _discriminator(problem: Problem) -> Cnn:
    return Cnn(problem.model.config.gan.widths, 1)


def _decoder_optimizer(problem: Problem) -> optax.GradientTransformation:
    # The weight scales the update, since an adaptive optimiser would cancel a weight on the loss.
    config = problem.model.config
    return optax.chain(optimizers.build(config, problem.steps), optax.scale(config.gan.weight))

"""Trains the task-agnostic autoencoder (section 3.2). It sees images, and no labels."""

import jax
import jax.numpy as jnp

from specpriv_jax.engine import devices, optimizers
from specpriv_jax.engine.optimizers import Metrics
from specpriv_jax.paper.autoencoder import Params, trainable
from specpriv_jax.phases.augment import augment
from specpriv_jax.phases.autoencoder import critic, principal, refinement
from specpriv_jax.phases.autoencoder.objective import Examples, Outcome, objective
from specpriv_jax.phases.autoencoder.problem import Batch, Problem, State
from specpriv_jax.phases.autoencoder.refinement import gan_update

__all__ = ["Batch", "Problem", "State", "gan_update", "init", "step"]
Array = jax.Array
_DROPOUT_STREAM = 3  # the step's first three are split off


def init(problem: Problem, key: Array, images: Array | None = None) -> State:
    """`start: principal` takes effect where it is given training `images` and built-in networks."""
    model, config = problem.model, problem.model.config
    model_key, critic_key, gan_key = jax.random.split(key, 3)
    params = model.init(model_key, problem.statistics)
    if config.start == "principal" and images is not None and model.built_in:
        params = principal.start(model, params, images, key)
    optimizer = optimizers.build(config, problem.steps)
    state = State(params, optimizer.init(trainable(params)), jnp.int32(0), None, None, None)
    if config.objective == "factor_vae":
        state = state._replace(critic=critic.init(critic_key, config.latent))
    if config.gan.weight:
        discriminator, adversarial = refinement.init(problem, gan_key, params)
        state = state._replace(discriminator=discriminator, adversarial=adversarial)
    return state


def step(
    problem: Problem, state: State, batch: Batch, key: Array, axis_name: str | None = None
) -> tuple[State, Metrics]:
    """The VAE update, then FactorVAE's critic and the GAN where they are in use."""
    config = problem.model.config
    noise_key, critic_key, augment_key = jax.random.split(key, 3)
    dropout_key = jax.random.fold_in(key, _DROPOUT_STREAM)
    images = augment(config, batch["images"], augment_key, axis_name)
    noise = devices.draw(jax.random.normal, noise_key, (len(images), config.latent), axis_name)

    def loss(weights: Params) -> tuple[Array, Outcome]:
        trial = state._replace(params={**state.params, **weights})
        return objective(problem, trial, Examples(images, noise), dropout_key, axis_name)

    optimizer = optimizers.build(config, problem.steps)
    trained = optimizers.State(trainable(state.params), state.optimizer)
    trained, value, outcome = optimizers.descend(optimizer, trained, loss, axis_name)
    metrics = {"loss": value, **devices.mean(outcome.metrics, axis_name)}
    params = {**state.params, **trained.params, **outcome.renewed}
    state = state._replace(params=params, optimizer=trained.optimizer, step=state.step + 1)
    if state.critic is not None:
        updated, metrics["critic"] = critic.update(state.critic, outcome.z, critic_key, axis_name)
        state = state._replace(critic=updated)
    if state.discriminator is not None:
        state, gan_metrics = gan_update(problem, state, images, outcome.z, axis_name)
        metrics |= gan_metrics
    return state, metrics

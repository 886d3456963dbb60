"""Trains the Indicator (Algorithm 1).

`state.params` is beta, of shape (latent,): the task needs the dimensions whose |beta| stays small.
"""

from typing import NotRequired, TypedDict

import jax
import jax.numpy as jnp
from flax import struct

from specpriv_jax.engine import devices, optimizers
from specpriv_jax.engine.backend.slicing import sliced_mean
from specpriv_jax.engine.optimizers import Metrics, State
from specpriv_jax.nets.stack import Stack
from specpriv_jax.paper.indicator import indicator_loss, output_distance, variance_bias
from specpriv_jax.settings.training import IndicatorConfig

Array = jax.Array


class Batch(TypedDict):
    """The encoder is frozen, so a batch holds its outputs instead of images.

    It may also fix the first sample, by holding both its `noise` and its `clean` outputs.
    """

    mean: Array  # (n, latent)
    log_variance: Array  # (n, latent)
    noise: NotRequired[Array]  # (n, latent)
    clean: NotRequired[Array]  # (n, classes)


class Problem(struct.PyTreeNode):
    """The distance is measured in `unit`s, so that lambda is in effect `config.lam * unit`."""

    config: IndicatorConfig = struct.field(pytree_node=False)
    stack: Stack
    steps: int = struct.field(pytree_node=False)
    unit: float = 1.0
    start: Array | None = None


def init(problem: Problem, key: Array) -> State:
    """Starts at `problem.start`, or at random away from 0, where equation 7 has no slope."""
    shape = (problem.stack.latent,)
    random = jax.random.uniform(key, shape, minval=0.5, maxval=1.5)
    beta = random if problem.start is None else jnp.asarray(problem.start)
    return optimizers.start(optimizers.build(problem.config, problem.steps), beta)


def step(
    problem: Problem, state: State, batch: Batch, key: Array, axis_name: str | None = None
) -> tuple[State, Metrics]:
    """One update of beta on equation 8."""
    config, shape = problem.config, batch["mean"].shape
    first_key, second_key = jax.random.split(key)
    first = batch.get("noise", devices.draw(jax.random.normal, first_key, shape, axis_name))
    second = devices.draw(jax.random.normal, second_key, shape, axis_name)
    draws = (batch, first, first if config.shared_noise else second)

    def errors(xi: Array, part: Batch, first: Array, second: Array) -> Array:
        sigma = jnp.exp(part["log_variance"] / 2)
        z = part["mean"] + sigma * first
        z_tilde = part["mean"] + (sigma + xi[None]) * second
        clean = part["clean"] if "clean" in part else outputs(problem, z)
        return output_distance(clean, outputs(problem, z_tilde), config.distance != "norm")

    def loss(beta: Array) -> tuple[Array, Array]:
        xi = variance_bias(beta, config.delta)
        distance = sliced_mean(lambda part: errors(xi, *part), draws)
        if config.distance in ("batch_sum", "batch_norm"):
            distance = _summed(distance, len(batch["mean"]), axis_name)
        if config.distance == "batch_norm":
            distance = jnp.sqrt(distance + 1e-20)
        return indicator_loss(distance / problem.unit, beta, config.lam, config.delta), distance

    optimizer = optimizers.build(config, problem.steps)
    state, value, distance = optimizers.descend(optimizer, state, loss, axis_name)
    distance = devices.mean(distance, axis_name)
    return state, {"loss": value, "distance": distance, "beta": state.params}


def _summed(mean_square: Array, rows: int, axis_name: str | None) -> Array:
    """The sum of squares over all devices, from the mean square of this one's `rows`.

    The other devices' share is held constant, since the gradients are averaged afterwards.
    """
    others = jax.lax.stop_gradient(devices.mean(mean_square, axis_name) - mean_square)
    return rows * devices.count(axis_name) * (mean_square + others)


def outputs(problem: Problem, z: Array) -> Array:
    """TM(Dec(z)) of shape (n, classes), for codes (n, latent)."""
    logits = problem.stack.serve(z)
    return logits if problem.config.outputs == "logits" else jax.nn.softmax(logits)


def distances(problem: Problem, codes: tuple[Array, Array]) -> Array:
    """L2(TM(Dec(z)), TM(Dec(z~))) of shape (n,), for z and z~ of shape (n, latent)."""
    clean, noisy = (outputs(problem, z) for z in codes)
    return output_distance(clean, noisy, problem.config.squares)


def squared_gradients(problem: Problem, inputs: tuple[Array, Array]) -> Array:
    """An unbiased estimate (n, latent) of sum_c (d output_c / d z_i)^2.

    `inputs` are codes (n, latent) and random signs (n, classes).
    """
    z, signs = inputs
    return jax.grad(lambda codes: (outputs(problem, codes) * signs).sum())(z) ** 2

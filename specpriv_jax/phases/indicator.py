"""Trains the Indicator (Algorithm 1).

The encoder is frozen, so a batch holds its outputs, `mean` and `log_variance`, instead of images.
It may also fix the first sample, by holding its `noise` and its `clean` outputs.
`state.params` is beta: the task needs the dimensions whose |beta| stays small.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from specpriv_jax.backend.slicing import serving_slice, sliced_mean
from specpriv_jax.engine import devices, optimizers
from specpriv_jax.engine.optimizers import Metrics, State
from specpriv_jax.nets.stack import Stack
from specpriv_jax.objectives.indicator import indicator_loss, output_distance, variance_bias
from specpriv_jax.settings.training import IndicatorConfig

Array = jax.Array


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
    problem: Problem,
    state: State,
    batch: dict[str, Array],
    key: Array,
    axis_name: str | None = None,
) -> tuple[State, Metrics]:
    config, mean, sigma = problem.config, batch["mean"], jnp.exp(batch["log_variance"] / 2)
    first, second = (
        devices.draw(jax.random.normal, k, mean.shape, axis_name) for k in jax.random.split(key)
    )
    noise = batch.get("noise", first) if config.shared_noise else second

    def errors(xi: Array, part: Any, _: None) -> Array:
        code, cached, centre, epsilon = part
        clean = outputs(problem, code) if cached is None else cached
        noisy = outputs(problem, centre + xi[None] * epsilon)
        return output_distance(clean, noisy, config.distance == "squared")

    def loss(beta: Array) -> tuple[Array, Array]:
        parts = (mean + sigma * first, batch.get("clean"), mean + sigma * noise, noise)
        size = serving_slice(problem.stack)
        distance = sliced_mean(errors, variance_bias(beta, config.delta), parts, size)
        return indicator_loss(distance / problem.unit, beta, config.lam, config.delta), distance

    optimizer = optimizers.build(config, problem.steps)
    state, value, distance = optimizers.descend(optimizer, state, loss, axis_name)
    return state, {
        "loss": value,
        "distance": devices.mean(distance, axis_name),
        "beta": state.params,
    }


def outputs(problem: Problem, z: Array) -> Array:
    """TM(Dec(z))"""
    logits = problem.stack.serve(z)
    return logits if problem.config.outputs == "logits" else jax.nn.softmax(logits)


def distances(problem: Problem, codes: tuple[Array, Array]) -> Array:
    """L2(TM(Dec(z)), TM(Dec(z~)))"""
    clean, noisy = (outputs(problem, z) for z in codes)
    return output_distance(clean, noisy, problem.config.distance == "squared")


def squared_gradients(problem: Problem, inputs: tuple[Array, Array]) -> Array:
    """For codes and random signs, an unbiased estimate of sum_c (d output_c / d z_i)^2."""
    z, signs = inputs
    return jax.grad(lambda codes: (outputs(problem, codes) * signs).sum())(z) ** 2

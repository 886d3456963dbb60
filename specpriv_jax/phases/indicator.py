"""Trains the Indicator (Algorithm 1).

`state.params` is beta, of shape (latent,): the task needs the dimensions whose |beta| stays small.
"""

import dataclasses
from typing import NotRequired, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from specpriv_jax.data.splits import subsample
from specpriv_jax.engine import devices, optimizers
from specpriv_jax.engine.backend.slicing import sliced_mean
from specpriv_jax.engine.inference import map_rows
from specpriv_jax.engine.optimizers import Metrics, Optimizer, State
from specpriv_jax.nets.stack import Serving
from specpriv_jax.paper import vae
from specpriv_jax.paper.indicator import (
    calibrate,
    indicator_loss,
    output_distance,
    variance_bias,
    widened_sample,
)
from specpriv_jax.settings.training import IndicatorConfig

_SENSITIVITY_ROWS = 1024
_TRACED = ["lam", "delta"]
_STATIC = [field.name for field in dataclasses.fields(IndicatorConfig) if field.name not in _TRACED]
jax.tree_util.register_dataclass(IndicatorConfig, _TRACED, _STATIC)


class PosteriorBatch(TypedDict):
    """The encoder is frozen, so a batch holds its outputs instead of images.

    It may also fix the first sample, by holding both its `noise` and its `clean` outputs.
    """

    mean: Array  # (n, latent)
    log_variance: Array  # (n, latent)
    noise: NotRequired[Array]  # (n, latent)
    clean: NotRequired[Array]  # (n, classes)


class Problem(struct.PyTreeNode):
    """The distance is measured in `unit`s, so that lambda is in effect `config.lam * unit`.

    `config.lam` and `config.delta` may be traced.
    """

    config: IndicatorConfig
    stack: Serving
    steps: int = struct.field(pytree_node=False)
    unit: float = 1.0
    start: Array | None = None
    optimizer: Optimizer | None = struct.field(pytree_node=False, default=None)


def init(problem: Problem, key: Array) -> State:
    """Starts at `problem.start`, or at random away from 0, where equation 7 has no slope."""
    shape = (problem.stack.latent,)
    random = jax.random.uniform(key, shape, minval=0.5, maxval=1.5)
    beta = random if problem.start is None else jnp.asarray(problem.start)
    optimizer = optimizers.build(problem.config, problem.steps, problem.optimizer)
    return optimizers.start(optimizer, beta)


def step(
    problem: Problem, state: State, batch: PosteriorBatch, key: Array, axis_name: str | None = None
) -> tuple[State, Metrics]:
    """One update of beta on equation 8."""
    config, shape = problem.config, batch["mean"].shape
    first_key, second_key = jax.random.split(key)
    first = batch.get("noise", devices.draw(jax.random.normal, first_key, shape, axis_name))
    second = devices.draw(jax.random.normal, second_key, shape, axis_name)
    draws = (batch, first, first if config.shared_noise else second)

    def errors(xi: Array, part: PosteriorBatch, first: Array, second: Array) -> Array:
        z = vae.sample(part["mean"], part["log_variance"], first)
        z_tilde = widened_sample(part["mean"], part["log_variance"], xi, second)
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

    optimizer = optimizers.build(config, problem.steps, problem.optimizer)
    state, value, distance = optimizers.descend(optimizer, state, loss, axis_name)
    distance = devices.mean(distance, axis_name)
    return state, {"loss": value, "distance": distance, "beta": state.params}


def calibrated(
    problem: Problem, mean: np.ndarray, log_variance: np.ndarray, seed: int = 0
) -> tuple[Problem, float, np.ndarray]:
    """The problem with the `unit` and `start` that its settings ask for, measured on the host.

    `mean` and `log_variance` are training images' posteriors (n, latent). Beside the problem come
    the lambda that suits the task model, and its sensitivity (latent,) to each dimension.
    """
    config, generator = problem.config, np.random.default_rng(seed)
    rows = subsample(np.arange(len(mean)), _SENSITIVITY_ROWS)
    noise = generator.standard_normal(mean.shape, np.float32)
    z = np.asarray(vae.sample(mean, log_variance, noise))
    classes = jax.eval_shape(outputs, problem, z[:1]).shape[1]
    signs = generator.choice(np.array([-1, 1], np.float32), (len(mean), classes))
    sensitivity = map_rows(_squared_gradients, problem, (z, signs), rows).mean(0)
    suited, beta = jax.device_get(calibrate(sensitivity, config.delta, config.squares))
    # Outputs saturate, so gradients overstate what full noise on the marked dimensions costs.
    # Lambda's reward for that noise must stay well below its real cost.
    lam, marked = float(suited), beta < 1
    cost = float(map_rows(_distances, problem, (z, z + config.delta * marked * noise), rows).mean())
    if cost > 0:
        lam = min(lam, cost / (3 * config.delta * int(marked.sum())))
    lam *= config.batch_size ** {"batch_norm": 0.5, "batch_sum": 1}.get(config.distance, 0)
    unit = np.float32(lam / config.lam if config.calibrate else 1)
    start = beta if config.start == "sensitivity" else None
    return problem.replace(unit=unit, start=start), lam, sensitivity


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


def _distances(problem: Problem, codes: tuple[Array, Array]) -> Array:
    """L2(TM(Dec(z)), TM(Dec(z~))) of shape (n,), for z and z~ of shape (n, latent)."""
    clean, noisy = (outputs(problem, z) for z in codes)
    return output_distance(clean, noisy, problem.config.squares)


def _squared_gradients(problem: Problem, inputs: tuple[Array, Array]) -> Array:
    """An unbiased estimate (n, latent) of sum_c (d output_c / d z_i)^2.

    `inputs` are codes (n, latent) and random signs (n, classes).
    """
    z, signs = inputs
    return jax.grad(lambda codes: (outputs(problem, codes) * signs).sum())(z) ** 2

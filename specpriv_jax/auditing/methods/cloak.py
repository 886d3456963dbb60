"""The phase of the Cloak baseline (Mireshghallah et al., WWW 2021).

Cloak first learns, for each pixel, the most noise that the frozen task model bears. It then
replaces the noisiest pixels by constants, which it learns in a second pass. A batch holds `images`
and the task models' `answers` (n, tasks).
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct

from specpriv_jax.engine import devices, optimizers
from specpriv_jax.engine.backend.slicing import sliced_mean
from specpriv_jax.engine.optimizers import Metrics, State
from specpriv_jax.nets.layers import as_float
from specpriv_jax.settings.training import OptimizerConfig

Array = jax.Array
Values = Array | np.ndarray
Params = dict[str, Any]
MOST_NOISE, SUPPRESSED_ABOVE = 1.0, 0.8  # standard deviations, for pixels in [0, 1]
_OPTIMIZER = OptimizerConfig(learning_rate=0.1, weight_decay=0.0)
_SHIFT_RATE, _QUIET = 0.1, -3.0  # shifts move more slowly than noise, which starts small


class Problem(struct.PyTreeNode):
    """Each task's frozen model is a function (params, images) -> logits, with its `weights`. Only
    the second pass has any `suppressed` pixels."""

    steps: int = struct.field(pytree_node=False)
    models: tuple[Callable[[Any, Array], Array], ...] = struct.field(pytree_node=False)
    weights: tuple[Any, ...]
    noise_weight: Array | np.floating
    suppressed: Array | np.ndarray  # bool, in the shape of an image
    learns_noise: Array | np.bool_


def init(problem: Problem, key: Array, start: Params | None = None) -> State:
    """Little noise and no shift, or the first pass's outcome."""
    zeros = jnp.zeros(problem.suppressed.shape)
    params = start or {"noise": zeros + _QUIET, "shift": zeros, "constant": zeros}
    return optimizers.start(optimizers.build(_OPTIMIZER, problem.steps), params)


def step(
    problem: Problem,
    state: State,
    batch: dict[str, Array],
    key: Array,
    axis_name: str | None = None,
) -> tuple[State, Metrics]:
    """One update on the tasks' cross-entropy, less the weighted log of the mean variance."""
    draws = devices.draw(jax.random.normal, key, batch["images"].shape, axis_name)

    def errors(params: Params, part: dict[str, Array]) -> Array:
        pictures = sift(params, problem.suppressed, as_float(part["images"]), part["draws"])
        entropy = optax.softmax_cross_entropy_with_integer_labels
        each = [
            entropy(model(problem.weights[task], pictures), part["answers"][:, task])
            for task, model in enumerate(problem.models)
        ]
        return jnp.mean(jnp.stack(each), 0)

    def loss(params: Params) -> tuple[Array, None]:
        fixed = jax.lax.stop_gradient(params["noise"])
        params = params | {"noise": jnp.where(problem.learns_noise, params["noise"], fixed)}
        error = sliced_mean(lambda part: errors(params, part), batch | {"draws": draws})
        return error - problem.noise_weight * jnp.log(jnp.mean(deviations(params) ** 2)), None

    optimizer = optimizers.build(_OPTIMIZER, problem.steps)
    state, value, _ = optimizers.descend(optimizer, state, loss, axis_name)
    return state, {"loss": value}


def deviations(params: Params) -> Array:
    """The noise's standard deviation at each pixel."""
    return MOST_NOISE * jax.nn.sigmoid(params["noise"])


def sift(params: Params, suppressed: Values, images: Values, draws: Values) -> Array:
    """The uploads, in [0, 1], for images and standard normal draws (n, size, size, channels)."""
    noisy = images + _SHIFT_RATE * params["shift"][None] + deviations(params)[None] * draws
    constant = jax.nn.sigmoid(params["constant"])
    return jnp.where(suppressed[None], constant[None], noisy.clip(0, 1))

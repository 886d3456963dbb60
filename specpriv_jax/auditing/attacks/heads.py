"""The phase that trains a network with a head for every label.

A batch holds `inputs`, and `targets` as `Attacker.fit` takes them.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct

from specpriv_jax.auditing.attacks.base import is_numeric, prior_scores
from specpriv_jax.engine import optimizers
from specpriv_jax.engine.backend.slicing import sliced_mean
from specpriv_jax.engine.optimizers import Metrics, State
from specpriv_jax.settings.training import OptimizerConfig

Array = jax.Array


class Problem(struct.PyTreeNode):
    """The network's output is added to each column's `prior` score, so it starts well placed."""

    network: nn.Module = struct.field(pytree_node=False)
    optimizer: OptimizerConfig = struct.field(pytree_node=False)
    steps: int = struct.field(pytree_node=False)
    prior: Array | np.ndarray
    numeric: Array | np.ndarray


Trained = tuple[Problem, Any]


def problem(
    network: nn.Module, optimizer: OptimizerConfig, steps: int, labels: np.ndarray
) -> Problem:
    """The problem of learning labels (rows, columns)."""
    return Problem(network, optimizer, steps, prior_scores(labels), is_numeric(labels))


def init(problem: Problem, key: Array, example: Array, start: Any = None) -> State:
    """New weights for inputs like `example`, or those of `start`."""
    params = problem.network.init(key, example) if start is None else start
    return optimizers.start(optimizers.build(problem.optimizer, problem.steps), params)


def step(
    problem: Problem,
    state: State,
    batch: dict[str, Array],
    key: Array,
    axis_name: str | None = None,
) -> tuple[State, Metrics]:
    """One update on the logistic loss of classes and the squared error of numbers."""

    def errors(params: Any, part: dict[str, Array]) -> Array:
        found, truth = scores((problem, params), part["inputs"]), jnp.nan_to_num(part["targets"])
        logistic = optax.sigmoid_binary_cross_entropy(found, truth)
        each = jnp.where(problem.numeric[None], optax.l2_loss(found, truth), logistic)
        return (each * ~jnp.isnan(part["targets"])).sum(1)

    def loss(params: Any) -> tuple[Array, None]:
        return sliced_mean(lambda part: errors(params, part), batch), None

    optimizer = optimizers.build(problem.optimizer, problem.steps)
    state, value, _ = optimizers.descend(optimizer, state, loss, axis_name)
    return state, {"loss": value}


def scores(trained: Trained, inputs: Array) -> Array:
    """(rows, columns), as `Attacker.decision_function` gives them."""
    outputs: Any = trained[0].network.apply(trained[1], inputs)
    return outputs + trained[0].prior[None]


def hidden(trained: Trained, inputs: Array) -> Array:
    """A CNN's last hidden layer (rows, width)."""
    sown: Any = trained[0].network.apply(trained[1], inputs, mutable="intermediates")[1]
    return sown["intermediates"]["hidden"][0]

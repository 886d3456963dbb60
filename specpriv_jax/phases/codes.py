"""Fits latent codes through the frozen decoder and task model: a carrier, or a codebook.

`state.params` is a table of codes, of shape (codes, latent).
"""

from typing import TypedDict

import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import Array

from specpriv_jax.engine import optimizers
from specpriv_jax.engine.backend.slicing import sliced_mean
from specpriv_jax.engine.optimizers import Metrics, Optimizer, State
from specpriv_jax.nets.stack import Serving
from specpriv_jax.paper import splice
from specpriv_jax.settings.training import OptimizerConfig

_OPTIMIZER = OptimizerConfig(learning_rate=0.15, momentum=0.8)


class CodeBatch(TypedDict):
    index: Array  # (n,), each example's row of the table
    values: Array  # (n, latent), the example's own values for the kept dimensions
    targets: Array  # (n, classes), the probabilities to reach


class Problem(struct.PyTreeNode):
    """What stays fixed while the table is fitted."""

    stack: Serving
    start: Array  # the table to start from
    kept: np.ndarray  # a mask of the dimensions that come from the example, not the table
    steps: int = struct.field(pytree_node=False)
    optimizer: Optimizer | None = struct.field(pytree_node=False, default=None)


def init(problem: Problem, key: Array | None = None) -> State:
    """Starts at `problem.start`."""
    optimizer = optimizers.build(_OPTIMIZER, problem.steps, problem.optimizer)
    return optimizers.start(optimizer, jnp.asarray(problem.start))


def step(
    problem: Problem, state: State, batch: CodeBatch, key: Array, axis_name: str | None = None
) -> tuple[State, Metrics]:
    """Moves the table's codes to where the server's scores are nearer to the targets."""

    def errors(table: Array, part: CodeBatch) -> Array:
        z = splice(part["values"], table[part["index"]], problem.kept)
        return optax.softmax_cross_entropy(problem.stack.serve(z), part["targets"])

    def loss(table: Array) -> tuple[Array, None]:
        return sliced_mean(lambda part: errors(table, part), batch), None

    optimizer = optimizers.build(_OPTIMIZER, problem.steps, problem.optimizer)
    state, value, _ = optimizers.descend(optimizer, state, loss, axis_name)
    return state, {"loss": value}

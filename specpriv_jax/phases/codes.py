"""Fits latent codes through the frozen decoder and task model: a carrier, or a codebook.

`state.params` is a table of codes. A batch holds the table's `index` for each example, the
example's own `values` for the kept dimensions, and the class probabilities to reach, `targets`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct

from specpriv_jax.backend.slicing import serving_slice, sliced_mean
from specpriv_jax.engine import optimizers
from specpriv_jax.engine.optimizers import Metrics, State
from specpriv_jax.nets.stack import Stack
from specpriv_jax.settings.training import OptimizerConfig

Array = jax.Array
_OPTIMIZER = OptimizerConfig(learning_rate=0.15, momentum=0.8)


class Problem(struct.PyTreeNode):
    stack: Stack
    start: Array  # the table to start from
    kept: np.ndarray  # a mask of the dimensions that come from the example, not the table
    steps: int = struct.field(pytree_node=False)


def init(problem: Problem, key: Array | None = None) -> State:
    return optimizers.start(optimizers.build(_OPTIMIZER, problem.steps), jnp.asarray(problem.start))


def step(
    problem: Problem,
    state: State,
    batch: dict[str, Array],
    key: Array,
    axis_name: str | None = None,
) -> tuple[State, Metrics]:
    def errors(table: Array, part: Any, _: None) -> Array:
        z = jnp.where(problem.kept[None], part["values"], table[part["index"]])
        return optax.softmax_cross_entropy(problem.stack.serve(z), part["targets"])

    def loss(table: Array) -> tuple[Array, None]:
        return sliced_mean(errors, table, batch, serving_slice(problem.stack)), None

    optimizer = optimizers.build(_OPTIMIZER, problem.steps)
    state, value, _ = optimizers.descend(optimizer, state, loss, axis_name)
    return state, {"loss": value}

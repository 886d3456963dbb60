"""An attacker network with a head for every label. A batch holds `inputs` and `targets`."""

from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax import struct

from specpriv_jax.backend.slicing import sliced_mean
from specpriv_jax.engine import optimizers
from specpriv_jax.engine.optimizers import Metrics, State
from specpriv_jax.objectives.supervised import many_heads_error
from specpriv_jax.settings.training import OptimizerConfig

Array = jax.Array


class Problem(struct.PyTreeNode):
    """The network gives the log odds of each column less its `prior` log odds, so that its
    output is the evidence of the input, and 0 is the threshold of best balanced accuracy."""

    network: nn.Module = struct.field(pytree_node=False)
    optimizer: OptimizerConfig = struct.field(pytree_node=False)
    steps: int = struct.field(pytree_node=False)
    prior: Array | np.ndarray


def init(problem: Problem, key: Array, example: Array, start: Any = None) -> State:
    params = problem.network.init(key, example) if start is None else start
    return optimizers.start(optimizers.build(problem.optimizer, problem.steps), params)


def step(
    problem: Problem,
    state: State,
    batch: dict[str, Array],
    key: Array,
    axis_name: str | None = None,
) -> tuple[State, Metrics]:
    def errors(params: Any, part: dict[str, Array]) -> Array:
        logits = evidence((problem, params), part["inputs"]) + problem.prior[None]
        return many_heads_error(logits, part["targets"])

    def loss(params: Any) -> tuple[Array, None]:
        return sliced_mean(lambda part: errors(params, part), batch), None

    optimizer = optimizers.build(problem.optimizer, problem.steps)
    state, value, _ = optimizers.descend(optimizer, state, loss, axis_name)
    return state, {"loss": value}


def evidence(attacker: tuple[Problem, Any], inputs: Array) -> Any:
    return attacker[0].network.apply(attacker[1], inputs)


def hidden(attacker: tuple[Problem, Any], inputs: Array) -> Array:
    """A CNN's last hidden layer."""
    sown: Any = attacker[0].network.apply(attacker[1], inputs, mutable="intermediates")[1]
    return sown["intermediates"]["hidden"][0]

"""The phase that fits an MLP by least squares. A batch holds `inputs` and `targets`."""

from typing import Any

import jax
from flax import struct

from specpriv_jax.engine import optimizers
from specpriv_jax.engine.optimizers import Metrics, State
from specpriv_jax.nets.layers import Mlp
from specpriv_jax.settings.training import OptimizerConfig

Array = jax.Array
_OPTIMIZER = OptimizerConfig(learning_rate=5e-3, weight_decay=0.05)


class Problem(struct.PyTreeNode):
    """The network, and how long to train it."""

    network: Mlp = struct.field(pytree_node=False)
    steps: int = struct.field(pytree_node=False)


def init(problem: Problem, key: Array, example: Array) -> State:
    """New weights for inputs like `example`."""
    params = problem.network.init(key, example)
    return optimizers.start(optimizers.build(_OPTIMIZER, problem.steps), params)


def step(
    problem: Problem,
    state: State,
    batch: dict[str, Array],
    key: Array,
    axis_name: str | None = None,
) -> tuple[State, Metrics]:
    """One update on the mean squared error."""

    def loss(params: Any) -> tuple[Array, None]:
        errors = predict((problem, params), batch["inputs"]) - batch["targets"]
        return (errors**2).mean(), None

    optimizer = optimizers.build(_OPTIMIZER, problem.steps)
    state, value, _ = optimizers.descend(optimizer, state, loss, axis_name)
    return state, {"loss": value}


def predict(trained: tuple[Problem, Any], inputs: Array) -> Any:
    """The estimates (rows, outputs) for inputs (rows, width)."""
    return trained[0].network.apply(trained[1], inputs)

"""Trains the provider's task model on raw images. A batch holds `images` and `labels`."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct

from specpriv_jax.backend.slicing import slice_size, sliced_mean
from specpriv_jax.engine import optimizers
from specpriv_jax.engine.optimizers import Metrics, State
from specpriv_jax.nets.classifiers import Classifier
from specpriv_jax.phases.augment import augment

Array = jax.Array
_SMOOTHING = 0.02  # keeps logits finite on separable data, so their scale means something


class Problem(struct.PyTreeNode):
    model: Classifier = struct.field(pytree_node=False)
    image_shape: tuple[int, ...] = struct.field(pytree_node=False)
    steps: int = struct.field(pytree_node=False)


def init(problem: Problem, key: Array) -> State:
    """`state.params` is what `problem.model` takes."""
    variables = problem.model.network.init(key, jnp.zeros((1, *problem.image_shape)))
    optimizer = optimizers.build(problem.model.config, problem.steps)
    params = {**variables, "offsets": jnp.zeros(problem.model.classes)}
    return State(params, optimizer.init(params["params"]))


def step(
    problem: Problem,
    state: State,
    batch: dict[str, Array],
    key: Array,
    axis_name: str | None = None,
) -> tuple[State, Metrics]:
    model, network = problem.model, problem.model.network
    images = augment(model.config, batch["images"], key, axis_name)
    targets = optax.smooth_labels(jax.nn.one_hot(batch["labels"], model.classes), _SMOOTHING)

    def errors(weights: Any, part: tuple[Array, Array], _: None) -> Array:
        logits: Any = network.apply({"params": weights}, part[0])
        return optax.softmax_cross_entropy(logits, part[1])

    def loss(weights: Any) -> tuple[Array, Any]:
        if "batch_stats" not in state.params:
            return sliced_mean(errors, weights, (images, targets), slice_size(images.shape[1])), {}
        variables = {"params": weights, "batch_stats": state.params["batch_stats"]}
        logits, updated = network.apply(variables, images, True, axis_name, mutable="batch_stats")
        return optax.softmax_cross_entropy(logits, targets).mean(), updated

    optimizer = optimizers.build(model.config, problem.steps)
    trained = State(state.params["params"], state.optimizer)
    trained, value, statistics = optimizers.descend(optimizer, trained, loss, axis_name)
    params = {**state.params, **statistics, "params": trained.params}
    return State(params, trained.optimizer), {"loss": value}

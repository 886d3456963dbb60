"""Trains the provider's task model on raw images."""

from typing import Any, TypedDict

import jax
import jax.numpy as jnp
import optax
from flax import struct

from specpriv_jax.engine import optimizers
from specpriv_jax.engine.backend.slicing import sliced_mean_with
from specpriv_jax.engine.optimizers import Metrics, State
from specpriv_jax.nets.classifiers import Classifier
from specpriv_jax.phases.augment import augment

Array = jax.Array
_SMOOTHING = 0.02  # keeps logits finite on separable data, so their scale means something


class Batch(TypedDict):
    images: Array  # (n, height, width, channels), as uint8 or in [0, 1]
    labels: Array  # (n,), class numbers


class Problem(struct.PyTreeNode):
    """`image_shape` is (height, width, channels)."""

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
    problem: Problem, state: State, batch: Batch, key: Array, axis_name: str | None = None
) -> tuple[State, Metrics]:
    """One update on the cross-entropy, which also renews any batch statistics."""
    model, network = problem.model, problem.model.network
    images = augment(model.config, batch["images"], key, axis_name)
    targets = optax.smooth_labels(jax.nn.one_hot(batch["labels"], model.classes), _SMOOTHING)

    normalised = "batch_stats" in state.params

    def errors(weights: Any, images: Array, targets: Array) -> tuple[Array, Any]:
        logits: Any
        if normalised:
            variables = {"params": weights, "batch_stats": state.params["batch_stats"]}
            logits, renewed = network.apply(
                variables, images, train=True, axis_name=axis_name, mutable="batch_stats"
            )
        else:
            logits, renewed = network.apply({"params": weights}, images), {}
        return optax.softmax_cross_entropy(logits, targets), renewed

    def loss(weights: Any) -> tuple[Array, Any]:
        return sliced_mean_with(
            lambda part: errors(weights, *part), (images, targets), independent=not normalised
        )

    optimizer = optimizers.build(model.config, problem.steps)
    trained = State(state.params["params"], state.optimizer)
    trained, value, statistics = optimizers.descend(optimizer, trained, loss, axis_name)
    params = {**state.params, **statistics, "params": trained.params}
    return State(params, trained.optimizer), {"loss": value}

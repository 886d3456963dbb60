"""The one phase that trains the audit's networks, and its usual problem: a head for every label."""

import sys
from typing import Self

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import Array

from specpriv_jax.auditing.attacks.base import is_numeric, prior_scores
from specpriv_jax.engine import optimizers
from specpriv_jax.engine.backend.slicing import sliced_mean
from specpriv_jax.engine.feed import Feed
from specpriv_jax.engine.loop import Loop, run_phase
from specpriv_jax.engine.optimizers import Metrics, State
from specpriv_jax.engine.trees import Arrays, Params, PyTree
from specpriv_jax.settings.training import OptimizerConfig

Batch = dict[str, Array]
CNN_OPTIMIZER, IMAGE_BATCH = OptimizerConfig("muon", 4e-3, weight_decay=0.05), 64


class Problem(struct.PyTreeNode):
    """Least squares from a batch's `inputs` to its `targets`, unless a subclass says otherwise."""

    network: nn.Module = struct.field(pytree_node=False)
    optimizer: OptimizerConfig = struct.field(pytree_node=False)
    steps: int = struct.field(pytree_node=False)

    def start(self, key: Array, example: Batch) -> PyTree:
        """New weights for batches like `example`."""
        return self.network.init(key, example["inputs"])

    def predict(self, params: Params, inputs: Array) -> PyTree:
        """The outputs, with a row for each input."""
        return self.network.apply(params, inputs)

    def errors(self, params: Params, batch: Batch) -> Array:
        """Each example's loss (n,)."""
        return ((self.predict(params, batch["inputs"]) - batch["targets"]) ** 2).mean(1)

    def loss(self, params: Params, batch: Batch, key: Array, axis_name: str | None) -> Array:
        """What a step descends."""
        return sliced_mean(lambda part: self.errors(params, part), batch)


class Heads(Problem):
    """Its `targets` and its outputs are an `Attacker`'s labels and scores.

    The network's output is added to each column's `prior` score, so it starts well placed.
    """

    prior: Arrays
    numeric: Arrays

    @classmethod
    def of(
        cls, network: nn.Module, optimizer: OptimizerConfig, steps: int, labels: np.ndarray
    ) -> Self:
        """The problem of learning labels (rows, columns)."""
        return cls(network, optimizer, steps, prior_scores(labels), is_numeric(labels))

    def predict(self, params: Params, inputs: Array) -> Array:
        return super().predict(params, inputs) + self.prior[None]

    def errors(self, params: Params, batch: Batch) -> Array:
        """The logistic loss of classes and the squared error of numbers."""
        found, truth = self.predict(params, batch["inputs"]), jnp.nan_to_num(batch["targets"])
        logistic = optax.sigmoid_binary_cross_entropy(found, truth)
        each = jnp.where(self.numeric[None], optax.l2_loss(found, truth), logistic)
        return (each * ~jnp.isnan(batch["targets"])).sum(1)


Solved = tuple[Problem, Params]


def init(problem: Problem, key: Array, example: Batch, start: Params | None = None) -> State:
    """New weights, or those of `start`."""
    params = start or problem.start(key, example)
    return optimizers.start(optimizers.build(problem.optimizer, problem.steps), params)


def step(
    problem: Problem, state: State, batch: Batch, key: Array, axis_name: str | None = None
) -> tuple[State, Metrics]:
    """One update on the problem's loss."""
    optimizer = optimizers.build(problem.optimizer, problem.steps)
    state, value, _ = optimizers.descend(
        optimizer, state, lambda x: (problem.loss(x, batch, key, axis_name), None), axis_name
    )
    return state, {"loss": value}


def solve(problem: Problem, feed: Feed, loop: Loop, start: Params | None = None) -> Solved:
    """The problem with its trained weights."""
    example = feed.take(feed.rows[:1])
    return problem, run_phase(sys.modules[__name__], problem, feed, loop, example, start)


def pairs(inputs: np.ndarray, targets: np.ndarray, batch_size: int) -> Feed:
    """Batches of all those rows."""
    return Feed({"inputs": inputs, "targets": targets}, np.arange(len(inputs)), batch_size, seed=0)


def predict(solved: Solved, inputs: Array) -> PyTree:
    """`Problem.predict`, as `map_rows` takes it."""
    return solved[0].predict(solved[1], inputs)

"""Adapts a copy of the encoder to one task by imitating the frozen task model.

A batch holds `images`, and may hold the task model's logits on the originals as `teacher`. It holds
labels, as `hidden` columns, only when attributes are to be hidden: the copy must then recognise
them in order to cancel them.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from specpriv_jax.backend.slicing import slice_size, sliced_mean
from specpriv_jax.engine import optimizers
from specpriv_jax.engine.optimizers import Metrics, State
from specpriv_jax.nets.stack import Stack
from specpriv_jax.nets.student import student_logits
from specpriv_jax.objectives.supervised import distillation_error, many_heads_error
from specpriv_jax.phases.augment import augment
from specpriv_jax.settings.training import TuningConfig

Array = jax.Array


class Problem(struct.PyTreeNode):
    config: TuningConfig = struct.field(pytree_node=False)
    stack: Stack
    classes: int = struct.field(pytree_node=False)
    steps: int = struct.field(pytree_node=False)
    hidden_columns: int = struct.field(pytree_node=False, default=0)


def init(problem: Problem, key: Array) -> State:
    """`state.params` holds `encoder` and `head`."""
    shape = (problem.stack.autoencoder.config.latent, problem.classes + problem.hidden_columns)
    head = {"kernel": jax.nn.initializers.lecun_normal()(key, shape), "bias": jnp.zeros(shape[1])}
    params = {"encoder": problem.stack.autoencoder_params["encoder"], "head": head}
    return optimizers.start(optimizers.build(problem.config, problem.steps), params)


def step(
    problem: Problem,
    state: State,
    batch: dict[str, Array],
    key: Array,
    axis_name: str | None = None,
) -> tuple[State, Metrics]:
    config, stack, classes = problem.config, problem.stack, problem.classes
    model, front_end = stack.autoencoder, stack.autoencoder_params["front_end"]
    batch = {**batch, "images": augment(config, batch["images"], key, axis_name)}

    def errors(student: Any, part: dict[str, Array], _: None) -> Array:
        logits = student_logits(model, front_end, student, part["images"])
        teacher = part["teacher"] if "teacher" in part else stack.classify(part["images"])
        error = distillation_error(logits[:, :classes], teacher, config.temperature)
        if problem.hidden_columns:
            error += many_heads_error(logits[:, classes:], part["hidden"])
        return error

    def loss(student: Any) -> tuple[Array, None]:
        size = slice_size(model.size, model.config.encoder != "conv")
        return sliced_mean(errors, student, batch, size), None

    optimizer = optimizers.build(config, problem.steps)
    state, value, _ = optimizers.descend(optimizer, state, loss, axis_name)
    return state, {"loss": value}

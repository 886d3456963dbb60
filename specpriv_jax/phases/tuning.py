"""Adapts a copy of the encoder to one task by imitating the frozen task model."""

from typing import NotRequired, TypedDict

import chex
import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from specpriv_jax.engine import optimizers
from specpriv_jax.engine.backend.slicing import sliced_mean_with
from specpriv_jax.engine.optimizers import Metrics, Optimizer, State
from specpriv_jax.engine.trees import Params
from specpriv_jax.nets.pure import Training
from specpriv_jax.nets.stack import Stack
from specpriv_jax.paper.autoencoder import trainable
from specpriv_jax.phases.augment import augment
from specpriv_jax.settings.training import TuningConfig

_DROPOUT_STREAM = 2**30


class TuningBatch(TypedDict):
    """With `teacher`, the task model is never called.

    Labels are there only to hide attributes: the copy must recognise them in order to cancel them.
    """

    images: Array  # (n, size, size, channels), as uint8 or in [0, 1]
    teacher: NotRequired[Array]  # (n, classes), the task model's logits on the originals
    hidden: NotRequired[Array]  # (n, hidden_columns) of 0 and 1, negative where unknown


class Problem(struct.PyTreeNode):
    """The copy has an output for each of the task's `classes` and each hidden column."""

    config: TuningConfig = struct.field(pytree_node=False)
    stack: Stack
    classes: int = struct.field(pytree_node=False)
    steps: int = struct.field(pytree_node=False)
    hidden_columns: int = struct.field(pytree_node=False, default=0)
    optimizer: Optimizer | None = struct.field(pytree_node=False, default=None)


def init(problem: Problem, key: Array) -> State:
    """`state.params` holds `encoder` and `head`, and any running statistics as `encoder_state`."""
    stack, outputs = problem.stack, problem.classes + problem.hidden_columns
    kernel = jax.nn.initializers.lecun_normal()(key, (stack.latent, outputs))
    params = stack.autoencoder_params
    student = {name: params[name] for name in ("encoder", "encoder_state") if name in params}
    student["head"] = {"kernel": kernel, "bias": jnp.zeros(outputs)}
    optimizer = optimizers.build(problem.config, problem.steps, problem.optimizer)
    return State(student, optimizer.init(trainable(student)))


def step(
    problem: Problem, state: State, batch: TuningBatch, key: Array, axis_name: str | None = None
) -> tuple[State, Metrics]:
    """One update towards the task model's answers, and the hidden attributes' labels."""
    config, stack, classes = problem.config, problem.stack, problem.classes
    batch = {**batch, "images": augment(config, batch["images"], key, axis_name)}
    mode = Training(jax.random.fold_in(key, _DROPOUT_STREAM), axis_name)

    def errors(student: Params, part: TuningBatch) -> tuple[Array, Params]:
        logits, renewed = student_logits(stack, student, part["images"], mode)
        teacher = part["teacher"] if "teacher" in part else stack.classify(part["images"])
        error = distillation_error(logits[:, :classes], teacher, config.temperature)
        if problem.hidden_columns:
            error += many_heads_error(logits[:, classes:], part["hidden"])
        return error, renewed

    def loss(weights: Params) -> tuple[Array, Params]:
        student, independent = {**state.params, **weights}, stack.autoencoder.encoder is None
        return sliced_mean_with(lambda part: errors(student, part), batch, independent)

    optimizer = optimizers.build(config, problem.steps, problem.optimizer)
    trained = State(trainable(state.params), state.optimizer)
    trained, value, renewed = optimizers.descend(optimizer, trained, loss, axis_name)
    return State({**trained.params, **renewed}, trained.optimizer), {"loss": value}


def student_logits(
    stack: Stack, student: Params, images: Array, training: Training | None = None
) -> tuple[Array, Params]:
    """A logit for each class and then each hidden column, and the copied encoder's next state."""
    params, head = {**student, "front_end": stack.autoencoder_params["front_end"]}, student["head"]
    (mean, _), state = stack.autoencoder.encode_with_state(params, images, training)
    return mean @ head["kernel"] + head["bias"][None], state


def many_heads_error(logits: Array, targets: Array) -> Array:
    """The sum of logistic losses over columns of 0 and 1. A negative target is unknown."""
    chex.assert_equal_shape([logits, targets])
    errors, known = optax.sigmoid_binary_cross_entropy(logits, targets == 1), targets >= 0
    return (errors * known).sum(1)


def distillation_error(student: Array, teacher: Array, temperature: float) -> Array:
    """T^2 KL(softmax(teacher / T) || softmax(student / T)) (Hinton et al. 2015)."""
    chex.assert_equal_shape([student, teacher])
    logs = [jax.nn.log_softmax(logits / temperature) for logits in (student, teacher)]
    return temperature**2 * optax.losses.kl_divergence_with_log_targets(*logs)

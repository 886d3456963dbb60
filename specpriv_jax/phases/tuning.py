"""Adapts a copy of the encoder to one task by imitating the frozen task model."""

from typing import NotRequired, TypedDict

import chex
import jax
import jax.numpy as jnp
import optax
from flax import struct

from specpriv_jax.engine import optimizers
from specpriv_jax.engine.backend.slicing import sliced_mean_with
from specpriv_jax.engine.optimizers import Metrics, State
from specpriv_jax.nets.stack import Stack
from specpriv_jax.paper.autoencoder import Autoencoder, Params, Training, trainable
from specpriv_jax.paper.fourier import Statistics
from specpriv_jax.phases.augment import augment
from specpriv_jax.phases.training_mode import TrainingMode
from specpriv_jax.settings.training import TuningConfig

Array = jax.Array
_DROPOUT_STREAM = 2**30


class Batch(TypedDict):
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


def init(problem: Problem, key: Array) -> State:
    """`state.params` holds `encoder` and `head`, and any running statistics as `encoder_state`."""
    stack, outputs = problem.stack, problem.classes + problem.hidden_columns
    student = new_student(stack.autoencoder_params, key, stack.latent, outputs)
    optimizer = optimizers.build(problem.config, problem.steps)
    return State(student, optimizer.init(trainable(student)))


def step(
    problem: Problem, state: State, batch: Batch, key: Array, axis_name: str | None = None
) -> tuple[State, Metrics]:
    """One update towards the task model's answers, and the hidden attributes' labels."""
    config, stack, classes = problem.config, problem.stack, problem.classes
    model, front_end = stack.autoencoder, stack.autoencoder_params["front_end"]
    batch = {**batch, "images": augment(config, batch["images"], key, axis_name)}
    mode = TrainingMode(jax.random.fold_in(key, _DROPOUT_STREAM), axis_name)

    def errors(student: Params, part: Batch) -> tuple[Array, Params]:
        logits, renewed = student_logits_with_state(model, front_end, student, part["images"], mode)
        teacher = part["teacher"] if "teacher" in part else stack.classify(part["images"])
        error = distillation_error(logits[:, :classes], teacher, config.temperature)
        if problem.hidden_columns:
            error += many_heads_error(logits[:, classes:], part["hidden"])
        return error, renewed

    def loss(weights: Params) -> tuple[Array, Params]:
        student, independent = {**state.params, **weights}, model.encoder is None
        return sliced_mean_with(lambda part: errors(student, part), batch, independent)

    optimizer = optimizers.build(config, problem.steps)
    trained = State(trainable(state.params), state.optimizer)
    trained, value, renewed = optimizers.descend(optimizer, trained, loss, axis_name)
    return State({**trained.params, **renewed}, trained.optimizer), {"loss": value}


def new_student(params: Params, key: Array, latent: int, outputs: int) -> Params:
    """The `encoder` of an autoencoder's `params`, any `encoder_state`, and a random `head`."""
    kernel = jax.nn.initializers.lecun_normal()(key, (latent, outputs))
    copied: Params = {name: params[name] for name in ("encoder", "encoder_state") if name in params}
    return {**copied, "head": {"kernel": kernel, "bias": jnp.zeros(outputs)}}


def student_logits(
    model: Autoencoder, front_end: Statistics, student: Params, images: Array
) -> Array:
    """Logits (n, outputs): one for each class, then one for each column of hidden attributes."""
    return student_logits_with_state(model, front_end, student, images)[0]


def student_logits_with_state(
    model: Autoencoder,
    front_end: Statistics,
    student: Params,
    images: Array,
    training: Training | None = None,
) -> tuple[Array, Params]:
    """`student_logits`, and the entries of `student` that hold the encoder's next state."""
    params, head = {**student, "front_end": front_end}, student["head"]
    (mean, _), state = model.encode_with_state(params, images, training)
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

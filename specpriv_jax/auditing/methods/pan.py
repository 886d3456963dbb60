"""The PAN baseline (Liu et al., IMWUT 2019), with the encoder of the paper's section 4.2.3.

Three heads learn from the encoder's output: the task, one private attribute, and the image. The
encoder helps the first and opposes the others. A batch holds `images`, `task` and `private`.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct

from specpriv_jax.engine import optimizers
from specpriv_jax.engine.backend.slicing import sliced_mean
from specpriv_jax.engine.optimizers import Metrics, State
from specpriv_jax.nets.classifiers import Cnn
from specpriv_jax.nets.layers import Conv, Upsample, as_float
from specpriv_jax.settings.training import OptimizerConfig

Array = jax.Array
_OPTIMIZER = OptimizerConfig(learning_rate=2e-3, momentum=0.5)


class Encoder(nn.Module):
    """Four convolutions, four normalisations, two poolings and two upsamplings."""

    width: int

    @nn.compact
    def __call__(self, images: Array) -> Array:
        def layer(x: Array, features: int) -> Array:
            return nn.GroupNorm(num_groups=1)(Conv(features, use_bias=False)(x))

        size = images.shape[1]
        x = jnp.pad(images - 0.5, ((0, 0), (0, -size % 4), (0, -size % 4), (0, 0)))
        for features in (self.width, 2 * self.width):
            x = layer(x, features)
            x = jnp.maximum(x[:, ::2], x[:, 1::2])
            x = nn.relu(jnp.maximum(x[:, :, ::2], x[:, :, 1::2]))
        x = nn.relu(layer(x.repeat(2, 1).repeat(2, 2), self.width))
        return nn.sigmoid(layer(x.repeat(2, 1).repeat(2, 2), images.shape[-1]))[:, :size, :size]


class Network(nn.Module):
    """The encoder and its three heads."""

    width: int
    task_classes: int
    private_classes: int

    @nn.compact
    def __call__(self, images: Array, weights: Array) -> tuple[Array, Array, Array, Array]:
        """The upload, then the outputs of the task, reconstruction and private heads."""
        upload = Encoder(self.width)(images)
        fixed = jax.lax.stop_gradient(upload)
        # Equal in value to the upload; each head's gradient reaches the encoder weighted.
        signs = jnp.array([1, -1, -1])
        for_task, for_image, for_private = (fixed + w * (upload - fixed) for w in weights * signs)
        widths = tuple(self.width * factor for factor in (2, 3, 4, 6))
        hidden = nn.relu(Conv(2 * self.width, 4, stride=2)(2 * for_image - 1))
        rebuilt = 0.5 + 0.3 * Upsample(images.shape[-1])(hidden)
        rebuilt = jnp.pad(rebuilt, ((0, 0), *[(0, images.shape[1] % 2)] * 2, (0, 0)), "edge")
        task = Cnn(widths, self.task_classes)(for_task)
        return upload, task, rebuilt, Cnn(widths, self.private_classes)(for_private)


class Problem(struct.PyTreeNode):
    """What stays fixed while PAN trains."""

    network: Network = struct.field(pytree_node=False)
    steps: int = struct.field(pytree_node=False)
    weights: Array | np.ndarray  # of the task, reconstruction and private losses
    private_weights: Array | np.ndarray  # so that a rare class is learned, and then hidden


def init(problem: Problem, key: Array, example: Array) -> State:
    """New weights for images like `example`."""
    params = problem.network.init(key, as_float(example), problem.weights)
    return optimizers.start(optimizers.build(_OPTIMIZER, problem.steps), params)


def step(
    problem: Problem,
    state: State,
    batch: dict[str, Array],
    key: Array,
    axis_name: str | None = None,
) -> tuple[State, Metrics]:
    """One update of the heads and, with the gradients of two of them reversed, of the encoder."""

    def errors(params: Any, part: dict[str, Array]) -> Array:
        images = as_float(part["images"])
        outputs: Any = problem.network.apply(params, images, problem.weights)
        _, task, rebuilt, private = outputs
        entropy = optax.softmax_cross_entropy_with_integer_labels
        return (
            entropy(task, part["task"])
            + ((rebuilt - images) ** 2).mean((1, 2, 3))
            + entropy(private, part["private"]) * problem.private_weights[part["private"]]
        )

    def loss(params: Any) -> tuple[Array, None]:
        return sliced_mean(lambda part: errors(params, part), batch), None

    optimizer = optimizers.build(_OPTIMIZER, problem.steps)
    state, value, _ = optimizers.descend(optimizer, state, loss, axis_name)
    return state, {"loss": value}


def apply(trained: tuple[Problem, Any], images: Array) -> tuple[Array, Array]:
    """The upload as uint8, and the answer of PAN's own task head."""
    outputs: Any = trained[0].network.apply(trained[1], as_float(images), trained[0].weights)
    return (outputs[0] * 255).round().astype(jnp.uint8), outputs[1].argmax(1)

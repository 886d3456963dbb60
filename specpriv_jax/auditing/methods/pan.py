"""The PAN baseline (Liu et al., IMWUT 2019), with the encoder of the paper's section 4.2.3.

Three heads learn from the encoder's output: the task, one private attribute, and the image. The
encoder helps the first and opposes the others. A batch holds `images`, `task` and `private`.
"""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from specpriv_jax.auditing.attacks import learning
from specpriv_jax.auditing.sample import Sample
from specpriv_jax.engine.feed import Feed
from specpriv_jax.engine.inference import map_rows
from specpriv_jax.engine.loop import Loop
from specpriv_jax.engine.trees import Arrays, Params, PyTree
from specpriv_jax.nets.classifiers import Cnn
from specpriv_jax.nets.layers import Conv, Upsample, as_float
from specpriv_jax.settings.training import OptimizerConfig

_OPTIMIZER = OptimizerConfig(learning_rate=2e-3, momentum=0.5)


class PanEncoder(nn.Module):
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


class Pan(nn.Module):
    """The encoder and its three heads."""

    width: int
    task_classes: int
    private_classes: int

    @nn.compact
    def __call__(self, images: Array, weights: Array) -> tuple[Array, Array, Array, Array]:
        """The upload, then the outputs of the task, reconstruction and private heads."""
        upload = PanEncoder(self.width, name="Encoder_0")(images)  # its name seeds its weights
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


class Problem(learning.Problem):
    """The heads descend their losses. Two of them reach the encoder with reversed gradients."""

    weights: Arrays  # of the task, reconstruction and private losses
    private_weights: Arrays  # so that a rare class is learned, and then hidden

    def start(self, key: Array, example: learning.Batch) -> PyTree:
        return self.network.init(key, as_float(example["images"]), self.weights)

    def predict(self, params: Params, inputs: Array) -> tuple[Array, Array]:
        """The upload as uint8, and the answer of PAN's own task head."""
        outputs: PyTree = self.network.apply(params, as_float(inputs), self.weights)
        return (outputs[0] * 255).round().astype(jnp.uint8), outputs[1].argmax(1)

    def errors(self, params: Params, batch: learning.Batch) -> Array:
        images = as_float(batch["images"])
        outputs: PyTree = self.network.apply(params, images, self.weights)
        _, task, rebuilt, private = outputs
        entropy = optax.softmax_cross_entropy_with_integer_labels
        return (
            entropy(task, batch["task"])
            + ((rebuilt - images) ** 2).mean((1, 2, 3))
            + entropy(private, batch["private"]) * self.private_weights[batch["private"]]
        )


def outputs(
    sample: Sample, private: str, weights: tuple[float, ...], loop: Loop
) -> tuple[np.ndarray, np.ndarray]:
    """Trains PAN to hide `private`, and gives every place's upload and answer."""
    config, images = sample.config, sample.dataset.images
    task, hidden = (sample.dataset.labels[label] for label in (*sample.tasks, private))
    rows = np.setdiff1d(sample.splits.train, sample.rows[sample.parts.validation])
    rows = rows[(task.values[rows] >= 0) & (hidden.values[rows] >= 0)]
    counts = np.bincount(hidden.values[rows], minlength=len(hidden.classes))
    problem = Problem(
        Pan(config.pan_width, len(task.classes), len(hidden.classes)),
        _OPTIMIZER,
        math.ceil(config.pan_epochs * len(rows) / learning.IMAGE_BATCH),
        np.array(weights, np.float32),
        (counts.mean() / np.maximum(counts, 1)).astype(np.float32),
    )
    columns = {"images": images, "task": task.values, "private": hidden.values}
    feed = Feed(columns, rows, learning.IMAGE_BATCH, seed=0, balance=task.values[rows])
    return map_rows(learning.predict, learning.solve(problem, feed, loop), images, sample.rows)

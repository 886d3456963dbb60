"""Image classifiers: task models, attackers and the GAN's discriminator."""

import dataclasses
from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from specpriv_jax.engine.backend.arithmetic import max_pool
from specpriv_jax.engine.trees import Params
from specpriv_jax.errors import unknown
from specpriv_jax.nets.layers import Conv, Dense, Pyramid, as_float
from specpriv_jax.settings.task_model import TaskModelConfig


class Cnn(nn.Module):
    """A small network without batch statistics. It sows its last two layers' inputs."""

    widths: Sequence[int]
    outputs: int

    @nn.compact
    def __call__(self, images: Array) -> Array:
        """Images (n, height, width, channels), as uint8 or in [0, 1], to logits (n, outputs)."""
        features = Pyramid(self.widths)(4 * (as_float(images) - 0.5))
        self.sow("intermediates", "features", features)
        hidden = nn.relu(Dense(self.widths[-1])(features))
        self.sow("intermediates", "hidden", hidden)
        return Dense(self.outputs)(hidden)


class ResNet18(nn.Module):
    """He et al. 2016. In training, batch statistics are shared over the devices of `axis_name`."""

    outputs: int

    @nn.compact
    def __call__(self, images: Array, train: bool = False, axis_name: str | None = None) -> Array:
        """Images (n, height, width, channels), as uint8 or in [0, 1], to logits (n, outputs)."""

        def layer(x: Array, width: int, side: int, stride: int) -> Array:
            x = Conv(width, side, stride, use_bias=False)(x)
            return nn.BatchNorm(not train, momentum=0.9, axis_name=axis_name)(x)

        x = nn.relu(layer(4 * (as_float(images) - 0.5), 64, 7, 2))
        x = max_pool(x)
        for width in (64, 64, 128, 128, 256, 256, 512, 512):
            stride = 1 if width == x.shape[-1] else 2
            hidden = nn.relu(layer(x, width, 3, stride))
            residual = layer(hidden, width, 3, 1)
            shortcut = x if stride == 1 else layer(x, width, 1, stride)
            x = nn.relu(residual + shortcut)
        return Dense(self.outputs)(x.mean((1, 2)))


@dataclasses.dataclass(frozen=True)
class Classifier:
    """A task model as a pure function of its parameters and images in [0, 1]."""

    config: TaskModelConfig
    classes: int

    @property
    def network(self) -> nn.Module:
        """The Flax module that `config.architecture` names."""
        if self.config.architecture == "resnet18":
            return ResNet18(self.classes)
        if self.config.architecture == "cnn":
            return Cnn(self.config.widths, self.classes)
        raise unknown("architecture to train", self.config.architecture, ("cnn", "resnet18"))

    def __call__(self, params: Params, images: Array) -> Array:
        """Logits (n, classes) of mean zero. `params` holds Flax's collections and `offsets`."""
        variables = {name: value for name, value in params.items() if name != "offsets"}
        logits = jnp.asarray(self.network.apply(variables, images)) + params["offsets"][None]
        return logits - logits.mean(1, keepdims=True)

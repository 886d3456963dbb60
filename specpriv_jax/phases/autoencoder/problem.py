"""What the autoencoder's phase is given, and what it carries from step to step."""

from collections.abc import Callable
from typing import NamedTuple, TypedDict

import jax
import optax
from flax import struct

from specpriv_jax.engine import optimizers
from specpriv_jax.paper import fourier
from specpriv_jax.paper.autoencoder import Autoencoder, Params

Array = jax.Array


class Batch(TypedDict):
    images: Array  # (n, size, size, channels), as uint8 or in [0, 1]


class Problem(struct.PyTreeNode):
    """`statistics` is `fourier.fit` of training images, of which there are `dataset_size`.

    A researcher's own `loss(images, decoded, mean, log_variance)` returns one value per example
    and replaces the whole VAE objective.
    """

    model: Autoencoder = struct.field(pytree_node=False)
    statistics: fourier.Statistics
    dataset_size: int = struct.field(pytree_node=False)
    steps: int = struct.field(pytree_node=False)
    loss: Callable[..., Array] | None = struct.field(pytree_node=False, default=None)


class State(NamedTuple):
    """`params` is what `problem.model` takes. The last three are None where they are not in use."""

    params: Params
    optimizer: optax.OptState
    step: Array
    critic: optimizers.State | None
    discriminator: optimizers.State | None
    adversarial: optax.OptState | None  # the decoder's optimiser in the GAN update

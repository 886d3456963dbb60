"""What the autoencoder's phase is given, and what it carries from step to step."""

from collections.abc import Callable
from typing import NamedTuple

import optax
from flax import struct
from jax import Array

from specpriv_jax.engine.optimizers import Optimizer, State
from specpriv_jax.engine.trees import Params
from specpriv_jax.errors import SpecprivError
from specpriv_jax.nets.pure import Module, Pure, pure
from specpriv_jax.paper import Autoencoder, Discriminator, fourier


class Problem(struct.PyTreeNode):
    """`statistics` is `paper.fourier.fit` of training images, of which there are `dataset_size`.

    A researcher's own `loss(images, decoded, mean, log_variance)` returns one value per example
    and replaces the whole VAE objective. Their own `discriminator`, Linen or NNX, maps images in
    [0, 1] to a logit each.
    """

    model: Autoencoder = struct.field(pytree_node=False)
    statistics: fourier.Statistics
    dataset_size: int = struct.field(pytree_node=False)
    steps: int = struct.field(pytree_node=False)
    loss: Callable[..., Array] | None = struct.field(pytree_node=False, default=None)
    optimizer: Optimizer | None = struct.field(pytree_node=False, default=None)
    discriminator: Module | Pure | None = struct.field(pytree_node=False, default=None)
    discriminator_optimizer: Optimizer | None = struct.field(pytree_node=False, default=None)

    def __post_init__(self) -> None:
        if self.discriminator is not None:  # jit compares it, which not all modules allow
            object.__setattr__(self, "discriminator", pure(self.discriminator))
        gan = self.model.config.gan
        if not gan.weight and (self.discriminator or self.discriminator_optimizer):
            raise SpecprivError("A discriminator trains only with autoencoder.gan.weight above 0.")
        if gan.features and not isinstance(self.judge.module, Discriminator):
            raise SpecprivError("autoencoder.gan.features needs a paper.Discriminator.")

    @property
    def judge(self) -> Pure:
        """The discriminator in use."""
        return pure(self.discriminator or Discriminator(self.model.config.gan.widths))


class AutoencoderState(NamedTuple):
    """`params` is what `problem.model` takes. The last three are None where they are not in use."""

    params: Params
    optimizer: optax.OptState
    step: Array
    critic: State | None = None
    discriminator: State | None = None
    adversarial: optax.OptState | None = None  # the decoder's optimiser in the GAN update

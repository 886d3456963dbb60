"""The frozen networks of one task, as a pytree that jitted functions take as an argument."""

from collections.abc import Callable
from typing import Any, Protocol

from flax import struct
from jax import Array

from specpriv_jax.engine.trees import PyTree


class Serving(Protocol):
    """As much of a `Stack` as it takes to follow gradients from the answer to the code."""

    @property
    def latent(self) -> int: ...

    def serve(self, z: Array) -> Array: ...


class Stack(struct.PyTreeNode):
    """The encoder and the task model with their weights. It does no I/O.

    Attributes:
      autoencoder: The encoder's network: a hashable object with `latent`, `size` and
        `encode(params, images)`. One that is trained here also has `decode(params, z)`.
      classifier: A hashable function (params, images) -> logits.
    """

    autoencoder: Any = struct.field(pytree_node=False)
    classifier: Callable[[PyTree, Array], Array] = struct.field(pytree_node=False)
    autoencoder_params: PyTree
    classifier_params: PyTree

    @property
    def latent(self) -> int:
        """How many dimensions a code has."""
        return self.autoencoder.latent

    def encode(self, images: Array) -> tuple[Array, Array]:
        """The means and log variances (n, latent) of images (n, size, size, channels)."""
        return self.autoencoder.encode(self.autoencoder_params, images)

    def decode(self, z: Array) -> Array:
        """The pictures in [0, 1] that the server makes of codes (n, latent)."""
        return self.autoencoder.decode(self.autoencoder_params, z)

    def classify(self, images: Array) -> Array:
        """The task model's logits (n, classes)."""
        return self.classifier(self.classifier_params, images)

    def serve(self, z: Array) -> Array:
        """TM(Dec(z)): the logits (n, classes) for codes (n, latent)."""
        return self.classify(self.decode(z))

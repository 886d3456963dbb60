"""The frozen networks of one task, as a pytree that jitted functions take as an argument."""

from typing import Any

import jax
from flax import struct

from specpriv_jax.engine.slicing import slice_size
from specpriv_jax.nets.autoencoder import Autoencoder, Params

Array = jax.Array


class Stack(struct.PyTreeNode):
    """`classifier` is any hashable function (params, images) -> logits."""

    autoencoder: Autoencoder = struct.field(pytree_node=False)
    classifier: Any = struct.field(pytree_node=False)
    autoencoder_params: Params
    classifier_params: Any

    @property
    def serving_slice(self) -> int:
        """How many codes to take through `serve` and back at a time."""
        return slice_size(self.autoencoder.size, self.autoencoder.config.decoder != "conv")

    def encode(self, images: Array) -> tuple[Array, Array]:
        return self.autoencoder.encode(self.autoencoder_params, images)

    def decode(self, z: Array) -> Array:
        return self.autoencoder.decode(self.autoencoder_params, z)

    def classify(self, images: Array) -> Array:
        return self.classifier(self.classifier_params, images)

    def serve(self, z: Array) -> Array:
        """The logits that the server computes from latent codes."""
        return self.classify(self.decode(z))

"""The server's way to a picture where gradients cannot pass through a decoder and the task model.

A linear imitation of the task model reads the code, and the server takes the stored picture whose
real answer is the most like the imitation's.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

_OTHER_CLASS = 4.0  # more than any squared distance between two sets of probabilities


class Lookup(struct.PyTreeNode):
    """An imitation of the task model on codes, and pictures with the model's real answers."""

    kernel: Array | np.ndarray  # (latent, classes)
    bias: Array | np.ndarray  # (classes,)
    pictures: Array | np.ndarray  # uint8 (slots, height, width, channels), as the model takes them
    logits: Array | np.ndarray  # (slots, classes)

    def imitate(self, z: Array) -> Array:
        """The imitation's logits (n, classes) for codes (n, latent)."""
        return z @ self.kernel + self.bias[None]

    def slots(self, z: Array) -> Array:
        """The slots (n,) that codes (n, latent) lead to."""
        return nearest(self.logits, jax.nn.softmax(self.imitate(z)))

    def pictures_at(self, slots: Array) -> Array:
        """Pictures in [0, 1], of shape (n, height, width, channels)."""
        return jnp.asarray(self.pictures)[slots] / jnp.float32(255)

    def logits_at(self, slots: Array) -> Array:
        """The task model's logits (n, classes) on those pictures."""
        return jnp.asarray(self.logits)[slots]


def nearest(logits: Array | np.ndarray, wanted: Array | np.ndarray) -> Array:
    """For `wanted` probabilities (n, classes), the rows (n,) of `logits` that have the same class
    and the nearest scores."""
    scores = jax.nn.softmax(logits)
    closeness = 2 * wanted @ scores.T - (scores**2).sum(1)[None]
    differs = wanted.argmax(1)[:, None] != scores.argmax(1)[None]
    return (closeness - jnp.where(differs, _OTHER_CLASS, 0)).argmax(1)

"""The paper's release: the kept posterior means, optionally quantised, laid onto a carrier."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from specpriv_jax.nets.stack import Stack

Array = jax.Array
_MAX_BITS_PER_DIMENSION = 8


class IndicatorPolicy(struct.PyTreeNode):
    carrier: Array
    kept: tuple[int, ...] = struct.field(pytree_node=False)
    radices: tuple[int, ...] | None = struct.field(pytree_node=False, default=None)
    edges: Array | None = None  # (kept, most levels - 1), padded with infinity
    levels: Array | None = None  # (kept, most levels), the value that each level stands for

    @property
    def length(self) -> int:
        return len(self.kept)

    def protect(self, stack: Stack, images: Array) -> Array:
        return self.from_means(stack.encode(images)[0])

    def from_means(self, means: Array) -> Array:
        values = means[:, np.array(self.kept, np.int32)]
        return values if self.edges is None else (values[..., None] > self.edges[None]).sum(-1)

    def latent(self, values: Array | np.ndarray) -> Array:
        """The full codes that the server decodes."""
        if self.levels is not None:
            values = jnp.asarray(self.levels)[jnp.arange(self.length)[None], values]
        sources = np.arange(len(self.carrier))
        sources[list(self.kept)] = len(sources) + np.arange(self.length)
        return jnp.hstack([jnp.tile(self.carrier, (len(values), 1)), values])[:, sources]


def build(kept: Sequence[int], means: np.ndarray, bits: int | None) -> IndicatorPolicy:
    """A policy on the prior's mean. `kept` starts with the most needed dimension.

    `bits` are dealt out in that order, and each dimension is cut at the quantiles of `means`.
    """
    policy = IndicatorPolicy(jnp.zeros(means.shape[1]), tuple(int(d) for d in kept[:bits]))
    if bits is None:
        return policy
    if not policy.kept:
        return policy.replace(radices=())
    each, spare = divmod(bits, policy.length)
    radices = [2 ** min(each + (i < spare), _MAX_BITS_PER_DIMENSION) for i in range(policy.length)]
    edges = np.full((policy.length, radices[0] - 1), np.inf, np.float32)
    levels = np.zeros((policy.length, radices[0]), np.float32)
    for row, (dimension, radix) in enumerate(zip(policy.kept, radices, strict=True)):
        marks = np.quantile(means[:, dimension], np.arange(1, 2 * radix) / (2 * radix))
        levels[row, :radix], edges[row, : radix - 1] = marks[::2], marks[1::2]
    return policy.replace(radices=tuple(radices), edges=edges, levels=levels)

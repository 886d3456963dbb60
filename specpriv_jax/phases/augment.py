"""Random shifts, mirroring and changes of light, keyed by each example's place in the batch."""

import jax
import jax.numpy as jnp
from jax import Array

from specpriv_jax.engine import devices
from specpriv_jax.nets.layers import as_float
from specpriv_jax.settings.training import AugmentedConfig


def augment(config: AugmentedConfig, images: Array, key: Array, axis_name: str | None) -> Array:
    """Changed copies of images (n, size, size, channels), as floats in [0, 1]."""
    draws = devices.draw(jax.random.uniform, key, (len(images), 5), axis_name)
    if config.shift:
        margin = (config.shift, config.shift)
        padded = jnp.pad(images, ((0, 0), margin, margin, (0, 0)), mode="edge")
        corners = (draws[:, :2] * (2 * config.shift + 1)).astype(jnp.int32)
        shape = images.shape[1:]
        images = jax.vmap(lambda x, at: jax.lax.dynamic_slice(x, (*at, 0), shape))(padded, corners)
    mirror, contrast, brightness = draws.T[2:, :, None, None, None]
    if config.flip:
        images = jnp.where(mirror < 0.5, images[:, :, ::-1], images)
    images = as_float(images)
    if config.jitter:
        change = (2 * contrast - 1) * (images - 0.5) + (brightness - 0.5)
        images = jnp.clip(images + config.jitter * change, 0, 1)
    return images

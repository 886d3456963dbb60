"""The built-in encoder and decoder."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from specpriv_jax.nets.layers import Dense, Mlp, Pyramid, Upsample, rectify
from specpriv_jax.settings.training import AutoencoderConfig

Array = jax.Array
# Adam moves every weight at one rate, which is too fast for layers this wide.
SHORTCUT_GAIN, SYNTHESIS_GAIN = 0.02, 0.1


class Encoder(nn.Module):
    """`hybrid` adds a linear map of the front end's vector to the convolutional mean."""

    config: AutoencoderConfig

    @nn.compact
    def __call__(self, image: Array, vector: Array) -> tuple[Array, Array]:
        """The front end's image and vector to means and log variances (n, latent)."""
        config = self.config
        side = 4 if config.encoder == "conv" else 3
        features = vector
        if config.encoder != "dense":
            features = Pyramid(config.widths, side, config.negative_slope)(image)
        outputs = Mlp(config.hidden, 2 * config.latent)(features)
        mean, log_variance = jnp.split(outputs, 2, axis=1)
        if config.encoder == "hybrid":
            mean += Dense(config.latent, name="shortcut")(SHORTCUT_GAIN * vector)
        return mean, log_variance


class Decoder(nn.Module):
    """Codes (n, latent) to images (n, size, size, channels), or for `spectrum` to its vector."""

    config: AutoencoderConfig
    size: int
    channels: int

    @nn.compact
    def __call__(self, z: Array) -> Array:
        config, hidden = self.config, self.config.hidden[::-1]
        if config.decoder == "dense":
            pixels = Mlp(hidden, self.size**2 * self.channels)(z)
            return pixels.reshape(-1, self.size, self.size, self.channels)
        if config.decoder == "spectrum":
            nonlinear = 0.3 * nn.relu(Mlp(hidden[:-1], hidden[-1])(z))
            features = jnp.concatenate([z, nonlinear], axis=1)
            outputs = 2 * self.channels * (2 * config.band - 1) * config.band
            return SYNTHESIS_GAIN * Dense(outputs, name="synthesis")(features)
        side = -(-self.size // 2 ** len(config.widths))
        x = Mlp(hidden, side**2 * config.widths[-1])(z).reshape(len(z), side, side, -1)
        for width in (*config.widths[-2::-1], self.channels):
            x = Upsample(width)(rectify(x, config.negative_slope))
        margin = (x.shape[1] - self.size) // 2
        return x[:, margin : margin + self.size, margin : margin + self.size]

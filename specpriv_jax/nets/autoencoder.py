"""The encoder and the decoder, and the pure functions that join them to the front end."""

import dataclasses
from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp

from specpriv_jax.nets import spectrum
from specpriv_jax.nets.conv import Upsample
from specpriv_jax.nets.layers import Dense, Mlp, Pyramid
from specpriv_jax.settings.training import AutoencoderConfig

Array = jax.Array
Params = dict[str, Any]
# Adam moves every weight at one rate, which is too fast for layers this wide.
SHORTCUT_GAIN, SYNTHESIS_GAIN = 0.02, 0.1


class Encoder(nn.Module):
    """`hybrid` adds a linear map of the front end's vector to the convolutional mean."""

    config: AutoencoderConfig

    @nn.compact
    def __call__(self, image: Array, vector: Array) -> tuple[Array, Array]:
        config = self.config
        side = 4 if config.encoder == "conv" else 3
        features = vector if config.encoder == "dense" else Pyramid(config.widths, side)(image)
        mean, log_variance = jnp.split(Mlp(config.hidden, 2 * config.latent)(features), 2, axis=1)
        if config.encoder == "hybrid":
            mean += Dense(config.latent, name="shortcut")(SHORTCUT_GAIN * vector)
        return mean, log_variance


class Decoder(nn.Module):
    """Gives an image, or for `spectrum` the front end's vector."""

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
            features = jnp.concatenate([z, 0.3 * nn.relu(Mlp(hidden[:-1], hidden[-1])(z))], axis=1)
            outputs = 2 * self.channels * (2 * config.band - 1) * config.band
            return SYNTHESIS_GAIN * Dense(outputs, name="synthesis")(features)
        side = -(-self.size // 2 ** len(config.widths))
        x = Mlp(hidden, side**2 * config.widths[-1])(z).reshape(len(z), side, side, -1)
        for width in (*config.widths[-2::-1], self.channels):
            x = Upsample(width)(nn.relu(x))
        margin = (x.shape[1] - self.size) // 2
        return x[:, margin : margin + self.size, margin : margin + self.size]


@dataclasses.dataclass(frozen=True)
class Autoencoder:
    """Pure functions of `params`, which holds `front_end`, `encoder` and `decoder`.

    An optional `rotation` turns the means after the encoder and back before the decoder. Lining
    the axes up with independent factors is then a change of a few parameters, where otherwise
    both networks must drift there in step, and often stall half-way.

    A researcher's own `encoder` maps the front end's image to (mean, log variance). Their own
    `decoder` maps codes to images: logits with the Bernoulli loss, pixels otherwise.
    """

    config: AutoencoderConfig
    size: int
    channels: int
    encoder: nn.Module | None = None
    decoder: nn.Module | None = None

    @property
    def latent(self) -> int:
        """How many dimensions a code has."""
        return self.config.latent

    @property
    def loss_exponent(self) -> float:
        """The whitening under which the reconstruction loss weighs all frequencies alike."""
        return self.config.spectral_exponent if self.config.reconstruction == "spectral" else 0.0

    def init(self, key: Array, statistics: spectrum.Statistics) -> Params:
        inputs = self._encoder_inputs(statistics, statistics["mean"][None])
        encoder_key, decoder_key = jax.random.split(key)
        code = jnp.zeros((1, self.config.latent))
        params = {
            "front_end": statistics,
            "encoder": self._encoder().init(encoder_key, *inputs)["params"],
            "decoder": self._decoder().init(decoder_key, code)["params"],
        }
        if self.config.rotation:
            params["rotation"] = jnp.zeros((self.config.latent,) * 2)
        return params

    def encode(self, params: Params, images: Array) -> tuple[Array, Array]:
        """The posterior's mean and log variance."""
        chex.assert_shape(images, (None, self.size, self.size, self.channels))
        inputs = self._encoder_inputs(params["front_end"], spectrum.as_float(images))
        posterior: Any = self._encoder().apply({"params": params["encoder"]}, *inputs)
        mean, log_variance = posterior
        chex.assert_shape([mean, log_variance], (len(images), self.config.latent))
        if "rotation" in params:
            mean = mean @ orthogonal(params["rotation"])
        return mean, jnp.clip(log_variance, -14, 6)  # exp must stay finite and non-zero

    def render(self, params: Params, z: Array) -> Array:
        """The decoder's unbounded output, as the reconstruction loss takes it."""
        chex.assert_shape(z, (None, self.config.latent))
        config = self.config
        if "rotation" in params:
            z = z @ orthogonal(params["rotation"]).T
        output: Any = self._decoder().apply({"params": params["decoder"]}, z)
        if self.decoder is None and config.decoder == "spectrum":
            coefficients = spectrum.from_vector(output, config.band)
            exponent = self.loss_exponent
            return spectrum.synthesise(params["front_end"], coefficients, config.band, exponent)
        chex.assert_shape(output, (len(z), self.size, self.size, self.channels))
        if self.decoder is not None:
            return output
        mean = params["front_end"]["mean"][None]  # the built-in decoders start from the mean image
        if config.reconstruction == "bernoulli":
            return jax.scipy.special.logit(jnp.clip(mean, 1e-3, 1 - 1e-3)) + output
        return mean + 0.1 * output

    def decode(self, params: Params, z: Array) -> Array:
        """Images in [0, 1]."""
        return self.pixels(self.render(params, z))

    def pixels(self, output: Array) -> Array:
        """From what `render` gives to images in [0, 1]."""
        bernoulli = self.config.reconstruction == "bernoulli"
        return nn.sigmoid(output) if bernoulli else jnp.clip(output, 0, 1)

    def _encoder(self) -> nn.Module:
        return self.encoder or Encoder(self.config)

    def _decoder(self) -> nn.Module:
        return self.decoder or Decoder(self.config, self.size, self.channels)

    def _encoder_inputs(self, statistics: spectrum.Statistics, images: Array) -> tuple[Array, ...]:
        config = self.config
        if config.front_end == "pixels":
            image = (images - statistics["mean"][None]) / spectrum.pixel_spread(statistics)
            vector = image.reshape(len(image), -1)
        else:
            coefficients = spectrum.analyse(statistics, images, config.band, config.whitening)
            image, vector = spectrum.as_image(coefficients), spectrum.as_vector(coefficients)
        return (image,) if self.encoder else (image, vector)


def orthogonal(free: Array) -> Array:
    """The Cayley transform of the matrix's skew-symmetric part; the identity at 0."""
    skew, identity = (free - free.T) / 2, jnp.eye(len(free))
    return jnp.linalg.solve(identity - skew, identity + skew)

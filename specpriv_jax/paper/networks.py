"""The three networks of section 3.2. Training uses these, with the `autoencoder` settings."""

from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from specpriv_jax.engine.trees import Params
from specpriv_jax.errors import unknown
from specpriv_jax.nets.classifiers import Cnn
from specpriv_jax.nets.layers import Dense, Mlp, Pyramid, Upsample, as_float, rectify

# Adam moves every weight at one rate, which is too fast for layers this wide.
SHORTCUT_GAIN, SYNTHESIS_GAIN = 0.02, 0.1


class Encoder(nn.Module):
    """Images (n, height, width, channels) to the means and log variances (n, latent) of q(z|x).

    A `dense` one has the `hidden` layers. A `conv` one first halves the image for each of `widths`.
    A `hybrid` one also adds a linear map of its input to the mean.
    """

    latent: int = 10
    kind: str = "dense"
    hidden: Sequence[int] = (128, 128)
    widths: Sequence[int] = (32, 32, 64, 64)
    negative_slope: float = 0.0

    @nn.compact
    def __call__(self, images: Array, vector: Array | None = None) -> tuple[Array, Array]:
        """Given the front end's `vector` (n, values), dense layers read that and not the pixels."""
        if self.kind not in (kinds := ("dense", "conv", "hybrid")):
            raise unknown("kind of encoder", self.kind, kinds)
        images = as_float(images)
        features = vector = images.reshape(len(images), -1) if vector is None else vector
        if self.kind != "dense":
            side = 4 if self.kind == "conv" else 3
            features = Pyramid(self.widths, side, self.negative_slope)(images)
        mean, log_variance = jnp.split(Mlp(self.hidden, 2 * self.latent)(features), 2, axis=1)
        if self.kind == "hybrid":
            mean += Dense(self.latent, name="shortcut")(SHORTCUT_GAIN * vector)
        return mean, log_variance


class Decoder(nn.Module):
    """Codes (n, latent) to unbounded images (n, size, size, channels), by an `Encoder`'s layers in
    reverse. A `spectrum` one gives the front end's vector of that `band` instead."""

    size: int = 32
    channels: int = 1
    kind: str = "dense"
    hidden: Sequence[int] = (128, 128)
    widths: Sequence[int] = (32, 32, 64, 64)
    negative_slope: float = 0.0
    band: int = 8

    @nn.compact
    def __call__(self, z: Array) -> Array:
        if self.kind not in (kinds := ("dense", "conv", "spectrum")):
            raise unknown("kind of decoder", self.kind, kinds)
        hidden = self.hidden[::-1]
        if self.kind == "dense":
            pixels = Mlp(hidden, self.size**2 * self.channels)(z)
            return pixels.reshape(-1, self.size, self.size, self.channels)
        if self.kind == "spectrum":
            nonlinear = 0.3 * nn.relu(Mlp(hidden[:-1], hidden[-1])(z))
            features = jnp.concatenate([z, nonlinear], axis=1)
            outputs = 2 * self.channels * (2 * self.band - 1) * self.band
            return SYNTHESIS_GAIN * Dense(outputs, name="synthesis")(features)
        side = -(-self.size // 2 ** len(self.widths))
        x = Mlp(hidden, side**2 * self.widths[-1])(z).reshape(len(z), side, side, -1)
        for width in (*self.widths[-2::-1], self.channels):
            x = Upsample(width)(rectify(x, self.negative_slope))
        margin = (x.shape[1] - self.size) // 2
        return x[:, margin : margin + self.size, margin : margin + self.size]


class Discriminator(Cnn):
    """Images (n, height, width, channels) to the logits (n,) of their being real."""

    widths: Sequence[int] = (16, 32, 64)
    outputs: int = 1

    def __call__(self, images: Array) -> Array:
        return super().__call__(images).squeeze(1)

    @nn.nowrap
    def features(self, weights: Params, images: Array) -> Array:
        """Its last feature map (n, features), under `weights` as `init` gives them."""
        _, sown = self.apply(weights, images, mutable="intermediates")
        return sown["intermediates"]["features"][0]

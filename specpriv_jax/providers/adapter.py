"""Fits a foreign network to this package's images and logits."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from specpriv_jax.client.preprocess import cut
from specpriv_jax.errors import SpecprivError
from specpriv_jax.nets.spectrum import as_float
from specpriv_jax.settings.data import DataConfig
from specpriv_jax.settings.task_model import TaskModelConfig

Array = jax.Array
_LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)  # Pillow's weights for grey


@dataclasses.dataclass(frozen=True)
class Function:
    """A user's JAX function of NHWC images, in the shape of a `Graph` with no weights."""

    name: str
    function: Callable[[Array], Array]
    input_shape = None

    @property
    def weights(self) -> dict[str, np.ndarray]:
        return {}

    def __call__(self, weights: Any, x: Array) -> Array:
        outputs = jnp.asarray(self.function(x))
        if outputs.shape[:1] != x.shape[:1]:
            raise SpecprivError(
                f"task_model must give a row for each image; for {len(x)} it gave {outputs.shape}."
            )
        return outputs.reshape(len(x), -1)


@dataclasses.dataclass(frozen=True)
class View:
    """How the network wants its input."""

    config: TaskModelConfig
    data: DataConfig
    height: int
    width: int
    channels: int
    channels_first: bool

    @classmethod
    def of(cls, network: Any, config: TaskModelConfig, data: DataConfig) -> "View":
        shape, asked = network.input_shape, (config.size * 2)[:2]
        first, channels, size = False, data.channels, asked or (data.size,) * 2
        if shape is not None:
            first = shape[1] in (1, 3)
            channels, fixed = (shape[1], shape[2:]) if first else (shape[3], shape[1:3])
            size = asked or fixed
            if channels not in (1, 3):
                raise SpecprivError(f"The task model's input {shape} needs 1 or 3 channels.")
            if None in size:
                raise SpecprivError("The task model takes any size, so set task_model.size.")
            if any(side not in (None, given) for side, given in zip(fixed, size, strict=True)):
                raise SpecprivError(f"task_model.size is {size}, but the model takes {fixed}.")
        for name in ("mean", "std"):
            if len(getattr(config, name)) not in (1, channels):
                raise SpecprivError(
                    f"task_model.{name} needs one value, or one for each of the model's "
                    f"{channels} channel(s)."
                )
        return cls(config, data, size[0], size[1], channels, first)

    @property
    def crop(self) -> float:
        return self.config.crop or self.data.crop

    @property
    def center_y(self) -> float:
        given = self.config.crop_center_y
        return self.data.crop_center_y if given is None else given

    def cut(self, photo: Image.Image | np.ndarray) -> np.ndarray:
        """An original photo at the network's size, as uint8."""
        shape = (self.height, self.width, self.channels)
        return cut(photo, shape, self.crop, self.center_y, self.config.stretch)

    def resample(self, images: Array) -> Array:
        """The autoencoder's images as `cut` would frame them. Edges fill in what they lack."""
        images, size = as_float(images), self.data.size
        if images.shape[-1] != self.channels:
            images = images.repeat(3, -1) if self.channels == 3 else images @ _LUMA
        shift = _middle(self.crop, self.center_y) - _middle(self.data.crop, self.data.crop_center_y)
        for axis, count, offset in ((1, self.height, shift), (2, self.width, 0)):
            across = count if self.config.stretch else min(self.height, self.width)
            step = self.crop / self.data.crop * size / across
            if (count, step, offset) != (size, 1, 0):
                matrix = _interpolation(size, count, step, offset * size / self.data.crop)
                images = jnp.moveaxis(jnp.tensordot(images, matrix, (axis, 0)), -1, axis)
        return images

    def normalise(self, images: Array) -> Array:
        """The network's input, from images of its size."""
        config, x = self.config, as_float(images)
        x = x[..., ::-1] if config.channel_order == "bgr" else x
        mean, std = (
            np.array(v, np.float32).reshape(1, 1, 1, -1) for v in (config.mean, config.std)
        )
        x = (x * config.scale - mean) / std
        return x.transpose(0, 3, 1, 2) if self.channels_first else x


@dataclasses.dataclass(frozen=True)
class Imported:
    """The task model as `Stack` takes it. Class i is the network's output `order[i]`."""

    network: Any
    view: View
    output: str
    order: tuple[int, ...]

    def __call__(self, weights: Any, images: Array) -> Array:
        return self.logits(self.network(weights, self.prepare(images)))

    def prepare(self, images: Array) -> Array:
        return self.view.normalise(self.view.resample(images))

    def logits(self, outputs: Array) -> Array:
        """Logits of mean zero, one for each class."""
        if self.output == "sigmoid":
            chance = jnp.clip(outputs, 1e-30, 1 - 1e-7)  # float32 holds nothing nearer to 1
            outputs = jnp.log(chance) - jnp.log(1 - chance)
        elif self.output == "softmax":
            outputs = jnp.log(jnp.maximum(outputs, 1e-30))
        if outputs.shape[1] == 1:
            outputs = jnp.concatenate([-outputs, outputs], axis=1) / 2
        return (outputs - outputs.mean(1, keepdims=True))[:, np.array(self.order)]


def _middle(crop: float, center_y: float) -> float:
    """Where a crop's centre lies. The server takes every photo to have been square."""
    return min(max(center_y, crop / 2), 1 - crop / 2)


def _interpolation(size: int, count: int, step: float, offset: float) -> np.ndarray:
    """Antialiased linear weights from `size` pixels to `count` samples, `step` pixels apart."""
    places = (np.arange(count) - (count - 1) / 2) * step + (size - 1) / 2 + offset
    distances = np.abs(np.arange(size)[:, None] - places.clip(0, size - 1)[None])
    weights = np.maximum(1 - distances / max(step, 1), 0)
    return (weights / weights.sum(0)).astype(np.float32)

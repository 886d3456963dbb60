"""Baselines that need no training: the paper's noise (section 4.2.2), blurring and pixelating."""

import math
from typing import Any, NamedTuple, Protocol

import numpy as np
from PIL import Image
from scipy import ndimage

from specpriv_jax.auditing.attacks.pixels import as_bytes
from specpriv_jax.auditing.sample import Sample

Shape = tuple[int, ...]


class Filter(Protocol):
    """Changes each image on its own."""

    @property
    def name(self) -> str:
        """Its name in the report."""

    def params(self, shape: Shape) -> dict[str, Any]:
        """Its settings, for images of this shape."""

    def __call__(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """One float32 image (size, size, channels) in [0, 1], changed. It is clipped afterwards."""


class Gaussian(NamedTuple):
    """Gaussian noise on every pixel. It has no pure epsilon."""

    variance: float

    @property
    def name(self) -> str:
        return f"gaussian_{self.variance:g}"

    def params(self, shape: Shape) -> dict[str, Any]:
        return {"variance": self.variance}

    def __call__(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return image + self.variance**0.5 * rng.standard_normal(image.shape, np.float32)


class Laplace(NamedTuple):
    """Laplace noise on every pixel."""

    scale: float

    @property
    def name(self) -> str:
        return f"laplace_{self.scale:g}"

    def params(self, shape: Shape) -> dict[str, Any]:
        return {"scale": self.scale, "epsilon": math.prod(shape) / self.scale}

    def __call__(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        pair = rng.standard_exponential((2, *image.shape), np.float32)
        return image + self.scale * (pair[0] - pair[1])


class Blur(NamedTuple):
    """A Gaussian blur whose standard deviation is a `share` of the image's side."""

    share: float

    @property
    def name(self) -> str:
        return f"blur_{self.share:g}"

    def params(self, shape: Shape) -> dict[str, Any]:
        return {"sigma": self.share * shape[0]}

    def __call__(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return ndimage.gaussian_filter(image, self.share * len(image), axes=(0, 1))


class Pixelate(NamedTuple):
    """The mean colours of so many `blocks` along each side."""

    blocks: int

    @property
    def name(self) -> str:
        return f"pixelate_{self.blocks}"

    def params(self, shape: Shape) -> dict[str, Any]:
        return {"blocks": self.blocks, "values": self.blocks**2 * shape[-1]}

    def __call__(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        channels = []
        for plane in np.moveaxis(image, -1, 0):
            small = Image.fromarray(plane).resize((self.blocks,) * 2, Image.Resampling.BOX)
            channels.append(np.asarray(small.resize(plane.shape, Image.Resampling.NEAREST)))
        return np.stack(channels, -1)


NOISES: tuple[Filter, ...] = (Gaussian(0.5), Gaussian(1), Laplace(0.3), Laplace(0.9))
FILTERS: tuple[Filter, ...] = (*NOISES, Blur(0.03), Blur(0.1), Pixelate(16), Pixelate(6))


def filtered(sample: Sample, change: Filter, places: np.ndarray) -> np.ndarray:
    """uint8 pictures. Noise depends only on the place, so every attacker sees the same upload."""
    images = sample.images(places).copy()
    for image, place in zip(images, places, strict=True):
        rng = np.random.default_rng((int(place), *change.name.encode()))
        image[:] = as_bytes(change(image / np.float32(255), rng))
    return images

"""Pictures and other wide uploads as their leading principal components."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image
from sklearn.utils.extmath import randomized_svd

from specpriv_jax.auditing.attacks.base import WIDE, Reading, Standardiser, chunks
from specpriv_jax.auditing.sample import Sample
from specpriv_jax.data.splits import subsample

COMPONENTS = 256
_FITTING_ROWS, _FITTING_VALUES = 4000, 50_000_000


class PixelBasis(NamedTuple):
    """Principal axes, and every place's coordinates on them."""

    mean: np.ndarray  # an image
    axes: np.ndarray  # (components, values in an image)
    scores: np.ndarray  # (places, components)

    def images(self, scores: np.ndarray) -> np.ndarray:
        """The images, with pixels near [0, 1], that coordinates (n, components) stand for."""
        return (scores @ self.axes).reshape(-1, *self.mean.shape) + self.mean


def fit(sample: Sample, pictures: Callable[[np.ndarray], np.ndarray]) -> PixelBasis:
    """`pictures(places)` gives uint8 images. The axes come from training images alone."""
    size = pictures(np.arange(1)).size
    count = min(_FITTING_ROWS, _FITTING_VALUES // size)
    fitted = pictures(subsample(sample.places(sample.parts.train), count)) / np.float32(255)
    mean = fitted.mean(0)
    fitted -= mean
    flat = fitted.reshape(len(fitted), -1)
    axes = randomized_svd(flat, min(COMPONENTS, *flat.shape), n_iter=2, random_state=0)[2]
    places, scores = np.arange(len(sample.rows)), []
    for part in chunks(len(places), size):
        deviations = pictures(places[part]) / np.float32(255) - mean
        scores.append(deviations.reshape(-1, size) @ axes.T)
    return PixelBasis(mean, axes, np.concatenate(scores))


def readings(sample: Sample, values: np.ndarray) -> list[Reading]:
    """The values (places, width) as they are, and their principal components if they are wide."""
    if values.shape[1] <= WIDE:
        return [Reading("", values)]
    standardise = Standardiser(values[sample.parts.train])
    components = fit(sample, lambda places: standardise(values[places])).scores
    return [Reading("", values), Reading("components", components)]


def as_bytes(images: np.ndarray) -> np.ndarray:
    """Pixels in [0, 1] as uint8."""
    return (np.clip(images, 0, 1) * 255).round().astype(np.uint8)


def resized(pictures: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """uint8 pictures (n, height, width, 1 or 3) at the `shape` (height, width, channels)."""
    if pictures.shape[1:] == shape:
        return pictures
    output = np.empty((len(pictures), *shape), np.uint8)
    for index, picture in enumerate(pictures):
        image = Image.fromarray(picture[..., 0] if picture.shape[-1] == 1 else picture)
        image = image.convert("L" if shape[-1] == 1 else "RGB")
        image = image.resize((shape[1], shape[0]), Image.Resampling.BICUBIC)
        output[index] = np.asarray(image).reshape(shape)
    return output

"""Pictures as their leading principal components, for the attackers that take vectors."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from sklearn.utils.extmath import randomized_svd

from specpriv_jax.auditing.subject import Subject
from specpriv_jax.data.splits import subsample

COMPONENTS = 256
_FITTING_VALUES, _CHUNK = 50_000_000, 1024


class PixelBasis(NamedTuple):
    mean: np.ndarray  # an image
    axes: np.ndarray  # (components, values in an image)
    scores: np.ndarray  # (rows of the subject, components)

    def images(self, scores: np.ndarray) -> np.ndarray:
        return (scores @ self.axes).reshape(-1, *self.mean.shape) + self.mean


def fit(subject: Subject, pictures: Callable[[np.ndarray], np.ndarray]) -> PixelBasis:
    """`pictures(places)` gives uint8 images. The axes come from training images alone."""
    count = min(4000, _FITTING_VALUES // subject.dataset.images[0].size)
    sample = pictures(subsample(subject.places(subject.parts.train), count)) / np.float32(255)
    mean = sample.mean(0)
    sample -= mean
    flat = sample.reshape(len(sample), -1)
    axes = randomized_svd(flat, min(COMPONENTS, *flat.shape), n_iter=2, random_state=0)[2]
    places = np.arange(len(subject.rows))
    scores = [
        (pictures(part) / np.float32(255) - mean).reshape(len(part), -1) @ axes.T
        for part in np.array_split(places, -(-len(places) // _CHUNK))
    ]
    return PixelBasis(mean, axes, np.concatenate(scores))

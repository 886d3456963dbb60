"""The paper's noise baselines (section 4.2.2): noise on every pixel, clipped to [0, 1]."""

from typing import Any, NamedTuple

import numpy as np

from specpriv_jax.auditing.subject import Subject, as_bytes


class Noise(NamedTuple):
    kind: str
    level: float  # the Gaussian's variance or the Laplace scale, as in the paper's table 1

    @property
    def name(self) -> str:
        return f"{self.kind}_{self.level:g}"

    def params(self, values: int) -> dict[str, Any]:
        """For an image of so many values. Gaussian noise has no pure epsilon."""
        if self.kind == "gaussian":
            return {"variance": self.level}
        return {"scale": self.level, "epsilon": values / self.level}

    def pictures(self, subject: Subject, places: np.ndarray) -> np.ndarray:
        """The noise depends only on the image's place, so every attacker sees the same upload."""
        images = subject.images(places).copy()
        for image, place in zip(images, places, strict=True):
            rng = np.random.default_rng((int(place), int(1000 * self.level)))
            if self.kind == "gaussian":
                noise = self.level**0.5 * rng.standard_normal(image.shape, np.float32)
            else:
                pair = rng.standard_exponential((2, *image.shape), np.float32)
                noise = self.level * (pair[0] - pair[1])
            image[:] = as_bytes(image / np.float32(255) + noise)
        return images


BASELINES = (
    Noise("gaussian", 0.5),
    Noise("gaussian", 1),
    Noise("laplace", 0.3),
    Noise("laplace", 0.9),
)

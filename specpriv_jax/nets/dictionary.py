"""A run's concepts: each is a direction in the code, with a fixed ladder of thresholds."""

from typing import NamedTuple

import numpy as np

# The percentage of training photos that reach level 1, 2 and so on of every concept.
LADDER = (60, 55, 50, 45, 40, 35, 30, 25, 20, 16, 13, 10, 8, 6.5, 5, 4, 3, 2, 1)


class Dictionary(NamedTuple):
    """A concept's id is its column. A photo's level of it is how many thresholds it passes."""

    directions: np.ndarray  # (latent, concepts)
    thresholds: np.ndarray  # (concepts, levels), rising

    @property
    def size(self) -> int:
        """How many concepts there are."""
        return len(self.thresholds)

    def levels(self, codes: np.ndarray) -> np.ndarray:
        """uint8 (n, concepts) for codes (n, latent)."""
        return ((codes @ self.directions)[..., None] > self.thresholds[None]).sum(2, np.uint8)

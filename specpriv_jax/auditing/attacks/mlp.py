"""The MLP attacker: one network with a head for every label."""

import dataclasses
from typing import Self

import numpy as np

from specpriv_jax.auditing.attacks import learning
from specpriv_jax.auditing.attacks.base import FEW_VALUES, WIDE, Standardiser, Traits
from specpriv_jax.engine.inference import map_rows
from specpriv_jax.engine.loop import Loop
from specpriv_jax.nets.layers import Mlp
from specpriv_jax.settings.training import OptimizerConfig

_NARROW = 32


@dataclasses.dataclass
class MlpAttacker:
    """Trained with AdamW for a fixed number of `steps`."""

    hidden: tuple[int, ...] = (128, 128)
    steps: int = 800
    batch_size: int = 256
    learning_rate: float = 0.01

    def suits(self, traits: Traits) -> bool:
        """Values and features. What a search picked out is plain enough for cheaper attackers."""
        widest = {"values": WIDE, "features": 2 * WIDE, "searched": 0}[traits.form]
        return traits.distinct > FEW_VALUES and traits.width <= widest

    def fit(self, uploads: np.ndarray, labels: np.ndarray) -> Self:
        """See `Attacker.fit`."""
        self._standardise = Standardiser(uploads)
        inputs = pad_columns(self._standardise(uploads))
        # Many inputs overfit quickly, and saturate the first layer at a high rate.
        decay = 0.3 if inputs.shape[1] > _NARROW else 0.02
        rate = self.learning_rate * min(1, 256 / inputs.shape[1])
        optimizer = OptimizerConfig(learning_rate=rate, weight_decay=decay)
        network = Mlp(self.hidden, labels.shape[1])
        problem = learning.Heads.of(network, optimizer, self.steps, labels)
        feed = learning.pairs(inputs, labels, self.batch_size)
        self._solved = learning.solve(problem, feed, Loop())
        return self

    def decision_function(self, uploads: np.ndarray) -> np.ndarray:
        """See `Attacker.decision_function`."""
        return map_rows(learning.predict, self._solved, pad_columns(self._standardise(uploads)))


def pad_columns(features: np.ndarray) -> np.ndarray:
    """Rounds the width up, so that uploads of similar size share a compiled network."""
    width = max(_NARROW, 1 << (features.shape[1] - 1).bit_length())
    return np.pad(features, ((0, 0), (0, width - features.shape[1])))

"""The attacker who counts: the labels' frequencies for each different upload."""

import dataclasses
from typing import Self

import numpy as np
from scipy import special

from specpriv_jax.auditing.attacks.base import Traits, is_numeric, prior_scores


@dataclasses.dataclass
class TableAttacker:
    """Each upload's tally starts with `smoothing` examples at the overall rate."""

    most_distinct: int = 1024
    smoothing: float = 2.0

    def suits(self, traits: Traits) -> bool:
        """Uploads of which few differ."""
        return traits.distinct <= self.most_distinct

    def fit(self, uploads: np.ndarray, labels: np.ndarray) -> Self:
        """See `Attacker.fit`."""
        self._cells: dict[bytes, int] = {}
        cells = [self._cells.setdefault(row.tobytes(), len(self._cells)) for row in uploads]
        # The last cell stays empty, for uploads that were never seen.
        totals, counts = np.zeros((2, len(self._cells) + 1, labels.shape[1]))
        np.add.at(totals, cells, np.nan_to_num(labels))
        np.add.at(counts, cells, ~np.isnan(labels))
        numeric, prior = is_numeric(labels), prior_scores(labels)
        overall = np.where(numeric, prior, special.expit(prior))
        means = (totals + self.smoothing * overall) / (counts + self.smoothing)
        self._scores = np.where(numeric, means, special.logit(means))
        return self

    def decision_function(self, uploads: np.ndarray) -> np.ndarray:
        """See `Attacker.decision_function`."""
        return self._scores[[self._cells.get(row.tobytes(), -1) for row in uploads]]

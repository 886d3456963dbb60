"""The linear attacker: ridge regression on all labels at once."""

import dataclasses
from typing import Self

import numpy as np
from scipy import linalg
from sklearn.linear_model import LogisticRegression

from specpriv_jax.auditing.attacks.base import (
    Standardiser,
    Traits,
    centred,
    chunks,
    is_numeric,
    prior_scores,
)

PENALTIES = (1e-9, 1e-5, 1e-3, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 100)  # for each row
_MOST_DECOMPOSED = 4096  # rows or values, whichever are fewer
_FEWEST_DISTINCT = 4
_MOST_VALUES = 60_000_000


@dataclasses.dataclass
class Linear:
    """Each column takes the penalty of least leave-one-out error, and its left-out predictions are
    then calibrated to log odds.

    scikit-learn's RidgeCV does the first part through an SVD, which is several times slower on
    tall matrices than the Gram matrix used here.
    """

    penalties: tuple[float, ...] = PENALTIES

    def suits(self, traits: Traits) -> bool:
        """Any uploads that are neither very few nor too large to decompose."""
        small = min(traits.rows, traits.width) <= _MOST_DECOMPOSED
        return (
            traits.distinct > _FEWEST_DISTINCT
            and small
            and traits.rows * traits.width <= _MOST_VALUES
        )

    def fit(self, uploads: np.ndarray, labels: np.ndarray) -> Self:
        """See `Attacker.fit`."""
        self._standardise = Standardiser(uploads)
        features = self._standardise(uploads, np.float64)
        centre = features.mean(0)
        features -= centre
        weights, left_out = ridge(features, centred(labels), self.penalties)
        slopes, offsets = np.ones(labels.shape[1]), prior_scores(labels).astype(np.float64)
        for column in np.flatnonzero(~is_numeric(labels)):
            known = ~np.isnan(labels[:, column])
            if len(np.unique(labels[known, column])) == 2:
                calibration = _calibrate(left_out[known, column], labels[known, column])
                slopes[column], offsets[column] = calibration
        self._weights = weights * slopes
        self._offsets = offsets - centre @ self._weights
        return self

    def decision_function(self, uploads: np.ndarray) -> np.ndarray:
        """See `Attacker.decision_function`."""
        parts = chunks(len(uploads), uploads.shape[1])
        scores = [self._standardise(uploads[part], np.float64) @ self._weights for part in parts]
        return np.concatenate(scores) + self._offsets


def ridge(
    features: np.ndarray, targets: np.ndarray, penalties: tuple[float, ...] = PENALTIES
) -> tuple[np.ndarray, np.ndarray]:
    """For centred float64 features (rows, width) and targets (rows, columns): the weights
    (width, columns), and each row's prediction had it been left out."""
    rows = len(features)
    energies, basis = _left_singular(features)
    projected = basis.T @ targets
    shrinkages = energies / (energies + rows * np.array(penalties)[:, None])
    leverages = np.einsum("rk,rk,pk->pr", basis, basis, shrinkages, optimize=True) + 1 / rows
    least = np.full(targets.shape[1], np.inf)
    dual, errors = np.zeros_like(projected), np.zeros_like(targets)
    for shrinkage, leverage in zip(shrinkages, leverages, strict=True):
        shrunk = shrinkage[:, None] * projected
        left_out = (targets - basis @ shrunk) / np.maximum(1 - leverage, 1e-12)[:, None]
        loss = (left_out**2).sum(0)
        better = loss < least
        least[better], errors[:, better] = loss[better], left_out[:, better]
        dual[:, better] = shrunk[:, better] / energies[:, None]
    return features.T @ (basis @ dual), targets - errors


def _left_singular(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The squared singular values (rank,) and the left singular vectors (rows, rank)."""
    tall = features.shape[0] > features.shape[1]
    gram = features.T @ features if tall else features @ features.T
    energies, vectors = linalg.eigh(gram, driver="evd")
    kept = energies > 1e-12 * energies[-1]
    energies, vectors = energies[kept], vectors[:, kept]
    return energies, features @ (vectors / np.sqrt(energies)) if tall else vectors


def _calibrate(predictions: np.ndarray, truth: np.ndarray) -> tuple[float, float]:
    """The slope and offset that turn predictions into log odds (Platt scaling)."""
    spread = predictions.std() + 1e-12
    model = LogisticRegression(C=10).fit(predictions[:, None] / spread, truth)
    # Leaving a row out tilts its prediction the wrong way, which must not flip a faint leak.
    if model.coef_.item() < 0.01:
        return 0.01 / spread, float(prior_scores(truth[:, None])[0])
    return model.coef_.item() / spread, model.intercept_.item()

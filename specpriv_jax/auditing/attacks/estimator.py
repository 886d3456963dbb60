"""A researcher's attackers, among them plain scikit-learn estimators."""

import dataclasses
from collections.abc import Mapping
from typing import Self

import numpy as np
from scipy import special
from sklearn.base import BaseEstimator, clone

from specpriv_jax.auditing.attacks import ATTACKERS
from specpriv_jax.auditing.attacks.base import Attacker, Traits, is_numeric
from specpriv_jax.errors import SpecprivError

_CLASSIFYING = ("decision_function", "predict_proba")
_SCORING = (*_CLASSIFYING, "predict")


@dataclasses.dataclass
class Estimator:
    """Fits a copy of `model` to each column: a classifier to classes, a regressor to numbers."""

    model: BaseEstimator

    def suits(self, traits: Traits) -> bool:
        """Any upload as it was sent, and any features."""
        return traits.form != "searched" and traits.width > 0

    def fit(self, uploads: np.ndarray, labels: np.ndarray) -> Self:
        """See `Attacker.fit`."""
        self._columns, self._fitted = labels.shape[1], {}
        classifies = any(hasattr(self.model, how) for how in _CLASSIFYING)
        for column in np.flatnonzero(is_numeric(labels) != classifies):
            known = ~np.isnan(labels[:, column])
            truth = labels[known, column]
            if len(np.unique(truth)) > 1:
                self._fitted[column] = clone(self.model, safe=False)
                self._fitted[column].fit(uploads[known], truth.astype(int) if classifies else truth)
        return self

    def decision_function(self, uploads: np.ndarray) -> np.ndarray:
        """See `Attacker.decision_function`."""
        scores = np.full((len(uploads), self._columns), np.nan)
        for column, model in self._fitted.items():
            how = next(name for name in _SCORING if hasattr(model, name))
            output = np.reshape(getattr(model, how)(uploads), (len(uploads), -1))[:, -1]
            probable = how == "predict_proba"
            scores[:, column] = special.logit(output.clip(1e-9, 1 - 1e-9)) if probable else output
        return scores


def as_attackers(given: Mapping[str, Attacker | BaseEstimator] | None) -> dict[str, Attacker]:
    """Checks what was passed as `attackers=`. One without `suits` is taken for an estimator."""
    if not isinstance(given or {}, Mapping):
        raise SpecprivError('attackers must map names to attackers, as in {"svm": SVC()}.')
    attackers = {}
    for name, model in (given or {}).items():
        if not isinstance(name, str) or name in ATTACKERS:
            raise SpecprivError(
                f"An attacker's name must be text other than {', '.join(ATTACKERS)}, not {name!r}."
            )
        scores = any(hasattr(model, how) for how in _SCORING)
        if isinstance(model, type) or not (hasattr(model, "fit") and scores):
            raise SpecprivError(
                f"Attacker '{name}' must be an object with fit, and one of {', '.join(_SCORING)}."
            )
        attackers[name] = model if hasattr(model, "suits") else Estimator(model)
    return attackers

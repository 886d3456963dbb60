"""From an attacker's evidence to the report's figures, with intervals."""

import dataclasses
import functools
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from specpriv_jax import metrics
from specpriv_jax.auditing.subject import Subject

Figures = dict[str, Any]


def bootstrap_weights(people: np.ndarray, resamples: int, seed: int = 0) -> np.ndarray:
    """Each image's weight in each resample of people. Row 0 is the sample itself."""
    distinct, person = np.unique(people, return_inverse=True)
    chances = np.full(len(distinct), 1 / len(distinct))
    counts = np.random.default_rng(seed).multinomial(len(distinct), chances, resamples)
    return np.vstack([np.ones(len(people), np.float32), counts.astype(np.float32)[:, person]])


def interval(values: np.ndarray) -> list[float]:
    """The 95% percentile interval of what `bootstrap_weights` gave."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # every resample may lack a class
        bounds = np.nanpercentile(values[1:], (2.5, 97.5))
    return np.where(np.isnan(bounds), (-1.0, 1.0), bounds).tolist()


@dataclasses.dataclass(frozen=True)
class Scorer:
    """Scores evidence on the test images. All methods share its resamples, so they are paired."""

    subject: Subject

    @functools.cached_property
    def _weights(self) -> np.ndarray:
        subject = self.subject
        people = subject.dataset.groups[subject.rows[subject.parts.test]]
        return bootstrap_weights(people, subject.config.resamples)

    def aucs(self, name: str, evidence: np.ndarray, resampled: bool = True) -> np.ndarray:
        """The one-against-the-rest mean AUC on the test images, then on each resample."""
        subject, test = self.subject, self.subject.parts.test
        known = subject.known(name, test)
        weights = self._weights if resampled else np.ones((1, len(known)), np.float32)
        weights = weights if known.all() else weights[:, known]
        each = [
            metrics.weighted_auc(subject.targets[test, c][known], evidence[test, c][known], weights)
            for c in subject.usable_columns(name)
        ]
        return np.array(each, np.float64).mean(0)

    def leakage(
        self,
        names: Iterable[str],
        evidence: np.ndarray,
        attackers: Mapping[str, str],
        floor: Mapping[str, np.ndarray] | None,
    ) -> dict[str, Figures]:
        """`floor` holds each label's `aucs` from the task's answer alone."""
        found = {}
        for name in names:
            figures: Figures = {"status": "not_measurable", "n_positive": self._positives(name)}
            if name in attackers:
                aucs = self.aucs(name, evidence)
                figures |= {
                    "status": "measured",
                    "attacker": attackers[name],
                    "auc": float(aucs[0]),
                    "auc_ci": interval(aucs),
                    "balanced_accuracy": self._balanced_accuracy(name, evidence),
                }
                if floor is not None:
                    excess = aucs - floor[name]
                    figures |= {"excess_auc": float(excess[0]), "excess_auc_ci": interval(excess)}
            else:
                figures["reason"] = (
                    f"It needs {self.subject.config.min_positives} images with and without a "
                    "class in both training and test data, and one of each in validation data."
                )
            found[name] = figures
        return found

    def pooled_auc(self, name: str, evidence: np.ndarray, count: int) -> Figures | None:
        """The AUC once the evidence of `count` uploads of one person is averaged.

        Each image is judged on itself and on `count - 1` other photos of its person. `single_auc`
        is for the same images, each on its own.
        """
        subject, test = self.subject, self.subject.parts.test
        if subject.people is None:
            return None
        places = subject.places(test)[subject.known(name, test)]
        places = places[np.argsort(subject.people[places], kind="stable")]
        _, first, sizes = np.unique(subject.people[places], return_index=True, return_counts=True)
        first, size = np.repeat(first, sizes)[:, None], np.repeat(sizes, sizes)[:, None]
        others = first + (np.arange(len(places))[:, None] - first + np.arange(count)) % size
        pools = places[others[size[:, 0] >= count]]
        pairs = []
        for column in subject.usable_columns(name):
            truth, scores = subject.targets[pools[:, 0], column], evidence[pools, column]
            if min(truth.sum(dtype=int), (truth == 0).sum()) >= subject.config.min_positives:
                pairs.append((metrics.auc(truth, scores.mean(1)), metrics.auc(truth, scores[:, 0])))
        if not pairs:
            return None
        pooled, single = np.mean(pairs, axis=0).tolist()
        return {"uploads": count, "n_images": len(pools), "auc": pooled, "single_auc": single}

    def _positives(self, name: str) -> int:
        """Test images of the second class; with more classes, of the rarest."""
        targets = self.subject.targets[self.subject.parts.test, self.subject.columns[name]]
        return int(min((targets == 1).sum(0), default=0))

    def _balanced_accuracy(self, name: str, evidence: np.ndarray) -> float:
        subject, test = self.subject, self.subject.parts.test
        known = subject.known(name, test)
        scores = np.nan_to_num(evidence[test, subject.columns[name]][known], nan=-np.inf)
        guesses = scores[:, 0] > 0 if scores.shape[1] == 1 else scores.argmax(1)
        return metrics.balanced_accuracy(subject.labels[name].values[test][known], guesses)


def utility(truth: np.ndarray, answers: np.ndarray) -> Figures:
    """Accuracy over the images whose label is known."""
    truth, answers = truth[truth >= 0], answers[truth >= 0]
    return {
        "accuracy": metrics.accuracy(truth, answers),
        "balanced_accuracy": metrics.balanced_accuracy(truth, answers),
    }

"""Re-identification among the test split's people, none of whom was in training."""

from typing import Any

import numpy as np
from scipy import linalg
from scipy.spatial import distance

from specpriv_jax import metrics
from specpriv_jax.auditing.attackers import standardise
from specpriv_jax.auditing.subject import Subject

_MOST_IMAGES = 6000


def reidentify(subject: Subject, uploads: np.ndarray) -> dict[str, Any] | None:
    """Matches uploads against a gallery with one upload of each person who has several.

    The attacker learns from the training split's people which directions tell people apart, and
    uses that metric or plain distance, whichever is better on validation data.
    """
    people = subject.people
    if people is None or _trial(people[subject.parts.test]) is None:
        return None
    features = standardise(uploads, subject.parts.train)
    spaces = [features, _learned_space(features, people, subject.parts.train)]
    checks = [_match(x[subject.parts.validation], people[subject.parts.validation]) for x in spaces]
    best = np.argmax([check["same_person_auc"] if check else i for i, check in enumerate(checks)])
    return _match(spaces[best][subject.parts.test], people[subject.parts.test])


def _learned_space(features: np.ndarray, people: np.ndarray, part: slice) -> np.ndarray:
    """Linear discriminants, scaled so that distance is a likelihood ratio of "same person"."""
    order = np.argsort(people[part], kind="stable")
    same = people[part][order[1:]] == people[part][order[:-1]]
    if same.sum() < 2 or not features.shape[1]:
        return features
    x = features[part].astype(np.float64)
    differences, ridge = (x[order[1:]] - x[order[:-1]])[same], 0.01 * np.eye(x.shape[1])
    within = differences.T @ differences / (2 * len(differences))
    ratios, axes = linalg.eigh(x.T @ x / len(x) + ridge, within + ridge)
    projected = features @ (axes * np.sqrt(np.clip(1 - 1 / ratios, 0, None)))
    if features.shape[1] > 8:  # with many values, length mostly reflects lighting
        projected /= np.linalg.norm(projected, axis=1, keepdims=True) + 1e-9
    return projected


def _trial(people: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """The gallery's and the probes' positions."""
    order = np.random.default_rng(0).permutation(len(people))
    order = order[np.argsort(people[order], kind="stable")][:_MOST_IMAGES]
    _, first, sizes = np.unique(people[order], return_index=True, return_counts=True)
    if (sizes > 1).sum() < 2:
        return None
    return order[first[sizes > 1]], np.delete(order, first)


def _match(features: np.ndarray, people: np.ndarray) -> dict[str, Any] | None:
    trial = _trial(people)
    if trial is None:
        return None
    gallery, probes = trial
    distances = distance.cdist(features[probes], features[gallery], "sqeuclidean")
    same = people[probes][:, None] == people[gallery][None]
    nearest = distances == distances.min(1, keepdims=True)
    return {
        # The expected rate when ties are broken at random.
        "rank1": float(np.mean((nearest & same).sum(1) / nearest.sum(1))),
        "rank1_chance": 1 / len(gallery),
        "same_person_auc": metrics.auc(same.ravel(), -distances.ravel()),
        "n_people": len(gallery),
        "n_probes": len(probes),
    }

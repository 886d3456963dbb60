"""Fits every attacker that suits an upload, and keeps the best on validation data."""

import copy
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypedDict

import numpy as np

from specpriv_jax.auditing.attacks import search
from specpriv_jax.auditing.attacks.base import Attacker, Reading, Traits, count_distinct
from specpriv_jax.auditing.sample import Sample
from specpriv_jax.common import metrics
from specpriv_jax.errors import SpecprivError

_FEWEST_UNSEEN = 50


class Choice(TypedDict):
    """For each column of `Sample.targets`, one attacker's scores on the test images."""

    scores: np.ndarray  # (test images, columns)
    merit: np.ndarray  # (columns,): AUC or R^2 on validation data; -inf where none has tried
    attacker: list[str]  # each column's


class Evidence(TypedDict):
    """The best attacker for each label as a whole, and the best for each of its classes."""

    by_label: Choice
    by_class: Choice


def attack(
    sample: Sample,
    seen: Sequence[Reading],
    attackers: Mapping[str, Attacker],
    *,
    payload: np.ndarray | None = None,
    unseen: bool = False,
    names: Iterable[str] | None = None,
) -> Evidence:
    """The strongest evidence that the `attackers` draw from any of the readings `seen`.

    Args:
      payload: The uploads' bytes. With it, they and the first reading are searched as well.
      unseen: Fits the attackers again on the holdout. A release can behave differently on images
        that it was fitted to, and those could hide what it gives away about new ones.
      names: The labels to attack, if not all.
    """
    wanted = [sample.measurable[name] for name in (sample.measurable if names is None else names)]
    untried = np.full((len(held_places(sample)), sample.targets.shape[1]), np.nan, np.float32)
    found = judge(sample, "none", untried)  # which any attacker beats
    if not wanted:
        return found
    columns = np.concatenate([attribute.columns for attribute in wanted])
    labels, parts = sample.targets[:, columns], {"": sample.parts.train}
    if unseen and len(sample.places(sample.parts.holdout)) >= _FEWEST_UNSEEN:
        parts["unseen"] = sample.parts.holdout
    for suffix, part in parts.items():
        extra = [] if payload is None else search.readings(seen[0].numbers, payload, labels, part)
        for reading in (*seen, *extra):
            for name, scores in _fit_each(sample, reading, attackers, labels, part):
                placed = untried.copy()
                placed[:, columns] = scores
                title = "_".join(filter(None, (name, reading.name, suffix)))
                found = strongest([found, judge(sample, title, placed)])
    return found


def held_places(sample: Sample) -> np.ndarray:
    """The places that attackers score: validation, then test."""
    return np.r_[sample.parts.validation, sample.parts.test]


def judge(sample: Sample, attacker: str, scores: np.ndarray) -> Evidence:
    """The evidence of one attacker, from its scores (`held_places`, columns)."""
    truth = sample.targets[sample.parts.validation]
    checked, tested = np.split(scores, [len(truth)])
    by_class, by_label = np.full((2, truth.shape[1]), -np.inf)
    for attribute in sample.measurable.values():
        figure = metrics.r2 if attribute.numeric else metrics.auc
        for column in attribute.columns:
            known = ~np.isnan(truth[:, column])
            if np.isfinite(scores[:, column]).all():
                by_class[column] = figure(truth[known, column], checked[known, column])
        by_label[attribute.columns] = by_class[attribute.averaged].mean()
    names, tested = [attacker] * truth.shape[1], np.nan_to_num(tested)
    return {
        "by_label": {"scores": tested, "merit": by_label, "attacker": names},
        "by_class": {"scores": tested, "merit": by_class, "attacker": names},
    }


def strongest(candidates: Sequence[Evidence]) -> Evidence:
    """The best of several on validation data. The earlier one wins a tie."""
    return {
        "by_label": functools.reduce(_better, [each["by_label"] for each in candidates]),
        "by_class": functools.reduce(_better, [each["by_class"] for each in candidates]),
    }


def credited(evidence: Evidence, source: str) -> Evidence:
    """The same evidence, with each attacker's name saying whose upload it came from."""

    def renamed(choice: Choice) -> Choice:
        return choice | {"attacker": [f"{name} on {source}" for name in choice["attacker"]]}

    return {"by_label": renamed(evidence["by_label"]), "by_class": renamed(evidence["by_class"])}


def _better(first: Choice, second: Choice) -> Choice:
    wins = second["merit"] > first["merit"]
    return {
        "scores": np.where(wins, second["scores"], first["scores"]),
        "merit": np.where(wins, second["merit"], first["merit"]),
        "attacker": np.where(wins, second["attacker"], first["attacker"]).tolist(),
    }


def _fit_each(
    sample: Sample,
    reading: Reading,
    attackers: Mapping[str, Attacker],
    labels: np.ndarray,
    part: slice,
) -> Iterator[tuple[str, np.ndarray]]:
    """The name and the scores on `held_places` of each attacker that suits the reading."""
    learned, held = reading.numbers[part], reading.numbers[held_places(sample)]
    traits = Traits(len(learned), learned.shape[1], count_distinct(learned), reading.form)
    for name, attacker in attackers.items():
        if attacker.suits(traits):
            fresh = copy.deepcopy(attacker)
            fresh.fit(learned, labels[part])
            scores = np.asarray(fresh.decision_function(held), np.float32)
            if scores.shape != (len(held), labels.shape[1]):
                raise SpecprivError(
                    f"Attacker '{name}' gave scores of shape {scores.shape} for {len(held)} "
                    f"uploads and {labels.shape[1]} label columns."
                )
            yield name, scores.clip(-1e30, 1e30)

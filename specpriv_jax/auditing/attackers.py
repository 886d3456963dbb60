"""Classifiers retrained on uploads. Each gives, for every row and label column, the evidence:
its log odds less the prior's."""

from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier
from threadpoolctl import threadpool_info, threadpool_limits

from specpriv_jax.auditing import heads
from specpriv_jax.auditing.subject import Subject
from specpriv_jax.data.targets import prior_logits
from specpriv_jax.engine.feed import Feed
from specpriv_jax.engine.inference import map_rows
from specpriv_jax.engine.loop import Loop, run_phase
from specpriv_jax.metrics import auc
from specpriv_jax.nets.layers import Mlp
from specpriv_jax.settings.training import OptimizerConfig

Evidence = dict[str, np.ndarray]  # by attacker; NaN in columns that it was not trained on
KINDS = ("linear", "mlp", "trees")
_FEW_VALUES = 16  # up to here a table of frequencies is the best possible attacker
_TABLE_LIMIT = 1024
_BATCH, _STEPS = 256, {"linear": 400, "mlp": 800}


def attack(
    subject: Subject,
    uploads: np.ndarray,
    names: Iterable[str] | None = None,
    kinds: Iterable[str] = KINDS,
    unseen: bool = True,
    tree_features: int | None = None,
) -> Evidence:
    """Fits each kind of attacker on training images, and again on the holdout.

    A release can behave differently on images that it was fitted to, and an attacker who learned
    only from those could miss what it gives away about new ones. The trees see only the first
    `tree_features` values, for uploads that are sorted by importance.
    """
    names = subject.measurable() if names is None else list(names)
    wanted = np.zeros(subject.targets.shape[1], bool)
    for name in names:
        wanted[subject.usable_columns(name)] = True
    if not wanted.any():
        return {}
    parts = {"": subject.parts.train}
    if unseen and len(subject.places(subject.parts.holdout)) >= 50:
        parts["_unseen"] = subject.parts.holdout
    values, cells = _cells(uploads)
    kinds = [*kinds] * (values > _FEW_VALUES) + ["table"] * (values <= _TABLE_LIMIT)
    features = standardise(uploads, subject.parts.train)
    found = {}
    for suffix, part in parts.items():
        for kind in kinds:
            if kind == "table":
                evidence = _table(cells, values, subject.targets, part)
            elif kind == "trees":
                evidence = _trees(subject, features[:, :tree_features], part, wanted)
            else:
                evidence = _network(subject, features, part, kind)
            found[kind + suffix] = np.where(wanted[None], evidence, np.nan).astype(np.float32)
    return found


def strongest(
    subject: Subject, found: Mapping[str, np.ndarray]
) -> tuple[np.ndarray, dict[str, str]]:
    """For each label, the evidence and the name of the attacker with the best validation AUC."""
    evidence = np.full(subject.targets.shape, np.nan, np.float32)
    chosen, part = {}, subject.parts.validation
    for name in subject.measurable():
        columns, known = subject.usable_columns(name), subject.known(name, part)
        truth = subject.targets[part][known]
        scores = {
            attacker: np.mean([auc(truth[:, c], values[part, c][known]) for c in columns])
            for attacker, values in found.items()
            if not np.isnan(values[part.start, columns]).any()
        }
        if scores:
            chosen[name] = max(scores, key=scores.__getitem__)
            evidence[:, columns] = found[chosen[name]][:, columns]
    return evidence, chosen


def standardise(uploads: np.ndarray, fitted_on: slice) -> np.ndarray:
    """Unit variance for every value, so that a leak cannot hide in a tiny scale."""
    uploads = np.asarray(uploads, np.float64)
    spread = uploads[fitted_on].std(0)
    scaled = (uploads - uploads[fitted_on].mean(0)) / np.where(spread > 0, spread, 1)
    return scaled.clip(-30, 30).astype(np.float32)


def pad_columns(features: np.ndarray) -> np.ndarray:
    """Rounds the width up, so that uploads of similar size share a compiled network."""
    width = max(32, 1 << (features.shape[1] - 1).bit_length())
    return np.pad(features, ((0, 0), (0, width - features.shape[1])))


def _cells(uploads: np.ndarray) -> tuple[int, np.ndarray]:
    """How many different uploads there are, and which of them each row is."""
    if not uploads.shape[1]:
        return 1, np.zeros(len(uploads), int)
    rows = np.ascontiguousarray(uploads).view(f"V{uploads.itemsize * uploads.shape[1]}")
    distinct, cells = np.unique(rows.ravel(), return_inverse=True)
    return len(distinct), cells


def _table(cells: np.ndarray, count: int, targets: np.ndarray, part: slice) -> np.ndarray:
    prior = prior_logits(targets[part])
    rate, tallies = 1 / (1 + np.exp(-prior)), np.zeros((2, count, targets.shape[1]))
    for value in (0, 1):
        np.add.at(tallies[value], cells[part], targets[part] == value)
    return (np.log((tallies[1] + 2 * rate) / (tallies[0] + 2 * (1 - rate))) - prior)[cells]


def _network(subject: Subject, features: np.ndarray, part: slice, kind: str) -> np.ndarray:
    features, targets = pad_columns(features), subject.targets
    network = Mlp((128, 128) if kind == "mlp" else (), targets.shape[1])
    # Many inputs overfit quickly; a few need a high rate to find sharp boundaries.
    decay = 0.3 if features.shape[1] > 32 else 0.02
    optimizer = OptimizerConfig(learning_rate=0.01 if kind == "mlp" else 0.03, weight_decay=decay)
    problem = heads.Problem(network, optimizer, _STEPS[kind], prior_logits(targets[part]))
    feed = Feed({"inputs": features, "targets": targets}, subject.places(part), _BATCH, seed=0)
    params = run_phase(heads, problem, feed, Loop(), features[:1])
    return map_rows(heads.evidence, (problem, jax.device_get(params)), features)


def _trees(subject: Subject, features: np.ndarray, part: slice, wanted: np.ndarray) -> np.ndarray:
    # Binning once here spares every label's model its own quantile search.
    edges = np.quantile(features[part], np.arange(1, 48) / 48, axis=0)
    binned = np.stack([np.searchsorted(e, x) for e, x in zip(edges.T, features.T, strict=True)], 1)
    binned = binned.astype(np.float64)
    evidence = np.zeros(subject.targets.shape, np.float32)
    check, scored = subject.parts.validation, np.r_[subject.parts.validation, subject.parts.test]
    prior = prior_logits(subject.targets[part])

    def fit(column: Any) -> None:
        train, held = subject.targets[part, column], subject.targets[check, column]
        if (train == 0).any() and (train == 1).any():
            model = HistGradientBoostingClassifier(
                learning_rate=0.2,
                max_iter=60,
                max_leaf_nodes=16,
                l2_regularization=5,
                early_stopping=True,
                n_iter_no_change=6,
                random_state=0,
            )
            with threadpool_limits(1, "openmp"):  # labels in parallel beat threads within a tree
                model.fit(
                    binned[part][train >= 0],
                    train[train >= 0],
                    X_val=binned[check][held >= 0],
                    y_val=held[held >= 0],
                )
                evidence[scored, column] = model.decision_function(binned[scored]) - prior[column]

    cores = max(pool["num_threads"] for pool in threadpool_info())
    with ThreadPoolExecutor(cores) as pool:
        list(pool.map(fit, np.flatnonzero(wanted)))
    return evidence

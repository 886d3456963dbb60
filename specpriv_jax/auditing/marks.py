"""The paper's section 4.1: what the Indicator marks, and whether it does so again on other data."""

import itertools
import tempfile
from pathlib import Path

import numpy as np

from specpriv_jax.common import metrics
from specpriv_jax.engine.journal import read_metrics
from specpriv_jax.engine.loop import Loop
from specpriv_jax.engine.records import Results
from specpriv_jax.releases import marking
from specpriv_jax.releases.base import Task
from specpriv_jax.releases.selection import active, by_psi

PSIS = (0.3, 0.5, 0.7, 1.0)
_SUBSETS = 3


def describe(task: Task, rows: np.ndarray) -> Results:
    """The report's figures for a finished Indicator. MIG is measured on `rows`."""
    beta, results, _ = task.outcome(marking.INDICATOR)
    figures = {
        "lambda": results["lambda"],
        "calibrated_lambda": results["calibrated_lambda"],
        "beta": np.abs(beta).tolist(),
        "active_dims": active(np.array(results["kl"])),
        "kept_by_psi": {f"{psi:g}": by_psi(beta, psi) for psi in PSIS},
    }
    if task.config.encoder.source is None:
        figures["objective"] = task.config.autoencoder.objective
    factors = task.corpus().dataset.annotations.factors
    if factors is not None and np.ptp(factors[rows], axis=0).any():
        figures["mig"] = metrics.mutual_information_gap(task.codes(rows), factors[rows])
    return figures


def retrain(task: Task) -> Results:
    """The Indicator on three disjoint thirds of the training data, each from a random start.

    Returns `figures` for the report, and `histories` of (subsets, lines, 1 + latent): the step and
    each |beta|.
    """
    problem = marking.calibrated_problem(task)[0].replace(start=None)
    shuffled = np.random.default_rng(0).permutation(task.corpus().splits.train)
    betas, histories = [], []
    for index, rows in enumerate(np.array_split(shuffled, _SUBSETS)):
        with tempfile.TemporaryDirectory() as scratch:
            loop = Loop(f"indicator on subset {index + 1}", Path(scratch))
            betas.append(marking.fit(task, problem, rows, task.seed(f"subset {index}"), loop))
            lines = read_metrics(Path(scratch))
        histories.append([[line["step"], *np.abs(line["beta"])] for line in lines])
    kept = {f"{psi:g}": [by_psi(beta, psi) for beta in betas] for psi in PSIS}
    agreement = {
        psi: np.mean([metrics.jaccard({*a}, {*b}) for a, b in itertools.combinations(sets, 2)])
        for psi, sets in kept.items()
        if any(sets)  # marking nothing three times is no agreement
    }
    figures = {"kept_by_psi": kept, "jaccard_by_psi": agreement}
    return {"figures": figures, "histories": np.array(histories, np.float32)}

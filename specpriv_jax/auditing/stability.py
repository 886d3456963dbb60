"""Section 4.1: what the Indicator marks, and whether it does so again on other data."""

import itertools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from specpriv_jax import metrics
from specpriv_jax.auditing.leakage import Figures
from specpriv_jax.auditing.methods import RunMethods
from specpriv_jax.engine.journal import read_metrics
from specpriv_jax.engine.loop import Loop
from specpriv_jax.release.selection import COLLAPSED_KL, by_psi
from specpriv_jax.training import stages
from specpriv_jax.training.context import Context

PSIS = (0.3, 0.5, 0.7, 1.0)
_SUBSETS = 3


def describe(methods: RunMethods) -> Figures:
    models, subject = methods.context.models, methods.subject
    results = models.folder.indicator.results
    figures = {
        "objective": models.config.autoencoder.objective,
        "lambda": results["lambda"],
        "calibrated_lambda": results["calibrated_lambda"],
        "beta": np.abs(models.beta).tolist(),
        "active_dims": int((np.array(results["kl"]) >= COLLAPSED_KL).sum()),
        "kept_by_psi": {f"{psi:g}": by_psi(models.beta, psi) for psi in PSIS},
    }
    factors, test = subject.dataset.annotations.factors, subject.parts.test
    if factors is not None and np.ptp(factors[subject.rows[test]], axis=0).any():
        means = methods.sample.mean[test]
        figures["mig"] = metrics.mutual_information_gap(means, factors[subject.rows[test]])
    return figures


def retrain(context: Context) -> dict[str, Any]:
    """The Indicator on three disjoint thirds of the training data, each from a random start."""
    problem = stages.indicator_problem(context, len(context.splits.train))[0].replace(start=None)
    thirds = np.array_split(np.random.default_rng(0).permutation(context.splits.train), _SUBSETS)
    betas, histories = [], []
    for index, rows in enumerate(thirds):
        with tempfile.TemporaryDirectory() as scratch:
            loop = Loop(f"indicator on subset {index + 1}", Path(scratch))
            seed = context.seed(f"subset {index}")
            betas.append(stages.fit_indicator(problem, context.dataset.images, rows, seed, loop))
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

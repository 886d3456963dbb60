"""Fits an `indicator` release: which dimensions to keep, and on which carrier."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from specpriv_jax.engine.feed import Feed
from specpriv_jax.engine.loop import Loop, run_phase
from specpriv_jax.errors import SpecprivError
from specpriv_jax.phases import codes
from specpriv_jax.release import indicator, selection
from specpriv_jax.release.indicator import IndicatorPolicy
from specpriv_jax.settings.schema import ReleaseConfig
from specpriv_jax.training.context import Context
from specpriv_jax.training.stages import Results

Selection = Callable[[np.ndarray], Sequence[int]]
_CARRIER_STEPS, _CARRIER_BATCH = 80, 64


class Candidate(NamedTuple):
    policy: IndicatorPolicy
    carrier: str
    score: float  # balanced accuracy on validation data


def fit(
    context: Context, config: ReleaseConfig, custom: Selection | None = None
) -> tuple[IndicatorPolicy, Results]:
    beta = context.models.beta
    ranked, warnings = ranking(context, config), []
    limit = min(config.max_dims or len(beta), config.bits or len(beta))
    if custom is not None:
        wanted = _checked(custom(beta), len(beta))
    elif config.psi is not None:
        wanted = selection.by_psi(beta, config.psi)
    elif config.count is not None:
        wanted = ranked[: config.count]
        if len(wanted) < config.count:
            warnings.append(f"Only {len(wanted)} dimensions are in use; the rest have collapsed.")
    else:
        wanted = None
    if wanted is None:
        best = _by_accuracy(context, config, ranked[:limit], warnings)
    else:
        best = candidate(context, config, wanted[:limit])
        if len(wanted) > limit:
            warnings.append(f"max_dims or bits cut the selection from {len(wanted)} to {limit}.")
    kept = best.policy.kept
    if not kept:
        warnings.append("It keeps no dimension, so the upload says nothing about the task.")
    if len(kept) == len(beta):
        warnings.append("It keeps every dimension, so the selection hides nothing.")
    if collapsed := sorted(set(kept) - set(ranked)):
        warnings.append(f"It keeps collapsed dimensions {collapsed}, which leak and do not help.")
    return best.policy, {
        "kept": list(kept),
        "radices": best.policy.radices,
        "carrier": best.carrier,
        "validation_balanced_accuracy": best.score,
        "warnings": warnings,
    }


def ranking(context: Context, config: ReleaseConfig) -> list[int]:
    kl, weights = np.array(context.models.folder.indicator.results["kl"]), None
    if config.ranking == "weighted":
        weights = selection.separation(context.train.mean, context.train.teacher.argmax(1))
    return selection.ranking(context.models.beta, kl, weights)


def candidate(context: Context, config: ReleaseConfig, kept: Sequence[int]) -> Candidate:
    """The policy that keeps these dimensions, on the allowed carrier that validates best."""
    policy = indicator.build(kept, context.train.mean, config.bits)
    choices = []
    for name in ("prior", "fitted") if config.carrier == "auto" else (config.carrier,):
        trial = policy.replace(carrier=_carrier(context, policy, name))
        answers = context.answers(_received(trial, context.validation.mean))
        choices.append(Candidate(trial, name, context.score(answers)))
    return max(choices, key=lambda choice: choice.score)


def _by_accuracy(
    context: Context, config: ReleaseConfig, ranked: list[int], warnings: list[str]
) -> Candidate:
    keeping = functools.cache(lambda count: candidate(context, config, ranked[:count]))
    # A fitted carrier can beat the full reconstruction, so the target follows the better one.
    best = max(context.score(context.answers(context.validation.mean)), keeping(len(ranked)).score)
    target = best - config.tolerance
    chosen = keeping(selection.fewest(lambda count: keeping(count).score, len(ranked), target))
    if chosen.score < target:
        warnings.append(
            f"With its limit of {len(ranked)} dimensions, balanced accuracy on validation data is "
            f"{chosen.score:.3f}, below the target of {target:.3f}."
        )
    return chosen


def _received(policy: IndicatorPolicy, means: Any) -> np.ndarray:
    return np.asarray(policy.latent(policy.from_means(means)))


def _carrier(context: Context, policy: IndicatorPolicy, kind: str) -> np.ndarray:
    sample, prior = context.train, np.zeros_like(context.train.mean[0])
    if kind == "sample":
        return np.random.default_rng(context.seed("sample")).choice(sample.mean)
    if kind == "prior":
        return prior
    count, mask = len(sample.rows), np.isin(np.arange(len(prior)), policy.kept)
    columns = {
        "index": np.zeros(count, np.int32),
        "values": _received(policy, sample.mean),
        "targets": sample.teacher,
    }
    seed, answers = context.seed("carrier"), sample.teacher.argmax(1)
    feed = Feed(columns, np.arange(count), _CARRIER_BATCH, seed, balance=answers)
    problem = codes.Problem(context.stack, prior[None], mask, _CARRIER_STEPS)
    return run_phase(codes, problem, feed, Loop())[0]


def _checked(chosen: Sequence[int], latent: int) -> list[int]:
    values = np.asarray(chosen)
    dimensions = values.tolist() if values.ndim == 1 and values.dtype != bool else [-1]
    if len(set(dimensions)) < len(dimensions) or not set(dimensions) <= set(range(latent)):
        raise SpecprivError(
            f"selection must give distinct dimensions below {latent}, not {chosen}."
        )
    return [int(dimension) for dimension in dimensions]

"""Feeds each checkpointed phase its data. A stage returns the results to store with the phase."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from specpriv_jax import metrics
from specpriv_jax.console import say
from specpriv_jax.data import targets
from specpriv_jax.data.splits import subsample
from specpriv_jax.engine.feed import Feed
from specpriv_jax.engine.inference import map_rows
from specpriv_jax.engine.loop import Loop, run_phase
from specpriv_jax.nets import spectrum
from specpriv_jax.nets.classifiers import Classifier
from specpriv_jax.objectives import vae
from specpriv_jax.objectives.indicator import calibrate
from specpriv_jax.phases import autoencoder, indicator, task_model, tuning
from specpriv_jax.training.context import Context, posterior

Results = dict[str, Any]
_PRINCIPAL_VALUES = 320_000_000  # pixel values that the principal start holds in memory


def train_autoencoder(context: Context, loop: Loop, loss: Callable | None = None) -> Results:
    config, images, rows = context.config.autoencoder, context.dataset.images, context.splits.train

    def sample(count: int) -> np.ndarray:
        # With exact mirror pairs each principal axis is symmetric or antisymmetric, which gathers
        # a symmetric attribute into half as many dimensions.
        chosen = np.asarray(images[subsample(rows, count // (1 + config.flip))])
        return np.concatenate([chosen, chosen[:, :, ::-1]]) if config.flip else chosen

    statistics, steps = spectrum.fit(sample(2048)), config.steps(len(rows))
    problem = autoencoder.Problem(context.models.autoencoder, statistics, len(rows), steps, loss)
    feed = Feed({"images": images}, rows, config.batch_size, context.seed("autoencoder"))
    examples = sample(_PRINCIPAL_VALUES // images[0].size) if config.start == "principal" else None
    run_phase(autoencoder, problem, feed, loop, examples)
    return {}


def train_task_model(context: Context, loop: Loop) -> Results:
    config, images, truth = context.config.task_model, context.dataset.images, context.truth
    rows = context.labelled(context.splits.train)
    model = Classifier(config, len(context.models.classes))
    problem = task_model.Problem(model, images.shape[1:], config.steps(len(rows)))
    columns = {"images": images, "labels": truth}
    feed = Feed(columns, rows, config.batch_size, context.seed("task_model"), balance=truth[rows])
    params = run_phase(task_model, problem, feed, loop)
    # A rare class's few images are memorised, which moves the threshold against it on new ones.
    rows = context.labelled(context.splits.validation)
    logits = map_rows(model, params, images, rows)
    offsets = metrics.balancing_offsets(logits, truth[rows])
    score = metrics.balanced_accuracy(truth[rows], (logits + offsets).argmax(1))
    say(f"task model: balanced accuracy {score:.3f} on validation data.")
    return {"offsets": offsets.tolist(), "validation_balanced_accuracy": score}


def indicator_problem(context: Context, examples: int) -> tuple[indicator.Problem, Results]:
    """The Indicator's problem, calibrated on the task model's sensitivity to each dimension."""
    config, sample = context.config.indicator, context.train
    problem = indicator.Problem(config, context.stack, config.steps(examples))
    generator = np.random.default_rng(context.seed("sensitivity"))
    rows = subsample(np.arange(len(sample.rows)), 1024)
    noise = generator.standard_normal(sample.mean.shape, np.float32)
    z = sample.mean + np.exp(sample.log_variance / 2) * noise
    signs = generator.choice(np.array([-1, 1], np.float32), sample.teacher.shape)
    sensitivity = map_rows(indicator.squared_gradients, problem, (z, signs), rows).mean(0)
    lam, beta = calibrate(sensitivity, config.delta, config.distance == "squared")
    # Outputs saturate, so gradients overstate what full noise on the marked dimensions costs.
    # Lambda's reward for that noise must stay well below its real cost.
    noisy = z + config.delta * (beta < 1) * noise
    cost = float(map_rows(indicator.distances, problem, (z, noisy), rows).mean())
    if cost > 0:
        lam = min(lam, cost / (3 * config.delta * int((beta < 1).sum())))
    problem = problem.replace(
        unit=np.float32(lam / config.lam if config.calibrate else 1),
        start=beta if config.start == "sensitivity" else None,
    )
    return problem, {
        "lambda": lam if config.calibrate else config.lam,
        "calibrated_lambda": lam,
        "sensitivity": sensitivity.tolist(),
        "kl": vae.kl_by_dimension(sample.mean, sample.log_variance).mean(0).tolist(),  # type: ignore[arg-type]
    }


def fit_indicator(
    problem: indicator.Problem, images: np.ndarray, rows: np.ndarray, seed: int, loop: Loop
) -> np.ndarray:
    """The encoder is frozen, so each image that the steps will draw is encoded only once.

    With a `pool`, the clean samples and the task model's outputs on them are also made only once.
    """
    size, pool = problem.config.batch_size, problem.config.pool
    count = min(problem.steps * size, pool or len(rows))
    mean, log_variance = posterior(problem.stack, images, subsample(rows, count))
    columns = {"mean": mean, "log_variance": log_variance}
    if pool:
        columns = {name: np.resize(x, (count, x.shape[1])) for name, x in columns.items()}
        noise = np.random.default_rng(seed).standard_normal(columns["mean"].shape, np.float32)
        z = columns["mean"] + np.exp(columns["log_variance"] / 2) * noise
        columns |= {"noise": noise, "clean": map_rows(indicator.outputs, problem, z)}
    feed = Feed(columns, np.arange(count), size, seed)
    return run_phase(indicator, problem, feed, loop)


def train_indicator(context: Context, loop: Loop) -> Results:
    problem, results = indicator_problem(context, len(context.splits.train))
    fit_indicator(
        problem, context.dataset.images, context.splits.train, context.seed("indicator"), loop
    )
    return results


def hidden_columns(context: Context, hide: Sequence[str]) -> np.ndarray:
    return targets.stack({name: context.dataset.labels[name] for name in sorted(set(hide))})[0]


def train_tuning(context: Context, loop: Loop, hide: Sequence[str]) -> Results:
    config, images, rows = context.config.tuning, context.dataset.images, context.splits.train
    columns = {"images": images} | ({"hidden": hidden_columns(context, hide)} if hide else {})
    hidden = columns["hidden"].shape[1] if hide else 0
    classes, steps = len(context.models.classes), config.steps(len(rows))
    stack = context.stack
    if context.models.raw_logits is not None:
        columns["teacher"], stack = context.models.raw_logits, stack.replace(classifier_params=None)
    problem = tuning.Problem(config, stack, classes, steps, hidden)
    answers = context.raw_logits(rows).argmax(1)
    feed = Feed(columns, rows, config.batch_size, context.seed("tuning"), balance=answers)
    run_phase(tuning, problem, feed, loop)
    return {}

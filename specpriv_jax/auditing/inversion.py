"""Inversion: a decoder trained from uploads back to the original images."""

from typing import Any

import jax
import numpy as np
from flax import struct

from specpriv_jax.auditing.attackers import pad_columns, standardise
from specpriv_jax.auditing.pixels import PixelBasis
from specpriv_jax.auditing.subject import Subject
from specpriv_jax.engine import optimizers
from specpriv_jax.engine.feed import Feed
from specpriv_jax.engine.inference import map_rows
from specpriv_jax.engine.loop import Loop, initialise
from specpriv_jax.engine.optimizers import Metrics, State
from specpriv_jax.nets.layers import Mlp
from specpriv_jax.settings.training import OptimizerConfig

Array = jax.Array
_OPTIMIZER = OptimizerConfig(learning_rate=5e-3, weight_decay=0.05)
_MOST_STEPS, _MOST_EPOCHS, _BATCH, _MEASURED = 800, 12, 128, 2000


class Problem(struct.PyTreeNode):
    network: Mlp = struct.field(pytree_node=False)
    steps: int = struct.field(pytree_node=False)


def init(problem: Problem, key: Array, example: Array) -> State:
    return optimizers.start(
        optimizers.build(_OPTIMIZER, problem.steps), problem.network.init(key, example)
    )


def step(
    problem: Problem,
    state: State,
    batch: dict[str, Array],
    key: Array,
    axis_name: str | None = None,
) -> tuple[State, Metrics]:
    def loss(params: Any) -> tuple[Array, None]:
        return ((_predict((problem, params), batch["inputs"]) - batch["targets"]) ** 2).mean(), None

    optimizer = optimizers.build(_OPTIMIZER, problem.steps)
    state, value, _ = optimizers.descend(optimizer, state, loss, axis_name)
    return state, {"loss": value}


def invert(subject: Subject, basis: PixelBasis, uploads: np.ndarray) -> np.ndarray:
    """Each row's guessed coordinates in `basis`: least squares, plus a network on its errors
    where that helps on validation data. From one-hot classes it is each class's mean image."""
    train, check = subject.parts.train, subject.parts.validation
    features = standardise(uploads, train)
    linear = features @ np.linalg.lstsq(features[train], basis.scores[train], rcond=1e-4)[0]
    if (np.count_nonzero(uploads, axis=1) == 1).all() and np.isin(uploads, (0, 1)).all():
        return linear  # no network can beat the means
    residual = basis.scores - linear
    scale, features = residual[train].std() + 1e-9, pad_columns(features)
    steps = min(_MOST_STEPS, -(-_MOST_EPOCHS * train.stop // _BATCH))
    problem = Problem(Mlp((256, 256), residual.shape[1]), steps)
    feed = Feed({"inputs": features, "targets": residual / scale}, subject.places(train), _BATCH, 0)
    state = initialise(init, problem, 0, features[:1])
    params = Loop().run(step, problem, state, feed, steps).params
    guesses = (linear, linear + scale * map_rows(_predict, (problem, params), features))
    return min(guesses, key=lambda guess: ((guess - basis.scores)[check] ** 2).sum())


def error(subject: Subject, basis: PixelBasis, guesses: np.ndarray) -> dict[str, float]:
    """The squared error in pixels of the test images' guesses."""
    rows = np.arange(len(guesses))[:: -(-len(guesses) // _MEASURED)]
    total = 0.0
    for part in np.array_split(rows, -(-len(rows) // 256)):
        originals = subject.images(subject.parts.test.start + part) / np.float32(255)
        total += float(((basis.images(guesses[part]).clip(0, 1) - originals) ** 2).sum())
    mse = total / (len(rows) * basis.mean.size)
    return {"mse": mse, "psnr": float(-10 * np.log10(mse + 1e-12))}


def _predict(decoder: tuple[Problem, Any], inputs: Array) -> Any:
    return decoder[0].network.apply(decoder[1], inputs)

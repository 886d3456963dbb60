"""The workloads of train_step.py, built from the product's own layers, phases and loop."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from specpriv_jax.training.stages import fit_indicator

from specpriv_jax.engine.feed import Feed
from specpriv_jax.engine.loop import Loop, initialise
from specpriv_jax.nets import spectrum
from specpriv_jax.nets.autoencoder import Autoencoder
from specpriv_jax.nets.classifiers import Classifier
from specpriv_jax.nets.stack import Stack
from specpriv_jax.phases import autoencoder, indicator, task_model
from specpriv_jax.settings.task_model import TaskModelConfig
from specpriv_jax.settings.training import AutoencoderConfig, GanConfig, IndicatorConfig

BATCH, SHAPE = 128, (64, 64, 3)
REFERENCE = AutoencoderConfig(
    front_end="pixels",
    encoder="conv",
    decoder="conv",
    widths=(32, 32, 64, 64),
    hidden=(256,),
    latent=128,
    objective="beta_vae",
    optimizer="rmsprop",
    learning_rate=1e-4,
    decay="constant",
)
FULL = dataclasses.replace(
    REFERENCE, front_end="spectrum", band=32, objective="beta_tcvae", gan=GanConfig(weight=1)
)
TASK_MODEL = TaskModelConfig(widths=(24, 48, 64, 96))  # the celeba preset's
RESNET = TaskModelConfig(architecture="resnet18", optimizer="sgd", decay="constant")


def reference_flops() -> int:
    """Of one step's matrix products. The first layer needs no gradient for its input."""
    channels = (SHAPE[2], *REFERENCE.widths)
    layers = [(32 >> i) ** 2 * 16 * channels[i] * channels[i + 1] for i in range(4)]
    dense = 2 * 1024 * 256 + 3 * 256 * REFERENCE.latent
    return 2 * BATCH * (3 * (2 * sum(layers) + dense) - layers[0])


@dataclasses.dataclass
class Case:
    """`run()` takes `steps` steps from the same start, and returns once they are done."""

    problem: Any
    state: Any
    steps: int
    run: Callable[[], Any]


def images(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(256, size=(count, *SHAPE), dtype=np.uint8)


def _case(phase: Any, problem: Any, columns: dict[str, np.ndarray], loop: Loop) -> Case:
    state = initialise(phase.init, problem, 0)
    feed = Feed(columns, np.arange(len(columns["images"])), BATCH, seed=0)
    steps = problem.steps
    return Case(problem, state, steps, lambda: loop.run(phase.step, problem, state, feed, steps))


def vae(config: AutoencoderConfig, data: np.ndarray, steps: int, loop: Loop) -> Case:
    model = Autoencoder(config, SHAPE[0], SHAPE[2])
    problem = autoencoder.Problem(model, spectrum.fit(data[:256]), len(data), steps)
    return _case(autoencoder, problem, {"images": data}, loop)


def classifier(config: TaskModelConfig, data: np.ndarray, steps: int, loop: Loop) -> Case:
    problem = task_model.Problem(Classifier(config, 2), SHAPE, steps)
    return _case(task_model, problem, {"images": data, "labels": np.arange(len(data)) % 2}, loop)


def indicator_phase(
    frozen: Case, data: np.ndarray, steps: int, pool: int | None, loop: Loop
) -> Case:
    """The whole phase from images, encoding included."""
    judge = classifier(TASK_MODEL, data, 1, loop)
    stack = Stack(
        frozen.problem.model, judge.problem.model, frozen.state.params, judge.state.params
    )
    problem = indicator.Problem(IndicatorConfig(decay="constant", pool=pool), stack, steps)
    state, rows = indicator.init(problem, jax.random.key(0)), np.arange(len(data))
    return Case(problem, state, steps, lambda: fit_indicator(problem, data, rows, 0, loop))

"""The workloads of train_step.py, built from the product's own layers, phases and loop."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from specpriv_jax.engine.backend import compute
from specpriv_jax.engine.feed import Feed
from specpriv_jax.engine.inference import map_rows
from specpriv_jax.engine.loop import Loop, initialise
from specpriv_jax.nets.classifiers import Classifier
from specpriv_jax.nets.stack import Stack
from specpriv_jax.paper import fourier
from specpriv_jax.paper.autoencoder import Autoencoder
from specpriv_jax.phases import autoencoder, indicator, task_model
from specpriv_jax.settings.task_model import TaskModelConfig
from specpriv_jax.settings.training import AutoencoderConfig, GanConfig, IndicatorConfig

BATCH, SHAPE, LATENT = 128, (64, 64, 3), 128
REFERENCE = AutoencoderConfig(
    front_end="pixels",
    encoder="conv",
    decoder="conv",
    widths=(32, 32, 64, 64),
    hidden=(256,),
    latent=LATENT,
    objective="beta_vae",
    optimizer="rmsprop",
    learning_rate=1e-4,
    decay="constant",
)
FULL = dataclasses.replace(
    REFERENCE,
    front_end="spectrum",
    band=32,
    objective="beta_tcvae",
    # The paper's SGD. Adam's first step follows a gradient's sign, which rounding can flip.
    gan=GanConfig(weight=1, optimizer="sgd", decay="constant"),
)
TASK_MODEL = TaskModelConfig(widths=(24, 48, 64, 96))  # the celeba preset's
RESNET = TaskModelConfig(architecture="resnet18", optimizer="sgd", decay="constant")
Columns = dict[str, np.ndarray]


@dataclasses.dataclass
class Case:
    """A phase on the images `data`. Making its `columns` counts towards its time."""

    phase: Any
    problem: Any
    data: np.ndarray
    columns: Callable[[], Columns]
    loop: Loop
    batch_size: int = BATCH

    @functools.cached_property
    def state(self) -> Any:
        return initialise(self.phase.init, self.problem, 0)

    @property
    def steps(self) -> int:
        return self.problem.steps

    def run(self) -> None:
        """Takes `steps` steps from the same start, and returns once they are done."""
        self.loop.run(self.phase.step, self.problem, self.state, self._feed(), self.steps)

    def mean_metrics(self, steps: int) -> dict[str, Any]:
        """Each metric's mean over the first few steps."""
        records: list[dict[str, Any]] = []
        loop = dataclasses.replace(self.loop, on_metrics=records.append)
        loop.run(self.phase.step, self.problem, self.state, self._feed(), steps)
        (record,) = records
        return record

    def draws(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows that the loop takes at a step, and the noise on their codes."""
        rows = Feed({}, np.arange(len(self.data)), self.batch_size, seed=0).rows_at(step)
        key = jax.random.split(jax.random.fold_in(jax.random.key(0), step))[0]
        return rows, np.asarray(jax.random.normal(key, (self.batch_size, LATENT)))

    def flops(self) -> float:
        """Of one step's matrix products, with each convolution counted in its plain form."""
        batch = self._feed().take(self.draws(0)[0])
        with compute.exporting(True):
            step = jax.make_jaxpr(self.phase.step)
            return _flops(step(self.problem, self.state, batch, jax.random.key(0)).jaxpr)

    def _feed(self) -> Feed:
        return Feed(self.columns(), np.arange(len(self.data)), self.batch_size, seed=0)


def images(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(256, size=(count, *SHAPE), dtype=np.uint8)


def vae(config: AutoencoderConfig, steps: int, loop: Loop) -> Case:
    data, model = images(BATCH * steps), Autoencoder(config, SHAPE[0], SHAPE[2])
    problem = autoencoder.Problem(model, fourier.fit(data[:256]), len(data), steps)
    return Case(autoencoder, problem, data, lambda: {"images": data}, loop)


def classifier(config: TaskModelConfig, steps: int, loop: Loop) -> Case:
    """Its labels are the rows' parity."""
    data, problem = images(BATCH * steps), task_model.Problem(Classifier(config, 2), SHAPE, steps)
    columns: Columns = {"images": data, "labels": np.arange(len(data)) % 2}
    return Case(task_model, problem, data, lambda: columns, loop)


def indicator_phase(count: int, pooled: bool, loop: Loop) -> Case:
    """Twenty epochs of `count` images, as in the paper, with their encoding included."""
    coder, judge, data = vae(REFERENCE, 2, loop), classifier(TASK_MODEL, 1, loop), images(count)
    stack = Stack(coder.problem.model, judge.problem.model, coder.state.params, judge.state.params)
    config = IndicatorConfig(decay="constant")
    problem = indicator.Problem(config, stack, 20 * count // config.batch_size)

    def columns() -> Columns:
        mean, log_variance = map_rows(Stack.encode, stack, data)
        made = {"mean": mean, "log_variance": log_variance}
        if pooled:
            noise = np.random.default_rng(0).standard_normal(mean.shape, np.float32)
            z = mean + np.exp(log_variance / 2) * noise
            made |= {"noise": noise, "clean": map_rows(indicator.outputs, problem, z)}
        return made

    return Case(indicator, problem, data, columns, loop, config.batch_size)


def _flops(jaxpr: core.Jaxpr) -> float:
    total = 0.0
    for operation in jaxpr.eqns:
        name, options = operation.primitive.name, operation.params
        if name in ("dot_general", "conv_general_dilated"):
            left, right, result = (v.aval.shape for v in (*operation.invars, *operation.outvars))  # type: ignore[attr-defined]
            numbers = options["dimension_numbers"]
            if name == "dot_general":
                terms = math.prod(left[axis] for axis in numbers[0][0])
            else:  # the zeros between a dilated input's pixels do not count
                taps = math.prod(right) / right[numbers.rhs_spec[0]]
                terms = taps / math.prod(options["lhs_dilation"])
            total += 2 * terms * math.prod(result)
        inner = sum(map(_flops, core.jaxprs_in_params(options)))
        total += inner * (options["length"] if name == "scan" else 1)
    return total

"""`specpriv_jax.train`."""

import contextlib
import dataclasses
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from specpriv_jax.common.console import say
from specpriv_jax.common.registry import PROVIDERS
from specpriv_jax.data import overview
from specpriv_jax.data.sources import named_by_user
from specpriv_jax.engine import devices, hosts
from specpriv_jax.errors import SpecprivError
from specpriv_jax.models.providers.base import Given
from specpriv_jax.nets.pure import Module
from specpriv_jax.pipeline import planning
from specpriv_jax.pipeline.data import ARRAYS, NEW_DATA
from specpriv_jax.pipeline.group import Supplied, Task
from specpriv_jax.pipeline.layout import RunFolder, Tasks, as_names
from specpriv_jax.pipeline.run import Run
from specpriv_jax.pipeline.runner import Runner
from specpriv_jax.settings.parse import merge, parse, to_plain
from specpriv_jax.settings.sources import nest, read_explicit
from specpriv_jax.settings.training import RuntimeConfig


def train(
    config: str | Path | Mapping[str, Any],
    out: str | Path,
    *,
    data: str | Path | Mapping[str, Any] | None = None,
    task: Tasks = None,
    task_model: Given | None = None,
    from_run: str | Path | None = None,
    seed: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    on_metrics: Callable[[dict[str, Any]], None] | None = None,
    encoder: Module | None = None,
    decoder: Module | None = None,
    loss: Callable[..., Any] | None = None,
    selection: Callable[[np.ndarray], Sequence[int]] | None = None,
) -> Run:
    """Runs whichever stages `out` lacks, and returns the run with its default release.

    Args:
      config: A preset's name, a YAML file, or a mapping of settings.
      out: The run's folder.
      data: A path, `tfds:NAME`, or {"images": array, "labels": {name: column}} with optional
        "identities". The run keeps a preprocessed copy of arrays.
      task: The label that the task model predicts. Several share one upload.
      task_model: Your own classifier: an ONNX file, a CSV of its answers, the address of an
        Open Inference endpoint, a PyTorch module, or a function from a batch of NHWC images to its
        outputs. The `task_model` settings describe its input and output.
      from_run: A run whose stages are copied where these settings leave them valid.
      seed: Seeds every stage. The split has its own, `data.split_seed`.
      overrides: Settings by dotted key, as `--set` takes them.
      on_metrics: Called with each line of training metrics: {"stage", "step", "loss", ...}.
      encoder: A Flax module from the front end's image to (mean, log variance).
      decoder: A Flax module from codes to images: logits with the Bernoulli loss, else pixels.
      loss: (images, decoded, mean, log_variance) -> one value per example, for the autoencoder.
      selection: beta -> the dimensions that the release named `indicator` keeps.
    """
    explicit = merge(read_explicit(config), nest(overrides or {}), _flags(data, task_model, seed))
    arrays = data if isinstance(data, Mapping) else None
    supplied = Supplied(encoder, decoder, task_model, loss, selection, arrays)
    run = RunFolder(Path(out).expanduser())
    donor = None if from_run is None else RunFolder.existing(from_run)
    request = planning.Request(run, donor, explicit, as_names(task), supplied)

    with contextlib.ExitStack() as held:

        def plan() -> tuple[str, dict[str, Any]]:
            held.enter_context(run.locked())
            try:
                name, resolved = planning.plan(request)
            finally:
                shutil.rmtree(run.path / NEW_DATA, ignore_errors=True)
            return name, to_plain(resolved.runtime)

        name, runtime = hosts.decide(plan)
        if not run.begun:
            raise SpecprivError(f"{run.path} must be on a file system that all processes share.")
        chosen = Task(run, name, supplied)
        for member in chosen.members:
            model = planning.model_for(request, member)
            member.supplied = dataclasses.replace(supplied, task_model=model)
        _introduce(chosen)
        Runner(chosen, parse(RuntimeConfig, runtime), donor, on_metrics).run()
    return Run(chosen)


def _flags(data: object, task_model: Given | None, seed: int | None) -> dict[str, Any]:
    """The settings that the arguments stand for."""
    flags: dict[str, Any] = {} if seed is None else {"seed": seed}
    if isinstance(data, Mapping):
        flags["data.source"] = ARRAYS
    elif isinstance(data, str | Path):
        flags["data.source"] = named_by_user(data)
    elif data is not None:
        raise SpecprivError("data must be a path or a mapping with 'images' and 'labels'.")
    if task_model is not None:
        kinds = [name for name in PROVIDERS if PROVIDERS.find(name).claims(task_model)]
        if not kinds:
            raise SpecprivError(
                "task_model must be an ONNX file, a CSV of answers, an address, or a function; "
                f"not {type(task_model).__name__}."
            )
        flags["task_model.architecture"] = kinds[0]
    return nest(flags)


def _introduce(task: Task) -> None:
    """Says what was understood of the data, before any training."""
    dataset, splits = task.corpus.dataset, task.corpus.splits
    for line in overview.describe(dataset, *(member.name for member in task.members)):
        say(line)
    sizes = ", ".join(f"{len(rows):,} {part}" for part, rows in splits._asdict().items())
    say(f"Splits: {sizes}.")
    say(f"Devices: {devices.describe()}")

"""`specpriv_jax.train`."""

import contextlib
import shutil
import textwrap
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import flax.linen as nn

from specpriv_jax.console import say
from specpriv_jax.data.sources import named_by_user
from specpriv_jax.engine import devices, hosts
from specpriv_jax.errors import SpecprivError
from specpriv_jax.providers import opening
from specpriv_jax.run import Run
from specpriv_jax.settings.parse import merge, to_plain
from specpriv_jax.settings.schema import Config
from specpriv_jax.settings.sources import nest, read_explicit
from specpriv_jax.settings.training import RuntimeConfig
from specpriv_jax.store.data import ARRAYS
from specpriv_jax.store.layout import RunFolder
from specpriv_jax.store.models import Models, describe_custom
from specpriv_jax.training import planning
from specpriv_jax.training.context import Context
from specpriv_jax.training.indicator_release import Selection
from specpriv_jax.training.runner import Runner


def train(
    config: str | Path | Mapping[str, Any],
    out: str | Path,
    *,
    data: str | Path | Mapping[str, Any] | None = None,
    task: str | None = None,
    task_model: str | Path | Callable | None = None,
    from_run: str | Path | None = None,
    seed: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    encoder: nn.Module | None = None,
    decoder: nn.Module | None = None,
    loss: Callable[..., Any] | None = None,
    selection: Selection | None = None,
) -> Run:
    """Runs whichever phases `out` lacks, and returns the run with its default release.

    Args:
      config: A preset's name, a YAML file, or a mapping of settings.
      out: The run's folder.
      data: A path, `tfds:NAME`, or {"images": array, "labels": {name: column}} with optional
        "identities". The run keeps a preprocessed copy of arrays.
      task: The label that the task model predicts.
      task_model: Your own classifier: an ONNX file, or a JAX function from a batch of NHWC
        images to its outputs. The `task_model` settings describe its input and output.
      from_run: A run whose phases are copied where these settings leave them valid.
      seed: Seeds every phase. The split has its own, `data.split_seed`.
      overrides: Settings by dotted key, as `--set` takes them.
      encoder: A Flax module from the front end's image to (mean, log variance).
      decoder: A Flax module from codes to images: logits with the Bernoulli loss, else pixels.
      loss: (images, decoded, mean, log_variance) -> one value per example, for the autoencoder.
      selection: beta -> the dimensions that the release named `indicator` keeps.
    """
    arrays = data if isinstance(data, Mapping) else None
    if not isinstance(data, str | Path | Mapping | None):
        raise SpecprivError("data must be a path or a mapping with 'images' and 'labels'.")
    source = ARRAYS if arrays is not None else data and named_by_user(str(data))
    flags = {"data.source": source, "task": task, "seed": seed}
    if task_model is not None:
        flags["task_model.architecture"] = "function" if callable(task_model) else "onnx"
    given = {key: value for key, value in flags.items() if value is not None}
    explicit = merge(read_explicit(config), nest(overrides or {}), nest(given))
    parts = {"encoder": encoder, "decoder": decoder, "loss": loss}
    custom = {name: describe_custom(part) for name, part in parts.items() if part is not None}
    run = RunFolder(Path(out).expanduser())
    donor = None if from_run is None else RunFolder.existing(from_run)
    held, imported = contextlib.ExitStack(), None

    def plan() -> tuple[str, dict[str, Any]]:
        nonlocal imported
        held.enter_context(run.locked())
        basis = run if run.record else donor
        resolved = planning.resolve(explicit, basis)
        imported = _imported(task_model, resolved, [run, donor or run])
        planning.refuse_contradictions(run, resolved, custom, imported)
        seen_by = None if data is not None and Path(str(source)).exists() else basis
        try:
            name = planning.prepare(run, seen_by, resolved, arrays, imported)
        finally:
            shutil.rmtree(run.path / ".new-data", ignore_errors=True)
        return name, to_plain(resolved.runtime)

    with held:
        name, runtime = hosts.decide(plan)
        if not run.record:
            raise SpecprivError(f"{run.path} must be on a file system that all processes share.")
        function = task_model if callable(task_model) else None
        context = Context.open(Models(run, name, encoder, decoder, function))
        sizes = ", ".join(
            f"{len(rows):,} {part}" for part, rows in context.splits._asdict().items()
        )
        say(f"Task {name}, of classes {textwrap.shorten(', '.join(context.models.classes), 200)}.")
        say(f"Images of shape {context.source.images.shape[1:]}: {sizes}.")
        say(f"Devices: {devices.describe()}")
        Runner(
            context, RuntimeConfig(**runtime), donor, custom, loss, selection, imported, arrays
        ).run()
    return Run(context.models)


def _imported(given: Any, config: Config, runs: list[RunFolder]) -> opening.Opened | None:
    """The given model, or else the copy that one of `runs` holds."""
    if not config.task_model.imported:
        return None
    copies = (run.task(str(config.task)).task_model.folder / opening.MODEL_FILE for run in runs)
    if given is None and config.task_model.architecture == "onnx":
        given = next(filter(Path.exists, copies), None)
    if given is None:
        raise SpecprivError(
            "This task uses your own model: pass it as --task-model, or task_model=... in Python."
        )
    return opening.try_out(opening.open_network(given, describe_custom), config)

"""`specpriv_jax.evaluate` and `specpriv_jax.audit`."""

import dataclasses
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import flax.linen as nn
import numpy as np

from specpriv_jax.auditing import methods, pixels
from specpriv_jax.auditing.attackers import standardise
from specpriv_jax.auditing.auditor import Auditor
from specpriv_jax.auditing.evaluation import Evaluation, outline
from specpriv_jax.auditing.memo import Memo
from specpriv_jax.auditing.subject import Method, Subject
from specpriv_jax.data import arrays, cache, sources, splits
from specpriv_jax.errors import SpecprivError, unknown
from specpriv_jax.run import Run, models_of
from specpriv_jax.settings.parse import merge
from specpriv_jax.settings.sources import nest, read_explicit
from specpriv_jax.store.models import Models
from specpriv_jax.training.context import Context
from specpriv_jax.training.planning import resolve

_WIDEST, _MOST_VALUES, _BATCH = 1024, 500_000_000, 256


def evaluate(
    run: str | Path | Run,
    *,
    task: str | None = None,
    data: str | Path | None = None,
    full: bool = False,
    images: bool = True,
    encoder: nn.Module | None = None,
    decoder: nn.Module | None = None,
    task_model: Callable | None = None,
) -> dict[str, Any]:
    """Audits one task of a run, writes its report.json and report.html, and returns the report.

    Args:
      run: A run's folder, or a loaded run.
      task: Needed where the run has several.
      data: Where the run's data is now, if it has moved.
      full: Adds the slow parts: the baselines and the attackers on pictures.
      images: False leaves every picture of the data out of the report.
      encoder: The Flax module that the run was trained with, if it was your own.
      decoder: Likewise.
      task_model: Likewise, a JAX function.
    """
    models = models_of(run, task, encoder, decoder, task_model)
    with models.run.locked():
        return Evaluation(_context(models, data), full).write(images)


def audit(
    fn: Callable[[np.ndarray], Any],
    run: str | Path | Run | None = None,
    *,
    data: str | Path | Mapping[str, Any] | None = None,
    task: str | None = None,
    config: str | Path | Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Audits any function from images to uploads, which the report calls `upload`.

    Args:
      fn: Takes a batch of float32 images in [0, 1]; gives numbers, or bytes, for each image.
      run: Supplies the data, the splits, and the task model whose answer is the floor.
      data: Without a run, a path or arrays as `train` takes them. The floor is then the true label.
      task: The label that the upload is meant to reveal. Without one there is no floor.
      config: Without a run, a preset or settings, of which `data` and `audit` apply.
    """
    if run is not None:
        if config is not None or isinstance(data, Mapping):
            raise SpecprivError(
                "A run has its own settings and data; pass neither config nor arrays."
            )
        evaluation = Evaluation(_context(models_of(run, task), data))
        return _audit(fn, evaluation.auditor, evaluation.references())
    if data is None and config is None:
        raise SpecprivError("audit needs a run, or data, or a config that names its data.")
    explicit = read_explicit(config or {})
    if isinstance(data, str | Path):
        explicit = merge(explicit, nest({"data.source": sources.named_by_user(data)}))
    settings = resolve(explicit, None)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        if isinstance(data, Mapping):
            folder, preprocessing = Path(scratch, "data"), sources.preprocessing_of(settings.data)
            cache.write(arrays.read(data), preprocessing, settings.data.max_images, folder)
        else:
            folder = sources.decode(settings.data)
        dataset, task = cache.read(folder), task or settings.task
        if task is not None and task not in dataset.labels:
            raise unknown("task", task, dataset.labels)
        subject = Subject(dataset, splits.split(dataset, settings.data), settings.audit)
        floor = None
        if task is not None:
            floor = methods.label_only(subject, task, lambda: subject.labels[str(task)].values)
        auditor = Auditor(subject, task, floor, Memo(None, None), Memo(None, None))
        raw = methods.raw(subject, lambda: auditor.basis)
        return _audit(fn, auditor, [raw, floor] if floor else [raw])


def _context(models: Models, source: str | Path | None) -> Context:
    models.current(models.folder.indicator)
    return Context.open(models, source)


def _audit(fn: Callable, auditor: Auditor, references: list[Method]) -> dict[str, Any]:
    subject = auditor.subject
    values, size = _collect(fn, subject)
    wide = values.shape[1] > _WIDEST
    if wide:
        scaled = standardise(values, subject.parts.train)
        values = pixels.fit(subject, lambda places: scaled[places]).scores
    upload = Method("upload", "upload", {}, size, lambda: values, from_pixels=wide)
    measured = {method.name: auditor.measure(method)["figures"] for method in references}
    # Nothing identifies the function, so its results are not cached.
    uncached = dataclasses.replace(auditor, memo=Memo(None, None))
    return outline(auditor, measured | {"upload": uncached.measure(upload)["figures"]})


def _collect(fn: Callable, subject: Subject) -> tuple[np.ndarray, int]:
    """Every row's upload as numbers, and the bytes in one upload."""
    blocks = []
    for start in range(0, len(subject.rows), _BATCH):
        images = subject.images(slice(start, start + _BATCH)) / np.float32(255)
        output = fn(images)
        packed = isinstance(output, list | tuple) and all(isinstance(x, bytes) for x in output)
        if packed:
            output = [np.unpackbits(np.frombuffer(x, np.uint8)) for x in output]
        try:
            block = np.asarray(output)
        except ValueError as error:
            raise SpecprivError("fn must give every image an upload of the same length.") from error
        if block.shape[:1] != images.shape[:1] or block.dtype.kind not in "biuf":
            raise SpecprivError(
                f"fn must give numbers or bytes for each image; for {len(images)} images it gave "
                f"{block.dtype} of shape {block.shape}."
            )
        if not np.isfinite(block).all():
            raise SpecprivError("fn gave a value that is not finite.")
        if block[0].size * len(subject.rows) > _MOST_VALUES:
            raise SpecprivError(
                f"Uploads of {block[0].size:,} values for {len(subject.rows):,} images exceed the "
                f"limit of {_MOST_VALUES:,} values. Lower audit.max_examples."
            )
        blocks.append(block.reshape(len(block), -1))
    return np.concatenate(blocks), block[0].nbytes // (8 if packed else 1)

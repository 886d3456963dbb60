"""Finds a run's data again, and makes sure that it is the same data."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from specpriv_jax.data import arrays, cache, sources
from specpriv_jax.data.records import Dataset
from specpriv_jax.errors import SpecprivError
from specpriv_jax.settings.data import DataConfig
from specpriv_jax.store.layout import RunFolder

ARRAYS = "<arrays>"  # `data.source` of a run that holds its own copy of the user's arrays


def keep_arrays(run: RunFolder, config: DataConfig, data: Mapping[str, Any]) -> Path:
    """Decodes the arrays beside the run's own copy; `adopt` replaces that if they are accepted."""
    folder = run.path / ".new-data"
    shutil.rmtree(folder, ignore_errors=True)
    cache.write(arrays.read(data), sources.preprocessing_of(config), config.max_images, folder)
    return folder


def adopt(run: RunFolder, folder: Path) -> None:
    target = run.path / "data"
    if folder != target:
        shutil.rmtree(target, ignore_errors=True)
        (shutil.move if folder.parent == run.path else shutil.copytree)(folder, target)


def locate(run: RunFolder, config: DataConfig) -> Path:
    """The decoded data: the copy that the run was trained on, or else the source decoded anew."""
    if config.source == ARRAYS:
        if not (run.path / "data").is_dir():
            raise SpecprivError(f"{run.path} has lost its copy of the arrays; pass them again.")
        return run.path / "data"
    record = run.record
    if record and DataConfig(**record["settings"]["data"]) == config:
        cached = sources.decoded_dir(record["data"]["cache"])
        if cached.is_dir():
            return cached
    return sources.decode(config)


def originals(
    run: RunFolder, config: DataConfig, transform: Callable, given: Any = None
) -> Iterator[np.ndarray]:
    """Each row's image as the source has it, transformed. `given` are the user's arrays."""
    if config.source != ARRAYS:
        require_same(run, cache.read(sources.decode(config)), config.source)
        source = sources.open_source(config)
    elif given is None:
        raise SpecprivError("The task model needs the original images: pass the arrays again.")
    else:
        source = arrays.read(given)
    found = cache.pictures(source, transform, config.max_images, report=lambda _: None)
    return (picture for _, picture in found)


def require_same(run: RunFolder, dataset: Dataset, source: str) -> None:
    if dataset.fingerprint != run.record["data"]["fingerprint"]:
        raise SpecprivError(
            f"The data in {source} differs from the data that {run.path} was trained on. Pass "
            "the original as --data, or start a new run with another --out."
        )

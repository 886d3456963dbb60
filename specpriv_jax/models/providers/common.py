"""What several kinds of task model do alike."""

import itertools
import os
from collections.abc import Iterable, Iterator

import numpy as np

from specpriv_jax.data.records import UNKNOWN
from specpriv_jax.errors import SpecprivError
from specpriv_jax.settings.task_model import TaskModelConfig

FRAMING = ("size", "crop", "crop_center_y", "stretch")
PIXELS = ("channel_order", "scale", "mean", "std")
OUTPUTS = ("classes", "output", "output_name", "groups")


def refuse_changes(settings: TaskModelConfig, names: Iterable[str], applies: str) -> None:
    """Refuses any of these settings that is not at its default, saying where it `applies`."""
    defaults = TaskModelConfig()
    for name in names:
        if getattr(settings, name) != getattr(defaults, name):
            raise SpecprivError(f"task_model.{name} applies only {applies}.")


def is_file(given: object) -> bool:
    """Whether what the user passed is a path, and not an address or code."""
    return isinstance(given, os.PathLike) or (isinstance(given, str) and "://" not in given)


def is_table(given: object) -> bool:
    """Whether it is the path of a table."""
    return is_file(given) and str(given).lower().endswith((".csv", ".tsv"))


def labelled(rows: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Those of `rows` whose label is known."""
    return rows[values[rows] != UNKNOWN]


def batches(pictures: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
    """Stacks a stream of pictures, `size` at a time."""
    stream = iter(pictures)
    while batch := list(itertools.islice(stream, size)):
        yield np.stack(batch)

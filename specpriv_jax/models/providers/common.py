"""What several kinds of task model do alike."""

import functools
import os
from collections.abc import Iterable, Mapping

import numpy as np

from specpriv_jax.data import table
from specpriv_jax.data.records import UNKNOWN, Label
from specpriv_jax.engine.trees import PyTree
from specpriv_jax.errors import SpecprivError, unknown
from specpriv_jax.models.providers.base import Classify, Served
from specpriv_jax.models.providers.view import View
from specpriv_jax.nets import probing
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
    return is_file(given) and str(given).lower().endswith(table.SUFFIXES)


def labelled(rows: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Those of `rows` whose label is known."""
    return rows[values[rows] != UNKNOWN]


def only_label(labels: Mapping[str, Label]) -> str:
    """The task that is meant where none was named."""
    if len(labels) != 1:
        raise SpecprivError(f"Choose a task with --task. Known: {', '.join(labels)}.")
    return next(iter(labels))


def label_to_learn(labels: Mapping[str, Label], asked: str | None) -> tuple[str, tuple[str, ...]]:
    """The name and the classes of the label that a model made here learns."""
    if not labels:
        raise SpecprivError(
            "The data has no labels. Add a labels.csv or a folder for each class, or pass "
            "your own model as --task-model."
        )
    name = only_label(labels) if asked is None else asked
    if name not in labels:
        raise unknown("task", name, labels)
    return name, labels[name].classes


def as_graph(network: Classify, params: PyTree, view: View) -> Served:
    """A JAX function of the `view`'s inputs, as a graph whose outputs are taken to be logits."""
    from specpriv_jax.models.onnx_io.conversion import to_onnx

    inputs = view.normalise(probing.pictures(view.shape, 4))
    graph, outputs = to_onnx(functools.partial(network, params), inputs, ("inputs", "outputs"))
    return Served(graph, None, lambda logits: logits, outputs.shape[1])

"""Opens a user's task model and tries it out, before any training."""

import dataclasses
import difflib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from specpriv_jax.data.records import MAX_CLASSES, Label
from specpriv_jax.data.table import class_key
from specpriv_jax.errors import SpecprivError, unknown
from specpriv_jax.providers.adapter import Function, View
from specpriv_jax.settings.schema import Config

MODEL_FILE = "model.onnx"  # a run's own copy, in the task model's folder
UNNAMED_TASK = "answer"


@dataclasses.dataclass(frozen=True)
class Opened:
    network: Any  # a Graph or a Function
    view: View
    outputs: int

    @property
    def names(self) -> tuple[str, ...]:
        """The class of each output, as far as the settings say."""
        default = ("no", "yes") if self.outputs == 1 else tuple(map(str, range(self.outputs)))
        return self.view.config.classes or default

    def task_among(self, labels: Mapping[str, Label], asked: str | None) -> str | None:
        """A task need not be a label, but a near miss of one is taken for a typing mistake."""
        if asked is None:
            return None if labels else UNNAMED_TASK
        if asked not in labels and difflib.get_close_matches(asked, labels, cutoff=0.8):
            raise unknown("task", asked, labels)
        return asked

    def align(self, task: str, label: Label | None) -> tuple[tuple[str, ...], list[int], list[int]]:
        """The task's classes, the output for each, and the class for each value of `label`."""
        names, same = self.names, list(range(len(self.names)))
        if label is None:
            return names, same, same
        keys = {class_key(name): index for index, name in enumerate(names)}
        places = [keys.get(class_key(name), -1) for name in label.classes]
        named = bool(self.view.config.classes)
        by_name = named and -1 not in places and len(set(places)) == len(places)
        if len(label.classes) != len(names):
            if by_name:
                return names, same, places
            raise SpecprivError(
                f"The task model has {len(names)} classes, but {task} has {len(label.classes)} "
                f"({', '.join(label.classes[:10])}). Name its outputs with task_model.classes."
            )
        if by_name:
            return label.classes, places, same
        if named and label.classes != ("no", "yes") and max(places) >= 0:
            raise unknown("class in task_model.classes", label.classes[places.index(-1)], names)
        return names if named else label.classes, same, same


def open_network(source: str | Path | Callable, describe: Callable[[Any], str]) -> Any:
    if callable(source):
        return Function(describe(source), source)
    from specpriv_jax.onnx_io import graph

    return graph.read(Path(source).expanduser())


def try_out(network: Any, config: Config) -> Opened:
    settings, view = config.task_model, View.of(network, config.task_model, config.data)
    shape = (2, view.height, view.width, view.channels)
    x = np.asarray(jax.jit(view.normalise)(np.random.default_rng(0).random(shape, np.float32)))
    if isinstance(network, Function):
        outputs = jax.eval_shape(network, {}, x).shape[1]
    else:
        from specpriv_jax.onnx_io import graph

        outputs = graph.require_agreement(network, x).shape[1]
    if outputs > MAX_CLASSES:
        raise SpecprivError(f"The task model has {outputs:,} outputs; the limit is {MAX_CLASSES}.")
    distinct = len({name.casefold() for name in settings.classes})
    if settings.classes and not distinct == len(settings.classes) == max(outputs, 2):
        raise SpecprivError(f"task_model.classes must be {max(outputs, 2)} different names.")
    if settings.output == ("softmax" if outputs == 1 else "sigmoid"):
        raise SpecprivError(
            f"task_model.output={settings.output} does not fit a model with {outputs} output(s)."
        )
    return Opened(network, view, outputs)

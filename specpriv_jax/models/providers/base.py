"""What the rest of the package knows of a task model."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from PIL import Image

from specpriv_jax.data.corpus import Corpus
from specpriv_jax.data.records import Label
from specpriv_jax.engine.loop import Loop
from specpriv_jax.engine.stage import Results, StageFolder
from specpriv_jax.settings.data import DataConfig
from specpriv_jax.settings.task_model import TaskModelConfig

Array = jax.Array
Given = str | Path | Callable[..., Any]  # what `--task-model` or `task_model=` can be
Classify = Callable[[Any, Array], Array]  # (params, images) -> logits; hashable


@dataclasses.dataclass(frozen=True)
class Brief:
    """What a provider is told.

    Attributes:
      stage: The task model's folder. While a task is being named it may be any task's, or empty.
      given: What the user passed this time. With None, the provider reads what `stage` holds.
    """

    settings: TaskModelConfig
    data: DataConfig
    stage: StageFolder
    given: Given | None = None


class Served(NamedTuple):
    """A task model as a server bundle holds it."""

    prepare: Callable[[Array], Array]  # pictures to the model's input as float32, in JAX
    model: bytes | Mapping[str, Any]  # an ONNX graph, or `Endpoint.describe()`
    output: str | None  # which of the graph's outputs, if not the first
    logits: Callable[[Array], Array]  # the model's outputs (n, outputs) to logits, in JAX
    width: int  # how many outputs


class Provider(Protocol):
    """Images to logits. A kind of task model is a class like this, and a line in the registry."""

    trains: bool  # whether `fit` runs a loop that every process joins; if not, the leader fits
    is_remote: bool  # whether asking it sends pictures to another machine

    def __init__(self, brief: Brief) -> None:
        """Opens nothing yet."""

    @staticmethod
    def claims(given: Given) -> bool:
        """Whether a user who passes this means this kind."""

    @staticmethod
    def check(settings: TaskModelConfig) -> None:
        """Refuses settings that do not apply to this kind."""

    def identity(self) -> dict[str, str]:
        """Names the user's model, so that a run can refuse another. Empty for one made here."""

    def reopened(self) -> Given | None:
        """What to pass to get this same model: its stored file, its address or its function."""

    def name_task(self, labels: Mapping[str, Label], asked: str | None) -> str | None:
        """The task's name, or None if it must be the data's only label."""

    def classes(self, task: str, label: Label | None) -> tuple[str, ...]:
        """The task's classes. The model is tried out here, before any long work."""

    def fit(self, task: str, corpus: Corpus, loop: Loop, seed: int) -> Results:
        """Trains the model or records its answers, in the stage's folder.

        The results hold `validation_balanced_accuracy`, and may hold `warnings`.
        """

    # The rest needs the finished stage.

    @property
    def has_gradients(self) -> bool:
        """Whether `network` can be differentiated by its images."""

    @property
    def can_be_asked(self) -> bool:
        """Whether it can answer for new pictures, which recorded answers cannot."""

    @property
    def picture_shape(self) -> tuple[int, int, int]:
        """The height, width and channels of its input."""

    def frame(self, photo: Image.Image | np.ndarray) -> np.ndarray:
        """An original photo as the model sees it: uint8 of `picture_shape`."""

    def network(self, framed: bool = False) -> tuple[Classify, Any]:
        """A pure function to logits (n, classes) of mean zero, and its params.

        It takes square images of any size that are cropped as `data` says. With `framed`, images
        of `picture_shape` are taken to be as `frame` gives them. Without gradients it calls out of
        JAX, and nothing is contacted or loaded until it is run.
        """

    def ask(self, pictures: np.ndarray) -> np.ndarray:
        """The real model's logits (n, classes) for uint8 pictures as `frame` gives them."""

    def answers(self, corpus: Corpus, rows: np.ndarray) -> np.ndarray:
        """Its logits (rows, classes) on the original photos."""

    @property
    def sees_originals(self) -> bool:
        """Whether `answers` were recorded from the originals, and so cost nothing to read."""

    def truth(self, task: str, corpus: Corpus) -> Label:
        """The task's label in the model's classes, or the model's answers if the data has none."""

    def export(self, framed: bool = False) -> Served | None:
        """What a server needs, or None if the model cannot be shipped or reached from one."""

"""What a kind of release may add to `Policy`, and what holds where it does not.

A kind fills a protocol by having its members. `tasks` are those that share the upload.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from jax import Array

from specpriv_jax.data.records import Label, Splits
from specpriv_jax.engine.records import Results
from specpriv_jax.engine.trees import Arrays, Params, PyTree
from specpriv_jax.nets.stack import Stack
from specpriv_jax.releases import imitation
from specpriv_jax.releases.base import KindSettings, Policy, Prerequisite, Task

Tasks = Sequence[Task]


class LabelFacts(NamedTuple):
    """What is known of a release's data before any training."""

    tasks: int  # how many share the upload
    hidden: Mapping[str, Label]
    splits: Splits


class Description(NamedTuple):
    """What messages, the report and an export say of a policy."""

    summary: str  # what it sends, in a few words
    unused: Sequence[str] = ()  # the settings that had no effect
    kept_dims: tuple[int, ...] | None = None  # if the upload is made of such
    carrier: Arrays | None = None  # the code that fills in what is not uploaded
    shows_photo: bool = False  # whether the server's pictures are made of a training photo
    objections: Sequence[str] = ()  # to an export without --force; each follows "Release NAME"
    # If each value counts the levels of one concept that a photo reaches: those levels, by its id.
    concepts: Mapping[int, tuple[int, ...]] | None = None


class Variant(NamedTuple):
    """One point of a curve in the report: the release under another cap."""

    x: dict[str, float]  # such as {"bits": 2}
    features: Callable[[np.ndarray], np.ndarray]  # from rows of the data to what an attacker gets
    answers: Callable[[np.ndarray], np.ndarray]  # from rows to the server's classes
    finite: bool  # whether `features` is one index, so that a table is the best attacker


class Curve(NamedTuple):
    """Variants, and a key that names all that they depend on."""

    key: object
    variants: list[Variant]


class Gallery(NamedTuple):
    """Pictures for the report."""

    title: str
    note: str
    rows: dict[str, np.ndarray]  # uint8 images, by the row's name


# Of a kind, as class methods


@runtime_checkable
class ChecksLabels(Protocol):
    def check_labels(self, key: str, settings: KindSettings, facts: LabelFacts) -> None:
        """Refuses settings that the data cannot support, before any training."""


@runtime_checkable
class NeedsTraining(Protocol):
    def prerequisites(self, settings: KindSettings) -> list[Prerequisite]:
        """What must be trained for each task first. `task.outcome` then gives it."""


@runtime_checkable
class UsesDictionary(Protocol):
    """The run learns its concepts first. `task.dictionary` then gives them."""

    uses_dictionary: bool


@runtime_checkable
class CallsOwnCode(Protocol):
    def own_code(self, tasks: Tasks, name: str) -> dict[str, str]:
        """Names and behaviours of the user's code that `fit` calls for this release."""


@runtime_checkable
class FitsTogether(Protocol):
    """In place of `fit` and `load` for each task on its own."""

    def fit_all(self, tasks: Tasks, name: str, settings: KindSettings) -> tuple[Policy, Results]:
        """One policy, whose `respond` serves the task at the responder's `place`."""

    def load_all(
        self, tasks: Tasks, settings: KindSettings, arrays: Params, results: Results
    ) -> Policy:
        """That policy again."""


# Of a fitted policy


@runtime_checkable
class OwnEncoder(Protocol):
    """Its `protect` takes what these give, in place of the run's codes."""

    def encode(self, stack: Stack, images: Array) -> PyTree:
        """For images (n, size, size, channels)."""

    def encode_rows(self, tasks: Tasks, rows: np.ndarray) -> PyTree:
        """For rows of the data."""


@runtime_checkable
class Describes(Protocol):
    def describe(self, tasks: Tasks, settings: KindSettings, results: Results) -> Description: ...


@runtime_checkable
class HasFeatures(Protocol):
    def features(self, values: np.ndarray) -> np.ndarray:
        """Uploaded values (n, length) as the numbers that suit an attacker best."""


@runtime_checkable
class AnswersAlone(Protocol):
    def alone(self, tasks: Tasks, rows: np.ndarray) -> np.ndarray:
        """The classes (rows, tasks) from answering on the client, with no upload."""


@runtime_checkable
class HasCurves(Protocol):
    def curves(self, tasks: Tasks, settings: KindSettings) -> dict[str, Curve]:
        """How it would do under other caps."""


@runtime_checkable
class HasGalleries(Protocol):
    def galleries(self, tasks: Tasks, rows: np.ndarray) -> list[Gallery]:
        """Pictures of how it works, made from those rows of the data."""


# Each of those for any policy


def encode(policy: Policy, stack: Stack, images: Array) -> PyTree:
    """What `protect` takes."""
    return (
        policy.encode(stack, images) if isinstance(policy, OwnEncoder) else stack.encode(images)[0]
    )


def encode_rows(policy: Policy, tasks: Tasks, rows: np.ndarray) -> PyTree:
    """What `protect` takes, for rows of the data."""
    return (
        policy.encode_rows(tasks, rows) if isinstance(policy, OwnEncoder) else tasks[0].codes(rows)
    )


def describe(policy: Policy, tasks: Tasks, settings: KindSettings, results: Results) -> Description:
    """By default only the upload's length is known."""
    if isinstance(policy, Describes):
        return policy.describe(tasks, settings, results)
    return Description(f"{policy.length} value(s)")


def features(policy: Policy, values: np.ndarray) -> np.ndarray:
    """By default an attacker gets the values as they are."""
    return policy.features(values) if isinstance(policy, HasFeatures) else values.astype(np.float32)


def alone(policy: Policy, tasks: Tasks, rows: np.ndarray) -> np.ndarray:
    """By default the client imitates each task model on the code."""
    if isinstance(policy, AnswersAlone):
        return policy.alone(tasks, rows)
    return np.stack([imitation.of_task(task)(task.codes(rows)).argmax(1) for task in tasks], 1)

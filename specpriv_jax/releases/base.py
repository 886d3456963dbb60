"""A kind of release is a `Policy` that is fitted to a `Task`. docs/extending.md describes both."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from flax import struct
from jax import Array
from scipy import special

from specpriv_jax.common import metrics
from specpriv_jax.common.registry import Registry
from specpriv_jax.data import targets
from specpriv_jax.data.corpus import Corpus
from specpriv_jax.data.records import UNKNOWN
from specpriv_jax.data.splits import subsample
from specpriv_jax.engine.inference import map_rows
from specpriv_jax.engine.loop import Loop
from specpriv_jax.engine.records import Results
from specpriv_jax.engine.trees import Params, PyTree
from specpriv_jax.errors import SpecprivError
from specpriv_jax.models.providers.base import TaskModel
from specpriv_jax.nets.dictionary import Dictionary
from specpriv_jax.nets.stack import Stack
from specpriv_jax.releases.responders import Responder, Response
from specpriv_jax.settings.release import ReleaseSettings
from specpriv_jax.settings.schema import Config

KindSettings = Any  # the kind's own subclass of `ReleaseSettings`
Selection = Callable[[np.ndarray], Sequence[int]]  # beta -> dimensions
SAMPLE_ROWS = 8192


class Prerequisite(NamedTuple):
    """A phase that the pipeline trains for a task before a kind is fitted."""

    name: str  # the stage's, and that of its section of the settings
    variant: tuple[str, ...]  # a subfolder, where a task can need several
    problem: Callable[["Task"], PyTree]
    train: Callable[["Task", Loop], Results]


class Outcome(NamedTuple):
    """What a `Prerequisite` left."""

    params: PyTree
    results: Results
    hash: str


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """What a policy is fitted to. Nothing is read or computed until it is asked for.

    `rows` are row numbers of the whole data set.
    """

    name: str
    classes: tuple[str, ...]
    config: Config
    posterior: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # means and log variances
    logits: Callable[[np.ndarray], np.ndarray]  # the task model's, on the raw images
    corpus: Callable[[], Corpus]  # the images and splits, with this task's label in its `classes`
    model: Callable[[], TaskModel]
    stack: Callable[[], Stack]
    responder: Callable[[], Responder]
    outcome: Callable[[Prerequisite], Outcome]
    dictionary: Callable[[], Dictionary]  # the run's concepts, for a kind that `uses_dictionary`
    selection: Selection | None = None  # as passed to `train`

    @functools.cached_property
    def train_rows(self) -> np.ndarray:
        """Enough training rows to fit carriers, codebooks and quantisers."""
        return subsample(self.corpus().splits.train, SAMPLE_ROWS)

    @functools.cached_property
    def validation_rows(self) -> np.ndarray:
        """The validation rows whose true class is known, or enough of them."""
        rows = self.corpus().splits.validation
        return subsample(rows[self.truth[rows] != UNKNOWN], SAMPLE_ROWS)

    @property
    def truth(self) -> np.ndarray:
        """Each row's true class, or -1."""
        return self.corpus().dataset.labels[self.name].values

    def codes(self, rows: np.ndarray) -> np.ndarray:
        """The encoder's codes (rows, latent)."""
        return self.posterior(rows)[0]

    def teacher(self, rows: np.ndarray) -> np.ndarray:
        """The task model's probabilities (rows, classes) on the raw images."""
        return special.softmax(self.logits(rows), axis=1)

    def columns(self, labels: Sequence[str]) -> np.ndarray:
        """Those labels as int8 columns of 0, 1 and -1, (all rows, columns)."""
        known = self.corpus().dataset.labels
        return targets.stack({name: known[name] for name in sorted(set(labels))})[0]

    def answers(self, codes: np.ndarray | Array) -> np.ndarray:
        """The server's class (n,) for codes (n, latent)."""
        return map_rows(_logits, self.responder(), np.asarray(codes)).argmax(1)

    def score(self, answers: np.ndarray) -> float:
        """The balanced accuracy of answers for `validation_rows`."""
        return metrics.balanced_accuracy(self.truth[self.validation_rows], answers)

    def seed(self, purpose: str) -> int:
        """A stream of its own for each use of the run's seed."""
        return self.config.seed_for(purpose)


class Policy(struct.PyTreeNode):
    """A fitted release: a pytree with the client's and the server's pure functions.

    A subclass declares its arrays as fields, and gives `fit`, `length`, `protect` and `latent`.
    It may also fill any of the protocols in `abilities`.
    """

    Settings: ClassVar[type[ReleaseSettings]] = ReleaseSettings

    @classmethod
    def check(cls, key: str, settings: KindSettings, config: Config) -> None:
        """Refuses settings before any training. `key` is their dotted name, for messages."""
        for name in ("bits", "epsilon", "hide"):
            if getattr(settings, name):
                raise SpecprivError(f"{key}.{name} does not apply to kind={settings.kind}.")

    @classmethod
    def fit(cls, task: Task, name: str, settings: KindSettings) -> tuple[Self, Results]:
        """The policy, and what was found on the way, in JSON's types."""
        raise NotImplementedError

    @classmethod
    def load(cls, task: Task, settings: KindSettings, arrays: Params, results: Results) -> Self:
        """The policy again, from its `arrays()` and its results."""
        return cls(**arrays)

    def arrays(self) -> Params:
        """What its checkpoint holds: by default each field that is an array or a dictionary."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {k: x for k, x in fields.items() if hasattr(x, "dtype") or isinstance(x, Mapping)}

    @property
    def length(self) -> int:
        """How many values an upload holds."""
        raise NotImplementedError

    @property
    def radices(self) -> tuple[int, ...] | None:
        """How many levels each value has; None for float32 values."""
        return None

    def protect(self, codes: PyTree) -> Array:
        """The client: codes (n, latent) to values (n, length), before any randomising."""
        raise NotImplementedError

    def latent(self, values: Array) -> Array:
        """The codes (n, latent) that the server makes of uploaded values (n, length)."""
        raise NotImplementedError

    def respond(self, responder: Responder, values: Array) -> Response:
        """The server: its pictures and answers for uploaded values."""
        return responder.to_codes(self.latent(values))


RELEASES = Registry[type[Policy]](
    "specpriv_jax.releases",
    {
        "indicator": f"{__package__}.indicator:IndicatorPolicy",
        "tuned": f"{__package__}.tuned:TunedPolicy",
        "projected": f"{__package__}.projected:ProjectedPolicy",
        "scrubbed": f"{__package__}.scrubbed:ScrubbedPolicy",
        "concepts": f"{__package__}.concepts.policy:ConceptPolicy",
    },
)


def register_release(name: str, kind: type[Policy]) -> None:
    """Makes `kind: NAME` a kind of release in this process. See docs/extending.md."""
    RELEASES.add(name, kind)


def _logits(responder: Responder, z: Array) -> Array:
    return responder.to_codes(z).logits()

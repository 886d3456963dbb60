"""What the rest of the package knows of a kind of release, and of a fitted policy."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization, struct, traverse_util

from specpriv_jax.data.records import Label, Splits
from specpriv_jax.engine.records import Results
from specpriv_jax.engine.stage import Stage
from specpriv_jax.errors import SpecprivError
from specpriv_jax.nets.stack import Stack
from specpriv_jax.settings.release import ReleaseSettings
from specpriv_jax.settings.schema import Config

if TYPE_CHECKING:
    from specpriv_jax.pipeline.group import Task

Array = jax.Array
Rows = Callable[[np.ndarray], np.ndarray]  # row numbers of the data to an array with a row for each


class Variant(NamedTuple):
    """One point of a curve in the report: the release under another cap."""

    x: dict[str, float]  # such as {"bits": 2}
    features: Rows  # what an attacker gets
    answers: Rows  # the server's classes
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


class LabelFacts(NamedTuple):
    """What is known of a release's data before any training."""

    tasks: int  # how many share the upload
    hidden: Mapping[str, Label]
    splits: Splits


class ReleaseKind(Protocol):
    """Fits policies. A subclass of `Policy` is one, through its class methods."""

    @property
    def Settings(self) -> type[ReleaseSettings]:
        """A frozen dataclass of the release's settings."""

    @property
    def fits_together(self) -> bool:
        """Whether `fit` takes several tasks at once. If not, it is called for each."""

    def check(self, key: str, settings: Any, config: Config) -> None:
        """Refuses settings before any training. `key` is their dotted name, for messages."""

    def check_labels(self, key: str, settings: Any, facts: LabelFacts) -> None:
        """Refuses settings that the data cannot support, also before any training."""

    def stages(self, task: "Task", settings: Any) -> list[Stage]:
        """What must be trained first for one task, beyond the encoder and the task model."""

    def custom(self, task: "Task", name: str) -> dict[str, str]:
        """Names for the user's own code that `fit` calls for the release of that name."""

    def fit(self, task: "Task", name: str, settings: Any) -> tuple["Policy", Results]:
        """The policy, and what was found on the way, in JSON's types."""

    def load(self, task: "Task", settings: Any, arrays: dict[str, Any], results: Results) -> Any:
        """The policy again, from its `arrays()` and its results."""


class Policy(struct.PyTreeNode):
    """A fitted release: a pytree with the client's and the server's pure functions.

    A subclass declares its arrays as fields, and gives `fit`, `length`, `protect` and `latent`.
    The rest has defaults.
    """

    Settings: ClassVar[type[ReleaseSettings]] = ReleaseSettings
    fits_together: ClassVar[bool] = False

    # As a `ReleaseKind`

    @classmethod
    def check(cls, key: str, settings: Any, config: Config) -> None:
        """By default an upload is unquantised, so it takes no cap and hides nothing."""
        for name in ("bits", "epsilon", "hide"):
            if getattr(settings, name):
                raise SpecprivError(f"{key}.{name} does not apply to kind={settings.kind}.")

    @classmethod
    def check_labels(cls, key: str, settings: Any, facts: LabelFacts) -> None:
        """By default any data will do."""

    @classmethod
    def stages(cls, task: "Task", settings: Any) -> list[Stage]:
        """By default nothing more is trained."""
        return []

    @classmethod
    def custom(cls, task: "Task", name: str) -> dict[str, str]:
        """By default `fit` calls none of the user's code."""
        return {}

    @classmethod
    def fit(cls, task: "Task", name: str, settings: Any) -> tuple[Self, Results]:
        """The policy, and what was found on the way, in JSON's types."""
        raise NotImplementedError

    @classmethod
    def load(cls, task: "Task", settings: Any, arrays: dict[str, Any], results: Results) -> Self:
        """By default every field is an array."""
        return cls(**arrays)

    # The upload

    @property
    def length(self) -> int:
        """How many values an upload holds."""
        raise NotImplementedError

    @property
    def radices(self) -> tuple[int, ...] | None:
        """How many levels each value has; None for float32 values."""
        return None

    # The client

    @property
    def shares_encoder(self) -> bool:
        """Whether `encode` is the run's encoder, which a client holds once for all tasks."""
        return True

    def encode(self, stack: Stack, images: Array) -> Any:
        """What `protect` takes, from images (n, size, size, channels): by default their codes."""
        return stack.encode(images)[0]

    def encode_rows(self, task: "Task", rows: np.ndarray) -> Any:
        """`encode` for rows of the task's data."""
        return task.codes(rows)

    def protect(self, codes: Any) -> Array:
        """The values (n, length) to upload, before any randomising."""
        raise NotImplementedError

    # The server

    def part(self, index: int, values: Array) -> tuple["Policy", Array]:
        """The policy and the values that serve one of the tasks that share the upload."""
        return self, values

    def latent(self, values: Array) -> Array:
        """The codes (n, latent) that the server makes of uploaded values (n, length)."""
        raise NotImplementedError

    def restore(self, stack: Stack, values: Array) -> Array:
        """The pictures in [0, 1] that the server hands its model."""
        return stack.decode(self.latent(values))

    def answer(self, stack: Stack, values: Array) -> Array:
        """The task model's logits (n, classes) on those pictures."""
        return stack.answer(self.latent(values))

    # Storage

    def arrays(self) -> dict[str, Any]:
        """What the release's checkpoint holds."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {name: value for name, value in fields.items() if _holds_arrays(value)}

    def weights(self) -> dict[str, Any]:
        """Its floating-point arrays, as plain nested dictionaries."""
        leaves = traverse_util.flatten_dict(serialization.to_state_dict(self))
        floats = {
            path: leaf
            for path, leaf in leaves.items()
            if leaf is not None and jnp.issubdtype(leaf.dtype, jnp.floating)
        }
        return traverse_util.unflatten_dict(floats)

    def with_weights(self, weights: Mapping[str, Any]) -> Self:
        """The policy with other `weights()`."""
        leaves = traverse_util.flatten_dict(serialization.to_state_dict(self), True)
        leaves |= traverse_util.flatten_dict(dict(weights))
        return serialization.from_state_dict(self, traverse_util.unflatten_dict(leaves))

    # The report and the export

    @property
    def kept_dims(self) -> tuple[int, ...] | None:
        """The code's dimensions that are uploaded, if the upload is made of such."""
        return None

    @property
    def carrier_code(self) -> Array | None:
        """The code (latent,) that fills in what is not uploaded, if there is one."""
        return None

    def features(self, values: np.ndarray) -> np.ndarray:
        """Uploaded values (n, length) as the numbers that suit an attacker best."""
        return values.astype(np.float32)

    def alone(self, task: "Task", rows: np.ndarray) -> np.ndarray:
        """The classes (rows, tasks) from answering on the client, with no upload."""
        return np.stack([one.imitation(task.codes(rows)).argmax(1) for one in task.members], 1)

    def describe(self, settings: Any) -> dict[str, Any]:
        """The settings that had an effect, for the report."""
        return dataclasses.asdict(settings)

    def summary(self) -> str:
        """What it sends, in a few words."""
        return f"{self.length} value(s)"

    def objections(self, task: "Task", results: Results) -> list[str]:
        """Why it should not be exported without `--force`. Each follows "Release NAME"."""
        return []

    def curves(self, task: "Task", settings: Any) -> dict[str, Curve]:
        """How it would do under other caps."""
        return {}

    def galleries(self, task: "Task", rows: np.ndarray) -> list[Gallery]:
        """Pictures of how it works, made from those rows of the data."""
        return []


def _holds_arrays(value: object) -> bool:
    return hasattr(value, "dtype") or isinstance(value, Mapping)

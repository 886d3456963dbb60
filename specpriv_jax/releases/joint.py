"""One upload for several tasks, from a policy of the same kind for each."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from specpriv_jax.engine.records import Results
from specpriv_jax.engine.stage import Stage
from specpriv_jax.errors import SpecprivError
from specpriv_jax.nets.stack import Stack
from specpriv_jax.releases import parity
from specpriv_jax.releases.base import LabelFacts, Policy, ReleaseKind
from specpriv_jax.settings.checks import fewest_bits
from specpriv_jax.settings.release import ReleaseSettings
from specpriv_jax.settings.schema import Config

if TYPE_CHECKING:
    from specpriv_jax.pipeline.group import Task

Array = jax.Array
_MOST_EQUALISED = 4096  # combinations of the tasks' classes


def share_bits(bits: int, classes: Sequence[int]) -> list[int]:
    """Each task gets the bits that its classes need. The rest are dealt out in turn."""
    needed = [fewest_bits(count) for count in classes]
    each, spare = divmod(bits - sum(needed), len(needed))
    return [least + each + (index < spare) for index, least in enumerate(needed)]


@runtime_checkable
class Choosing(Protocol):
    """A policy that picks a class, and hides an attribute by shifting that choice."""

    def options(self, codes: Any) -> tuple[Array, Array]:
        """Each class's score (n, classes), and the beliefs about the hidden columns."""

    def protect_as(self, codes: Any, chosen: Array) -> Array:
        """`protect`, with each image's class given."""


class JointPolicy(Policy):
    """The parts' values, end to end. An epsilon randomises all of them as one index.

    Answers that each hide an attribute can still give it away together. A `shift` (hidden columns,
    combinations) then evens out the combinations of the parts' classes.
    """

    parts: tuple[Policy, ...]
    shift: Array | np.ndarray | None = None

    @property
    def length(self) -> int:
        return sum(part.length for part in self.parts)

    @property
    def radices(self) -> tuple[int, ...] | None:
        if any(part.radices is None for part in self.parts):
            return None
        return tuple(radix for part in self.parts for radix in part.radices or ())

    @property
    def shares_encoder(self) -> bool:
        return self.parts[0].shares_encoder

    def encode(self, stack: Stack, images: Array) -> Any:
        if self.shares_encoder:
            return super().encode(stack, images)
        return tuple(part.encode(stack, images) for part in self.parts)

    def encode_rows(self, task: "Task", rows: np.ndarray) -> Any:
        if self.shares_encoder:
            return super().encode_rows(task, rows)
        pairs = zip(self.parts, task.members, strict=True)
        return tuple(part.encode_rows(member, rows) for part, member in pairs)

    def protect(self, codes: Any) -> Array:
        if self.shift is None:
            found = [part.protect(x) for part, x in self._inputs(codes)]
        else:
            scores, beliefs, combinations = self.options(codes)
            chosen = jnp.asarray(combinations)[(scores - beliefs @ self.shift).argmax(1)]
            pairs = enumerate(self._inputs(codes))
            found = [part.protect_as(x, chosen[:, index]) for index, (part, x) in pairs]
        return jnp.hstack(found) if self.radices is None else jnp.hstack(found).astype(jnp.int32)

    def options(self, codes: Any) -> tuple[Array, Array, np.ndarray]:
        """Each combination's score (n, combinations), the beliefs about the hidden columns, and
        the combinations' classes (combinations, parts)."""
        scores, beliefs = zip(*(part.options(x) for part, x in self._inputs(codes)), strict=True)
        combinations = np.array([*itertools.product(*(range(x.shape[1]) for x in scores))], "i4")
        totals = sum(x[:, classes] for x, classes in zip(scores, combinations.T, strict=True))
        return totals, beliefs[0], combinations

    def _inputs(self, codes: Any) -> list[tuple[Any, Any]]:
        inputs = [codes] * len(self.parts) if self.shares_encoder else codes
        return list(zip(self.parts, inputs, strict=True))

    def part(self, index: int, values: Any) -> tuple[Policy, Any]:
        start = sum(part.length for part in self.parts[:index])
        return self.parts[index], values[:, start : start + self.parts[index].length]

    def arrays(self) -> dict[str, Any]:
        parts = {str(index): part.arrays() for index, part in enumerate(self.parts)}
        return parts | {"shift": self.shift}

    @property
    def kept_dims(self) -> tuple[int, ...] | None:
        if self.parts[0].kept_dims is None:
            return None
        return tuple(dimension for part in self.parts for dimension in part.kept_dims or ())

    def features(self, values: np.ndarray) -> np.ndarray:
        shares = (self.part(index, values) for index in range(len(self.parts)))
        return np.hstack([part.features(own) for part, own in shares])

    def alone(self, task: "Task", rows: np.ndarray) -> np.ndarray:
        pairs = zip(self.parts, task.members, strict=True)
        return np.hstack([part.alone(member, rows) for part, member in pairs])

    def describe(self, settings: Any) -> dict[str, Any]:
        return self.parts[0].describe(settings)

    def summary(self) -> str:
        return " and ".join(part.summary() for part in self.parts)

    def objections(self, task: "Task", results: Results) -> list[str]:
        each = zip(self.parts, task.members, results["parts"], strict=True)
        return [line for part, member, own in each for line in part.objections(member, own)]


@dataclasses.dataclass(frozen=True)
class Separately:
    """A `ReleaseKind` for several tasks, which fits `kind` to each."""

    kind: ReleaseKind
    fits_together = True

    @property
    def Settings(self) -> type[ReleaseSettings]:
        return self.kind.Settings

    def check(self, key: str, settings: Any, config: Config) -> None:
        self.kind.check(key, settings, config)

    def check_labels(self, key: str, settings: Any, facts: LabelFacts) -> None:
        self.kind.check_labels(key, settings, facts)

    def stages(self, task: "Task", settings: Any) -> list[Stage]:
        return self.kind.stages(task, settings)

    def custom(self, task: "Task", name: str) -> dict[str, str]:
        return self.kind.custom(task, name)

    def fit(self, task: "Task", name: str, settings: Any) -> tuple[Policy, Results]:
        parts, found, warnings = [], [], []
        for member, own in _members(task, settings):
            policy, results = self.kind.fit(member, name, own)
            parts.append(policy)
            found.append(results)
            warnings += [f"{member.name}: {line}" for line in results.get("warnings", ())]
        joint: Results = {"parts": found, "warnings": warnings}
        if all("bits" in results for results in found):
            joint["bits"] = sum(results["bits"] for results in found)
        policy = JointPolicy(tuple(parts))
        if settings.hide and isinstance(parts[0], Choosing):
            policy = _hiding(task, policy, settings.hide)
        return policy, joint

    def load(self, task: "Task", settings: Any, arrays: dict[str, Any], results: Results) -> Policy:
        parts = [
            self.kind.load(member, own, arrays.get(str(index), {}), results["parts"][index])
            for index, (member, own) in enumerate(_members(task, settings))
        ]
        return JointPolicy(tuple(parts), arrays.get("shift"))


def _hiding(task: "Task", policy: JointPolicy, hide: tuple[str, ...]) -> JointPolicy:
    """The policy, shifted where the whole upload differs between the groups of validation data."""
    codes = policy.encode_rows(task, task.validation_rows)
    hidden = task.columns(hide)[task.validation_rows]

    def uploads() -> tuple[np.ndarray, np.ndarray, int]:
        distinct, outcomes = np.unique(policy.protect(codes), axis=0, return_inverse=True)
        return outcomes.ravel(), hidden, len(distinct)

    combinations = np.prod([len(member.classes) for member in task.members], dtype=float)
    if parity.uneven(*uploads()).any() and combinations <= _MOST_EQUALISED:
        scores, beliefs, _ = map(np.asarray, policy.options(codes))
        policy = policy.replace(shift=parity.equalise(scores, beliefs, hidden))
    if parity.far_apart(*uploads()).any():
        raise SpecprivError(
            f"hide cannot make the joint uploads for {task.name} equally common in the groups of "
            f"{', '.join(hide)}. Use fewer bits or tasks, or kind=scrubbed."
        )
    return policy


def _members(task: "Task", settings: ReleaseSettings) -> list[tuple["Task", ReleaseSettings]]:
    """Each task with the settings of its own part."""
    if settings.bits is None:
        return [(member, settings) for member in task.members]
    shares = share_bits(settings.bits, [len(member.classes) for member in task.members])
    pairs = zip(task.members, shares, strict=True)
    return [(member, dataclasses.replace(settings, bits=bits)) for member, bits in pairs]

"""One upload for several tasks, from a policy of the same kind for each."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from specpriv_jax.engine.records import Results
from specpriv_jax.engine.stage import Stage
from specpriv_jax.nets.stack import Stack
from specpriv_jax.releases.base import Policy, ReleaseKind
from specpriv_jax.settings.checks import fewest_bits
from specpriv_jax.settings.release import ReleaseSettings
from specpriv_jax.settings.schema import Config

if TYPE_CHECKING:
    from specpriv_jax.pipeline.task import Task

Array = jax.Array


def share_bits(bits: int, classes: Sequence[int]) -> list[int]:
    """Each task gets the bits that its classes need. The rest are dealt out in turn."""
    needed = [fewest_bits(count) for count in classes]
    each, spare = divmod(bits - sum(needed), len(needed))
    return [least + each + (index < spare) for index, least in enumerate(needed)]


class JointPolicy(Policy):
    """The parts' values, end to end. An epsilon randomises all of them as one index."""

    parts: tuple[Policy, ...]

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
        inputs = [codes] * len(self.parts) if self.shares_encoder else codes
        values = jnp.hstack([part.protect(x) for part, x in zip(self.parts, inputs, strict=True)])
        return values if self.radices is None else values.astype(jnp.int32)

    def part(self, index: int, values: Any) -> tuple[Policy, Any]:
        start = sum(part.length for part in self.parts[:index])
        return self.parts[index], values[:, start : start + self.parts[index].length]

    def arrays(self) -> dict[str, Any]:
        return {str(index): part.arrays() for index, part in enumerate(self.parts)}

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
        return JointPolicy(tuple(parts)), joint

    def load(self, task: "Task", settings: Any, arrays: dict[str, Any], results: Results) -> Policy:
        parts = [
            self.kind.load(member, own, arrays.get(str(index), {}), results["parts"][index])
            for index, (member, own) in enumerate(_members(task, settings))
        ]
        return JointPolicy(tuple(parts))


def _members(task: "Task", settings: ReleaseSettings) -> list[tuple["Task", ReleaseSettings]]:
    """Each task with the settings of its own part."""
    if settings.bits is None:
        return [(member, settings) for member in task.members]
    shares = share_bits(settings.bits, [len(member.classes) for member in task.members])
    pairs = zip(task.members, shares, strict=True)
    return [(member, dataclasses.replace(settings, bits=bits)) for member, bits in pairs]

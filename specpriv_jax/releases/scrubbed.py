"""`kind: scrubbed`. It hides the attributes in `hide`, and keeps as much else as it can."""

import dataclasses
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from specpriv_jax.data.targets import columns_of
from specpriv_jax.engine.records import Results
from specpriv_jax.errors import SpecprivError
from specpriv_jax.releases import imitation, parity, scrubbing
from specpriv_jax.releases.base import LabelFacts, Policy
from specpriv_jax.releases.indexed import fit_index
from specpriv_jax.releases.levels import Levels, fit_levels
from specpriv_jax.releases.projected import ProjectedPolicy
from specpriv_jax.releases.scrubbing import Scrubber
from specpriv_jax.settings.fields import Count, Range
from specpriv_jax.settings.release import ReleaseSettings
from specpriv_jax.settings.schema import Config

if TYPE_CHECKING:
    from specpriv_jax.pipeline.group import Task

Array = jax.Array
_MOST_HIDDEN_COLUMNS = 64
_FEWEST_HIDDEN = 30  # training photos in each class of a hidden attribute


@dataclasses.dataclass(frozen=True)
class ScrubbedSettings(ReleaseSettings):
    """`dims` of the code go beside the tasks' scores. The flow trains for at most `steps`."""

    dims: Annotated[int, Range(0, 128)] = 20
    steps: Count = 1500


class ScrubbedPolicy(Policy):
    """The server reads each task's answer from the values, with a linear head."""

    Settings: ClassVar[type[ReleaseSettings]] = ScrubbedSettings
    fits_together: ClassVar[bool] = True

    scrubber: Scrubber
    levels: Levels | None
    readers: tuple[ProjectedPolicy, ...]

    @classmethod
    def check(cls, key: str, settings: ScrubbedSettings, config: Config) -> None:
        if not settings.hide:
            raise SpecprivError(f"{key}.kind=scrubbed needs {key}.hide: the attributes to hide.")
        if settings.epsilon is not None and settings.bits is None:
            raise SpecprivError(
                f"{key}.epsilon needs {key}.bits: only a finite upload is randomised."
            )

    @classmethod
    def check_labels(cls, key: str, settings: ScrubbedSettings, facts: LabelFacts) -> None:
        columns = sum(columns_of(label).shape[1] for label in facts.hidden.values())
        if columns > _MOST_HIDDEN_COLUMNS:
            raise SpecprivError(
                f"{key}.hide has {columns} classes in all; the limit for kind=scrubbed is "
                f"{_MOST_HIDDEN_COLUMNS}."
            )
        parity.require_enough(key, facts.hidden, facts.splits.train, _FEWEST_HIDDEN, "Add photos.")

    @classmethod
    def fit(cls, task: "Task", name: str, settings: ScrubbedSettings) -> tuple[Self, Results]:
        rows, names = imitation.fitting_rows(task), [member.name for member in task.members]
        hidden = task.columns(settings.hide)[rows]
        wanted, seed = task.columns(names)[rows], task.seed("scrubbed")
        codes = task.codes(rows)
        scrubber = scrubbing.fit(codes, hidden, wanted, settings.dims, settings.steps, seed)
        policy = cls(scrubber, None, ())
        if settings.bits is not None:
            policy = policy.replace(levels=fit_levels(policy._seen(codes), settings.bits))
        readers, found, warnings, seen = [], [], [], policy._seen(codes)
        for member in task.members:
            held = policy._seen(task.codes(member.validation_rows))
            head = imitation.best(member, seen, member.teacher_logits(rows), held)
            quantiser, codebook, results = fit_index(member, ReleaseSettings(), head(held))
            readers.append(ProjectedPolicy(quantiser, codebook, head.kernel, head.bias))
            found.append(results)
            warnings += [f"{member.name}: {line}" for line in results["warnings"]]
        counts = policy.levels and policy.levels.counts
        results = {"parts": found, "radices": counts, "warnings": warnings}
        return policy.replace(readers=tuple(readers)), results

    @classmethod
    def load(
        cls, task: "Task", settings: ScrubbedSettings, arrays: dict[str, Any], results: Results
    ) -> Self:
        readers = [
            ProjectedPolicy.load(member, settings, arrays["readers"][str(index)], {})
            for index, member in enumerate(task.members)
        ]
        levels = None
        if results["radices"] is not None:
            levels = Levels(tuple(results["radices"]), arrays["edges"], arrays["levels"])
        return cls(Scrubber(**arrays["scrubber"]), levels, tuple(readers))

    @property
    def length(self) -> int:
        return self.scrubber.width if self.levels is None else len(self.levels.counts)

    @property
    def radices(self) -> tuple[int, ...] | None:
        return None if self.levels is None else self.levels.counts

    def protect(self, codes: Any) -> Array:
        values = self.scrubber(codes)
        return values if self.levels is None else self.levels.quantise(values[:, : self.length])

    def part(self, index: int, values: Any) -> tuple[Policy, Array]:
        numbers = values if self.levels is None else self.levels.restore(values)
        return self.readers[index], self.readers[index].protect(numbers)

    def arrays(self) -> dict[str, Any]:
        readers = {str(index): reader.arrays() for index, reader in enumerate(self.readers)}
        stored = {"scrubber": self.scrubber._asdict(), "readers": readers}
        return stored | (self.levels.arrays() if self.levels else {})

    def features(self, values: np.ndarray) -> np.ndarray:
        return values if self.levels is None else np.asarray(self.levels.restore(values))

    def objections(self, task: "Task", results: Results) -> list[str]:
        each = zip(self.readers, task.members, results["parts"], strict=True)
        return [line for reader, member, own in each for line in reader.objections(member, own)]

    def _seen(self, codes: np.ndarray) -> np.ndarray:
        """The numbers that the server reads from the uploads of these codes."""
        return self.features(np.asarray(jax.jit(ScrubbedPolicy.protect)(self, jnp.asarray(codes))))

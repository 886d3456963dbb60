"""`kind: tuned`. A copy of the encoder learns to imitate the task model, and uploads an index."""

import functools
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np

from specpriv_jax.common.files import digest
from specpriv_jax.engine.feed import Feed
from specpriv_jax.engine.inference import map_rows
from specpriv_jax.engine.loop import Loop, run_phase
from specpriv_jax.engine.records import Results
from specpriv_jax.engine.stage import Stage, StageFolder
from specpriv_jax.errors import SpecprivError
from specpriv_jax.nets.stack import Stack
from specpriv_jax.phases import tuning
from specpriv_jax.releases.indexed import IndexedPolicy, fit_index, load_index
from specpriv_jax.settings.checks import encoder_kind
from specpriv_jax.settings.release import ReleaseSettings
from specpriv_jax.settings.schema import Config

if TYPE_CHECKING:
    from specpriv_jax.pipeline.group import Task

Array = jax.Array


class TunedPolicy(IndexedPolicy):
    """`student` is the tuned encoder with a linear head. It is stored in a stage of its own."""

    student: Any

    @classmethod
    def check(cls, key: str, settings: ReleaseSettings, config: Config) -> None:
        super().check(key, settings, config)
        if not encoder_kind(config).decodes:
            raise SpecprivError(
                f"{key}.kind=tuned retrains the encoder, and this one is frozen. Use "
                "kind=projected."
            )

    @classmethod
    def stages(cls, task: "Task", settings: ReleaseSettings) -> list[Stage]:
        build = functools.partial(_tune, task, settings.hide)
        return [Stage("tuning", _folder(task, settings), build, ("seed", "tuning"), shared=True)]

    @classmethod
    def fit(cls, task: "Task", name: str, settings: ReleaseSettings) -> tuple[Self, Results]:
        student = _folder(task, settings).params()
        logits = _logits_of_rows(task, student, task.validation_rows)
        quantiser, codebook, results = fit_index(task, settings, logits)
        return cls(quantiser, codebook, student), results

    @classmethod
    def load(
        cls, task: "Task", settings: ReleaseSettings, arrays: dict[str, Any], results: Results
    ) -> Self:
        return cls(*load_index(task, arrays), task.current(_folder(task, settings)).params())

    def arrays(self) -> dict[str, Any]:
        return {name: value for name, value in super().arrays().items() if name != "student"}

    @property
    def shares_encoder(self) -> bool:
        return False

    def encode(self, stack: Stack, images: Array) -> Array:
        return _logits((stack, self.student), images)

    def encode_rows(self, task: "Task", rows: np.ndarray) -> np.ndarray:
        return _logits_of_rows(task, self.student, rows)

    def logits(self, encoded: Any) -> Any:
        return encoded

    def curve_key(self, task: "Task", settings: ReleaseSettings) -> str:
        return str(_folder(task, settings).hash)


def _folder(task: "Task", settings: ReleaseSettings) -> StageFolder:
    """Releases that hide the same attributes share one tuned encoder."""
    hide = sorted(set(settings.hide))
    return task.folder.stage("tuning", f"hide-{digest(hide)[:12]}" if hide else "plain")


def _tune(task: "Task", hide: tuple[str, ...], loop: Loop) -> Results:
    config, stack, rows = task.config.tuning, task.stack, task.corpus.splits.train
    columns = {"images": task.dataset.images}
    if hide:
        columns["hidden"] = task.columns(hide)
    if task.provider.sees_originals:
        columns["teacher"] = task.teacher_logits(np.arange(len(task.dataset.images)))
        stack = stack.replace(classifier_params=None, lookup=None)
    hidden = columns["hidden"].shape[1] if hide else 0
    problem = tuning.Problem(config, stack, len(task.classes), config.steps(len(rows)), hidden)
    answers = task.teacher_logits(rows).argmax(1)
    feed = Feed(columns, rows, config.batch_size, task.seed("tuning"), balance=answers)
    run_phase(tuning, problem, feed, loop)
    return {}


def _logits_of_rows(task: "Task", student: Any, rows: np.ndarray) -> np.ndarray:
    stack = task.stack.replace(classifier_params=None, lookup=None)
    return map_rows(_logits, (stack, student), task.corpus.dataset.images, rows)


def _logits(networks: tuple[Stack, Any], images: Array) -> Array:
    return tuning.student_logits(*networks, images)[0]

"""`kind: projected`. A linear map of the frozen code imitates the task model."""

from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np

from specpriv_jax.common.files import digest
from specpriv_jax.engine.records import Results
from specpriv_jax.releases import imitation
from specpriv_jax.releases.indexed import IndexedPolicy, fit_index, load_index
from specpriv_jax.settings.release import ReleaseSettings

if TYPE_CHECKING:
    from specpriv_jax.pipeline.group import Task

Array = jax.Array


class ProjectedPolicy(IndexedPolicy):
    """The projection has a column for each class, then one for each hidden column."""

    kernel: Array | np.ndarray  # (latent, columns)
    bias: Array | np.ndarray  # (columns,)

    @classmethod
    def fit(cls, task: "Task", name: str, settings: ReleaseSettings) -> tuple[Self, Results]:
        if settings.hide:
            rows = imitation.fitting_rows(task)
            hidden = imitation.of_labels(task.codes(rows), task.columns(settings.hide)[rows])
            head = task.imitation.beside(hidden)  # the quantiser sets each group's rates
        else:
            head = imitation.faithful(task)
        logits = head(task.codes(task.validation_rows))
        quantiser, codebook, results = fit_index(task, settings, logits)
        return cls(quantiser, codebook, head.kernel, head.bias), results

    @classmethod
    def load(
        cls, task: "Task", settings: ReleaseSettings, arrays: dict[str, Any], results: Results
    ) -> Self:
        kernel, bias = arrays.pop("kernel"), arrays.pop("bias")
        return cls(*load_index(task, arrays), kernel, bias)

    def logits(self, encoded: Any) -> Any:
        return encoded @ self.kernel + self.bias[None]

    def curve_key(self, task: "Task", settings: ReleaseSettings) -> str:
        return digest({"kernel": self.kernel, "bias": self.bias, "on": task.encoder.stage.hash})

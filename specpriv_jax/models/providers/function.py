"""A user's Python function or PyTorch module. Only a function that JAX can trace has gradients."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from specpriv_jax.engine.trees import PyTree
from specpriv_jax.errors import SpecprivError
from specpriv_jax.models.providers import common, own, pytorch
from specpriv_jax.models.providers.base import Classify, Given, TaskModel
from specpriv_jax.models.providers.calling import Absent
from specpriv_jax.models.providers.live import Live
from specpriv_jax.models.providers.view import Layout, sides
from specpriv_jax.nets import custom, probing
from specpriv_jax.settings.task_model import TaskModelConfig

Array = jax.Array
Outputs = TypeVar("Outputs", Array, np.ndarray)


@dataclasses.dataclass(frozen=True, eq=False)
class _Traced:
    """A JAX function of images, in the form of a network that has no weights."""

    function: Callable[[Array], Array]

    def __call__(self, weights: PyTree, x: Array) -> Array:
        return _rows(jnp.asarray(self.function(x), jnp.float32), len(x))


def _rows(outputs: Outputs, count: int) -> Outputs:
    """`outputs` as (count, outputs)."""
    if outputs.shape[:1] != (count,):
        raise SpecprivError(
            f"task_model must give a row for each image; for {count} it gave {outputs.shape}."
        )
    return outputs.reshape(count, math.prod(outputs.shape[1:]))


class Function(Live):
    """A run stores no code, so the function must be passed again wherever it is to be run."""

    @staticmethod
    def claims(given: Given) -> bool:
        return callable(given)

    @staticmethod
    def check(settings: TaskModelConfig) -> None:
        Live.check(settings)
        common.refuse_changes(settings, ["output_name"], "to an ONNX file or an endpoint")

    def reopened(self) -> Given | None:
        return self.brief.given

    def open(self) -> TaskModel:
        """Refuses another function. One without gradients may be absent until it is to be run."""
        stage, given = self.brief.stage, self.brief.given
        stored = stage.custom["model"]
        absence = (
            f"This task was trained with the function {stored} as its task model. A run stores no "
            "code: pass it as task_model=... from Python."
        )
        if self.name != stored or (given is None and own.has_gradients(stage)):
            raise SpecprivError(absence)
        model = super().open()
        if given is None:
            absent = (Absent(absence), None)
            return dataclasses.replace(model, network=lambda _: absent, ask=None, export=None)
        if probing.changed(stage.custom, self._identity()):
            raise SpecprivError(
                f"The function {stored} gives other outputs on fixed probes than the one that this "
                "task was trained with. Pass the original, or train a new run."
            )
        return model if model.has_gradients else dataclasses.replace(model, export=None)

    @functools.cached_property
    def name(self) -> str:
        """The function's description, as the stage has it if it is the same function."""
        given, stored = self.brief.given, self.brief.stage.custom.get("model", "")
        if given is None and not self.brief.stage.hash:
            raise own.not_passed()
        if pytorch.is_module(given):
            return pytorch.describe(given)
        if given is None or (stored and custom.matches(stored, given)):
            return stored
        return custom.describe(given)

    @property
    def _function(self) -> Callable[..., PyTree]:
        if not callable(self.brief.given):
            raise own.not_passed()
        return self.brief.given

    @functools.cached_property
    def _layout(self) -> Layout:
        data, first = self.brief.data, pytorch.is_module(self._function)
        return Layout(*sides(self.brief.settings, data.size), data.channels, first)

    @functools.cached_property
    def _traced(self) -> _Traced | None:
        """The function in JAX, or None if it cannot be traced."""
        if pytorch.is_module(self._function):
            return None
        traced = _Traced(self._function)
        try:
            jax.eval_shape(traced, {}, jax.ShapeDtypeStruct((2, *self._layout[:3]), np.float32))
        except Exception:  # a function that is broken fails again on real arrays
            return None
        return traced

    def _layouts(self) -> list[Layout]:
        return [self._layout]

    def _run(self, inputs: np.ndarray) -> np.ndarray:
        if self._traced:
            return np.asarray(jax.jit(self._traced)({}, inputs))
        function = self._function
        try:
            outputs = (
                pytorch.run(function, inputs) if pytorch.is_module(function) else function(inputs)
            )
            scores = pytorch.as_numpy(outputs)
        except Exception as error:
            raise SpecprivError(
                f"The task model gave no scores for a float32 batch of shape {inputs.shape} "
                f"({type(error).__name__}: {error}). task_model.size sets that size."
            ) from error
        return _rows(scores, len(inputs))

    def _in_jax(self) -> tuple[Classify, PyTree]:
        if self._traced is None:
            raise SpecprivError("JAX cannot trace the task model.")
        return self._traced, {}

    def _served(self) -> tuple[bytes, None]:
        return common.as_graph(*self._in_jax(), self._form[0]).model, None  # type: ignore[return-value]

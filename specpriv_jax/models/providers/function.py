"""A user's Python function or PyTorch module. Only a function that JAX can trace has gradients."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specpriv_jax.errors import SpecprivError
from specpriv_jax.models.providers import common, pytorch
from specpriv_jax.models.providers.base import Classify, Given, Served
from specpriv_jax.models.providers.calling import Absent
from specpriv_jax.models.providers.head import Head
from specpriv_jax.models.providers.live import Live
from specpriv_jax.models.providers.view import Layout, sides
from specpriv_jax.nets import custom, probing
from specpriv_jax.settings.task_model import TaskModelConfig

Array = jax.Array
_PROBES = 4


@dataclasses.dataclass(frozen=True, eq=False)
class _Traced:
    """A JAX function of images, in the form of a network that has no weights."""

    function: Callable[[Array], Array]

    def __call__(self, weights: Any, x: Array) -> Array:
        return _rows(jnp.asarray(self.function(x), jnp.float32), len(x))


def _rows(outputs: Any, count: int) -> Any:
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
        """Anything that can be called."""
        return callable(given)

    @staticmethod
    def check(settings: TaskModelConfig) -> None:
        """Refuses `output_name`, as a function has one output."""
        Live.check(settings)
        common.refuse_changes(settings, ["output_name"], "to an ONNX file or an endpoint")

    @functools.cached_property
    def name(self) -> str:
        """The function's description, as the stage has it if it is the same function."""
        given, stored = self.brief.given, self._stored_name
        if given is None and not self.brief.stage.hash:
            raise self._not_passed()
        if pytorch.is_module(given):
            return pytorch.describe(given)
        if given is None or (stored and custom.matches(stored, given)):
            return stored
        return custom.describe(given)

    def reopened(self) -> Given | None:
        """The function, if it was passed."""
        return self.brief.given

    @property
    def can_be_asked(self) -> bool:
        """Whether the function was passed."""
        return self.brief.given is not None

    def export(self, framed: bool = False) -> Served | None:
        """The function as a graph, if it is in JAX."""
        from specpriv_jax.models.onnx_io.conversion import to_onnx

        if not self.has_gradients:
            return None
        pictures = np.random.default_rng(0).random((_PROBES, *self.picture_shape), np.float32)
        traced, weights = self._in_jax()
        function = functools.partial(traced, weights)
        graph, _ = to_onnx(function, self.view.normalise(pictures), ("inputs", "outputs"))
        return self._served(graph, None, framed)

    @functools.cached_property
    def _function(self) -> Callable[..., Any]:
        given = self.brief.given
        if not callable(given):
            raise SpecprivError(self._absence)
        return given

    @property
    def _absence(self) -> str:
        return (
            f"This task was trained with the function {self._stored_name} as its task model. A "
            "run stores no code: pass it as task_model=... from Python."
        )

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

    def _in_jax(self) -> tuple[Classify, Any]:
        if self._traced is None:
            raise SpecprivError("JAX cannot trace the task model.")
        return self._traced, {}

    def _outside(self) -> Classify:
        if not self.can_be_asked:
            return Absent(self._absence)
        return self._traced or super()._outside()

    @functools.cached_property
    def _head(self) -> Head:
        """Every use of the finished stage on new pictures comes here, so others are refused."""
        if self.name != self._stored_name:
            raise SpecprivError(self._absence)
        if probing.changed(self.brief.stage.custom, self.identity()):
            raise SpecprivError(
                f"The function {self.name} gives other outputs on fixed probes than the one that "
                "this task was trained with. Pass the original, or train a new run."
            )
        return super()._head

"""A user's ONNX classifier. onnxruntime gives its answers, and JAX its gradients if it can."""

import functools
from typing import TYPE_CHECKING

import numpy as np

from specpriv_jax.client.sessions import session_of
from specpriv_jax.common.files import write_bytes
from specpriv_jax.data.corpus import Corpus
from specpriv_jax.engine.records import Results
from specpriv_jax.engine.trees import PyTree
from specpriv_jax.models.onnx_io import graph
from specpriv_jax.models.onnx_io.runtime import run_model
from specpriv_jax.models.providers import common, own
from specpriv_jax.models.providers.base import Classify, Given
from specpriv_jax.models.providers.live import Live
from specpriv_jax.models.providers.view import Layout, layouts

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

MODEL_FILE = "model.onnx"  # the run's own copy, in the stage's folder


class OnnxModel(Live):
    """Any graph of one batch of images that onnxruntime runs."""

    is_probed = False

    @staticmethod
    def claims(given: Given) -> bool:
        return common.is_file(given) and not common.is_table(given)

    def reopened(self) -> Given | None:
        return own.given_or_kept(self.brief, MODEL_FILE)

    @property
    def name(self) -> str:
        """A hash of the graph and its weights."""
        return self._graph.name

    @functools.cached_property
    def _graph(self) -> graph.Graph:
        path = own.path_of(self.reopened())
        found = graph.read(path, self.brief.settings.output_name)
        own.require_intact(self.brief, path, found.name)
        return found

    @functools.cached_property
    def _session(self) -> "InferenceSession":
        return session_of(self._graph.content, "the task model")

    def _fit(self, task: str, corpus: Corpus) -> Results:
        write_bytes(self.brief.stage.folder / MODEL_FILE, self._graph.content)
        return super()._fit(task, corpus)

    def _layouts(self) -> list[Layout]:
        whole = self._graph.input_type.kind in "iu"
        return layouts(self._graph.input_shape, whole, self.brief.settings)

    def _run(self, inputs: np.ndarray) -> np.ndarray:
        return run_model(self._session, inputs, self._graph.output)

    def _in_jax(self) -> tuple[Classify, PyTree]:
        self._graph.require_operators()
        return self._graph, self._graph.weights

    def _served(self) -> tuple[bytes, str | None]:
        is_first = self._graph.output == self._graph.model.graph.output[0].name
        return self._graph.content, None if is_first else self._graph.output

    @property
    def _tolerance(self) -> float:
        return 2e-2 if self._graph.has_half_precision else super()._tolerance

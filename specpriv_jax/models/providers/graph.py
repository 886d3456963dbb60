"""A user's ONNX classifier. onnxruntime gives its answers, and JAX its gradients if it can."""

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from specpriv_jax.client.sessions import session_of
from specpriv_jax.common.files import write_bytes
from specpriv_jax.data.corpus import Corpus
from specpriv_jax.engine.loop import Loop
from specpriv_jax.engine.stage import Results
from specpriv_jax.models.onnx_io.runtime import run_model
from specpriv_jax.models.providers import common
from specpriv_jax.models.providers.base import Classify, Given, Served
from specpriv_jax.models.providers.live import Live
from specpriv_jax.models.providers.view import Layout, layouts

if TYPE_CHECKING:
    from specpriv_jax.models.onnx_io.graph import Graph

MODEL_FILE = "model.onnx"  # the run's own copy, in the stage's folder


class OnnxModel(Live):
    """Any graph of one batch of images that onnxruntime runs."""

    is_probed = False

    @staticmethod
    def claims(given: Given) -> bool:
        """Any file that is no table."""
        return common.is_file(given) and not common.is_table(given)

    @property
    def name(self) -> str:
        """A hash of the graph and its weights."""
        return self._graph.name

    def reopened(self) -> Given | None:
        """The file that was passed, or else the stage's copy."""
        return self._given_or_kept(MODEL_FILE)

    def fit(self, task: str, corpus: Corpus, loop: Loop, seed: int) -> Results:
        """Keeps a copy of the file, and records its answers."""
        write_bytes(self.brief.stage.folder / MODEL_FILE, self._graph.content)
        return super().fit(task, corpus, loop, seed)

    def export(self, framed: bool = False) -> Served | None:
        """The user's own graph, unchanged."""
        graph = self._graph
        output = None if graph.output == graph.model.graph.output[0].name else graph.output
        return self._served(graph.content, output, framed)

    @functools.cached_property
    def _graph(self) -> "Graph":
        from specpriv_jax.models.onnx_io import graph

        path = self._path_of(self.reopened())
        found = graph.read(path, self.brief.settings.output_name)
        self._require_intact(path, found.name)
        return found

    @functools.cached_property
    def _session(self) -> Any:
        return session_of(self._graph.content, "the task model")

    def _layouts(self) -> list[Layout]:
        whole = self._graph.input_type.kind in "iu"
        return layouts(self._graph.input_shape, whole, self.brief.settings)

    def _run(self, inputs: np.ndarray) -> np.ndarray:
        return run_model(self._session, inputs, self._graph.output)

    def _in_jax(self) -> tuple[Classify, Any]:
        self._graph.require_operators()
        return self._graph, self._graph.weights

    @property
    def _tolerance(self) -> float:
        return 2e-2 if self._graph.has_half_precision else super()._tolerance

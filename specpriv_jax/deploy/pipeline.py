"""What the server computes, from an exported folder and without JAX."""

from pathlib import Path

import numpy as np

from specpriv_jax.client.bundle import Bundle
from specpriv_jax.client.sessions import run_session

DECODER, TASK_MODEL, SCORES = "decoder.onnx", "task_model.onnx", "scores.onnx"


class Pipeline:
    def __init__(self, folder: str | Path) -> None:
        self.bundle = Bundle.open(folder, "server")
        self._decoder, self._task_model, self._scores = map(
            self.bundle.graph, (DECODER, TASK_MODEL, SCORES)
        )

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Each class's probability, for a batch of unpacked uploads."""
        (inputs,) = self._decoder.run(None, {"values": values})
        return run_session(self._scores, run_session(self._task_model, inputs))

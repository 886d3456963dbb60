"""Runs ONNX graphs of one input with onnxruntime."""

import os
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, Protocol

import numpy as np

from specpriv_jax.errors import SpecprivError


class Session(Protocol):
    """The part of `onnxruntime.InferenceSession` that is used."""

    def get_inputs(self) -> Sequence[Any]: ...

    def get_outputs(self) -> Sequence[Any]: ...

    def run(
        self, outputs: Sequence[str] | None, inputs: Mapping[str, np.ndarray], /
    ) -> list[np.ndarray]: ...


def runtime() -> ModuleType:
    """Imports onnxruntime with its telemetry off. It reads the variable as it loads."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def session_of(graph: bytes, name: str, threads: int = 0) -> Session:
    """An onnxruntime session. With 0 `threads` it uses every core."""
    onnxruntime = runtime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    wanted = ("CUDAExecutionProvider", "CPUExecutionProvider")
    providers = [kind for kind in wanted if kind in onnxruntime.get_available_providers()]
    try:
        return onnxruntime.InferenceSession(graph, options, providers)
    except Exception as error:  # onnxruntime's errors share no other base
        raise SpecprivError(f"onnxruntime cannot load {name}: {error}") from error


def run_session(session: Session, x: np.ndarray) -> np.ndarray:
    """The first output, with a row for each row of `x`, whatever batch the graph is fixed to."""
    (expected,) = session.get_inputs()
    batch = expected.shape[0] if isinstance(expected.shape[0], int) else len(x)
    padded = np.resize(x, (len(x) + -len(x) % batch, *x.shape[1:]))
    groups = np.split(padded, len(padded) // batch)
    outputs = np.stack([session.run(None, {expected.name: group})[0] for group in groups])
    return outputs.reshape(len(padded), -1)[: len(x)]

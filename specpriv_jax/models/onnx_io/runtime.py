"""Runs a user's graph with onnxruntime, whatever its input's type and batch. It needs no JAX."""

import numpy as np
from numpy.typing import DTypeLike

from specpriv_jax.client.sessions import Session
from specpriv_jax.errors import SpecprivError

_FLOATS = {"float": "float32", "double": "float64"}  # onnxruntime's other names are NumPy's


def as_type(x: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """`x` in a model's input type. Integers are rounded, and kept within their range."""
    if np.issubdtype(dtype, np.integer):
        limits = np.iinfo(dtype)  # type: ignore[arg-type]
        x = np.rint(x).clip(limits.min, limits.max)
    return np.ascontiguousarray(x, dtype)


def run_model(session: Session, x: np.ndarray, output: str | None = None) -> np.ndarray:
    """The named output, or the first, as float32 (n, outputs) for a batch `x` of n inputs."""
    (expected,) = session.get_inputs()
    element = expected.type.removeprefix("tensor(").removesuffix(")")
    declared = expected.shape[0]
    batch = declared if isinstance(declared, int) and declared > 0 else len(x)
    wanted, parts = [output or session.get_outputs()[0].name], []
    for start in range(0, len(x), batch):
        group = np.resize(x[start : start + batch], (batch, *x.shape[1:]))
        try:
            feed = {expected.name: as_type(group, _FLOATS.get(element, element))}
            (result,) = session.run(wanted, feed)
        except Exception as error:  # onnxruntime's errors share no other base
            reason = " ".join(str(error).split())
            raise SpecprivError(
                f"onnxruntime cannot run the model on an input of shape {group.shape}: {reason}"
            ) from error
        if batch > 1 and result.shape[:1] != (batch,):
            raise SpecprivError(
                f"The model must give a row for each image; for {batch} it gave {result.shape}."
            )
        parts.append(result.reshape(batch, -1))
    return np.concatenate(parts)[: len(x)].astype(np.float32, copy=False)

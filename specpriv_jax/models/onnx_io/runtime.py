"""Runs a user's model, whatever its input's type, its batch and its outputs. It needs no JAX."""

import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from specpriv_jax.client.sessions import Session
from specpriv_jax.errors import SpecprivError

_FLOATS = {"float": "float32", "double": "float64"}  # onnxruntime's other names are NumPy's
_TRACED_BATCHES = (1, 2, 3, 4, 5, 8, 10, 16, 32, 64)
_MOST_VALUES = 10**7  # in a batch that is only tried
_EMBEDDING = re.compile(r"embed|(?<![a-z])embs?(?![a-z])|feat|hidden|latent|pool", re.IGNORECASE)

Fits = Callable[[int], bool]  # whether so many scores can be those of the task's classes


class Offer(NamedTuple):
    """One of a model's outputs of numbers.

    Attributes:
      width: How many it has for an image, if that is known.
      is_feature: Whether the model is seen to compute another output from it.
    """

    name: str
    width: int | None
    is_feature: bool = False


def choose_scores(offers: Sequence[Offer], fits: Fits | None) -> str:
    """The first output that suits the classes, and is no embedding. None: they are unknown."""
    suited = [x for x in offers if not fits or x.width is None or fits(x.width)] or offers
    scores = [x for x in suited if not (x.is_feature or _EMBEDDING.search(x.name))]
    first, *others = scores or suited
    if not fits and any(x.width and first.width and x.width < first.width for x in others):
        listed = ", ".join(f"{x.name!r} ({x.width or 'some'} numbers)" for x in (first, *others))
        raise SpecprivError(
            f"The task model's outputs are {listed}, and no label says how many classes there "
            "are. Name the scores in task_model.output_name."
        )
    return first.name


def is_softmax(outputs: np.ndarray, rounding: float = 0.01) -> bool:
    """Whether each row sums to 1, as nearly as its values can if they came as bytes."""
    over = under = np.full(len(outputs), rounding)
    if any(np.allclose(outputs * n, np.rint(outputs * n), 0, 1e-3) for n in (255, 256)):
        over, under = over + (outputs > 0).sum(1) / 510, under + outputs.shape[1] / 510
    excess = outputs.sum(1) - 1
    return outputs.shape[1] > 1 and bool(((-under <= excess) & (excess <= over)).all())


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


def traced_batch(session: Session, shape: Sequence[int], output: str | None = None) -> int | None:
    """The one batch in which a graph runs although it declares any, or None if it has no such.

    An exporter leaves its example's batch in a graph wherever the model's code read it as a number.
    """
    declared = session.get_inputs()[0].shape[0]
    if isinstance(declared, int) and declared > 0:
        return None
    works, failures = [], []
    for batch in _TRACED_BATCHES:
        if batch > 2 and batch * math.prod(shape) > _MOST_VALUES:
            break
        try:
            run_model(session, np.ones((batch, *shape), np.float32), output)
            works.append(batch)
        except SpecprivError as failure:
            failures.append(failure)
        if works and batch > 1:
            return works[0] if failures else None
    if not works:
        raise failures[0]
    return works[0]


def mixes_rows(session: Session, x: np.ndarray, output: str | None = None) -> bool:
    """Whether the outputs for the inputs `x` depend on what else is in their batch."""
    alone = np.concatenate([run_model(session, row[None], output) for row in x])
    try:
        together = run_model(session, x, output)
    except SpecprivError:
        return True
    return together.shape != alone.shape or not np.allclose(together, alone, 1e-3, 1e-4)

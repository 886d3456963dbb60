"""Live metrics for whoever watches a training loop: a callback, or TensorBoard."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np

Record = dict[str, str | int | float | None]
Watcher = Callable[[Record], object]


def flat_record(stage: str | None, step: int, means: Mapping[str, np.ndarray]) -> Record:
    """One line of metrics as plain numbers. A vector `beta` becomes `beta_0`, `beta_1` and on."""
    record: Record = {"stage": stage, "step": step}
    for name, value in means.items():
        if np.ndim(value) == 0:
            record[name] = float(value)
        else:
            record |= {f"{name}_{place}": float(x) for place, x in enumerate(value.ravel())}
    return record


@contextlib.contextmanager
def tensorboard(folder: Path, done: int) -> Iterator[Watcher]:
    """Writes an event file in `folder`. It hides the steps after `done` of any earlier file."""
    from tensorboardX import SummaryWriter

    with SummaryWriter(str(folder.resolve()), purge_step=done + 1, flush_secs=10) as writer:

        def write(record: Record) -> None:
            for name, value in record.items():
                if isinstance(value, float):
                    writer.add_scalar(name, value, record["step"])

        yield write

"""What a training loop leaves in its folder: metrics and checkpoints."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np

from specpriv_jax.console import say
from specpriv_jax.engine import checkpoints
from specpriv_jax.errors import SpecprivError
from specpriv_jax.files import write_bytes

METRICS, CHECKPOINTS = "metrics.jsonl", "checkpoints"


@dataclasses.dataclass(frozen=True)
class Journal:
    """Without a `folder` nothing is written, but values are still checked."""

    name: str | None
    folder: Path | None

    def resume(self, state: Any) -> tuple[int, Any]:
        if self.folder is None:
            return 0, state
        done = checkpoints.latest_step(self.folder / CHECKPOINTS) or 0
        if done:
            state = checkpoints.restore(self.folder / CHECKPOINTS, state)
            say(f"{self.name}: resuming from step {done}.")
        kept = [line for line in read_metrics(self.folder) if line["step"] <= done]
        write_bytes(self.folder / METRICS, "".join(f"{json.dumps(x)}\n" for x in kept).encode())
        return done, state

    def record(self, done: int, means: dict[str, np.ndarray]) -> None:
        self._require_finite(means, done)
        if self.folder:
            line = {"step": done, **{name: value.tolist() for name, value in means.items()}}
            with (self.folder / METRICS).open("a") as file:
                file.write(json.dumps(line) + "\n")

    def save(self, done: int, state: Any) -> None:
        self._require_finite(state, done)
        if self.folder:
            checkpoints.save(self.folder / CHECKPOINTS, done, state)

    def _require_finite(self, tree: Any, done: int) -> None:
        if all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)):
            return
        last = self.folder and checkpoints.latest_step(self.folder / CHECKPOINTS)
        kept = f"The checkpoint of step {last} is kept." if last else "No checkpoint was due yet."
        raise SpecprivError(
            f"{self.name or 'Training'}: the loss became non-finite by step {done}. {kept} "
            "Try a lower learning_rate."
        )


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """The lines of a phase's metrics file, less a last one that a kill cut short."""
    path = folder / METRICS
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    try:
        return [json.loads(line) for line in lines]
    except ValueError as error:
        raise SpecprivError(f"{path} is damaged ({error}). Delete it to go on.") from error

"""The one training loop: pmap over all local devices, many steps to a dispatch, resumable."""

import dataclasses
import functools
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specpriv_jax.console import progress, say
from specpriv_jax.engine import checkpoints, devices
from specpriv_jax.engine.feed import Feed
from specpriv_jax.errors import SpecprivError
from specpriv_jax.files import write_bytes
from specpriv_jax.settings.schema import RuntimeConfig

# step(problem, state, batch, key, axis_name) -> (state, metrics)
Step = Callable[..., tuple[Any, dict[str, jax.Array]]]
METRICS, CHECKPOINTS = "metrics.jsonl", "checkpoints"


@dataclasses.dataclass(frozen=True)
class Loop:
    """Without a `folder` nothing is written. Without a `name` there is no progress bar."""

    name: str | None = None
    folder: Path | None = None
    runtime: RuntimeConfig = dataclasses.field(default_factory=RuntimeConfig)

    def run(self, step: Step, problem: Any, state: Any, feed: Feed, steps: int) -> Any:
        """Trains up to step `steps`, from the folder's last checkpoint if it has one."""
        done, state = self._resume(state)
        if done >= steps:
            return state
        used = devices.for_batch(feed.batch_size)
        if self.folder and len(used) < jax.local_device_count():
            say(f"{self.name}: a batch of {feed.batch_size} divides over only {len(used)} devices.")
        advance, replicate = _compile(step, used)
        problem, state, seed = replicate((problem, state, np.uint32(feed.seed)))
        stride, saved_at, pending = self.runtime.steps_per_dispatch, time.monotonic(), None
        with progress(self.name or "", steps, initial=done, disable=not self.name) as bar:
            while done < steps:
                count = min(stride, steps - done)
                rows = np.stack([feed.rows_at(done + min(i, count - 1)) for i in range(stride)])
                batches = feed.take(rows.reshape(stride, len(used), -1).swapaxes(0, 1))
                span = np.tile(np.array([done, count], np.int32), (len(used), 1))
                state, metrics = advance(problem, state, batches, span, seed)
                done += count
                # The previous dispatch is read only now, so the devices never wait for the host.
                if pending:
                    self._record(bar, *pending)
                pending = (done, count, metrics)
                due = time.monotonic() - saved_at >= self.runtime.checkpoint_seconds
                if done == steps or (self.folder and due):
                    self._record(bar, *pending)
                    pending, latest = None, self._save(done, state)
                    saved_at = time.monotonic()
        return latest

    def _resume(self, state: Any) -> tuple[int, Any]:
        if self.folder is None:
            return 0, state
        done = checkpoints.latest_step(self.folder / CHECKPOINTS) or 0
        if done:
            state = checkpoints.restore(self.folder / CHECKPOINTS, state)
            say(f"{self.name}: resuming from step {done}.")
        kept = [line for line in read_metrics(self.folder) if line["step"] <= done]
        write_bytes(self.folder / METRICS, "".join(f"{json.dumps(x)}\n" for x in kept).encode())
        return done, state

    def _record(self, bar: Any, done: int, count: int, metrics: dict[str, jax.Array]) -> None:
        means = {name: np.asarray(total)[0] / count for name, total in metrics.items()}
        self._require_finite(means, done)
        bar.set_postfix(loss=f"{means['loss']:.4g}", refresh=False)
        bar.update(count)
        if self.folder:
            line = {"step": done, **{name: value.tolist() for name, value in means.items()}}
            with (self.folder / METRICS).open("a") as file:
                file.write(json.dumps(line) + "\n")

    def _save(self, done: int, replicated: Any) -> Any:
        state = jax.tree.map(lambda leaf: np.array(leaf.addressable_data(0))[0], replicated)
        self._require_finite(state, done)
        if self.folder:
            checkpoints.save(self.folder / CHECKPOINTS, done, state)
        return state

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


@functools.lru_cache(maxsize=32)
def _compile(step: Step, used: tuple[Any, ...]) -> tuple[Callable, Callable]:
    def advance(problem: Any, state: Any, batches: Any, span: jax.Array, seed: jax.Array) -> Any:
        @jax.jit  # so that finding the metrics' shapes and running share one trace
        def take_step(state: Any, index: jax.Array) -> Any:
            key = jax.random.fold_in(jax.random.key(seed), span[0] + index)
            batch = jax.tree.map(lambda column: column[index], batches)
            return step(problem, state, batch, key, devices.AXIS)

        def body(index: jax.Array, carry: Any) -> Any:
            state, metrics = take_step(carry[0], index)
            return state, jax.tree.map(jnp.add, carry[1], metrics)

        shapes = take_step.eval_shape(state, jnp.int32(0))[1]
        zeros = jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)
        return jax.lax.fori_loop(jnp.int32(0), span[1], body, (state, zeros))

    place = jax.pmap(lambda tree: tree, devices.AXIS, devices=used)

    def replicate(tree: Any) -> Any:
        return place(jax.tree.map(lambda x: np.stack([np.asarray(x)] * len(used)), tree))

    return jax.pmap(advance, devices.AXIS, devices=used, donate_argnums=1), replicate

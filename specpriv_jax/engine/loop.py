"""The one training loop: pmap over all devices, many steps to a dispatch, resumable."""

import dataclasses
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from specpriv_jax.console import progress, say
from specpriv_jax.engine import devices, hosts
from specpriv_jax.engine.dispatch import Dispatcher, Step
from specpriv_jax.engine.feed import Feed
from specpriv_jax.engine.journal import Journal
from specpriv_jax.settings.training import RuntimeConfig

_UNOPTIMISED = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
_LIGHT_VALUES = 10_000_000


@dataclasses.dataclass(frozen=True)
class Loop:
    """Without a `folder` nothing is written. Without a `name` there is no progress bar.

    Every process must run a `shared` loop together; any other uses this process's devices alone.
    """

    name: str | None = None
    folder: Path | None = None
    runtime: RuntimeConfig = dataclasses.field(default_factory=RuntimeConfig)
    shared: bool = False

    def run(self, step: Step, problem: Any, state: Any, feed: Feed, steps: int) -> Any:
        """Trains up to step `steps`, from the folder's last checkpoint if it has one."""
        journal = Journal(self.name, self.folder if hosts.leading() or not self.shared else None)
        done, state = self._resume(journal, state)
        if done >= steps:
            return state
        used = devices.for_batch(feed.batch_size, self.shared)
        if self.folder and len(used) < len(devices.local()):
            say(f"{self.name}: a batch of {feed.batch_size} divides over only {len(used)} devices.")
        dispatcher = Dispatcher(step, problem, feed, used, self.runtime)
        state, saved_at, earlier = devices.replicate(state, used), time.monotonic(), list[Any]()
        with progress(self.name or "", steps, initial=done, disable=not self.name) as bar:
            while done < steps:
                queued, goal = [], min(steps, done + dispatcher.lead)
                while done < goal:
                    count = min(self.runtime.steps_per_dispatch, steps - done)
                    state, totals = dispatcher(state, done, count)
                    done += count
                    queued.append((done, count, totals))
                # Earlier work is read only now, so the devices never wait for the host.
                _record(journal, bar, earlier)
                earlier = queued
                due = time.monotonic() - saved_at >= self.runtime.checkpoint_seconds
                if done == steps or (journal.folder and due):
                    _record(journal, bar, earlier)
                    earlier, latest = [], devices.first_copy(state)
                    journal.save(done, latest)
                    saved_at = time.monotonic()
        return latest

    def _resume(self, journal: Journal, state: Any) -> tuple[int, Any]:
        if not self.shared:
            return journal.resume(state)

        def read() -> int:
            nonlocal state
            done, state = journal.resume(state)
            return done

        done = hosts.decide(read)
        return done, hosts.from_leader(state)


def run_phase(phase: Any, problem: Any, feed: Feed, loop: Loop, *extras: Any) -> Any:
    """Trains the module `phase` from its `init`, and returns its parameters."""
    state = initialise(phase.init, problem, feed.seed ^ 1, *extras)
    return loop.run(phase.step, problem, state, feed, problem.steps).params


def initialise(init: Callable[..., Any], problem: Any, seed: int, *extras: Any) -> Any:
    """A phase's first state. Unless `extras` bring real work, its code is left unoptimised:
    optimising the random draws takes far longer than running them once."""
    light = sum(np.size(x) for x in jax.tree.leaves(extras)) < _LIGHT_VALUES
    compiled = jax.jit(init, compiler_options=_UNOPTIMISED if light else None)
    return compiled(problem, jax.random.key(seed), *extras)


def _record(journal: Journal, bar: Any, dispatches: list[tuple[int, int, Any]]) -> None:
    for done, count, totals in dispatches:
        means = {
            name: np.divide(total, count) for name, total in devices.first_copy(totals).items()
        }
        journal.record(done, means)
        bar.set_postfix(loss=f"{means['loss']:.4g}", refresh=False)
        bar.update(count)

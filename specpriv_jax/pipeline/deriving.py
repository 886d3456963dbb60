"""A run at an earlier step, as a run of its own that lies within the first.

A changed stage gets a new hash there, so staleness, audits and uploads all tell the two apart.
"""

import dataclasses
import graphlib
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from specpriv_jax.common.console import say
from specpriv_jax.common.files import digest, writing
from specpriv_jax.engine.loop import Loop
from specpriv_jax.engine.records import Results
from specpriv_jax.engine.stage import Stage, StageFolder
from specpriv_jax.errors import SpecprivError
from specpriv_jax.pipeline import offers
from specpriv_jax.pipeline.group import TaskGroup
from specpriv_jax.pipeline.layout import DERIVED, RunFolder
from specpriv_jax.pipeline.runner import Parents, Runner, with_optimizers
from specpriv_jax.settings.schema import Config

# Marks in a stage's results, which go wherever the stage is copied.
STOPPED = "stopped_at"  # the step of the checkpoint that stands for its last
GIVEN = "given_weights"  # a hash of the weights that the user put in
CARRIED = "carried_onto"  # a hash of the changed stages under it, to which it was not fitted


def at_steps(group: TaskGroup, asked: Mapping[str, int], release: str | None) -> RunFolder:
    """The group's run with those stages at those steps, and what stands on them refitted."""
    if not isinstance(asked, Mapping):
        raise SpecprivError(f"step names a stage, as {{'autoencoder': 500}} does; not {asked!r}.")
    stages = {name: group.stage(str(name), release) for name in asked}
    steps = {stage: stage.kept(asked[name]) for name, stage in stages.items()}
    steps = {x: step for x, step in steps.items() if not (x.hash and step == x.kept(None))}
    if not steps:
        return group.run
    named = {name: steps[stage] for name, stage in group.stages().items() if stage in steps}

    def fill(run: RunFolder) -> None:
        say(f"Refitting what stands on {in_words(named)}.")
        valid = dict[StageFolder, str | None]()  # with their hashes
        for stage in lineage(group.stages().values()):
            present = {group.run.record["data"]["hash"], *valid.values()}
            if stage not in steps and present.issuperset(stage.record["built_on"].values()):
                valid[stage] = stage.hash
        copy_run(group.run, run, tasks_of(group), valid)
        for stage, step in steps.items():
            copy = stage.copy_to(run.path / stage.folder.relative_to(group.run.path), step)
            copy.reopen({STOPPED: step} | {k: x for k, x in stage.results.items() if k == CARRIED})
        own = TaskGroup(run, group.name, group.supplied)
        offered = {*offers.offered(own.config, {})} - {str(release)}
        _Refitter(own, own.config.runtime, offered=offered, origin=group.run).run()
        if unused := [name for name in named if not own.stage(name).hash]:
            raise SpecprivError(f"No release can stand on {unused[0]} at that step.")

    label = "-".join(f"{name.replace('/', '-')}-{step}" for name, step in named.items())
    weights = {name: group.stage(name).state(step)["params"] for name, step in named.items()}
    return derive(group, label, digest({"steps": named, "weights": weights}), fill)


def derive(
    group: TaskGroup, label: str, change: str, fill: Callable[[RunFolder], None]
) -> RunFolder:
    """The derived run for a hash of that `change`. `fill` makes it, unless it is there."""
    causes = {
        "change": change,
        "run": group.run.record,
        "tasks": [group.run.task(name).record for name in tasks_of(group)],
        "stages": {name: stage.hash for name, stage in group.stages().items() if stage.hash},
    }
    plain = "".join(x for x in label if x.isascii() and (x.isalnum() or x in "-_"))[:80]
    run = RunFolder(group.run.home.path / DERIVED / f"{plain}-{digest(causes)[:12]}")
    if not run.begun:
        try:
            create(run, fill)
        except SpecprivError:
            if not run.begun:  # otherwise another process was first
                raise
    return run


def create(run: RunFolder, fill: Callable[[RunFolder], None]) -> None:
    """Makes a private run whole or not at all."""
    with writing(run.path):
        run.path.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".", suffix=".tmp", dir=run.path.parent))
        try:
            fill(RunFolder(scratch))
            scratch.rename(run.path)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def copy_run(
    source: RunFolder, target: RunFolder, tasks: Iterable[str], stages: Iterable[StageFolder]
) -> None:
    """Copies the run's record, those tasks' records, and those stages."""
    data = source.record["data"]
    target.write(source.splits(), source.record["settings"], data["fingerprint"], data["cache"])
    for name in tasks:
        task = source.task(name).record
        target.task(name).write(name, task["classes"], task["settings"], task.get("members", ()))
    copy_stages(source, target, stages)


def copy_stages(source: RunFolder, target: RunFolder, stages: Iterable[StageFolder]) -> None:
    """Copies those that are finished, each with its last checkpoint alone."""
    for stage in stages:
        if stage.hash:
            stage.copy_to(target.path / stage.folder.relative_to(source.path))


def lineage(stages: Iterable[StageFolder]) -> dict[StageFolder, set[StageFolder]]:
    """Each stage, after all that it stands on, and with them."""
    records = {stage: stage.record for stage in stages}
    parents = {
        stage: {x for x in records if records[x]["hash"] in record["built_on"].values()}
        for stage, record in records.items()
    }
    found: dict[StageFolder, set[StageFolder]] = {}
    for stage in graphlib.TopologicalSorter(parents).static_order():
        found[stage] = parents[stage].union(*(found[parent] for parent in parents[stage]))
    return found


def tasks_of(group: TaskGroup) -> list[str]:
    """The names of the tasks whose folders it reads."""
    return sorted({group.name, *(member.name for member in group.members)})


def departures(group: TaskGroup) -> Results:
    """For a report: how the group's stages depart from an unbroken training. Empty if none does."""
    stages = {name: stage for name, stage in sorted(group.stages().items()) if stage.hash}
    stopped, given, carried = (
        {name: stage.results[mark] for name, stage in stages.items() if mark in stage.results}
        for mark in (STOPPED, GIVEN, CARRIED)
    )
    if not (stopped or given):
        return {}
    early, under = {stages[name] for name in stopped}, lineage(stages.values())
    later = [name for name, stage in stages.items() if early & under[stage]]
    found = {
        "steps": {name: stage.kept(None) for name, stage in stages.items() if stage.history()},
        "stopped_at": stopped,
        "refitted": [name for name in later if name not in given | carried],
        "given_weights": given,
        "not_refitted": list(carried),
    }
    return {key: value for key, value in found.items() if value}


def in_words(steps: Mapping[str, int]) -> str:
    """Stages with their steps, for a message."""
    return ", ".join(f"{name} at step {step:,}" for name, step in steps.items())


@dataclasses.dataclass(frozen=True)
class _Refitter(Runner):
    """Finishes each stopped stage with no more training, and refits others as `origin` did."""

    origin: RunFolder = dataclasses.field(kw_only=True)

    def _ensure(self, config: Config, stage: Stage, parents: Parents) -> Parents:
        own, first = stage.folder, StageFolder(self.origin.path / self._place_of(stage))
        if own.begun and not own.hash:
            if own.record["built_on"] != parents:
                raise SpecprivError(
                    f"The checkpoints of {first.folder} were trained on other weights than the "
                    f"stages under it would have. Leave its step out, and {stage.name} is refitted."
                )
            found = stage.work(Loop(outcome=own.params()))
            own.finish(found | own.results, own.record.get("seconds", 0))
        elif not own.begun:
            code = with_optimizers(stage, self.group.supplied.optimizers_of(stage.name)).custom
            if missing := sorted(first.custom.keys() - code.keys()):
                raise SpecprivError(
                    f"{first.folder} must be refitted for that step, and was trained with your own "
                    f"{missing[0]}. Pass it to `load` again, as selection=... or optimizers=..."
                )
        return super()._ensure(config, stage, parents)

"""Runs, resumes, copies or skips each stage that a task's releases need, in order."""

import dataclasses
import functools
import time
from collections.abc import Callable, Mapping
from typing import Any

from specpriv_jax.common.console import say
from specpriv_jax.engine import hosts
from specpriv_jax.engine.loop import Loop
from specpriv_jax.engine.records import Results
from specpriv_jax.engine.stage import Stage, StageFolder, architecture_version, copy_folder
from specpriv_jax.nets import probing
from specpriv_jax.pipeline import lookup
from specpriv_jax.pipeline.comparing import differences, sections_of
from specpriv_jax.pipeline.group import Task
from specpriv_jax.pipeline.layout import RunFolder
from specpriv_jax.releases import fitted
from specpriv_jax.settings.training import RuntimeConfig

Parents = Mapping[str, str]  # the hashes of what a stage is built on, by name


@dataclasses.dataclass(frozen=True)
class Runner:
    """Every process takes part in the shared stages. The leader alone does the rest."""

    task: Task
    runtime: RuntimeConfig
    donor: RunFolder | None = None
    on_metrics: Callable[[dict[str, Any]], None] | None = None

    def run(self) -> None:
        """Leaves every release of the task fitted."""
        task = self.task
        serving = [self._serving_stages(member) for member in task.members]
        for name, settings in task.config.releases.items():
            kind = fitted.kind_for(task, settings)
            parents: dict[str, str] = {}
            for member, frozen in zip(task.members, serving, strict=True):
                needed = dict(frozen)
                for stage in kind.stages(member, settings):
                    needed |= self._ensure(member, stage, frozen)
                prefix = "" if member is task else f"{member.name}'s "
                parents |= {prefix + part: value for part, value in needed.items()}
            build = functools.partial(_fit_release, task, name)
            sections, custom = (f"releases.{name}",), kind.custom(task, name)
            is_edited = functools.partial(fitted.is_edited, task, name)
            folder = task.folder.release(name)
            stage = Stage(name, folder, build, sections, custom, is_edited=is_edited)
            self._ensure(task, stage, parents)
            hosts.decide(functools.partial(_announce, task, name))
        if self.donor:
            hosts.decide(functools.partial(self._copy_other_tasks, self.donor))

    def _serving_stages(self, task: Task) -> Parents:
        """The encoder, the task model and, where needed, the lookup between them."""
        provider, data = task.provider, {"data": task.corpus.key}

        def fit(loop: Loop) -> Results:
            return provider.fit(task.name, task.corpus, loop, task.seed("task_model"))

        sections = ("seed", "task_model") if provider.trains else ("task_model",)
        folder, identity = task.folder.task_model, provider.identity()
        model = Stage("task_model", folder, fit, sections, identity, provider.trains)
        stages = [task.encoder.plan(), model]
        if not provider.trains:
            stages.reverse()  # so that warnings about a user's model come before any long wait
        frozen: dict[str, str] = {}
        for stage in stages:
            frozen |= self._ensure(task, stage, data)
        if stored_in := task.lookup_stage:
            frozen |= self._ensure(task, lookup.stage(task, stored_in), dict(frozen))
        return frozen

    def _ensure(self, task: Task, stage: Stage, parents: Parents) -> Parents:
        """Finishes the stage unless it is finished. Returns its hash, by its name."""
        folder = stage.folder
        if hosts.decide(lambda: self._begin(task, stage, parents)):
            name, started = stage.name.replace("_", " "), time.monotonic()
            loop = Loop(name, folder.folder, self.runtime, stage.shared, on_metrics=self.on_metrics)
            shared = stage.build(loop) if stage.shared else None

            def finish() -> None:
                results = stage.build(loop) if shared is None else shared
                folder.finish(results, time.monotonic() - started)

            hosts.decide(finish)
        return {stage.name: str(folder.hash)}

    def _begin(self, task: Task, stage: Stage, parents: Parents) -> bool:
        """Whether the stage has work left, once a stale one is set aside and the donor's copied."""
        own = stage.folder
        relative = own.folder.relative_to(task.run.path)
        if own.begun and (reason := _objection(own, task, stage, parents)):
            own.set_aside(reason)
        if self.donor and not own.folder.exists():
            gift = StageFolder(self.donor.path / relative)
            if gift.hash and not _objection(gift, task, stage, parents):
                copy_folder(gift.folder, own.folder)
                say(f"{relative}: copied from {self.donor.path}.")
        if own.hash:
            own.params()  # a damaged checkpoint is reported before anything is built on it
            return False
        custom = {"custom": dict(stage.custom)} if stage.custom else {}
        own.begin(sections_of(task.config, stage.sections) | custom, parents)
        return True

    def _copy_other_tasks(self, donor: RunFolder) -> None:
        """Copies each stage of the donor's other tasks whose parents this run holds."""
        run = self.task.run
        if donor.record["settings"]["seed"] != self.task.config.seed:
            return
        names = sorted(donor.tasks().keys() - run.tasks().keys())
        waiting = [stage for name in names for stage in donor.task(name).stages() if stage.hash]
        held = [stage for name in run.tasks() for stage in run.task(name).stages()]
        present = {run.record["data"]["hash"], *(stage.hash for stage in run.stages() + held)}
        while ready := [s for s in waiting if set(s.record["built_on"].values()) <= present]:
            for stage in ready:
                copy = run.path / stage.folder.relative_to(donor.path)
                if not copy.exists():
                    copy_folder(stage.folder, copy)
                present.add(stage.hash)
                waiting.remove(stage)
        for name in names:
            if run.task(name).path.exists():
                record = donor.task(name).record
                members = record.get("members", ())
                run.task(name).write(name, record["classes"], record["settings"], members)


def _objection(found: StageFolder, task: Task, stage: Stage, parents: Parents) -> str | None:
    """Why what a folder holds cannot serve as this stage."""
    record = found.record
    if record["built_on"] != parents:
        return "was built on something that has changed"
    if changed := differences(record["settings"], task.config):
        return f"was begun with other settings: {', '.join(changed)}"
    if not found.hash and record["architecture_version"] != architecture_version():
        return "was begun with an older architecture"  # only weights migrate, not optimisers
    # A finished stage needs no loss or selection function to be passed again.
    unnamed = {key for key in found.custom.keys() - stage.custom.keys() if not found.hash}
    if unnamed or probing.changed(found.custom, stage.custom):
        return "was begun with other code"
    return "was fitted with other code" if found.hash and stage.is_edited(found) else None


def _fit_release(task: Task, name: str, loop: Loop) -> Results:
    say(f"release {name}: fitting.")
    return fitted.fit(task, name)


def _announce(task: Task, name: str) -> None:
    release = task.release(name)
    score = release.results["validation_balanced_accuracy"]
    sends, settings = release.policy.summary(), release.config
    sends += f" under epsilon {settings.epsilon:g}" if settings.epsilon else ""
    sends += f", hiding {', '.join(settings.hide)}" if settings.hide else ""
    say(f"release {name}: sends {sends}; balanced accuracy {score:.3f} on validation data.")
    for warning in release.results["warnings"]:
        say(f"Warning, release {name}: {warning}")

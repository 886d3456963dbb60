"""Runs, resumes, copies or skips each stage that a group's releases need, in order."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import jax
import numpy as np
import optax

from specpriv_jax.common.console import say
from specpriv_jax.engine import hosts, optimizers
from specpriv_jax.engine.journal import Watcher
from specpriv_jax.engine.loop import Loop
from specpriv_jax.engine.optimizers import Optimizer, State
from specpriv_jax.engine.stage import Stage, StageFolder, architecture_version, copy_folder
from specpriv_jax.engine.trees import Params
from specpriv_jax.errors import UnsuitedError, unknown
from specpriv_jax.models.encoders.dictionary import require_enough
from specpriv_jax.nets import probing
from specpriv_jax.pipeline import lookup, offers, releasing
from specpriv_jax.pipeline.comparing import differences, sections_of
from specpriv_jax.pipeline.group import Member, TaskGroup
from specpriv_jax.pipeline.layout import RunFolder
from specpriv_jax.settings.schema import Config
from specpriv_jax.settings.training import OptimizerConfig, RuntimeConfig

Parents = Mapping[str, str]  # the hashes of what a stage is built on, by name
_PROBING_STEPS = 200


@dataclasses.dataclass(frozen=True)
class Runner:
    """Every process takes part in the stages that train a phase. The leader alone does the rest."""

    group: TaskGroup
    runtime: RuntimeConfig
    donor: RunFolder | None = None
    on_metrics: Watcher | None = None
    offered: Collection[str] = ()  # the releases that are left out where they cannot be fitted
    again: Collection[str] = ()  # the paths, within the run, of finished stages to fit anew

    def run(self) -> None:
        """Leaves every release of the group fitted."""
        group = self.group
        if named := set(group.supplied.optimizers):
            known = {name for x in group.members for name in x.phases()}
            known |= {"discriminator"} if "autoencoder" in known else set()
            if named - known:
                raise unknown("phase in optimizers", min(named - known), known)
        hosts.decide(self._make_room)
        serving = [self._serving_stages(member) for member in group.members]
        for name in list(group.config.releases):
            try:
                self._release_stages(name, serving)
            except UnsuitedError as error:
                if name not in self.offered:
                    raise
                hosts.decide(functools.partial(offers.leave_out, group.folder, name, error))
                del group.config.releases[name]
        if self.donor:
            hosts.decide(functools.partial(self._copy_other_tasks, self.donor))

    def _release_stages(self, name: str, serving: Sequence[Parents]) -> None:
        """All else that a release needs, and then the release."""
        group, parents = self.group, dict[str, str]()
        settings, built_on = group.config.releases[name], {"encoder": str(group.encoder.stage.hash)}
        for stage in group.plan_dictionary(settings):
            require_enough(len(group.corpus.splits.train))
            built_on = dict(self._ensure(group.config, stage, built_on))
            parents |= built_on
        for member, frozen in zip(group.members, serving, strict=True):
            needed = dict(frozen)
            for stage in member.plan_prerequisites(settings):
                needed |= self._ensure(member.config, stage, frozen)
            parents |= {member.qualified(part, "'s "): x for part, x in needed.items()}
        self._ensure(group.config, releasing.plan(group, name), parents)
        hosts.decide(functools.partial(self._announce, name))

    def _make_room(self) -> None:
        for stage in (StageFolder(self.group.run.path / path) for path in self.again):
            if stage.begun:
                stage.set_aside("is to be refitted")

    def _place_of(self, stage: Stage) -> Path:
        return stage.folder.folder.relative_to(self.group.run.path)

    def _lookup_of(self, member: Member) -> StageFolder | None:
        return member.lookup_stage

    def _serving_stages(self, member: Member) -> Parents:
        """The encoder, the task model and, where needed, the stored pictures between them."""
        stages, frozen = [self.group.encoder.plan(), member.plan_model()], dict[str, str]()
        if stages[1].problem is None:
            stages.reverse()  # so that warnings about a user's model come before any long wait
        for stage in stages:
            frozen |= self._ensure(member.config, stage, {"data": self.group.corpus.key})
        if folder := self._lookup_of(member):
            frozen |= self._ensure(member.config, lookup.stage(member.task, folder), dict(frozen))
        return frozen

    def _ensure(self, config: Config, stage: Stage, parents: Parents) -> Parents:
        """Finishes the stage unless it is finished. Returns its hash, by its name."""
        own = self.group.supplied.optimizers_of(stage.name) if stage.problem else {}
        stage = with_optimizers(stage, own)
        if hosts.decide(lambda: self._begin(config, stage, parents)):
            name, folder, started = stage.name.replace("_", " "), stage.folder, time.monotonic()
            loop = Loop(
                name, folder.folder, self.runtime, bool(stage.problem), self.on_metrics, own
            )
            shared = stage.build(loop) if loop.shared else None

            def finish() -> None:
                results = stage.build(loop) if shared is None else shared
                folder.finish(results, time.monotonic() - started)

            hosts.decide(finish)
        return {stage.name: str(stage.folder.hash)}

    def _begin(self, config: Config, stage: Stage, parents: Parents) -> bool:
        """Whether the stage has work left, once a stale one is set aside and the donor's copied."""
        own, relative = stage.folder, self._place_of(stage)
        if own.begun and (reason := objection(own, config, stage, parents)):
            own.set_aside(reason)
        if self.donor and not own.folder.exists() and relative.as_posix() not in self.again:
            gift = StageFolder(self.donor.path / relative)
            if gift.hash and not objection(gift, config, stage, parents):
                copy_folder(gift.folder, own.folder)
                say(f"{relative}: copied from {self.donor.path}.")
        if own.hash:
            own.params()  # a damaged checkpoint is reported before anything is built on it
            return False
        custom = {"custom": dict(stage.custom)} if stage.custom else {}
        own.begin(sections_of(config, stage.sections) | custom, parents)
        return True

    def _announce(self, name: str) -> None:
        release = releasing.open_release(self.group, name)
        score = release.results["validation_balanced_accuracy"]
        sends, settings = release.description.summary, release.config
        sends += f" under epsilon {settings.epsilon:g}" if settings.epsilon else ""
        sends += f", hiding {', '.join(settings.hide)}" if settings.hide else ""
        say(f"release {name}: sends {sends}; balanced accuracy {score:.3f} on validation data.")
        for warning in release.results["warnings"]:
            say(f"Warning, release {name}: {warning}")

    def _copy_other_tasks(self, donor: RunFolder) -> None:
        """Copies each stage of the donor's other tasks whose parents this run holds."""
        run = self.group.run
        if donor.record["settings"]["seed"] != self.group.config.seed:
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


def objection(found: StageFolder, config: Config, stage: Stage, parents: Parents) -> str | None:
    """Why what a folder holds cannot serve as this stage."""
    record = found.record
    if record["built_on"] != parents:
        return "was built on something that has changed"
    if changed := differences(record["settings"], config):
        return f"was begun with other settings: {', '.join(changed)}"
    if not found.hash and record["architecture_version"] != architecture_version():
        return "was begun with an older architecture"  # only weights migrate, not optimisers
    # A finished stage needs no loss or selection function to be passed again.
    unnamed = {key for key in found.custom.keys() - stage.custom.keys() if not found.hash}
    if unnamed or probing.changed(found.custom, stage.custom):
        return "was begun with other code"
    return "was fitted with other code" if found.hash and stage.is_edited(found) else None


def with_optimizers(stage: Stage, own: Mapping[str, Optimizer]) -> Stage:
    """The stage, knowing a user's own optimisers by where they take a made-up loss."""
    custom = dict(stage.custom)
    for field, given in own.items():
        custom[field] = "the user's own"
        optimizer = optimizers.build(OptimizerConfig(), _PROBING_STEPS, given)
        with contextlib.suppress(KeyError, TypeError, ValueError):  # it takes only its own network
            custom[f"{field}'s {probing.ENDING}"] = probing.behaviour(_descent(optimizer))
    return dataclasses.replace(stage, custom=custom)


def _descent(optimizer: optax.GradientTransformation) -> jax.Array:
    start, pull = np.split(probing.codes(4, 8), 2)

    def step(state: State, _: None) -> tuple[State, None]:
        def loss(params: Params) -> tuple[jax.Array, None]:
            return 0.01 * (params["kernel"] * pull).sum(), None

        return optimizers.descend(optimizer, state, loss, None)[0], None

    first = optimizers.start(optimizer, {"kernel": jax.numpy.asarray(start)})
    return jax.lax.scan(step, first, length=_PROBING_STEPS)[0].params["kernel"] - start

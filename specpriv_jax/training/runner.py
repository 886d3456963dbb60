"""Trains, resumes, copies or skips each phase, in order."""

import dataclasses
import functools
import time
from collections.abc import Callable, Mapping
from typing import Any

from specpriv_jax.console import say
from specpriv_jax.data.sources import preprocessing_of
from specpriv_jax.engine import hosts
from specpriv_jax.engine.loop import Loop
from specpriv_jax.files import digest
from specpriv_jax.providers.opening import Opened
from specpriv_jax.release.record import Policy, policy_hash
from specpriv_jax.release.tuned import TunedPolicy
from specpriv_jax.settings.parse import to_plain
from specpriv_jax.settings.schema import ReleaseConfig
from specpriv_jax.settings.training import RuntimeConfig
from specpriv_jax.store.layout import RunFolder
from specpriv_jax.store.models import describe_custom
from specpriv_jax.store.stage import StageFolder, copy_folder
from specpriv_jax.training import indicator_release, stages, tuned_release
from specpriv_jax.training.context import Context
from specpriv_jax.training.importing import import_task_model
from specpriv_jax.training.planning import differences
from specpriv_jax.training.stages import Results


@dataclasses.dataclass(frozen=True)
class Runner:
    context: Context
    runtime: RuntimeConfig
    donor: RunFolder | None = None
    custom: Mapping[str, str] = dataclasses.field(default_factory=dict)
    loss: Callable | None = None
    selection: indicator_release.Selection | None = None
    imported: Opened | None = None
    arrays: Mapping[str, Any] | None = None

    def run(self) -> None:
        """Every process takes part in training. The leader alone does the rest."""
        context, run, task = self.context, self.context.models.run, self.context.models.folder
        plain, data = to_plain(context.config), {"data": run.record["data"]["hash"]}

        def train(name: str, phase: StageFolder, parents: Any, stage: Any, **options: Any) -> str:
            settings = {"seed": plain["seed"], name: plain[name]}
            if name == "autoencoder":
                settings["custom"] = self.custom
            if hosts.decide(lambda: self._begin(phase, settings, parents)):
                loop = Loop(name.replace("_", " "), phase.folder, self.runtime, shared=True)
                started, results = time.monotonic(), stage(context, loop, **options)
                hosts.decide(lambda: phase.finish(results, time.monotonic() - started))
            return str(phase.hash)

        hosts.decide(lambda: self._import(data))  # first, so that its warnings come before any wait
        train("autoencoder", run.autoencoder, data, stages.train_autoencoder, loss=self.loss)
        if not context.config.task_model.imported:
            train("task_model", task.task_model, data, stages.train_task_model)
        frozen = {"autoencoder": str(run.autoencoder.hash), "task_model": str(task.task_model.hash)}
        marks = {"indicator": train("indicator", task.indicator, frozen, stages.train_indicator)}
        for name, release in context.config.releases.items():
            parents = marks
            if release.kind == "tuned":
                phase = task.tuning(release.hide)
                tuning = train("tuning", phase, frozen, stages.train_tuning, hide=release.hide)
                parents = {"tuning": tuning}
            hosts.decide(functools.partial(self._release, name, release, frozen | parents))
        if self.donor:
            hosts.decide(functools.partial(self._copy_other_tasks, self.donor))

    def _import(self, parents: Mapping[str, str]) -> None:
        if self.imported:
            described = to_plain(self.context.config.task_model)
            settings = {"task_model": described, "custom": {"model": self.imported.network.name}}
            build = functools.partial(import_task_model, self.context, self.imported, self.arrays)
            self._ensure(self.context.models.folder.task_model, settings, parents, build)

    def _release(self, name: str, config: ReleaseConfig, parents: Mapping[str, str]) -> None:
        phase = self.context.models.folder.release(name)
        settings: dict[str, Any] = {"releases": {name: to_plain(config)}}
        if self.selection and name == config.kind == "indicator":
            settings["custom"] = {"selection": describe_custom(self.selection)}
        self._ensure(phase, settings, parents, lambda: self._fit_release(name, config))
        _announce(name, phase.results)

    def _ensure(
        self,
        phase: StageFolder,
        settings: Any,
        parents: Mapping[str, str],
        build: Callable[[], Results],
    ) -> None:
        if self._begin(phase, settings, parents):
            started = time.monotonic()
            phase.finish(build(), time.monotonic() - started)

    def _begin(self, phase: StageFolder, settings: Any, parents: Mapping[str, str]) -> bool:
        """Whether the phase has work left, once a stale one is set aside and the donor's copied."""
        run = self.context.models.run
        relative = phase.folder.relative_to(run.path)
        if phase.record and (reason := self._objection(phase, settings, parents)):
            phase.set_aside(reason)
        if self.donor and not phase.folder.exists():
            gift = StageFolder(self.donor.path / relative)
            if gift.hash and not self._objection(gift, settings, parents):
                copy_folder(gift.folder, phase.folder)
                say(f"{relative}: copied from {self.donor.path}.")
        if phase.hash:
            phase.params()  # a damaged checkpoint is reported before anything is built on it
        else:
            phase.begin(settings, parents)
        return not phase.hash

    def _objection(
        self, phase: StageFolder, settings: Any, parents: Mapping[str, str]
    ) -> str | None:
        record = phase.record
        if record["built_on"] != parents:
            return "was built on something that has changed"
        if changed := differences(record["settings"], self.context.config):
            return f"was begun with other settings: {', '.join(changed)}"
        stored, given = record["settings"].get("custom", {}), settings.get("custom", {})
        # A finished phase needs no loss or selection function to be passed again.
        if not given.items() <= stored.items() or (given != stored and not phase.hash):
            return "was begun with other code"
        return None

    def _fit_release(self, name: str, config: ReleaseConfig) -> Results:
        context, models = self.context, self.context.models
        say(f"release {name}: fitting.")
        policy: Policy
        if config.kind == "tuned":
            policy, results = tuned_release.fit(context, config)
        else:
            selection = self.selection if name == "indicator" else None
            policy, results = indicator_release.fit(context, config, selection)
        phase = models.folder.release(name)
        phase.save(_arrays(policy))
        contents = {
            "arrays": phase.params(),
            "kept": results.get("kept"),
            **phase.record["built_on"],
        }
        preprocessing = preprocessing_of(context.config.data)
        encoder = str(models.run.autoencoder.hash)
        results["policy_hash"] = policy_hash(
            encoder, digest(contents), preprocessing, config.epsilon
        )
        return results

    def _copy_other_tasks(self, donor: RunFolder) -> None:
        run = self.context.models.run
        if donor.record["settings"]["seed"] != self.context.config.seed:
            return
        for name in sorted(set(donor.tasks()) - set(run.tasks())):
            source, target = donor.task(name), run.task(name)
            present = {run.record["data"]["hash"], run.autoencoder.hash}
            for phase in source.phases():
                copy = target.path / phase.folder.relative_to(source.path)
                if phase.hash and set(phase.record["built_on"].values()) <= present:
                    present.add(phase.hash)
                    if not copy.exists():
                        copy_folder(phase.folder, copy)
            if target.path.exists():
                target.write(**source.record)


def _arrays(policy: Policy) -> dict[str, Any]:
    """What a release stores. A tuned release's student stays in its own phase."""
    if isinstance(policy, TunedPolicy):
        arrays = {**vars(policy.quantiser), "codebook": policy.codebook}
    else:
        arrays = vars(policy)
    return {name: value for name, value in arrays.items() if hasattr(value, "dtype")}


def _announce(name: str, results: Results) -> None:
    sends = f"dimensions {results['kept']}" if "kept" in results else f"{results['bits']} bit(s)"
    score = results["validation_balanced_accuracy"]
    say(f"release {name}: sends {sends}; balanced accuracy {score:.3f} on validation data.")
    for warning in results["warnings"]:
        say(f"Warning, release {name}: {warning}")

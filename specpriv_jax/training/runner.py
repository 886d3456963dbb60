"""Trains, resumes, copies or skips each phase, in order."""

import dataclasses
import functools
import time
from collections.abc import Callable, Mapping
from typing import Any

from specpriv_jax.console import say
from specpriv_jax.data.sources import preprocessing_of
from specpriv_jax.engine.loop import Loop
from specpriv_jax.files import digest
from specpriv_jax.release.record import Policy, policy_hash
from specpriv_jax.release.tuned import TunedPolicy
from specpriv_jax.settings.parse import to_plain
from specpriv_jax.settings.schema import ReleaseConfig, RuntimeConfig
from specpriv_jax.store.layout import RunFolder
from specpriv_jax.store.models import describe_custom
from specpriv_jax.store.phase import Phase, copy_folder
from specpriv_jax.training import indicator_release, stages, tuned_release
from specpriv_jax.training.context import Context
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

    def run(self) -> None:
        context, run, task = self.context, self.context.models.run, self.context.models.folder
        plain, data = to_plain(context.config), {"data": run.record["data"]["hash"]}

        def train(name: str, phase: Phase, parents: Any, stage: Any, **options: Any) -> str:
            settings = {"seed": plain["seed"], name: plain[name]}
            if name == "autoencoder":
                settings["custom"] = self.custom
            loop = Loop(name.replace("_", " "), phase.folder, self.runtime)
            return self._ensure(phase, settings, parents, lambda: stage(context, loop, **options))

        frozen = {
            "autoencoder": train(
                "autoencoder", run.autoencoder, data, stages.train_autoencoder, loss=self.loss
            ),
            "task_model": train("task_model", task.task_model, data, stages.train_task_model),
        }
        marks = {"indicator": train("indicator", task.indicator, frozen, stages.train_indicator)}
        for name, release in context.config.releases.items():
            parents, settings = marks, {"releases": {name: plain["releases"][name]}}
            if release.kind == "tuned":
                phase = task.tuning(release.hide)
                tuning = train("tuning", phase, frozen, stages.train_tuning, hide=release.hide)
                parents = {"tuning": tuning}
            elif self.selection and name == "indicator":
                settings["custom"] = {"selection": describe_custom(self.selection)}
            fit = functools.partial(self._fit_release, name, release)
            self._ensure(task.release(name), settings, frozen | parents, fit)
            _announce(name, task.release(name).results)
        if self.donor:
            self._copy_other_tasks(self.donor)

    def _ensure(
        self, phase: Phase, settings: Any, parents: Mapping[str, str], build: Callable[[], Results]
    ) -> str:
        run = self.context.models.run
        relative = phase.folder.relative_to(run.path)
        if phase.record and (reason := self._objection(phase, settings, parents)):
            phase.set_aside(reason)
        if self.donor and not phase.folder.exists():
            gift = Phase(self.donor.path / relative)
            if gift.hash and not self._objection(gift, settings, parents):
                copy_folder(gift.folder, phase.folder)
                say(f"{relative}: copied from {self.donor.path}.")
        if phase.hash:
            phase.params()  # a damaged checkpoint is reported before anything is built on it
        else:
            started = time.monotonic()
            phase.begin(settings, parents)
            phase.finish(build(), time.monotonic() - started)
        return str(phase.hash)

    def _objection(self, phase: Phase, settings: Any, parents: Mapping[str, str]) -> str | None:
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

"""Assembles one task's report from a run: first the verdict, then the rest."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from specpriv_jax.auditing import curves, facts
from specpriv_jax.auditing.attacks.base import Attacker
from specpriv_jax.auditing.attacks.inversion import Inverted
from specpriv_jax.auditing.attacks.pretrained import Pretrained, named_lenses
from specpriv_jax.auditing.auditor import Auditor, Examination
from specpriv_jax.auditing.cache import Cache
from specpriv_jax.auditing.methods import defences, filters, references, releases
from specpriv_jax.auditing.methods.base import Method, Server
from specpriv_jax.auditing.methods.baselines import Baselines
from specpriv_jax.auditing.picture_attacks import Embeddings, PictureAttacks
from specpriv_jax.auditing.report import page
from specpriv_jax.auditing.report.page import Report
from specpriv_jax.auditing.report.plots import Extras
from specpriv_jax.auditing.report.schema import Fields, Point
from specpriv_jax.auditing.sample import Sample
from specpriv_jax.auditing.tally import Tally, examine
from specpriv_jax.common.console import say
from specpriv_jax.engine import devices
from specpriv_jax.engine.journal import read_metrics
from specpriv_jax.errors import SpecprivError
from specpriv_jax.pipeline.group import TaskGroup
from specpriv_jax.pipeline.releasing import open_release
from specpriv_jax.releases.abilities import Curve, Gallery


def auditor_of(task: TaskGroup, attackers: Mapping[str, Attacker], full: bool) -> Auditor:
    """The auditor of a run's task, with its caches in the run."""
    sample = Sample(task.dataset, task.corpus.splits, task.config.audit)
    lenses = named_lenses(sample, task.corpus, task.config.data) + releases.own_lenses(task, sample)
    shared = [task.corpus.key, task.encoder.stage.hash, [lens.key for lens in lenses]]
    servers = [(one.folder.task_model, one.lookup_stage) for one in task.members]
    models = [stage and stage.hash for pair in servers for stage in pair]
    tasks = [member.name for member in task.members]
    return Auditor(
        sample,
        tasks,
        Pretrained(sample, lenses) if lenses else None,
        attackers,
        full,
        Cache.of(task.folder.path / "audit", sample, shared, tasks, models),
        Cache.of(task.run.path / "audit", sample, shared),
    )


def references_of(auditor: Auditor, server: Server) -> list[Method]:
    """`raw` and `label_only`, with the task models' answers."""
    sample = auditor.sample
    floor = references.label_only(sample, lambda: server.answers(sample.rows), from_image=True)
    return [references.raw(sample, lambda: auditor.basis, auditor.pretrained, floor.answers), floor]


class Evaluation:
    """Without `auditor.full`, a slow part is still included if an earlier audit left it cached."""

    def __init__(self, task: TaskGroup, auditor: Auditor) -> None:
        self.task, self.auditor, self.sample = task, auditor, auditor.sample
        self.tally = Tally(auditor)
        self.server = releases.server_of(task.tasks, may_contact=auditor.full)
        names = sorted(task.config.releases, key=lambda name: name != task.config.default_release)
        self.releases = [open_release(task, name) for name in names]
        self.baselines = Baselines(
            self.sample, self.server, auditor.tasks, auditor.private, auditor.cache
        )
        released = [releases.released(self.sample, release) for release in self.releases]
        whole = releases.reconstruction(task, self.sample)
        self.own = [*references_of(auditor, self.server), whole, *released]
        carried = {method.name: method for method in released if method.carrier}
        self.pictures = PictureAttacks(
            self.sample,
            auditor.tasks,
            auditor.private,
            self.own[0],
            next((carried[name] for name in task.config.releases if name in carried), None),
            auditor.cache,
            auditor.shared_cache,
        )
        self._embeddings: dict[str, Embeddings] = {}
        self._inverted: dict[str, Inverted] = {}
        self._seen: dict[str, np.ndarray] = {}

    def run(
        self,
        given: Mapping[str, defences.Defence] | None,
        on_verdict: Callable[[Report], object] | None,
        figures: bool,
        images: bool,
    ) -> Report:
        """Audits the run's methods and the `given` defences, and writes the report's files."""
        functions = defences.checked(given, [m.name for m in (*self.own, *self.baselines)])
        clashes = {m.name for m in self.own} & {m.name for m in self.baselines}
        if clashes and self.auditor.full:
            raise SpecprivError(f"Release {min(clashes)} has the name of a baseline. Rename it.")
        self._announce(len(functions))
        examinations = [Examination(self.auditor, method) for method in self.own]
        self._examine_together(examinations)
        for name, function in functions.items():
            self._examine_whole(defences.defence(self.sample, name, function, self.server), figures)
        if on_verdict:
            on_verdict(Report.of(self._fields(list(functions))))
        for method in self.baselines:
            if self.auditor.full or self.pictures.is_cached(method):
                self._examine_whole(method, figures)
        fields, extras = self._fields(list(functions)), None
        if figures:
            devices.side_by_side([functools.partial(self._invert, each) for each in examinations])
            for name, inverted in self._inverted.items():
                fields["methods"][name]["inversion"] = inverted["figures"]
            fields["curves"], histories = self._curves(), None
            if self.task.folder.indicator.hash:
                fields["indicator"], histories = facts.of_indicator(self.task, self.auditor)
            stages = facts.stages_of(self.task)
            losses = {name: read_metrics(stage.folder) for name, stage in stages.items()}
            extras = Extras(losses, histories, self._embeddings)
        report = Report.of(fields)
        pictures = self._galleries(fields["baselines"]) if images else []
        page.write(self.task.folder.path, report, extras, pictures)
        return report

    def _announce(self, defence_count: int) -> None:
        remote = sum(member.model.is_remote for member in self.task.members)
        if remote and self.auditor.full:
            sets = self.baselines.sent + defence_count
            count = remote * sets * len(self.sample.places(self.sample.parts.test))
            say(
                f"The baselines will send up to {count:,} altered test pictures to the task "
                "model's address. Most of them are still recognisable."
            )

    def _examine_together(self, examinations: list[Examination]) -> None:
        """Attacks the uploads side by side. `_examine` then finds the results in the cache."""
        _ = self.sample.targets, self.task.posterior(self.sample.rows[:1])
        devices.side_by_side([each.findings for each in examinations])
        for examination in examinations:
            self._examine(examination)

    def _examine_whole(self, method: Method, figures: bool) -> None:
        examination = Examination(self.auditor, method)
        self._examine(examination)
        if figures:
            self._invert(examination)

    def _examine(self, examination: Examination) -> None:
        method, pictures = examination.method, None
        if method.pictures and (self.auditor.full or self.pictures.is_cached(method)):
            pictures = self.pictures.measure(method)
            if "embeddings" in pictures:
                self._embeddings[method.name] = pictures["embeddings"]
        if method.pictures:
            key = method.key and [method.key, self.auditor.shown.tolist()]
            shown = self.auditor.cache(
                "shown", key, lambda: {"seen": method.framed(self.sample, self.auditor.shown)}
            )
            self._seen[method.name] = shown["seen"]
        self.tally.results[method.name] = examine(examination, pictures)

    def _invert(self, examination: Examination) -> None:
        self._inverted[examination.method.name] = examination.inverted()

    def _fields(self, defence_names: list[str]) -> Fields:
        fields = self.tally.report() | facts.of_task(self.task)
        for release in self.releases:
            fields["methods"][release.name] |= facts.of_release(self.task, self.auditor, release)
        named = {*defence_names, *(method.name for method in self.own)}
        return fields | {
            "releases": [release.name for release in self.releases],
            "defences": defence_names,
            "baselines": [name for name in fields["methods"] if name not in named],
            "private": self.auditor.private,
        }

    def _curves(self) -> dict[str, list[Point]]:
        """Each curve comes from the first release that offers it, among those that hide least."""
        offered: dict[str, Curve] = {}
        for release in sorted(self.releases, key=lambda release: len(release.config.hide)):
            offered = release.curves() | offered
        found: dict[str, Any] = dict.fromkeys(offered)

        def measure(name: str) -> None:
            found[name] = curves.measure(self.auditor, self.tally.scorer, name, offered[name])

        devices.side_by_side([functools.partial(measure, name) for name in offered])
        already_asked = filters.NOISES[-1].name in self.tally.results
        if "epsilon" in found and (self.server.networks or already_asked):
            found["noise"] = curves.noise(self.auditor, self.baselines)
        return found

    def _galleries(self, baseline_names: list[str]) -> list[Gallery]:
        seen = dict(self._seen)
        original = {"original": seen.pop(references.RAW)}
        others = {name: seen.pop(name) for name in baseline_names}
        note = "Test images, and the server's pictures. An upload can tell more than its picture."
        found = [Gallery("What the server sees", note, original | seen)]
        if others:
            found.append(Gallery("Baselines", note, original | others))
        names = [method.name for method in self.own[1:] if method.name in self._inverted]
        if names:
            guesses = {name: self._inverted[name]["pictures"] for name in names}
            note = "An attacker's best guess at each image."
            found.append(Gallery("Inversion", note, original | guesses))
        if names and self.auditor.pretrained:
            alike = {n: self.sample.images(self._inverted[n]["lookalikes"]) for n in names}
            note = "The training image that is nearest to the features guessed from each upload."
            found.append(Gallery("Lookalikes", note, original | alike))
        if names:
            rows = self.sample.rows[self.auditor.shown]
            in_order = (open_release(self.task, name) for name in self.task.config.releases)
            offered = (release.galleries(rows) for release in in_order)
            found += next(filter(None, offered), [])
        return found

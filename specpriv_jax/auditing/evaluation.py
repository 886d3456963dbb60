"""Assembles one task's report from a run."""

import functools
import itertools
import json
from typing import Any

import numpy as np

from specpriv_jax import metrics
from specpriv_jax.auditing import baselines, curves, galleries, methods, page, plots, stability
from specpriv_jax.auditing.auditor import Auditor
from specpriv_jax.auditing.galleries import Gallery
from specpriv_jax.auditing.memo import Memo
from specpriv_jax.auditing.picture_attacks import PictureAttacks
from specpriv_jax.auditing.subject import Method, Subject
from specpriv_jax.console import say
from specpriv_jax.engine import devices
from specpriv_jax.files import write_bytes, write_json
from specpriv_jax.release.indicator import IndicatorPolicy
from specpriv_jax.settings.parse import merge
from specpriv_jax.training.context import Context

SCHEMA_VERSION = 1
_LEARNABLE_AUC = 0.6
_QUICK_STABILITY_LATENT = 16


def outline(auditor: Auditor, measured: dict[str, Any]) -> dict[str, Any]:
    """The fields that every report has."""
    subject = auditor.subject
    report: dict[str, Any] = {"schema_version": SCHEMA_VERSION}
    report["n_test"] = len(subject.places(subject.parts.test))
    if auditor.task is not None:
        truth = auditor.truth[subject.parts.test]
        report |= {"task": auditor.task, "majority_rate": metrics.majority_rate(truth[truth >= 0])}
    leaks = measured["raw"]["leakage"]
    report["not_learned_from_raw"] = [
        name
        for name in auditor.measurable
        if leaks[name]["auc"] < _LEARNABLE_AUC or leaks[name]["auc_ci"][0] <= 0.5
    ]
    return report | {"methods": measured}


class Evaluation:
    """Without `full`, a slow part is still included if an earlier evaluation left it cached."""

    def __init__(self, context: Context, full: bool = False) -> None:
        models, config = context.models, context.config.audit
        self.context, self.full = context, full
        subject = Subject(context.dataset, context.splits, config)
        self.methods = methods.RunMethods(context, subject)
        scope = [models.run.record["data"]["hash"], config.max_examples, config.min_positives]
        teacher = models.current(models.folder.task_model).hash
        if context.config.task_model.imported:  # its labels are its own, so it shares no attack
            scope.append(teacher)
        self.auditor = Auditor(
            subject,
            models.task,
            methods.label_only(subject, teacher, self.methods.raw_answers),
            Memo(models.folder.path / "audit", [*scope, config.resamples, teacher]),
            Memo(models.run.path / "audit", scope),
        )

    def references(self) -> list[Method]:
        subject, floor = self.auditor.subject, self.auditor.floor
        assert floor is not None
        return [methods.raw(subject, lambda: self.auditor.basis, floor.answers), floor]

    def write(self, images: bool) -> dict[str, Any]:
        folder, config = self.context.models.folder.path, self.context.config
        names = sorted(self.methods.releases, key=lambda name: name != config.default_release)
        releases = [self.methods.release(self.methods.releases[name]) for name in names]
        own = [*self.references(), self.methods.reconstruction(), *releases]
        self._prepare(own)
        results = self._measure(own)
        report = outline(self.auditor, {name: found["figures"] for name, found in results.items()})
        indicator, histories = self._indicator()
        report |= {
            "classes": self.context.models.classes,
            "seed": config.seed,
            "splits": {part: len(rows) for part, rows in self.context.splits._asdict().items()},
            "default_release": config.default_release,
            "releases": names,
            "private": self.auditor.private,
            "indicator": indicator,
            "curves": {
                "dimensions": curves.by_dimensions(self.auditor, self.methods),
                **self._caps(),
            },
            "training_seconds": self._seconds(),
        }
        if config.task_model.imported:
            report["warnings"] = self.context.models.folder.task_model.results["warnings"]
            report["model_labelled"] = self.context.models.task not in self.context.source.labels
        report = json.loads(json.dumps(report))
        write_json(folder / "report.json", report)
        embeddings = {name: r["embedding"] for name, r in results.items() if "embedding" in r}
        pictures = self._galleries(own, results) if images else []
        html = page.render(report, plots.draw_all(report, histories, embeddings), pictures)
        write_bytes(folder / "report.html", html.encode())
        if pictures:
            write_bytes(folder / "overview.png", galleries.png(list(pictures[0].rows.values())))
        else:
            (folder / "overview.png").unlink(missing_ok=True)
        say(f"Report: {folder / 'report.html'}")
        return report

    def _prepare(self, own: list[Method]) -> None:
        """Does the quick parts side by side. The report then finds them in the memo."""
        if all(map(self.auditor.has_measured, own)):
            return
        _ = self.auditor.basis, self.auditor.floor_aucs, self.context.validation  # they share these
        _ = self.methods.sample
        jobs = [functools.partial(self.auditor.measure, method) for method in own]
        devices.side_by_side([*jobs, self._caps])

    def _measure(self, own: list[Method]) -> dict[str, Any]:
        carriers = sorted((m for m in own if m.carrier), key=lambda m: m.name != "indicator")
        carrier = next(((m.key, m.carrier) for m in carriers if m.carrier), None)
        attacks, results = PictureAttacks(self.auditor, carrier), {}
        for method in itertools.chain(own, baselines.methods(self.auditor, self.context.stack)):
            slow: dict[str, Any] = {}
            if method.pictures and (self.full or attacks.is_cached(method)):
                slow = attacks.measure(method)
            if slow or method.kind != "baseline":
                quick = self.auditor.measure(method, slow.pop("evidence", None))
                results[method.name] = merge(quick, slow)
        return results

    def _indicator(self) -> tuple[dict[str, Any], np.ndarray | None]:
        memo, key = self.auditor.memo, self.context.models.folder.indicator.hash
        figures = memo("indicator", key, lambda: stability.describe(self.methods))
        small = self.context.config.autoencoder.latent <= _QUICK_STABILITY_LATENT
        if not (self.full or small or memo.has("stability", key)):
            return figures, None
        repeated = memo("stability", key, lambda: stability.retrain(self.context))
        return figures | {"stability": repeated["figures"]}, repeated["histories"]

    def _caps(self) -> dict[str, Any]:
        tuned = [r for r in self.methods.releases.values() if r.config.kind == "tuned"]
        if release := min(tuned, key=lambda r: len(r.config.hide), default=None):
            key = self.context.models.folder.tuning(release.config.hide).hash
            compute = functools.partial(
                curves.by_bits_and_epsilon, self.auditor, self.methods, release
            )
            return self.auditor.memo("caps", key, compute)
        return {}

    def _seconds(self) -> dict[str, float]:
        models = self.context.models
        phases = {"autoencoder": models.run.autoencoder}
        phases |= {
            p.folder.relative_to(models.folder.path).as_posix(): p for p in models.folder.phases()
        }
        return {name: phase.record["seconds"] for name, phase in phases.items() if phase.hash}

    def _galleries(self, own: list[Method], results: dict[str, Any]) -> list[Gallery]:
        shown = self.auditor.shown
        seen = {method.name: method.pictures(shown) for method in own if method.pictures}
        original = {"original": seen.pop("raw")}
        inverted = {method.name: results[method.name]["inverted"] for method in own[1:]}
        found = [
            Gallery(
                "What the server sees", "Test images, as decoded from each upload.", original | seen
            ),
            Gallery("Inversion", "An attacker's best guess at each image.", original | inverted),
        ]
        releases = sorted(self.methods.releases.values(), key=lambda r: r.name != "indicator")
        policies = [r.policy for r in releases if isinstance(r.policy, IndicatorPolicy)]
        if policies:
            found += galleries.of_indicator(self.auditor, self.methods, policies[0])
        return found

"""Gathers what the attacks on each method found into the report's `methods`."""

import copy
import dataclasses
import functools
from typing import Any, cast

import numpy as np

from specpriv_jax.auditing import intervals
from specpriv_jax.auditing.attacks import contest
from specpriv_jax.auditing.attacks.contest import Evidence
from specpriv_jax.auditing.auditor import Auditor, Examination, Findings
from specpriv_jax.auditing.methods.references import LABEL_ONLY, RAW
from specpriv_jax.auditing.picture_attacks import PictureFindings
from specpriv_jax.auditing.report.schema import SCHEMA_VERSION, Fields, Leak, MethodReport
from specpriv_jax.auditing.scoring import Scorer, utility
from specpriv_jax.common import metrics
from specpriv_jax.settings.parse import merge

_LEARNABLE_AUC = 0.6


@dataclasses.dataclass(frozen=True)
class Result:
    """All that is kept of one method once its uploads are gone."""

    facts: MethodReport
    findings: Findings
    evidence: Evidence  # the strongest of every attacker's
    own: dict[str, Evidence]
    answers: np.ndarray | None
    hide: tuple[str, ...]
    from_image: bool
    retrain: bool  # whether a classifier trained on the uploads answers if the server cannot


def examine(examination: Examination, pictures: PictureFindings | None = None) -> Result:
    """Runs the attacks on a method's uploads, and joins them with those on its `pictures`."""
    method, findings, own = examination.method, examination.findings(), examination.own_evidence()
    candidates = [findings["evidence"], *own.values()]
    facts: Any = method.facts | {"faced": findings["faced"]}
    if pictures:
        facts = merge(facts, pictures["figures"])
        if "evidence" in pictures:
            candidates.append(pictures["evidence"])
            facts["faced"] = [*facts["faced"], "cnn"]
    answers, evidence = examination.auditor.answers(method), contest.strongest(candidates)
    retrain = method.key is None
    return Result(facts, findings, evidence, own, answers, method.hide, method.from_image, retrain)


class Tally:
    """`results` must hold `raw`, and `label_only` if there is a task, before anything is read."""

    def __init__(self, auditor: Auditor) -> None:
        self.auditor = auditor
        self.results: dict[str, Result] = {}
        self._entries: dict[str, MethodReport] = {}

    @functools.cached_property
    def scorer(self) -> Scorer:
        """Scores against the floor."""
        floor = self.results[LABEL_ONLY].evidence if self.auditor.tasks else None
        return Scorer(self.auditor.sample, self.auditor.attributes, floor)

    def report(self) -> Fields:
        """The fields that every report has, for the methods so far."""
        auditor, sample = self.auditor, self.auditor.sample
        for name, result in self.results.items():
            if name not in self._entries or name == RAW:
                self._entries[name] = self._entry(name, self._raw() if name == RAW else result)
        methods = copy.deepcopy(self._entries)
        for entry in methods.values():
            self._add_gains(entry, methods[RAW])
        report: Fields = {"schema_version": SCHEMA_VERSION}
        report["n_test"] = len(sample.places(sample.parts.test))
        if auditor.tasks:
            report["task"] = "+".join(auditor.tasks)
            report["majority_rate"] = float(np.mean(list(self._majority_rates.values())))
        if len(auditor.tasks) > 1:
            report["tasks"] = {
                task: {"classes": list(sample.labels[task].classes), "majority_rate": rate}
                for task, rate in self._majority_rates.items()
            }
        leaks = methods[RAW]["leakage"]
        report["not_learned_from_raw"] = [n for n in auditor.measurable if _is_blind(leaks[n])]
        return report | {"pretrained": auditor.pretrained is not None, "methods": methods}

    @functools.cached_property
    def _majority_rates(self) -> dict[str, float]:
        sample = self.auditor.sample
        tested = {
            task: sample.labels[task].values[sample.parts.test] for task in self.auditor.tasks
        }
        return {task: metrics.majority_rate(truth[truth >= 0]) for task, truth in tested.items()}

    def _raw(self) -> Result:
        """Whoever has the image can make any upload of it, and so use that upload's attackers."""
        raw = self.results[RAW]
        others = {name: r for name, r in self.results.items() if r.from_image and name != RAW}
        borrowed = [contest.credited(result.evidence, name) for name, result in others.items()]
        matchings = [result.findings["identity"] for result in (raw, *others.values())]
        matching = max(matchings, key=lambda each: each.get("merit", 0))
        evidence = contest.strongest([raw.evidence, *borrowed])
        findings = raw.findings | {"identity": matching}
        return dataclasses.replace(raw, evidence=evidence, findings=findings)

    def _entry(self, name: str, result: Result) -> MethodReport:
        leakage = self.scorer.leakage(result.evidence, is_floor=name == LABEL_ONLY)
        for column, reason in self.auditor.sample.dataset.annotations.left_out.items():
            leakage[column] = {"status": "not_measurable", "reason": f"Left out: {reason}."}
        for attribute in self.auditor.measurable:
            leakage[attribute] |= self._further(attribute, result)
        entry: Any = {**self._utility(result), "leakage": leakage}
        if matched := result.findings["identity"].get("figures"):
            entry["identity"] = matched
        return cast(MethodReport, merge(entry, result.facts))

    def _further(self, attribute: str, result: Result) -> Leak:
        """What a researcher's attackers reach, and one who knows the true labels."""
        series, found = functools.partial(self.scorer.series, attribute), Leak()
        column = self.auditor.sample.measurable[attribute].averaged[0]
        choices = {name: evidence["by_label"] for name, evidence in result.own.items()}
        tried = {name: each for name, each in choices.items() if np.isfinite(each["merit"][column])}
        if tried:
            found["own_attackers"] = {name: series(each, False)[0] for name, each in tried.items()}
        if attribute in result.hide and attribute in self.auditor.with_classes:
            both, alone = (result.findings["with_truth"][key] for key in ("both", "alone"))
            aucs = series(contest.strongest([both, result.evidence])["by_label"])
            found["with_true_label"] = {
                "auc": aucs[0],
                "auc_ci": intervals.interval(aucs),
                "label_alone_auc": series(alone["by_label"], False)[0],
            }
        return found

    def _utility(self, result: Result) -> MethodReport:
        auditor, answers, found = self.auditor, result.answers, MethodReport()
        learnable = [task for task in auditor.tasks if task in auditor.sample.measurable]
        if answers is None and result.retrain and learnable and learnable == list(auditor.tasks):
            guesses = [self.scorer.guesses(t, result.evidence, balanced=True) for t in learnable]
            answers, found["answered_by"] = np.stack(guesses, axis=1), "retrained classifier"
        if len(auditor.tasks) > 1:
            found["by_task"] = {} if answers is None else auditor.by_task(answers)
            for task in learnable:
                truth = auditor.sample.labels[task].values[auditor.sample.parts.test]
                guessed = self.scorer.guesses(task, result.evidence, balanced=False)
                served = found["by_task"].setdefault(task, {})
                served["retrained_accuracy"] = utility(truth, guessed)["accuracy"]
        return (
            found if answers is None else cast(MethodReport, {**auditor.utility(answers), **found})
        )

    def _add_gains(self, entry: MethodReport, raw: MethodReport) -> None:
        """Adds each `nag`, for which the attackers on `raw` must be known."""
        for name, leak in entry["leakage"].items():
            if "accuracy" in leak:
                on_raw = raw["leakage"][name]["accuracy"]
                gain = metrics.normalised_gain(leak["accuracy"], on_raw, leak["majority_rate"])
                if gain is not None:
                    leak["nag"] = gain
        for task, served in entry.get("by_task", {}).items():
            if "retrained_accuracy" in served:
                on_raw = raw["by_task"][task]["retrained_accuracy"]
                majority = self._majority_rates[task]
                gain = metrics.normalised_gain(served["retrained_accuracy"], on_raw, majority)
                if gain is not None:
                    served["nag"] = gain


def _is_blind(leak: Leak) -> bool:
    """Whether the attacker on raw images fails to beat chance, or the floor."""
    if "r2" in leak:
        return min(leak["r2_ci"][0], leak.get("excess_r2_ci", [1])[0]) <= 0
    beats_chance = leak["auc"] >= _LEARNABLE_AUC and leak["auc_ci"][0] > 0.5
    return not beats_chance or leak.get("excess_auc_ci", [1])[0] <= 0

"""Attacks one method at a time: its attributes, its identity and its picture."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import TypedDict

import numpy as np

from specpriv_jax.auditing.attacks import ATTACKERS, contest, identity, inversion, pixels, views
from specpriv_jax.auditing.attacks.base import FEW_VALUES, WIDE, Attacker, count_distinct
from specpriv_jax.auditing.attacks.contest import Evidence
from specpriv_jax.auditing.attacks.pretrained import Pretrained
from specpriv_jax.auditing.attacks.views import View
from specpriv_jax.auditing.cache import Cache
from specpriv_jax.auditing.methods.base import Method, one_hot
from specpriv_jax.auditing.report.schema import Utility
from specpriv_jax.auditing.sample import Sample
from specpriv_jax.auditing.scoring import utility
from specpriv_jax.common.console import say

QUICK_PICTURES = 4096  # different uploads whose decoded pictures a quick audit still embeds
_SHOWN = 8


class Findings(TypedDict):
    """What the built-in attackers make of a method."""

    evidence: Evidence
    with_truth: dict[str, Evidence]  # `both` and `alone`, where the method hides something
    identity: identity.Matching
    faced: list[str]


@dataclasses.dataclass(frozen=True)
class Auditor:
    """What the audits of all methods share.

    Attributes:
      tasks: The labels that uploads are meant to reveal. Every other label is an attribute.
      own: A researcher's attackers. Nothing identifies them, so their results are never cached.
      cache: For results that depend on the task. The `shared_cache` is for the rest.
    """

    sample: Sample
    tasks: Sequence[str]
    pretrained: Pretrained | None = None
    own: Mapping[str, Attacker] = dataclasses.field(default_factory=dict)
    full: bool = False
    cache: Cache = dataclasses.field(default_factory=Cache)
    shared_cache: Cache = dataclasses.field(default_factory=Cache)

    @functools.cached_property
    def basis(self) -> pixels.PixelBasis:
        """The principal components of the raw images."""
        return pixels.fit(self.sample, self.sample.images)

    @property
    def attributes(self) -> list[str]:
        """Every label but the tasks."""
        names = (*self.sample.labels, *self.sample.numbers)
        return [name for name in names if name not in self.tasks]

    @property
    def measurable(self) -> list[str]:
        """The attributes with enough examples."""
        return [name for name in self.attributes if name in self.sample.measurable]

    @property
    def with_classes(self) -> list[str]:
        """The measurable attributes that are not numbers."""
        return [name for name in self.measurable if name in self.sample.labels]

    @property
    def private(self) -> list[str]:
        """The attributes for the paper's tables and figures."""
        named = [name for name in self.sample.config.private if name in self.with_classes]
        return named or self.with_classes[:2]

    @functools.cached_property
    def truth(self) -> np.ndarray:
        """The true classes (places, tasks)."""
        return np.stack([self.sample.labels[task].values for task in self.tasks], axis=1)

    @functools.cached_property
    def shown(self) -> np.ndarray:
        """The places of the test images in the report's pictures, of varied classes."""
        places = np.random.default_rng(0).permutation(self.sample.places(self.sample.parts.test))
        if not self.tasks:
            return places[:_SHOWN]
        classes = self.truth[places[:2000], 0]
        turn_in_class = np.tril(classes[:, None] == classes[None]).sum(1)
        return places[np.argsort(turn_in_class, kind="stable")[:_SHOWN]]

    def answers(self, method: Method) -> np.ndarray | None:
        """The server's classes (test images, tasks), if they can be had or were kept."""
        if ask := method.answers:
            return self.cache("answers", method.key, lambda: {"classes": ask()})["classes"]
        kept = self.cache.get("answers", method.key)
        return None if kept is None else kept["classes"]

    def by_task(self, answers: np.ndarray) -> dict[str, Utility]:
        """Each task's accuracy, for classes (test images, tasks)."""
        columns = zip(self.tasks, self.truth[self.sample.parts.test].T, answers.T, strict=True)
        return {task: utility(truth, answered) for task, truth, answered in columns}

    def utility(self, answers: np.ndarray) -> Utility:
        """The mean of `by_task`."""
        each = self.by_task(answers).values()
        return {
            "accuracy": float(np.mean([one["accuracy"] for one in each])),
            "balanced_accuracy": float(np.mean([one["balanced_accuracy"] for one in each])),
        }


@dataclasses.dataclass(frozen=True)
class Examination:
    """The attacks on one method. It holds the method's uploads for as long as it lives."""

    auditor: Auditor
    method: Method

    def findings(self) -> Findings:
        """The built-in attackers' evidence, and their re-identification."""
        return self._cache("attack", self._key(self._thorough), self._attack)

    def own_evidence(self) -> dict[str, Evidence]:
        """The evidence of each of the researcher's attackers."""
        sample, names, fitted = self.auditor.sample, self.auditor.measurable, self.method.fitted
        return {
            name: contest.attack(sample, self._views, {name: one}, unseen=fitted, names=names)
            for name, one in self.auditor.own.items()
        }

    def inverted(self) -> inversion.Inverted:
        """The images rebuilt from the uploads."""
        auditor = self.auditor

        def invert() -> inversion.Inverted:
            features = auditor.pretrained.components if auditor.pretrained else None
            uploads = np.hstack(self._compact)
            return inversion.invert(auditor.sample, uploads, auditor.basis, features, auditor.shown)

        key = self._key(self._thorough)
        return self._cache("inversion", key and [key, auditor.shown.tolist()], invert)

    @property
    def _cache(self) -> Cache:
        return self.auditor.shared_cache if self.method.shared else self.auditor.cache

    def _key(self, thorough: bool) -> object:
        return self.method.key and [self.method.key, self._attacked, thorough]

    @functools.cached_property
    def _thorough(self) -> bool:
        """Whether decoded pictures are embedded however many differ. Done once, it is kept."""
        if not (self.auditor.pretrained and self.method.decoded):
            return False
        return self.auditor.full or self._cache.has("attack", self._key(True))

    @property
    def _attacked(self) -> list[str]:
        """The tasks are learned too where their retrained accuracy is reported."""
        auditor = self.auditor
        unanswered = self.method.answers is None and self.method.key is None
        with_tasks = unanswered or len(auditor.tasks) > 1
        return [n for n in auditor.sample.measurable if with_tasks or n not in auditor.tasks]

    @functools.cached_property
    def _views(self) -> list[View]:
        method, pretrained = self.method, self.auditor.pretrained
        uploads = method.uploads()
        if not uploads.shape[1]:
            uploads = np.zeros((len(uploads), 1), np.float32)
        found = views.of_values(self.auditor.sample, uploads)
        if method.features:
            found.append(View("pretrained", method.features(), "features"))
        elif pretrained and method.pictures and self._worth_embedding(uploads):
            features = pretrained.of_pictures(method.pictures, method.name)
            found.append(View("pretrained", features, "features"))
        return found

    def _worth_embedding(self, uploads: np.ndarray) -> bool:
        distinct = count_distinct(uploads)
        affordable = self._thorough or not self.method.decoded or distinct <= QUICK_PICTURES
        return distinct > FEW_VALUES and affordable

    @property
    def _compact(self) -> list[np.ndarray]:
        """The views that are narrow enough to learn a metric or a decoder on."""
        return [
            v.numbers for v in self._views if v.form == "features" or v.numbers.shape[1] <= WIDE
        ]

    def _attack(self) -> Findings:
        sample, method = self.auditor.sample, self.method
        say(f"Auditing {method.name}.")
        payload = method.payload() if method.payload else None
        evidence = contest.attack(
            sample,
            self._views,
            ATTACKERS,
            payload=payload,
            unseen=method.fitted,
            names=self._attacked,
        )
        faced = [view.name or "values" for view in self._views]
        return {
            "evidence": evidence,
            "with_truth": self._with_truth(evidence),
            "identity": identity.reidentify(sample, self._compact),
            "faced": faced if payload is None else [*faced, "bytes"],
        }

    def _with_truth(self, without: Evidence) -> dict[str, Evidence]:
        """The attacker who also knows every task's true label, beside one who knows only those."""
        hidden = [name for name in self.method.hide if name in self.auditor.with_classes]
        if not hidden:
            return {}
        truth = one_hot(self.auditor.truth)
        both, alone = (
            contest.attack(self.auditor.sample, [View("", x)], ATTACKERS, unseen=True, names=hidden)
            for x in (np.hstack([self._compact[0], truth]), truth)
        )
        return {"both": contest.strongest([both, without, alone]), "alone": alone}

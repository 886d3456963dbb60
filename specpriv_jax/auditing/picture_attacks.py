"""The slow attacks on what the server decodes: CNNs, and the paper's measures of them."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict

import numpy as np
from scipy import special
from sklearn.manifold import TSNE
from sklearn.svm import SVC

from specpriv_jax.auditing.attacks import contest, heads
from specpriv_jax.auditing.attacks.base import Standardiser
from specpriv_jax.auditing.attacks.contest import Evidence
from specpriv_jax.auditing.cache import Cache
from specpriv_jax.auditing.methods.base import Method
from specpriv_jax.auditing.report.schema import Leak, MethodReport, Shift, Shifts
from specpriv_jax.auditing.sample import Sample
from specpriv_jax.auditing.scoring import Scorer
from specpriv_jax.common import metrics
from specpriv_jax.data.splits import subsample
from specpriv_jax.engine.feed import Feed
from specpriv_jax.engine.inference import map_rows
from specpriv_jax.engine.loop import Loop, run_phase
from specpriv_jax.nets.classifiers import Cnn
from specpriv_jax.settings.training import OptimizerConfig

_WIDTHS, _BATCH, _RETRAINING = (24, 48, 64, 96), 64, 4
_OPTIMIZER = OptimizerConfig("muon", 4e-3, weight_decay=0.05)
_EMBEDDED, _SVM_EXAMPLES, _COMPARED = 600, 4000, 2000
Embeddings = dict[str, dict[str, np.ndarray]]  # each attribute's `points` and `classes`


class PictureFindings(TypedDict):
    """The retrained CNN's evidence, and the paper's figures."""

    figures: MethodReport
    evidence: NotRequired[Evidence]
    embeddings: NotRequired[Embeddings]


@dataclasses.dataclass(frozen=True)
class PictureAttacks:
    """The paper's original attacker learns from `raw`. Its potential attacker starts from that one
    and is retrained on a method's pictures.

    Attributes:
      private: The attributes of the paper's tables and figures.
      carried: The method whose carrier stands in for those that have none.
    """

    sample: Sample
    tasks: Sequence[str]
    private: Sequence[str]
    raw: Method
    carried: Method | None
    cache: Cache
    shared_cache: Cache

    def is_cached(self, method: Method) -> bool:
        """Whether an earlier audit measured it."""
        return self.cache.has("pictures", self._key(method))

    def measure(self, method: Method) -> PictureFindings:
        """Attacks a method that has pictures."""
        return self.cache("pictures", self._key(method), lambda: self._measure(method))

    def _key(self, method: Method) -> object:
        return method.key and [method.key, self.carried and self.carried.key, self.private]

    @functools.cached_property
    def _attributes(self) -> list[str]:
        measurable = self.sample.measurable.items()
        return [name for name, at in measurable if not at.numeric and name not in self.tasks]

    @functools.cached_property
    def _original(self) -> heads.Trained:
        return self._train(self.raw, None)

    def _train(self, method: Method, start: Any) -> heads.Trained:
        sample, steps = self.sample, self.sample.config.cnn_steps
        network, labels = Cnn(_WIDTHS, sample.targets.shape[1]), sample.targets[sample.parts.train]
        problem = heads.problem(network, _OPTIMIZER, steps, labels)

        def train() -> dict[str, Any]:
            short = problem.replace(steps=math.ceil(steps / _RETRAINING)) if start else problem
            places = subsample(sample.places(sample.parts.train), short.steps * _BATCH)
            columns = {"inputs": method.framed(sample, places), "targets": sample.targets[places]}
            feed = Feed(columns, np.arange(len(places)), _BATCH, seed=0)
            loop = Loop(f"CNN attacker on {method.name}")
            return run_phase(heads, short, feed, loop, columns["inputs"][:1], start)

        cache = self.shared_cache if method.shared else self.cache
        # Whichever number of steps trained it, inference shares one compilation.
        return problem, cache("cnn", method.key, train)

    def _measure(self, method: Method) -> PictureFindings:
        sample, test = self.sample, self.sample.places(self.sample.parts.test)
        held = method.framed(sample, contest.held_places(sample))
        seen = held[-len(test) :]
        compared = subsample(np.arange(len(test)), _COMPARED)
        pair = (x / np.float32(255) for x in (seen[compared], sample.images(test[compared])))
        figures: MethodReport = {"l2_distance": metrics.l2_distance(*pair), "leakage": {}}
        if method.carrier and method.facts.get("kept_dims"):
            figures["svm"] = self._svm(method.uploads())
        if sample.measurable.keys() <= set(self.tasks):
            return {"figures": figures}
        original = self._original
        retrained = original if method is self.raw else self._train(method, original[1])
        evidence = contest.judge(sample, "cnn", map_rows(heads.scores, retrained, held))
        references = self._references(method)
        first, second = (self._shifts(cnn, seen, references) for cnn in (original, retrained))
        scorer = Scorer(sample, self._attributes)
        for name in self._attributes:
            second[name]["auc"] = scorer.series(name, evidence["by_label"], resampled=False)[0]
            leak: Leak = {**first[name], "retrained_cnn": second[name]}
            figures["leakage"][name] = leak
        found: PictureFindings = {"figures": figures, "evidence": evidence}
        if method is self.raw or method is self.carried:
            found["embeddings"] = self._embeddings(seen)
        return found

    def _references(self, method: Method) -> dict[str, np.ndarray]:
        # The attacker's answer varies little over noise, so a few hundred draws are reused.
        shape = self.sample.dataset.images.shape[1:]
        noise = np.random.default_rng(0).integers(0, 256, (512, *shape), np.uint8)
        references = {"against_noise": noise}
        if carrier := method.carrier or (self.carried and self.carried.carrier):
            references["against_carrier"] = carrier()[None]
        return references

    def _shifts(
        self, cnn: heads.Trained, seen: np.ndarray, references: dict[str, np.ndarray]
    ) -> dict[str, Shifts]:
        """Equations 9 and 10 for each attribute, against each reference."""
        scores = map_rows(heads.scores, cnn, seen)
        found: dict[str, Any] = {name: {} for name in self._attributes}
        for against, pictures in references.items():
            baseline = np.resize(map_rows(heads.scores, cnn, pictures), scores.shape)
            for name, shifts in found.items():
                columns = self.sample.measurable[name].columns
                shifts[against] = _shift(scores[:, columns], baseline[:, columns])
        return found

    def _embeddings(self, seen: np.ndarray) -> Embeddings:
        """Figure 9, for each private attribute, on up to equally many test images of each class."""
        found = {}
        for name in self.private:
            values = self.sample.labels[name].values[self.sample.parts.test]
            rows = _balanced(values, _EMBEDDED)
            hidden = map_rows(heads.hidden, self._original, seen, rows)
            perplexity = min(30, len(rows) / 4)
            points = TSNE(perplexity=perplexity, max_iter=500, init="random", random_state=0)
            found[name] = {"points": points.fit_transform(hidden), "classes": values[rows]}
        return found

    def _svm(self, uploads: np.ndarray) -> dict[str, float]:
        """Table 3: the balanced accuracy of an RBF SVM on the uploaded code."""
        parts, found = self.sample.parts, {}
        features = Standardiser(uploads[parts.train])(uploads)
        for name in (*self.tasks, *self.private):
            values = self.sample.labels[name].values
            train = _balanced(values[parts.train], _SVM_EXAMPLES)
            test = self.sample.places(parts.test)[values[parts.test] >= 0]
            model = SVC(class_weight="balanced").fit(features[train], values[train])
            found[name] = metrics.balanced_accuracy(values[test], model.predict(features[test]))
        return found


def _balanced(values: np.ndarray, most: int) -> np.ndarray:
    """About `most` positions of known classes, with no class taking more than an equal share."""
    classes = np.unique(values[values >= 0])
    each = max(most // len(classes), 1)
    return np.concatenate([subsample(np.flatnonzero(values == c), each) for c in classes])


def _shift(scores: np.ndarray, reference: np.ndarray) -> Shift:
    mine, theirs = _probabilities(scores), _probabilities(reference)
    return {
        "dis_shift": metrics.dis_shift(mine.argmax(1), theirs.argmax(1)),
        "con_diff": metrics.con_diff(mine[:, 0], theirs[:, 0]),
        "abs_con_diff": metrics.abs_con_diff(mine[:, 0], theirs[:, 0]),
    }


def _probabilities(logits: np.ndarray) -> np.ndarray:
    """Class probabilities from one-against-the-rest logits."""
    p = special.expit(logits.astype(np.float64))
    return np.hstack([1 - p, p]) if p.shape[1] == 1 else p / p.sum(1, keepdims=True)

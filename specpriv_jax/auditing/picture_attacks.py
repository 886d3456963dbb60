"""The slow attacks on what the server decodes: CNNs, and the paper's measures of them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special
from sklearn.manifold import TSNE
from sklearn.svm import SVC

from specpriv_jax import metrics
from specpriv_jax.auditing import heads
from specpriv_jax.auditing.attackers import standardise
from specpriv_jax.auditing.auditor import Auditor
from specpriv_jax.auditing.leakage import Figures
from specpriv_jax.auditing.subject import Method
from specpriv_jax.data.splits import subsample
from specpriv_jax.data.targets import prior_logits
from specpriv_jax.engine.feed import Feed
from specpriv_jax.engine.inference import map_rows
from specpriv_jax.engine.loop import Loop, run_phase
from specpriv_jax.nets.classifiers import Cnn
from specpriv_jax.settings.training import OptimizerConfig

_WIDTHS, _BATCH, _RETRAINING = (24, 48, 64, 96), 64, 4
_OPTIMIZER = OptimizerConfig("muon", 4e-3, weight_decay=0.05)
_EMBEDDED, _SVM_EXAMPLES, _COMPARED = 600, 4000, 2000


@dataclasses.dataclass(frozen=True)
class PictureAttacks:
    """The paper's original attacker learns from raw images. Its potential attacker starts from
    that one and is retrained on a method's pictures."""

    auditor: Auditor
    default_carrier: tuple[Any, Callable[[], np.ndarray]] | None  # its key, and its picture

    def is_cached(self, method: Method) -> bool:
        return self.auditor.memo.has("pictures", self._key(method))

    def measure(self, method: Method) -> dict[str, Any]:
        """The CNN's `evidence`, more `figures` for the report, and for some a t-SNE `embedding`."""
        return self.auditor.memo("pictures", self._key(method), lambda: self._measure(method))

    def _key(self, method: Method) -> Any:
        carrier = None if method.carrier or not self.default_carrier else self.default_carrier[0]
        return [method.key, carrier, self.auditor.subject.config.cnn_steps, self.auditor.private]

    def _problem(self, retrained: bool) -> heads.Problem:
        subject = self.auditor.subject
        steps = -(-subject.config.cnn_steps // (_RETRAINING if retrained else 1))
        prior = prior_logits(subject.targets[subject.parts.train])
        return heads.Problem(Cnn(_WIDTHS, len(prior)), _OPTIMIZER, steps, prior)

    def _trained(self, name: str, key: Any, pictures: Any, shared: bool, start: Any) -> Any:
        subject, problem = self.auditor.subject, self._problem(start is not None)

        def train() -> dict[str, Any]:
            places = subsample(subject.places(subject.parts.train), problem.steps * _BATCH)
            columns = {"inputs": pictures(places), "targets": subject.targets[places]}
            feed = Feed(columns, np.arange(len(places)), _BATCH, seed=0)
            loop = Loop(f"CNN attacker on {name}")
            return run_phase(heads, problem, feed, loop, columns["inputs"][:1], start)

        memo = self.auditor.shared_memo if shared else self.auditor.memo
        # Whichever number of steps trained it, inference shares one compilation.
        return self._problem(False), memo("cnn", [key, subject.config.cnn_steps], train)

    @functools.cached_property
    def _original(self) -> Any:
        return self._trained("raw", "raw", self.auditor.subject.images, True, None)

    def _measure(self, method: Method) -> dict[str, Any]:
        auditor, subject, parts = self.auditor, self.auditor.subject, self.auditor.subject.parts
        assert method.pictures is not None
        test = subject.places(parts.test)
        seen = method.pictures(test)
        compared = subsample(np.arange(len(test)), _COMPARED)
        pair = (x / np.float32(255) for x in (seen[compared], subject.images(test[compared])))
        figures: Figures = {"l2_distance": metrics.l2_distance(*pair), "leakage": {}}
        if method.kept_dims and method.kind == "release":
            figures["svm"] = self._svm(method.uploads())
        if not auditor.measurable:
            return {"figures": figures}
        retrained = original = self._original
        if method.name != "raw":
            retrained = self._trained(
                method.name, method.key, method.pictures, method.shared, original[1]
            )
        evidence = np.zeros(subject.targets.shape, np.float32)
        check = method.pictures(subject.places(parts.validation))
        evidence[parts.validation] = map_rows(heads.evidence, retrained, check)
        evidence[parts.test] = map_rows(heads.evidence, retrained, seen)
        references = self._references(method, seen.shape)
        first = self._shifts(original, map_rows(heads.evidence, original, seen), references)
        second = self._shifts(retrained, evidence[parts.test], references)
        for name in auditor.measurable:
            second[name]["auc"] = auditor.scorer.aucs(name, evidence, resampled=False)[0]
            figures["leakage"][name] = first[name] | {"retrained_cnn": second[name]}
        result = {"figures": figures, "evidence": evidence}
        if method.name in ("raw", "indicator"):
            result["embedding"] = self._embedding(seen)
        return result

    def _references(self, method: Method, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
        # The attacker's answer varies little over noise, so a few hundred draws are reused.
        noise = np.random.default_rng(0).integers(0, 256, (512, *shape[1:]), np.uint8)
        carrier = method.carrier or (self.default_carrier and self.default_carrier[1])
        return {"against_noise": noise} | ({"against_carrier": carrier()[None]} if carrier else {})

    def _shifts(self, attacker: Any, evidence: np.ndarray, references: Any) -> dict[str, Figures]:
        """Equations 9 and 10 for each attribute, against each reference."""
        found: dict[str, Figures] = {name: {} for name in self.auditor.measurable}
        for against, pictures in references.items():
            baseline = np.resize(map_rows(heads.evidence, attacker, pictures), evidence.shape)
            for name in found:
                columns = self.auditor.subject.columns[name]
                mine, theirs = (
                    _classes((x + attacker[0].prior)[:, columns]) for x in (evidence, baseline)
                )
                found[name][against] = {
                    "dis_shift": metrics.dis_shift(mine.argmax(1), theirs.argmax(1)),
                    "con_diff": metrics.con_diff(mine[:, 0], theirs[:, 0]),
                    "abs_con_diff": metrics.abs_con_diff(mine[:, 0], theirs[:, 0]),
                }
        return found

    def _embedding(self, seen: np.ndarray) -> dict[str, Any]:
        """Figure 9, for each private attribute, on up to equally many test images of each class."""
        subject, found = self.auditor.subject, {}
        for name in self.auditor.private:
            values = subject.labels[name].values[subject.parts.test]
            classes = np.unique(values[values >= 0])
            each = max(_EMBEDDED // len(classes), 1)
            rows = np.concatenate([subsample(np.flatnonzero(values == c), each) for c in classes])
            hidden = map_rows(heads.hidden, self._original, seen, rows)
            perplexity = min(30, len(rows) / 4)
            points = TSNE(perplexity=perplexity, max_iter=500, init="random", random_state=0)
            found[name] = {"points": points.fit_transform(hidden), "classes": values[rows]}
        return found

    def _svm(self, uploads: np.ndarray) -> dict[str, float]:
        """Table 3: the balanced accuracy of an RBF SVM on the uploaded code."""
        subject, found = self.auditor.subject, {}
        features = standardise(uploads, subject.parts.train)
        for name in (str(self.auditor.task), *self.auditor.private):
            values = subject.labels[name].values
            train, test = (
                subject.places(part)[subject.known(name, part)]
                for part in (subject.parts.train, subject.parts.test)
            )
            classes = np.unique(values[train])
            each = max(_SVM_EXAMPLES // len(classes), 1)
            train = np.concatenate([subsample(train[values[train] == c], each) for c in classes])
            model = SVC(class_weight="balanced").fit(features[train], values[train])
            found[name] = metrics.balanced_accuracy(values[test], model.predict(features[test]))
        return found


def _classes(logits: np.ndarray) -> np.ndarray:
    """Class probabilities from one-against-the-rest logits."""
    p = special.expit(logits.astype(np.float64))
    return np.hstack([1 - p, p]) if p.shape[1] == 1 else p / p.sum(1, keepdims=True)

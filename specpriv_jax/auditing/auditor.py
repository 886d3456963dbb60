"""Measures one method at a time: utility, attribute leakage, identity and inversion."""

import dataclasses
import functools
from typing import Any

import numpy as np

from specpriv_jax.auditing import attackers, identity, inversion, pixels
from specpriv_jax.auditing.leakage import Figures, Scorer, interval, utility
from specpriv_jax.auditing.memo import Memo
from specpriv_jax.auditing.methods import one_hot
from specpriv_jax.auditing.subject import Method, Subject, as_bytes
from specpriv_jax.console import say

POOLED_UPLOADS = 5
_SHOWN, _PIXEL_TREE_FEATURES = 8, 48


@dataclasses.dataclass(frozen=True)
class Auditor:
    """`floor` is the label-only method; without a task there is none, and no excess AUC."""

    subject: Subject
    task: str | None
    floor: Method | None
    memo: Memo  # for results that depend on the task
    shared_memo: Memo

    @functools.cached_property
    def scorer(self) -> Scorer:
        return Scorer(self.subject)

    @functools.cached_property
    def basis(self) -> pixels.PixelBasis:
        return pixels.fit(self.subject, self.subject.images)

    @property
    def attributes(self) -> list[str]:
        return [name for name in self.subject.labels if name != self.task]

    @functools.cached_property
    def measurable(self) -> list[str]:
        return [name for name in self.subject.measurable() if name != self.task]

    @property
    def private(self) -> list[str]:
        """The attributes for the paper's tables and figures."""
        named = [name for name in self.subject.config.private if name in self.measurable]
        return named or self.measurable[:2]

    @property
    def truth(self) -> np.ndarray:
        assert self.task is not None
        return self.subject.labels[self.task].values

    @functools.cached_property
    def shown(self) -> np.ndarray:
        """The places of the test images in the report's pictures, of varied classes."""
        places = np.random.default_rng(0).permutation(self.subject.places(self.subject.parts.test))
        if self.task is None:
            return places[:_SHOWN]
        classes = self.truth[places[:2000]]
        turn = np.tril(classes[:, None] == classes[None]).sum(1)
        return places[np.argsort(turn, kind="stable")[:_SHOWN]]

    @functools.cached_property
    def floor_aucs(self) -> dict[str, np.ndarray] | None:
        if self.floor is None:
            return None
        evidence, chosen = self._strongest(self.floor, self.floor.uploads, None)
        return {
            name: self.scorer.aucs(name, evidence) for name in self.measurable if name in chosen
        }

    def measure(self, method: Method, cnn: np.ndarray | None = None) -> dict[str, Any]:
        """{"figures": the report's entry, "inverted": pictures}. `cnn` is more evidence to try."""
        key = [method.key, cnn is not None]
        result = self.memo("method", key, lambda: self._measure(method, cnn))
        described = {
            "params": method.params,
            "upload_bytes": method.upload_bytes,
            "kept_dims": method.kept_dims,
        }
        known = {name: value for name, value in described.items() if value is not None}
        return {**result, "figures": known | result["figures"]}

    def has_measured(self, method: Method) -> bool:
        return self.memo.has("method", [method.key, False])

    def excess(self, uploads: np.ndarray, kinds: tuple[str, ...]) -> Figures:
        """A cheaper summary of leakage, for a curve. No `kinds` means a table."""
        if not self.measurable or self.floor_aucs is None:
            return {}
        found = attackers.attack(self.subject, uploads, self.measurable, kinds, unseen=not kinds)
        evidence, floor = attackers.strongest(self.subject, found)[0], self.floor_aucs
        gains = [self.scorer.aucs(name, evidence, False)[0] - floor[name][0] for name in floor]
        return {"mean_excess_auc": np.clip(gains, 0, None).mean(), "max_excess_auc": max(gains)}

    def _measure(self, method: Method, cnn: np.ndarray | None) -> dict[str, Any]:
        say(f"Auditing {method.name}.")
        subject, uploads = self.subject, functools.cache(method.uploads)
        figures: Figures = {}
        if method.answers is not None:
            figures |= utility(self.truth[subject.parts.test], method.answers())
        evidence, chosen = self._strongest(method, uploads, cnn)
        figures["leakage"] = self.scorer.leakage(self.attributes, evidence, chosen, self.floor_aucs)
        for name in self.measurable:
            if pooled := self.scorer.pooled_auc(name, evidence, POOLED_UPLOADS):
                figures["leakage"][name]["pooled"] = pooled
            if name in method.hide:
                figures["leakage"][name]["with_true_label"] = self._with_true_label(name, uploads())
        rest = self._memo_for(method)("whole", method.key, lambda: self._whole_image(uploads()))
        guesses = rest["guesses"][self.shown - subject.parts.test.start]
        return {
            "figures": figures | rest["figures"],
            "inverted": as_bytes(self.basis.images(guesses)),
        }

    def _whole_image(self, uploads: np.ndarray) -> dict[str, Any]:
        guesses = inversion.invert(self.subject, self.basis, uploads)[self.subject.parts.test]
        figures: Figures = {"inversion": inversion.error(self.subject, self.basis, guesses)}
        if matched := identity.reidentify(self.subject, uploads):
            figures["identity"] = matched
        return {"figures": figures, "guesses": guesses.astype(np.float16)}

    def _memo_for(self, method: Method) -> Memo:
        return self.shared_memo if method.shared else self.memo

    def _strongest(
        self, method: Method, uploads: Any, cnn: np.ndarray | None
    ) -> tuple[np.ndarray, dict[str, str]]:
        subject = self.subject

        def compute() -> dict[str, Any]:
            found = attackers.attack(
                subject,
                uploads(),
                None if method.shared and self.measurable else self.measurable,
                # A baseline always faces the CNN too, which outdoes the others on pictures.
                ("linear",) if method.kind == "baseline" else attackers.KINDS,
                unseen=method.name != "raw" and method.kind != "baseline",
                tree_features=_PIXEL_TREE_FEATURES if method.from_pixels else None,
            )
            evidence, chosen = attackers.strongest(subject, found)
            evidence[subject.parts.train] = 0  # never scored, and most of the file
            return {"evidence": evidence, "chosen": chosen}

        quick = self._memo_for(method)("attack", [method.key, bool(self.measurable)], compute)
        if cnn is None:
            return quick["evidence"], quick["chosen"]
        evidence, chosen = attackers.strongest(subject, {"": quick["evidence"], "cnn": cnn})
        return evidence, {name: kind or quick["chosen"][name] for name, kind in chosen.items()}

    def _with_true_label(self, name: str, uploads: np.ndarray) -> Figures:
        """The attacker who also knows the task's true label, beside one who knows only that."""
        label = one_hot(self.truth)
        both, alone = (
            self.scorer.aucs(
                name,
                attackers.strongest(self.subject, attackers.attack(self.subject, x, [name]))[0],
            )
            for x in (np.hstack([uploads, label]), label)
        )
        return {"auc": both[0], "auc_ci": interval(both), "label_alone_auc": alone[0]}

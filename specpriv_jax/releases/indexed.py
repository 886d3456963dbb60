"""What the kinds share whose client imitates the task model and uploads one index."""

import functools
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from specpriv_jax.client.wire import HASH_BYTES, UploadFormat
from specpriv_jax.engine.records import Results
from specpriv_jax.errors import SpecprivError
from specpriv_jax.nets.stack import Stack
from specpriv_jax.releases import parity
from specpriv_jax.releases.base import Curve, LabelFacts, Policy, Variant
from specpriv_jax.releases.codebook import Codebook, fit_codebook
from specpriv_jax.releases.fitted import transmit
from specpriv_jax.releases.quantisers import Quantiser, codeword_scores, fit_quantiser
from specpriv_jax.settings.checks import fewest_bits
from specpriv_jax.settings.release import ReleaseSettings
from specpriv_jax.settings.schema import Config

if TYPE_CHECKING:
    from specpriv_jax.pipeline.group import Task

Array = jax.Array
MAX_BITS = 10
_FEWEST_HIDDEN = 15  # validation photos in each class of a hidden attribute
_MORE = "Add photos, or raise data.validation_fraction in a new run."
_CURVE_EPSILONS = (0.25, 0.5, 1, 2, 3, 4, 6, 8)
_CURVE_BITS = 5  # how many caps the curve tries


class IndexedPolicy(Policy):
    """A subclass adds the weights that `logits` needs."""

    quantiser: Quantiser
    codebook: Codebook

    @classmethod
    def check(cls, key: str, settings: ReleaseSettings, config: Config) -> None:
        """It takes `bits`, `epsilon` and `hide`."""

    @classmethod
    def check_labels(cls, key: str, settings: ReleaseSettings, facts: LabelFacts) -> None:
        if (settings.bits or 0) > MAX_BITS * facts.tasks:
            raise SpecprivError(
                f"{key}.bits must be at most {MAX_BITS} for each task with kind={settings.kind}."
            )
        parity.require_enough(key, facts.hidden, facts.splits.validation, _FEWEST_HIDDEN, _MORE)

    def logits(self, encoded: Any) -> Any:
        """The client's logits (n, classes + hidden columns), from what `encode` gives."""
        raise NotImplementedError

    @property
    def length(self) -> int:
        return 1

    @property
    def radices(self) -> tuple[int, ...]:
        return (len(self.codebook),)

    def protect(self, codes: Any) -> Array:
        return self.quantiser(self.logits(codes))[:, None]

    def options(self, codes: Any) -> tuple[Array, Array]:
        """Each class's score (n, classes), and the beliefs about the hidden columns."""
        logits = self.logits(codes)
        return self.quantiser.scores(logits), self.quantiser.beliefs(logits)

    def protect_as(self, codes: Any, chosen: Array) -> Array:
        """`protect`, with each image's class given."""
        return self.quantiser.index(self.logits(codes), chosen)[:, None]

    def restore(self, stack: Stack, values: Array) -> Array:
        return self.codebook.restore(stack, values[:, 0])

    def answer(self, stack: Stack, values: Array) -> Array:
        return self.codebook.answer(stack, values[:, 0])

    def arrays(self) -> dict[str, Any]:
        fields = {**vars(self.quantiser), "codebook": self.codebook.entries}
        return super().arrays() | {k: v for k, v in fields.items() if hasattr(v, "dtype")}

    def features(self, values: np.ndarray) -> np.ndarray:
        answer, level = np.divmod(values[:, 0], self.quantiser.levels)
        one_hot = answer[:, None] == np.unique(answer)[None]
        return one_hot * (1 + level[:, None]).astype(np.float32)

    def alone(self, task: "Task", rows: np.ndarray) -> np.ndarray:
        return self._logits_of(task, rows)[:, : self.quantiser.classes].argmax(1)[:, None]

    def summary(self) -> str:
        return f"{fewest_bits(len(self.codebook))} bit(s)"

    def objections(self, task: "Task", results: Results) -> list[str]:
        answered = np.argmax(results["scores"], axis=1)
        missed = [name for index, name in enumerate(task.classes) if index not in answered]
        return [f"can never answer {', '.join(missed)}."] if missed else []

    def curves(self, task: "Task", settings: ReleaseSettings) -> dict[str, Curve]:
        """The same logits under other caps. A codeword's class is the server's answer."""
        logits = functools.lru_cache(4)(lambda key: self._logits_of(task, np.frombuffer(key, int)))

        @functools.cache
        def quantiser(bits: int) -> Quantiser:
            held = logits(task.validation_rows.astype(int).tobytes())
            return _quantiser(task, settings, held, bits)

        def sent(bits: int, epsilon: float | None, rows: np.ndarray) -> np.ndarray:
            indices = np.asarray(quantiser(bits)(logits(rows.astype(int).tobytes())))[:, None]
            if epsilon is None:
                return indices
            return transmit(UploadFormat(bytes(HASH_BYTES), 1, (classes,), epsilon), indices)

        def variant(x: dict[str, float], bits: int, epsilon: float | None) -> Variant:
            indices = functools.partial(sent, bits, epsilon)
            return Variant(
                x,
                lambda rows: indices(rows).astype(np.float32),
                lambda rows: indices(rows)[:, 0] // quantiser(bits).levels,
                finite=True,
            )

        classes = self.quantiser.classes
        fewest = fewest_bits(classes)
        caps = range(fewest, min(fewest + _CURVE_BITS, MAX_BITS + 1))
        key = [settings.kind, settings.hide, self.curve_key(task, settings)]
        return {
            "bits": Curve(key, [variant({"bits": bits}, bits, None) for bits in caps]),
            "epsilon": Curve(key, [variant({"epsilon": e}, fewest, e) for e in _CURVE_EPSILONS]),
        }

    def curve_key(self, task: "Task", settings: ReleaseSettings) -> str:
        """A hash of all that `logits` depends on."""
        raise NotImplementedError

    def _logits_of(self, task: "Task", rows: np.ndarray) -> np.ndarray:
        return np.asarray(self.logits(self.encode_rows(task, rows)))


def fit_index(
    task: "Task", settings: ReleaseSettings, logits: np.ndarray
) -> tuple[Quantiser, Codebook, Results]:
    """Fits both on the client's `logits` for the task's validation rows."""
    bits = min(settings.bits or fewest_bits(len(task.classes)), MAX_BITS)
    quantiser = _quantiser(task, settings, logits, bits)
    indices = np.asarray(quantiser(logits))
    if settings.hide:
        _require_hidden(task, settings.hide, quantiser, indices)
    wanted = codeword_scores(quantiser, indices, task.teacher(task.validation_rows))
    codebook, served = fit_codebook(task, wanted)
    wrong = served.argmax(1) != wanted.argmax(1)
    missed = sorted({task.classes[index] for index in wanted.argmax(1)[wrong]})
    error, warnings = float(np.abs(served - wanted).max()), []
    if missed:
        advice = "Train the autoencoder and task model longer."
        if task.stack.lookup is not None:
            advice = "Name a folder that has such pictures as gallery.source."
        warnings.append(
            f"No picture was found on which the task model answers {', '.join(missed[:20])}, so "
            f"this release gets those images wrong. {advice}"
        )
    if error > 0.05 and task.stack.lookup is None:  # stored pictures promise no calibration
        warnings.append(f"Its scores are up to {error:.2f} away from their calibration.")
    results = {
        "bits": bits,
        "scores": served.tolist(),
        "calibration_error": error,
        "warnings": warnings,
    }
    return quantiser, codebook, results


def load_index(task: "Task", arrays: dict[str, Any]) -> tuple[Quantiser, Codebook]:
    """The inverse of `IndexedPolicy.arrays`, once a subclass has taken out its own."""
    quantiser = {name: value for name, value in arrays.items() if name != "codebook"}
    return Quantiser(len(task.classes), **quantiser), Codebook(arrays["codebook"])


def _require_hidden(
    task: "Task", hide: tuple[str, ...], quantiser: Quantiser, indices: np.ndarray
) -> None:
    """Refuses where the `indices` of validation photos still differ between groups, or where only
    the many training photos show a large difference, so that none was corrected."""
    rows, named = task.train_rows, ", ".join(hide)
    columns, count = task.columns(hide), quantiser.classes * quantiser.levels
    if parity.far_apart(indices, columns[task.validation_rows], count).any():
        raise SpecprivError(
            f"hide cannot make the uploads for {task.name} equally common in the groups of "
            f"{named}. Use fewer bits, or kind=scrubbed."
        )
    answers = task.teacher_logits(rows).argmax(1)
    differs = parity.far_apart(answers, columns[rows], quantiser.classes)
    if (differs & ~np.asarray(quantiser.class_shift).any(1)).any():
        raise SpecprivError(
            f"The answers for {task.name} give {named} away on the training photos, but there are "
            f"too few validation photos to tell by how much, so hide cannot correct it. {_MORE}"
        )


def _quantiser(task: "Task", settings: ReleaseSettings, logits: np.ndarray, bits: int) -> Quantiser:
    rows = task.validation_rows
    hidden = task.columns(settings.hide)[rows] if settings.hide else None
    return fit_quantiser(logits, task.teacher(rows), bits, hidden)

"""A fitted release of any kind: fitting it, storing it, and running it over the data."""

import dataclasses
import json
import random
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from specpriv_jax.client.wire import HASH_BYTES, UploadFormat
from specpriv_jax.common import metrics
from specpriv_jax.common.files import digest
from specpriv_jax.common.registry import RELEASES
from specpriv_jax.engine.inference import map_rows
from specpriv_jax.engine.records import Results
from specpriv_jax.engine.stage import StageFolder
from specpriv_jax.errors import SpecprivError
from specpriv_jax.nets import probing
from specpriv_jax.nets.stack import Stack
from specpriv_jax.releases.base import Curve, Gallery, Policy, ReleaseKind
from specpriv_jax.releases.joint import Separately
from specpriv_jax.settings.release import ReleaseSettings

if TYPE_CHECKING:
    from specpriv_jax.pipeline.group import Task

Array = jax.Array
FAR_BELOW = 0.1  # of balanced accuracy: a release that loses more gets a warning
_REPORTED = ("bits", "carrier", "scores", "warnings", "validation_balanced_accuracy")


def kind_for(task: "Task", settings: ReleaseSettings) -> ReleaseKind:
    """The kind that fits this release for this task, or for these several."""
    kind = RELEASES.find(settings.kind)
    return kind if kind.fits_together or len(task.members) == 1 else Separately(kind)


@dataclasses.dataclass(frozen=True)
class Release:
    """A policy with its name, its settings, and the format of its uploads."""

    name: str
    config: ReleaseSettings
    policy: Policy
    format: UploadFormat
    results: Results  # what fitting found, such as the carrier that was chosen
    key: object  # equal keys mean equal uploads, audited alike

    @classmethod
    def load(cls, task: "Task", name: str) -> "Release":
        """Reads it from the task's folder."""
        settings, stage = task.config.releases[name], task.current(task.folder.release(name))
        if is_edited(task, name, stage):
            raise SpecprivError(
                f"The code of kind {settings.kind} is not what release {name} was fitted with. "
                f"Run `train` on {task.run.path} again to fit it anew."
            )
        results, policy = stage.results, _load(task, settings, stage)
        policy_hash = bytes.fromhex(results["policy_hash"])
        wire = UploadFormat(policy_hash, policy.length, policy.radices, settings.epsilon)
        behaviour = _behaviour(task, settings, policy)
        key = ["release", results["policy_hash"], settings.hide, behaviour]
        return cls(name, settings, policy, wire, results, key)

    @property
    def params(self) -> dict[str, Any]:
        """Its settings and findings, for the report."""
        described = json.loads(json.dumps(self.policy.describe(self.config)))
        params = {key: value for key, value in described.items() if value not in (None, [])}
        return params | {key: self.results[key] for key in _REPORTED if key in self.results}

    def values(self, task: "Task", rows: np.ndarray) -> np.ndarray:
        """What the client computes for those rows, (rows, length), before any randomising."""
        return _values(self.policy, task, rows)

    def answers(self, task: "Task", received: np.ndarray) -> np.ndarray:
        """The server's classes (n, tasks) for received values (n, length)."""
        return _answers(self.policy, task, received)

    def pictures(self, task: "Task", received: np.ndarray, member: int = 0) -> np.ndarray:
        """What the server hands one task's model, as uint8 (n, height, width, channels)."""
        policy, values = self.policy.part(member, jnp.asarray(received))
        networks = (policy, task.members[member].serving_stack)
        return map_rows(_picture_bytes, networks, np.asarray(values))

    def client_alone(self, task: "Task", rows: np.ndarray) -> np.ndarray:
        """The classes (rows, tasks) from answering on the client, with no upload."""
        return self.policy.alone(task, rows)

    def curves(self, task: "Task") -> dict[str, Curve]:
        """How it would do under other caps."""
        return self.policy.curves(task, self.config)

    def galleries(self, task: "Task", rows: np.ndarray) -> list[Gallery]:
        """Pictures of how it works, made from those rows of the data."""
        return self.policy.galleries(task, rows)


def fit(task: "Task", name: str) -> Results:
    """Fits the release of that name, saves it in its begun stage, and returns its results."""
    settings, stage = task.config.releases[name], task.folder.release(name)
    policy, results = kind_for(task, settings).fit(task, name, settings)
    _require_caps(name, settings, policy)
    if behaviour := _behaviour(task, settings, policy):
        results = results | {"behaviour": behaviour}
        jax.clear_caches()  # what was compiled before an edit would still run the old code
    rows = task.validation_rows
    answers = _answers(policy, task, _values(policy, task, rows))
    scores, warnings = {}, list(results.get("warnings", []))
    for member, answered in zip(task.members, answers.T, strict=True):
        score = scores[member.name] = metrics.balanced_accuracy(member.truth[rows], answered)
        raw = member.provider_stage.results["validation_balanced_accuracy"]
        if score < raw - FAR_BELOW:
            warnings.append(
                f"Its balanced accuracy for {member.name}, {score:.3f} on validation data, is far "
                f"below raw's {raw:.3f}. {task.encoder.advice}"
            )
    stage.save(policy.arrays())
    if behaviour and is_edited(task, name, stage, behaviour):
        raise SpecprivError(
            f"Kind {settings.kind} does not load release {name} as it fitted it. Let its fields "
            "be arrays or dictionaries of them, or give it `arrays` and `load`."
        )
    meaning = {  # everything that gives an upload's bytes their meaning
        "arrays": stage.params(),
        "results": json.dumps(results, sort_keys=True),
        "built_on": stage.record["built_on"],
        "preprocessing": task.encoder.preprocessing.describe(),
        "epsilon": settings.epsilon,
    }
    return results | {
        "validation_balanced_accuracy": float(np.mean(list(scores.values()))),
        "validation_by_task": scores,
        "warnings": warnings,
        "policy_hash": digest(meaning)[: 2 * HASH_BYTES],
    }


def is_edited(task: "Task", name: str, stage: StageFolder, fitted: str | None = None) -> bool:
    """Whether an outsider's kind makes something else of the stage's arrays than it once did."""
    settings, fitted = task.config.releases[name], fitted or stage.results.get("behaviour")
    if fitted is None:
        return False
    try:
        return not probing.alike(fitted, _behaviour(task, settings, _load(task, settings, stage)))
    except (AttributeError, KeyError, TypeError, ValueError):  # its fields are others
        return True


def _load(task: "Task", settings: ReleaseSettings, stage: StageFolder) -> Policy:
    return kind_for(task, settings).load(task, settings, stage.params(), stage.results)


def _behaviour(task: "Task", settings: ReleaseSettings, policy: Policy) -> str:
    """What both halves of an outsider's policy give on fixed codes. Empty for a built-in kind."""
    if RELEASES.is_built_in(settings.kind):
        return ""
    with jax.default_matmul_precision("highest"):
        values = policy.protect(jnp.asarray(probing.codes(task.members[0].stack.latent)))
        parts = [policy.part(index, values) for index in range(len(task.members))]
        return probing.behaviour(values, *(part.latent(own) for part, own in parts))


def transmit(wire: UploadFormat, values: np.ndarray) -> np.ndarray:
    """What the server reads of each row of values. The randomiser is seeded, for repeatability."""
    rng = random.Random(0)
    return np.stack([wire.unpack(wire.pack(row, rng)) for row in values])


def _require_caps(name: str, settings: ReleaseSettings, policy: Policy) -> None:
    """The caps are promises, so they are checked whatever the kind does."""
    bits = UploadFormat(bytes(HASH_BYTES), policy.length, policy.radices).bits
    if settings.bits is not None and bits > settings.bits:
        raise SpecprivError(f"Release {name} would upload {bits} bits, over its {settings.bits}.")
    if settings.epsilon is not None and policy.radices is None:
        raise SpecprivError(f"Release {name} has an epsilon, but its upload is not quantised.")


def _values(policy: Policy, task: "Task", rows: np.ndarray) -> np.ndarray:
    return map_rows(type(policy).protect, policy, policy.encode_rows(task, rows))


def _answers(policy: Policy, task: "Task", received: np.ndarray) -> np.ndarray:
    if received.size:  # a finite upload has few distinct values, and the task model may be slow
        distinct, places = np.unique(received, axis=0, return_inverse=True)
    else:
        distinct, places = received[:1], np.zeros(len(received), int)
    classes = []
    for index, member in enumerate(task.members):
        part, values = policy.part(index, jnp.asarray(distinct))
        logits = map_rows(_logits, (part, member.serving_stack), np.asarray(values))
        classes.append(logits.argmax(1))
    return np.stack(classes, axis=1)[places.ravel()]


def _logits(networks: tuple[Policy, Stack], values: Array) -> Array:
    policy, stack = networks
    return policy.answer(stack, values)


def _picture_bytes(networks: tuple[Policy, Stack], values: Array) -> Array:
    policy, stack = networks
    return (policy.restore(stack, values) * 255).round().astype(jnp.uint8)

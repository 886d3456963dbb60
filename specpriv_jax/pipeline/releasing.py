"""A release's stage: fitting and storing it, opening it again, and noticing edited code."""

import functools
import json
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization, traverse_util

from specpriv_jax.client.wire import HASH_BYTES, UploadFormat
from specpriv_jax.common import metrics
from specpriv_jax.common.console import say
from specpriv_jax.common.files import digest
from specpriv_jax.engine.loop import Loop
from specpriv_jax.engine.records import Results
from specpriv_jax.engine.stage import Stage, StageFolder
from specpriv_jax.engine.trees import Params
from specpriv_jax.errors import SpecprivError, unknown
from specpriv_jax.nets import probing
from specpriv_jax.pipeline import offers
from specpriv_jax.pipeline.group import TaskGroup
from specpriv_jax.releases import joint
from specpriv_jax.releases.abilities import CallsOwnCode
from specpriv_jax.releases.base import RELEASES, Policy
from specpriv_jax.releases.fitted import Release
from specpriv_jax.releases.responders import Responder, Response

_FAR_BELOW = 0.1  # of balanced accuracy: a release that loses more gets a warning
_FAR_BELOW_WARNING = "Its balanced accuracy for"
_GIVEN = "given weights"  # beside a kind's own arrays: those that the user put in their place


def plan(group: TaskGroup, name: str) -> Stage:
    """How the release of that name is fitted, once its prerequisites are finished."""
    kind = RELEASES.find(group.config.releases[name].kind)
    return Stage(
        name,
        group.folder.release(name),
        functools.partial(_fit, group, name),
        (f"releases.{name}",),
        kind.own_code(group.tasks, name) if isinstance(kind, CallsOwnCode) else {},
        is_edited=lambda stage: _is_edited(group, name, stage, stage.results),
    )


def open_release(group: TaskGroup, name: str | None = None) -> Release:
    """A fitted release; by default the run's own choice."""
    name = group.config.default_release if name is None else name
    if name not in group.config.releases:
        offers.require_not_left_out(group.folder, name)
        raise unknown("release", name, group.config.releases)
    settings, stage = group.config.releases[name], group.current(group.folder.release(name))
    if _is_edited(group, name, stage, stage.results):
        raise SpecprivError(
            f"The code of kind {settings.kind} is not what release {name} was fitted with. Run "
            f"`train` on {group.run.path} again to fit it anew."
        )
    policy = _load(group, name, stage, stage.results)
    return Release(
        name, settings, policy, group.tasks, stage.results, _behaviour(group, name, policy)
    )


def weights_of(policy: Policy) -> Params:
    """Its floating-point arrays, as plain nested dictionaries."""
    leaves = traverse_util.flatten_dict(serialization.to_state_dict(policy)).items()
    floats = {k: x for k, x in leaves if x is not None and jnp.issubdtype(x.dtype, jnp.floating)}
    return traverse_util.unflatten_dict(floats)


def with_weights(policy: Policy, weights: Params) -> Policy:
    """The policy with these in place of its own."""
    leaves = traverse_util.flatten_dict(serialization.to_state_dict(policy), True)
    leaves |= traverse_util.flatten_dict(weights)
    return serialization.from_state_dict(policy, traverse_util.unflatten_dict(leaves))


def carry(group: TaskGroup, name: str, weights: Params | None) -> Results:
    """The results of a reopened release that is not fitted again, though its weights or those
    under it are others. It is validated anew, and its uploads get another hash."""
    stage = group.folder.release(name)
    if weights is not None:
        stage.save(stage.params() | {_GIVEN: weights})
    warnings = [x for x in stage.results["warnings"] if not x.startswith(_FAR_BELOW_WARNING)]
    results = stage.results | {"warnings": warnings}
    policy = _load(group, name, stage, results)
    if "behaviour" in results:
        results["behaviour"] = _behaviour(group, name, policy)
    release = Release(name, group.config.releases[name], policy, group.tasks, results)
    return _sealed(group, release, results)


def _load(group: TaskGroup, name: str, stage: StageFolder, results: Results) -> Policy:
    arrays = stage.params()
    given = arrays.pop(_GIVEN, None)
    policy = joint.load(group.tasks, group.config.releases[name], arrays, results)
    return policy if given is None else with_weights(policy, given)


def _fit(group: TaskGroup, name: str, loop: Loop) -> Results:
    say(f"release {name}: fitting.")
    settings, stage = group.config.releases[name], group.folder.release(name)
    policy, results = joint.fit(group.tasks, name, settings)
    release = Release(name, settings, policy, group.tasks, results)
    _require_caps(release)
    stage.save(policy.arrays())
    if behaviour := _behaviour(group, name, policy):
        results = results | {"behaviour": behaviour}
        jax.clear_caches()  # what was compiled before an edit would still run the old code
    if _is_edited(group, name, stage, results):
        raise SpecprivError(
            f"Kind {settings.kind} does not load release {name} as it fitted it. Let its fields "
            "be arrays or dictionaries of them, or give it `arrays` and `load`."
        )
    return _sealed(group, release, results)


def _sealed(group: TaskGroup, release: Release, results: Results) -> Results:
    """The results with its scores on validation data, and the hash that its uploads bear."""
    stage = group.folder.release(release.name)
    meaning = {  # everything that gives an upload's bytes their meaning
        "arrays": stage.params(),
        "results": json.dumps(results, sort_keys=True),
        "built_on": stage.record["built_on"],
        "preprocessing": group.encoder.preprocessing.describe(),
        "epsilon": release.config.epsilon,
    }
    return results | _validated(group, release) | {"policy_hash": digest(meaning)[: 2 * HASH_BYTES]}


def _require_caps(release: Release) -> None:
    """The caps are promises, so they are checked whatever the kind does."""
    name, settings, policy = release.name, release.config, release.policy
    bits = UploadFormat(bytes(HASH_BYTES), policy.length, policy.radices).bits
    if settings.bits is not None and bits > settings.bits:
        raise SpecprivError(f"Release {name} would upload {bits} bits, over its {settings.bits}.")
    if settings.epsilon is not None and policy.radices is None:
        raise SpecprivError(f"Release {name} has an epsilon, but its upload is not quantised.")


def _validated(group: TaskGroup, release: Release) -> Results:
    """Its scores on validation data, and all warnings."""
    rows, scores = joint.validation_rows(group.tasks), {}
    warnings = list(release.results.get("warnings", []))
    for member, answers in zip(group.members, release.answers(release.values(rows)).T, strict=True):
        score = scores[member.name] = metrics.balanced_accuracy(member.task.truth[rows], answers)
        raw = member.folder.task_model.results["validation_balanced_accuracy"]
        if score < raw - _FAR_BELOW:
            warnings.append(
                f"{_FAR_BELOW_WARNING} {member.name}, {score:.3f} on validation data, is far "
                f"below raw's {raw:.3f}. {group.encoder.advice}"
            )
    mean = float(np.mean(list(scores.values())))
    return {
        "validation_balanced_accuracy": mean,
        "validation_by_task": scores,
        "warnings": warnings,
    }


def _is_edited(group: TaskGroup, name: str, stage: StageFolder, results: Results) -> bool:
    """Whether an outsider's kind makes something else of the stage's arrays than it once did."""
    if "behaviour" not in results:
        return False
    try:
        policy = _load(group, name, stage, results)
        return not probing.alike(results["behaviour"], _behaviour(group, name, policy))
    except (AttributeError, KeyError, TypeError, ValueError):  # its fields are others
        return True


class _Echo(NamedTuple):
    """A responder whose pictures are the codes or entries that it is given."""

    place: int

    def to_codes(self, z: jax.Array) -> Response:
        return Response(lambda: z, lambda: z)

    def to_entries(self, entries: jax.Array) -> Response:
        return self.to_codes(entries)


def _behaviour(group: TaskGroup, name: str, policy: Policy) -> str:
    """What both halves of an outsider's policy give on fixed codes. Empty for a built-in kind."""
    if RELEASES.is_built_in(group.config.releases[name].kind):
        return ""
    with jax.default_matmul_precision("highest"):
        values = policy.protect(jnp.asarray(probing.codes(group.encoder.network()[0].latent)))
        echoes = [cast(Responder, _Echo(member.place)) for member in group.members]
        return probing.behaviour(values, *(policy.respond(x, values).pictures() for x in echoes))

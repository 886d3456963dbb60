"""A release as ONNX graphs: the client's, and the server's for each task."""

import base64
import hashlib
import json
from typing import NamedTuple

import jax
import numpy as np

from specpriv_jax.client import bundle
from specpriv_jax.client.manifest import ENCODER, PLAIN_STEPS, POLICY, ManifestFields, TaskFields
from specpriv_jax.errors import SpecprivError
from specpriv_jax.models.onnx_io.conversion import to_onnx
from specpriv_jax.models.providers.base import Served
from specpriv_jax.pipeline.group import Task
from specpriv_jax.releases.fitted import Release

Array = jax.Array
_PROBES = 16


class Side(NamedTuple):
    """One folder of an export."""

    manifest: ManifestFields
    files: dict[str, bytes]


def version_for(task: Task) -> int:
    """The oldest bundle format that can hold the task's releases, so that most clients read it."""
    if len(task.members) > 1 or task.stack.lookup is not None:
        return 2
    served = task.provider.export()
    return 1 if served and isinstance(served.model, bytes) and served.output is None else 2


def client_side(task: Task, release: Release, version: int) -> Side:
    """Format 2 keeps an encoder that tasks share apart from the policy."""
    stack, policy = task.members[0].stack, release.policy

    def protect(images: Array) -> Array:
        return policy.protect(policy.encode(stack, images))

    if version > 1 and policy.shares_encoder:
        files = {ENCODER: task.encoder.export(), POLICY: _policy_graph(task, release)}
    else:
        files = {ENCODER: to_onnx(protect, task.probes, ("images", "values"))[0]}
    return Side(_client_manifest(task, release, version, files), files)


def server_side(task: Task, release: Release, version: int) -> Side:
    """Each task's graphs, from uploaded values to scores."""
    values = np.asarray(release.policy.protect(_encoded_probes(task, release)))
    files: dict[str, bytes] = {}
    entries = []
    for index, member in enumerate(task.members):
        entry, graphs = _steps(member, release, index, values, several=len(task.members) > 1)
        entries.append(entry)
        files |= graphs
    manifest = _manifest(task, release, version, "server", files)
    if version > 1:
        manifest["tasks"] = entries
    return Side(manifest, files)


def policy_file(manifest: ManifestFields, graph: bytes) -> bytes:
    """All that a client needs for this release, if it already holds the encoder."""
    return json.dumps({"manifest": manifest, "graph": base64.b64encode(graph).decode()}).encode()


def policy_bytes(task: Task, release: Release) -> int | None:
    """What a client that holds the encoder must fetch. None if it cannot be exported."""
    if not release.format.length:
        return None
    try:
        version = version_for(task)
        if version == 1 or not release.policy.shares_encoder:  # the two are one graph
            return len(client_side(task, release, version).files[ENCODER])
        files = {ENCODER: b"", POLICY: _policy_graph(task, release)}
    except SpecprivError:
        return None
    return len(policy_file(_client_manifest(task, release, version, files), files[POLICY]))


def _code_probes(task: Task) -> np.ndarray:
    shape = (_PROBES, task.members[0].stack.latent)
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _encoded_probes(task: Task, release: Release) -> Array | np.ndarray:
    if release.policy.shares_encoder:
        return _code_probes(task)
    return jax.jit(release.policy.encode)(task.members[0].stack, task.probes)


def _policy_graph(task: Task, release: Release) -> bytes:
    return to_onnx(lambda z: release.policy.protect(z), _code_probes(task), ("codes", "values"))[0]


def _steps(
    task: Task, release: Release, index: int, values: np.ndarray, several: bool
) -> tuple[TaskFields, dict[str, bytes]]:
    """One task's entry in the manifest, and its graphs by name."""
    stack, served = task.stack, task.provider.export(framed=task.stack.lookup is not None)
    decoder, model, scores = (f"{index}.{name}" if several else name for name in PLAIN_STEPS)
    entry = TaskFields(name=task.name, classes=list(task.classes), scores=scores)

    def stored_scores(sent: Array) -> Array:
        policy, own = release.policy.part(index, sent)
        return jax.nn.softmax(policy.answer(stack, own))

    if served is None:  # the model cannot come along, so its answers on the pictures do
        return entry, {scores: to_onnx(stored_scores, values, ("values", "scores"))[0]}

    def decode(sent: Array) -> Array:
        policy, own = release.policy.part(index, sent)
        return served.prepare(policy.restore(stack, own))

    graphs = {decoder: to_onnx(decode, values, ("values", "inputs"))[0], scores: _scores(served)}
    entry["decoder"] = decoder
    if isinstance(served.model, bytes):
        entry["model"], graphs[model] = model, served.model
    else:
        entry["endpoint"] = dict(served.model)
    if served.output is not None:
        entry["output"] = served.output
    return entry, graphs


def _scores(served: Served) -> bytes:
    outputs = np.random.default_rng(0).uniform(0.01, 0.99, (_PROBES, served.width))
    probes, names = outputs.astype(np.float32), ("outputs", "scores")
    return to_onnx(lambda x: jax.nn.softmax(served.logits(x)), probes, names)[0]


def _client_manifest(
    task: Task, release: Release, version: int, files: dict[str, bytes]
) -> ManifestFields:
    manifest = _manifest(task, release, version, "client", files)
    manifest["preprocessing"] = task.encoder.preprocessing.describe()
    if version > 1:
        manifest["tasks"] = [
            TaskFields(name=member.name, classes=list(member.classes)) for member in task.members
        ]
    return manifest


def _manifest(
    task: Task, release: Release, version: int, side: str, files: dict[str, bytes]
) -> ManifestFields:
    manifest = ManifestFields(
        format_version=version,
        side=side,
        task=task.name,
        release=release.name,
        upload=bundle.describe(release.format),
        files={name: hashlib.sha256(content).hexdigest() for name, content in files.items()},
    )
    if len(task.members) == 1:
        manifest["classes"] = list(task.classes)
    return manifest

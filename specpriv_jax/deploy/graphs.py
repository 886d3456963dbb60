"""A release as ONNX graphs: the client's, and the server's for each task."""

import base64
import functools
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
from specpriv_jax.nets import probing
from specpriv_jax.pipeline.group import Member, TaskGroup
from specpriv_jax.releases import abilities
from specpriv_jax.releases.abilities import OwnEncoder
from specpriv_jax.releases.fitted import Release

Array = jax.Array
_FORMAT_VERSION, _PROBES = 2, 16


class Side(NamedTuple):
    """One folder of an export."""

    manifest: ManifestFields
    files: dict[str, bytes]


def client_side(group: TaskGroup, release: Release) -> Side:
    """An encoder that all releases share is kept apart from the policy."""
    if isinstance(release.policy, OwnEncoder):
        files = {ENCODER: _own_encoder(group, release)}
    else:
        files = {ENCODER: group.encoder.export(), POLICY: _policy_graph(group, release)}
    return Side(_client_manifest(group, release, files), files)


def server_side(group: TaskGroup, release: Release) -> Side:
    """Each task's graphs, from uploaded values to scores."""
    policy, stack = release.policy, group.members[0].stack
    if isinstance(policy, OwnEncoder):
        values = policy.protect(jax.jit(policy.encode)(stack, _image_probes(group)))
    else:
        values = policy.protect(probing.codes(stack.latent, _PROBES))
    steps = [_steps(member, release, np.asarray(values)) for member in group.members]
    files = {name: graph for _, graphs in steps for name, graph in graphs.items()}
    return Side(_manifest(group, release, "server", files, [entry for entry, _ in steps]), files)


def policy_file(manifest: ManifestFields, graph: bytes) -> bytes:
    """All that a client needs for this release, if it already holds the encoder."""
    return json.dumps({"manifest": manifest, "graph": base64.b64encode(graph).decode()}).encode()


def policy_bytes(group: TaskGroup, release: Release) -> int | None:
    """What a client that holds the encoder must fetch. None if it cannot be exported."""
    if not release.format.length:
        return None
    try:
        if isinstance(release.policy, OwnEncoder):
            return len(_own_encoder(group, release))
        files = {ENCODER: b"", POLICY: _policy_graph(group, release)}
    except SpecprivError:
        return None
    return len(policy_file(_client_manifest(group, release, files), files[POLICY]))


def _image_probes(group: TaskGroup) -> np.ndarray:
    framing = group.encoder.preprocessing
    return probing.pictures((framing.size, framing.size, framing.channels), _PROBES)


def _own_encoder(group: TaskGroup, release: Release) -> bytes:
    def protect(images: Array) -> Array:
        return release.policy.protect(abilities.encode(release.policy, stack, images))

    stack = group.members[0].stack
    return to_onnx(protect, _image_probes(group), ("images", "values"))[0]


def _policy_graph(group: TaskGroup, release: Release) -> bytes:
    probes = probing.codes(group.encoder.network()[0].latent, _PROBES)
    return to_onnx(lambda z: release.policy.protect(z), probes, ("codes", "values"))[0]


def _steps(
    member: Member, release: Release, values: np.ndarray
) -> tuple[TaskFields, dict[str, bytes]]:
    """One task's entry in the manifest, and its graphs by name."""
    prefix = f"{member.place}." if len(member.group.members) > 1 else ""
    decoder, model, scores = (prefix + name for name in PLAIN_STEPS)
    entry = TaskFields(name=member.name, classes=list(member.task.classes), scores=scores)
    respond = functools.partial(release.policy.respond, member.responder)

    def stored_scores(sent: Array) -> Array:
        return jax.nn.softmax(respond(sent).logits())

    def decode(sent: Array) -> Array:
        return member.model.view.prepare(respond(sent).pictures(), not member.responder.decodes)

    if member.model.export is None:  # the model cannot come along, so its stored answers do
        return entry, {scores: to_onnx(stored_scores, values, ("values", "scores"))[0]}
    served = member.model.export()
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


def _client_manifest(group: TaskGroup, release: Release, files: dict[str, bytes]) -> ManifestFields:
    tasks = [TaskFields(name=task.name, classes=list(task.classes)) for task in group.tasks]
    manifest = _manifest(group, release, "client", files, tasks)
    manifest["preprocessing"] = group.encoder.preprocessing.describe()
    return manifest


def _manifest(
    group: TaskGroup, release: Release, side: str, files: dict[str, bytes], tasks: list[TaskFields]
) -> ManifestFields:
    manifest = ManifestFields(
        format_version=_FORMAT_VERSION,
        side=side,
        task=group.name,
        release=release.name,
        upload=bundle.describe(release.format),
        files={name: hashlib.sha256(content).hexdigest() for name, content in files.items()},
        tasks=tasks,
    )
    if len(tasks) == 1:
        manifest["classes"] = tasks[0]["classes"]
    return manifest

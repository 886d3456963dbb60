"""A run's code and its releases as methods to audit, and its task models as their server."""

import dataclasses
import functools
from typing import TypedDict

import jax
import jax.numpy as jnp
import numpy as np

from specpriv_jax.auditing.attacks import pixels
from specpriv_jax.auditing.attacks.pretrained import Lens
from specpriv_jax.auditing.attacks.views import as_payload
from specpriv_jax.auditing.methods.base import Method, Server
from specpriv_jax.auditing.report.schema import MethodReport
from specpriv_jax.auditing.sample import Sample
from specpriv_jax.client.wire import HEADER_BYTES
from specpriv_jax.deploy.graphs import policy_bytes
from specpriv_jax.engine.inference import map_rows
from specpriv_jax.models.providers.base import Provider
from specpriv_jax.nets.layers import as_float
from specpriv_jax.nets.stack import Stack
from specpriv_jax.pipeline.group import Task
from specpriv_jax.releases.fitted import Release, transmit

RECONSTRUCTION = "reconstruction"
_CHUNK = 256


class OnTheClient(TypedDict):
    """See `on_the_client`. A policy that cannot be exported has no size."""

    policy_bytes: int | None
    alone: np.ndarray


def server_of(task: Task, may_contact: bool) -> Server:
    """The task's models. Those at an address are asked only if the audit `may_contact` them."""
    providers = [member.provider for member in task.members]
    askable = all(p.can_be_asked and (may_contact or not p.is_remote) for p in providers)

    def ask(pictures: np.ndarray) -> np.ndarray:
        return np.stack([_ask(provider, pictures) for provider in providers], axis=1)

    def answers(rows: np.ndarray) -> np.ndarray:
        return np.stack([member.teacher_logits(rows).argmax(1) for member in task.members], axis=1)

    cheap = all(member.stack.lookup is None for member in task.members)
    networks = tuple(provider.network() for provider in providers) if cheap else ()
    originals = any(provider.sees_originals for provider in providers)
    return Server(ask if askable else None, networks, answers, originals)


def own_lenses(task: Task, sample: Sample) -> list[Lens]:
    """The releases' own encoder as an attacker's network, if it is a pretrained one."""
    if task.encoder.decodes:
        return []
    framing, rows = task.encoder.preprocessing, sample.rows
    lens = Lens(
        task.encoder.stage.hash,
        (framing.size, framing.size, framing.channels),
        lambda pictures: map_rows(_codes, task.members[0].stack, pictures),
        lambda: np.hstack([task.encoder.features(rows), task.codes(rows)]),
    )
    return [lens]


def reconstruction(task: Task, sample: Sample) -> Method:
    """An upload of the whole code."""
    stack, codes = task.members[0].serving_stack, functools.cache(lambda: task.codes(sample.rows))

    def answers() -> np.ndarray:
        return np.stack([one.answers(codes()[sample.parts.test]) for one in task.members], axis=1)

    size, dimensions = HEADER_BYTES + 4 * stack.latent, list(range(stack.latent))
    return Method(
        RECONSTRUCTION,
        RECONSTRUCTION,
        {"params": {}, "upload_bytes": size, "kept_dims": dimensions},
        codes,
        payload=lambda: as_payload(codes()),
        answers=answers,
        pictures=lambda places: map_rows(_picture_bytes, stack, codes()[places]),
        decoded=True,
        shared=stack.lookup is None,  # a lookup's pictures are chosen for the task
    )


def released(task: Task, sample: Sample, release: Release) -> Method:
    """What the server reads from a release's uploads."""
    policy = release.policy
    received = functools.cache(lambda: transmit(release.format, release.values(task, sample.rows)))
    facts: MethodReport = {"params": release.params, "upload_bytes": release.format.size}
    if policy.kept_dims is not None:
        facts["kept_dims"] = list(policy.kept_dims)
    method = Method(
        release.name,
        release.key,
        facts,
        lambda: policy.features(received()),
        payload=lambda: as_payload(received()),
        answers=lambda: release.answers(task, received()[sample.parts.test]),
        pictures=lambda places: release.pictures(task, received()[places]),
        decoded=True,
        hide=release.config.hide,
    )
    if (code := policy.carrier_code) is None:
        return method

    def carrier() -> np.ndarray:
        picture = map_rows(_picture_bytes, task.members[0].serving_stack, np.asarray(code)[None])
        return pixels.resized(picture, sample.dataset.images.shape[1:])[0]

    return dataclasses.replace(method, carrier=carrier)


def on_the_client(task: Task, sample: Sample, release: Release) -> OnTheClient:
    """What the client must fetch for a release, and its classes (test images, tasks) unaided."""
    alone = release.client_alone(task, sample.rows[sample.parts.test])
    return {"policy_bytes": policy_bytes(task, release), "alone": alone}


def _ask(provider: Provider, pictures: np.ndarray) -> np.ndarray:
    if provider.is_remote:  # batches of one shape would send it copies
        parts = np.split(pictures, range(_CHUNK, len(pictures), _CHUNK))
        logits = [provider.ask(pixels.resized(part, provider.picture_shape)) for part in parts]
        return np.concatenate(logits).argmax(1)
    classify, params = provider.network()
    return map_rows(classify, params, pictures).argmax(1)


def _codes(stack: Stack, pictures: jax.Array) -> jax.Array:
    return stack.encode(as_float(pictures))[0]


def _picture_bytes(stack: Stack, z: jax.Array) -> jax.Array:
    return (stack.decode(z) * 255).round().astype(jnp.uint8)

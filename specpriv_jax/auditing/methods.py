"""A run's references and releases as methods to audit."""

import dataclasses
import functools
import random
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from specpriv_jax.auditing.pixels import PixelBasis
from specpriv_jax.auditing.subject import Method, Subject
from specpriv_jax.client.wire import HEADER_BYTES, UploadFormat
from specpriv_jax.engine.inference import map_rows
from specpriv_jax.nets.stack import Stack
from specpriv_jax.release.indicator import IndicatorPolicy
from specpriv_jax.release.record import Release, protect
from specpriv_jax.settings.parse import to_plain
from specpriv_jax.training.context import Context, Sample


def raw(
    subject: Subject, basis: Callable[[], PixelBasis], answers: Callable | None = None
) -> Method:
    size = subject.dataset.images[0].size
    return Method(
        "raw", "raw", {}, size, lambda: basis().scores, answers, subject.images,
        from_pixels=True, shared=True,
    )  # fmt: skip


def label_only(subject: Subject, key: object, classes: Callable[[], np.ndarray]) -> Method:
    """The floor: an upload of nothing but the task's answer for each row."""
    return Method(
        "label_only",
        ["label_only", key],
        {},
        None,
        lambda: one_hot(classes()),
        lambda: classes()[subject.parts.test],
    )


def one_hot(values: np.ndarray) -> np.ndarray:
    return (values[:, None] == np.unique(values)[None]).astype(np.float32)


def transmit(wire: UploadFormat, values: np.ndarray) -> np.ndarray:
    """What the server reads of each row. The randomiser is seeded, for repeatability."""
    rng = random.Random(0)
    return np.stack([wire.unpack(wire.pack(row, rng)) for row in values])


def decode_bytes(stack: Stack, z: jax.Array) -> jax.Array:
    return (stack.decode(z) * 255).round().astype(jnp.uint8)


@dataclasses.dataclass(frozen=True)
class RunMethods:
    context: Context
    subject: Subject

    @functools.cached_property
    def sample(self) -> Sample:
        return self.context.observe(self.subject.rows)

    @functools.cached_property
    def releases(self) -> dict[str, Release]:
        return {name: self.context.models.release(name) for name in self.context.config.releases}

    def raw_answers(self) -> np.ndarray:
        return self.sample.teacher.argmax(1)

    def pictures(self, z: np.ndarray) -> np.ndarray:
        return map_rows(decode_bytes, self.context.stack, np.asarray(z, np.float32))

    def reconstruction(self) -> Method:
        latent = self.context.config.autoencoder.latent
        return Method(
            "reconstruction",
            ["reconstruction", self.context.models.run.autoencoder.hash],
            {},
            HEADER_BYTES + 4 * latent,
            lambda: self.sample.mean,
            lambda: self.context.answers(self.sample.mean[self.subject.parts.test]),
            lambda places: self.pictures(self.sample.mean[places]),
            kept_dims=list(range(latent)),
            shared=True,
        )

    def release(self, release: Release) -> Method:
        context, policy = self.context, release.policy

        @functools.cache
        def received() -> np.ndarray:
            networks = (context.stack, policy)
            values = map_rows(protect, networks, context.dataset.images, self.subject.rows)
            return transmit(release.format, values)

        def codes(places: np.ndarray | slice) -> np.ndarray:
            return np.asarray(policy.latent(jnp.asarray(received()[places])))

        def uploads() -> np.ndarray:
            if isinstance(policy, IndicatorPolicy):
                return codes(slice(None))[:, list(policy.kept)]
            answer, level = np.divmod(received()[:, 0], policy.quantiser.levels)
            return one_hot(answer) * (1 + level[:, None].astype(np.float32))

        settings = to_plain(release.config)
        applicable = ["kind", "epsilon", "hide"]
        if isinstance(policy, IndicatorPolicy):
            applicable += ["psi", "count", "max_dims", "bits"]
            applicable += ["ranking"] * (settings["psi"] is None)
            applicable += ["tolerance"] * (settings["psi"] is None and settings["count"] is None)
        params = {key: settings[key] for key in applicable if settings[key] not in (None, [])}
        stored = ("bits", "carrier", "scores", "warnings", "validation_balanced_accuracy")
        params |= {key: release.results[key] for key in stored if key in release.results}
        method = Method(
            release.name,
            ["release", release.results["policy_hash"], release.config.hide],
            params,
            release.format.size,
            uploads,
            lambda: context.answers(codes(self.subject.parts.test)),
            lambda places: self.pictures(codes(places)),
            hide=release.config.hide,
            kind="release",
        )
        if not isinstance(policy, IndicatorPolicy):
            return method
        return dataclasses.replace(
            method,
            kept_dims=list(policy.kept),
            carrier=lambda: self.pictures(np.asarray(policy.carrier)[None])[0],
        )

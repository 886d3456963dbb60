"""Utility and leakage on test data as a release's dimensions, bits or epsilon vary."""

import functools
import math

import numpy as np

from specpriv_jax.auditing import baselines, noise
from specpriv_jax.auditing.auditor import Auditor
from specpriv_jax.auditing.leakage import Figures, utility
from specpriv_jax.auditing.methods import RunMethods, transmit
from specpriv_jax.client.wire import HASH_BYTES, UploadFormat
from specpriv_jax.console import progress
from specpriv_jax.engine.inference import map_rows
from specpriv_jax.release import selection, tuned
from specpriv_jax.release.record import Release
from specpriv_jax.settings.checks import fewest_bits
from specpriv_jax.settings.schema import MAX_TUNED_BITS, ReleaseConfig
from specpriv_jax.training import indicator_release, tuned_release

_EPSILONS = (0.25, 0.5, 1, 2, 3, 4, 6, 8)
_EXTRA_BITS = 5


def by_dimensions(auditor: Auditor, methods: RunMethods) -> list[Figures]:
    """The Indicator's best dimensions, on the better carrier, against an MLP attacker."""
    context, test = methods.context, auditor.subject.parts.test
    phase = context.models.folder.indicator
    config = context.config.releases.get("indicator", ReleaseConfig())
    ranked = functools.cache(lambda: indicator_release.ranking(context, config))
    active = int((np.array(phase.results["kl"]) >= selection.COLLAPSED_KL).sum())
    counts = [n for n in range(1, min(active, 32) + 1) if active <= 10 or not n & (n - 1)]

    def point(count: int) -> Figures:
        policy = indicator_release.candidate(context, ReleaseConfig(), ranked()[:count]).policy
        uploads = methods.sample.mean[:, ranked()[:count]]
        figures = utility(auditor.truth[test], context.answers(policy.latent(uploads[test])))
        return {"dimensions": count} | figures | auditor.excess(uploads, ("mlp",))

    points = []
    with progress("dimensions curve", len(counts)) as bar:
        for count in counts:
            key = [phase.hash, config.ranking, count]
            points.append(auditor.memo("dimensions", key, functools.partial(point, count)))
            bar.update()
    return points


def by_bits_and_epsilon(auditor: Auditor, methods: RunMethods, release: Release) -> Figures:
    """A tuned encoder under other caps. A codeword's class is the answer that the server gives."""
    context, subject, test = methods.context, auditor.subject, auditor.subject.parts.test
    assert isinstance(release.policy, tuned.TunedPolicy)
    networks, images = (context.stack, release.policy.student), context.dataset.images
    logits = map_rows(tuned.logits_of, networks, images, subject.rows)
    held = map_rows(tuned.logits_of, networks, images, context.validation.rows)
    classes = len(context.models.classes)

    def point(indices: np.ndarray, levels: int) -> Figures:
        figures = utility(auditor.truth[test], indices[test] // levels)
        return figures | auditor.excess(indices[:, None].astype(np.float32), ())

    curves: Figures = {"bits": [], "epsilon": []}
    fewest = fewest_bits(classes)
    for bits in range(fewest, min(fewest + _EXTRA_BITS, MAX_TUNED_BITS + 1)):
        quantiser = tuned_release.quantiser_for(context, release.config, held, bits)
        indices = np.asarray(quantiser(logits))
        curves["bits"].append({"bits": bits} | point(indices, quantiser.levels))
        for epsilon in _EPSILONS * (quantiser.levels == 1):
            wire = UploadFormat(bytes(HASH_BYTES), 1, (classes,), epsilon)
            sent = transmit(wire, indices[:, None])[:, 0]
            curves["epsilon"].append({"epsilon": epsilon} | point(sent, 1))
    curves["noise"] = []
    for baseline in noise.BASELINES:
        answers = baselines.noisy(subject, context.stack, baseline).answers
        assert answers is not None
        described = {"name": baseline.name} | baseline.params(math.prod(images.shape[1:]))
        curves["noise"].append(described | utility(auditor.truth[test], answers()))
    return curves

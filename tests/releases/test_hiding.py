"""`hide` on the kinds that upload an index."""

import numpy as np
import pytest
from scipy import stats
from tiny_backbones import write_dinov2

import specpriv_jax
from specpriv_jax import SpecprivError
from specpriv_jax.client import Client
from specpriv_jax.releases import parity

SETTINGS = {
    "preset": "photos",
    "data": {"size": 28, "validation_fraction": 0.3},
    "releases": {"indicator": None},
    "audit": {"encoder": None},
}


@pytest.mark.parametrize(("count", "expected"), [(14, False), (15, True)])
def test_uneven_is_fishers_exact_test(count, expected):
    table = [[count, 20 - count], [5, 15]]
    truth, outcomes = np.divmod(np.repeat(range(4), np.ravel(table)), 2)
    assert (stats.fisher_exact(table).pvalue < 0.005) == expected
    assert parity.uneven(outcomes, truth[:, None], 2).all() == expected


def test_a_difference_by_chance_is_left_alone():
    shifted = 0
    for seed in range(200):
        generator = np.random.default_rng(seed)
        groups, scores = generator.integers(0, 2, (40, 1)), generator.random((40, 2))
        shifted += parity.equalise(scores, groups - 0.5, groups).any()
    assert shifted <= 2


def stripes(count, seed=0):
    """Thirds that show two tasks, and a group in which they agree. `top` says nothing of it."""
    generator = np.random.default_rng(seed)
    top, bottom = generator.integers(0, 2, (2, count))
    levels = np.stack([top, bottom, top ^ bottom], 1) * 110 + generator.normal(70, 12, (count, 3))
    images = levels.repeat(10, 1)[:, :, None, None] + generator.normal(0, 6, (count, 30, 30, 3))
    labels = {"top": top, "bottom": bottom, "group": top ^ bottom}
    return {"images": images.clip(0, 255).astype(np.uint8), "labels": labels}


def brightness_of(rows):
    return lambda images: 20 * (np.asarray(images)[:, rows].mean((1, 2, 3)) - 0.49)


@pytest.fixture
def settings(tmp_path):
    encoder = {"size": 28, "features": 4, "spectrum": 4, "band": 4}
    return SETTINGS | {"encoder": encoder | {"source": str(write_dinov2(tmp_path / "net", seed=0))}}


def test_protections_follow_into_a_joint_upload_that_hides_as_a_whole(settings, tmp_path):
    run, data = tmp_path / "run", stripes(500)
    careful = {"kind": "projected", "hide": "group", "epsilon": 9, "bits": 2}
    first = {"releases.careful": careful, "default_release": "careful"}
    for task, rows, changes in (("top", slice(0, 8), first), ("bottom", slice(10, 17), {})):
        options = {"data": data, "task": task, "task_model": brightness_of(rows)}
        alone = specpriv_jax.train(settings, run, overrides=changes, **options)
        assert alone.release == "careful" and alone.config.releases["careful"].epsilon == 9
    joint = specpriv_jax.train(settings, run, data=data, task=["top", "bottom"])
    assert joint.config.releases["careful"] == alone.config.releases["careful"]

    new = stripes(1000, seed=1)
    images, group = np.stack([*map(joint.preprocess, new["images"])]), new["labels"]["group"]

    def apart(release):
        sent = np.asarray(specpriv_jax.load(run, release=release).protect(images)) @ (1, 2)
        shares = [np.bincount(sent[group == n], minlength=4) / (group == n).sum() for n in (0, 1)]
        return np.abs(np.subtract(*shares)).sum() / 2

    assert apart("careful") < 0.25 and apart("projected") > 0.95
    specpriv_jax.export(run, tmp_path / "service", force=True)
    client = Client(tmp_path / "service/client")
    sent = [client.encode(image) for image in new["images"][:100]]
    assert np.mean(sent == np.asarray(joint.protect(images[:100]))) > 0.9


@pytest.mark.parametrize("kind", ["projected", "scrubbed"])
def test_too_few_photos_are_refused_before_any_training(settings, tmp_path, kind):
    hiding = {"releases.projected": {"kind": kind, "hide": "group"}}
    options = {"data": stripes(80), "task": "top", "task_model": brightness_of(slice(0, 8))}
    with pytest.raises(SpecprivError, match="too few photos to tell what gives group away"):
        specpriv_jax.train(settings, tmp_path / "run", overrides=hiding, **options)
    assert not list(tmp_path.rglob("phase.json"))

import dataclasses
import shutil

import numpy as np
import pytest
from support import dataset_of, splits_of

from specpriv_jax.auditing import cache
from specpriv_jax.auditing.attacks import ATTACKERS
from specpriv_jax.auditing.attacks.table import TableAttacker
from specpriv_jax.auditing.auditor import Auditor, Examination
from specpriv_jax.auditing.cache import Cache
from specpriv_jax.auditing.methods.base import Method
from specpriv_jax.auditing.sample import Sample
from specpriv_jax.settings.audit import AuditConfig

SECRET = np.arange(400) % 2
SAMPLE = Sample(dataset_of({"secret": SECRET}), splits_of(200, 50, 50, 100), AuditConfig())


def merit(folder, key="same"):
    """The validation AUC of an upload that is the secret itself."""
    auditor = Auditor(SAMPLE, cache=Cache.of(folder, SAMPLE))
    method = Method("upload", key, {}, lambda: np.float32(SECRET)[:, None])
    return Examination(auditor, method).attacked()["evidence"]["by_label"]["merit"][0]


def test_a_stronger_attacker_is_not_served_the_weaker_ones_result(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(ATTACKERS, "table", TableAttacker(smoothing=1e30))
        assert merit(tmp_path) == 0.5
    assert merit(tmp_path) == 1
    monkeypatch.delattr(TableAttacker, "fit")
    assert merit(tmp_path) == 1
    with pytest.raises(AttributeError):
        merit(tmp_path, key=None)


def test_every_cause_changes_the_key(tmp_path, monkeypatch):
    changed = {
        "encoder": "a/b",
        "private": ("secret",),
        "pan": {},
        **{name: 7 for name in ("size", "cnn_steps", "cloak_steps", "pan_epochs", "pan_width")},
        **{"max_examples": 9999, "min_positives": 3},
    }
    assert {*changed, "resamples"} == {field.name for field in dataclasses.fields(AuditConfig)}
    others = [{"config": AuditConfig(**{name: value})} for name, value in changed.items()]
    others += [
        {"splits": splits_of(200, 60, 40, 100)},
        {"dataset": dataset_of({"secret": 1 - SECRET})},
        {"dataset": dataset_of({"renamed": SECRET})},
        {"dataset": dataclasses.replace(SAMPLE.dataset, fingerprint="other pixels")},
    ]
    caches = [Cache.of(tmp_path, dataclasses.replace(SAMPLE, **other)) for other in others]
    plain = Cache.of(tmp_path, SAMPLE)
    resampled = dataclasses.replace(SAMPLE, config=AuditConfig(resamples=20))
    assert Cache.of(tmp_path, resampled) == plain
    caches += [plain, Cache.of(tmp_path, SAMPLE, "another model")]
    monkeypatch.setattr(cache, "_code", lambda home: "edited")
    caches.append(Cache.of(tmp_path, SAMPLE))
    assert len({each.path("attack", "key") for each in caches}) == len(caches)


@pytest.mark.parametrize(
    "part", ["auditing/attacks", "client", "engine/backend", "nets", "paper", "phases", "releases"]
)
def test_an_edit_to_any_code_that_measures_changes_the_key(tmp_path, monkeypatch, part):
    before = Cache.of(tmp_path, SAMPLE)
    same, edited = (
        shutil.copytree(cache._PACKAGE, tmp_path / name, ignore=shutil.ignore_patterns("*.pyc"))
        for name in ("same", "edited")
    )
    module = max((edited / part).glob("*.py"))  # fails if the part has moved
    module.write_text(module.read_text("utf-8") + "# edited\n", "utf-8")
    for home, is_kept in ((same, True), (edited, False)):
        monkeypatch.setattr(cache, "_PACKAGE", home)
        assert (Cache.of(tmp_path, SAMPLE) == before) == is_kept


def test_any_damage_to_a_file_gives_the_right_result(tmp_path):
    kept, result = Cache(tmp_path), {"a": {"scores": np.arange(50.0), "name": "x"}, "none": {}}
    kept("kind", "key", lambda: result)
    path = kept.path("kind", "key")
    whole = path.read_bytes()
    damaged = [whole[:at] + b"\xff" * 9 + whole[at + 9 :] for at in range(0, len(whole), 13)]
    for content in (whole, b"", whole[:100], *damaged):
        path.write_bytes(content)
        np.testing.assert_equal(kept("kind", "key", lambda: result), result)

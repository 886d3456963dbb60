import json

import pytest

from specpriv_jax import SpecprivError
from specpriv_jax.client import manifest
from specpriv_jax.client.preprocess import Preprocessing

WHOLE = {
    "format_version": 1,
    "side": "client",
    "classes": ["no", "yes"],
    "files": {},
    "upload": {"policy_hash": "00" * 8, "length": 1, "radices": [2], "epsilon": None},
    "preprocessing": {"size": 28, "channels": 3, "crop": 0.9, "crop_center_y": 0},
}


def read(folder, text):
    (folder / "manifest.json").write_text(text)
    return manifest.read(folder / "manifest.json")


def test_a_manifest_without_a_preprocessing_version_has_the_first(tmp_path):
    found = read(tmp_path, json.dumps(WHOLE)).preprocessing
    assert found == Preprocessing(28, 3, 0.9, 0, version=1)
    assert found.describe() == WHOLE["preprocessing"]


@pytest.mark.parametrize("value", ["0.9", -1, 1e9, True, [[]], float("nan")])
def test_any_damaged_value_is_named(tmp_path, value):
    damaged = [WHOLE | {key: value} for key in WHOLE if (key, value) != ("format_version", True)]
    for section in ("upload", "preprocessing"):
        damaged += [WHOLE | {section: WHOLE[section] | {key: value}} for key in WHOLE[section]]
    for fields in damaged:
        with pytest.raises(SpecprivError, match=r"manifest\.json"):
            read(tmp_path, json.dumps(fields))


def test_a_crop_that_would_overflow_is_named(tmp_path):
    fields = WHOLE | {"preprocessing": WHOLE["preprocessing"] | {"crop": 1e-320}}
    with pytest.raises(SpecprivError, match="crop must be"):
        read(tmp_path, json.dumps(fields))


@pytest.mark.parametrize("text", ["", "[]", "{}", "[" * 100_000], ids=len)
def test_rubbish_is_named(tmp_path, text):
    with pytest.raises(SpecprivError, match=r"manifest\.json is damaged"):
        read(tmp_path, text)

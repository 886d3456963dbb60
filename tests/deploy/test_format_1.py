"""The stored run, bundles and answers are never regenerated: a new format adds its own."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import specpriv_jax
from specpriv_jax.client import Client
from specpriv_jax.data import sprites
from specpriv_jax.deploy.server.pipeline import Pipeline

PHOTOS = np.stack(list(sprites.read(28, 6).images()))[..., None]


@pytest.mark.parametrize("release", ["indicator", "tuned"])
def test_bundles_and_imported_models_of_format_1_still_open(tmp_path, release):
    shutil.unpack_archive(Path(__file__).with_name("format_1.zip"), tmp_path)
    expected = json.loads((tmp_path / "expected.json").read_text())[release]
    server, client = Pipeline(tmp_path / release / "server"), Client(tmp_path / release / "client")
    run = specpriv_jax.load(tmp_path / "run", release=release)
    values = np.stack([server.bundle.format.unpack(bytes.fromhex(x)) for x in expected["uploads"]])
    np.testing.assert_allclose(
        [run.from_bytes(client.protect(x)) for x in PHOTOS], values, atol=1e-3
    )
    np.testing.assert_allclose(server(values), expected["scores"], atol=1e-3)
    np.testing.assert_allclose(run.classify(PHOTOS), expected["logits"], atol=1e-3)

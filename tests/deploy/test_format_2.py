"""A run on a pretrained encoder, and its bundles of format 2. They are never regenerated."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import serving

import specpriv_jax
from specpriv_jax.client import Client, Ledger
from specpriv_jax.deploy.server.app import create_app

TASKS = ["warm", "bright"]


@pytest.mark.parametrize("release", ["indicator", "projected", "scrubbed"])
def test_bundles_of_format_2_and_their_run_still_open(tmp_path, monkeypatch, release):
    shutil.unpack_archive(Path(__file__).with_name("format_2.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)  # the run names its weights as ./net
    expected = json.loads(Path("expected.json").read_text())[release]
    run = specpriv_jax.load("run", task=TASKS, release=release)
    client = Client(f"{release}/client", policy=f"{release}/server/policy.json")
    with serving(create_app(Path(release, "server"))) as port:
        for photo, stored in expected.items():
            upload = bytes.fromhex(stored["upload"])
            values = run.from_bytes(upload)
            np.testing.assert_allclose(run.from_bytes(client.protect(photo)), values, atol=0.01)
            np.testing.assert_allclose(run.protect(run.preprocess(photo)), values, atol=0.1)
            answers = client.send(upload, f"http://127.0.0.1:{port}")["answers"]
            for task in TASKS:
                scores = stored["answers"][task]["scores"]
                np.testing.assert_allclose(answers[task]["scores"], scores, atol=1e-3)


def test_a_stored_ledger_still_counts(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format_2.zip"), tmp_path)
    ledger = Ledger(tmp_path / "uploads.ledger", total_bits=40)
    client = Client(tmp_path / "indicator/client", ledger=ledger)
    client.protect(tmp_path / "photos/001.png")
    with pytest.raises(specpriv_jax.SpecprivError, match="Nothing was sent"):
        client.protect(tmp_path / "photos/000.png")

"""A run with a dictionary, and its bundles of format 3. They are never regenerated."""

import json
import shutil
from pathlib import Path

import numpy as np
from support import serving

import specpriv_jax
from specpriv_jax.client import Client
from specpriv_jax.deploy.server.app import create_app

TASKS = ["warm", "bright"]


def test_bundles_of_format_3_and_their_run_still_open(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("format_3.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)  # the run names its weights as ./net
    run = specpriv_jax.load("run", task=TASKS, release="concepts")
    clients = [Client("concepts/client", policy=x) for x in (None, "concepts/server/policy.json")]
    with serving(create_app(Path("concepts/server"))) as port:
        for photo, stored in json.loads(Path("expected.json").read_text()).items():
            upload = bytes.fromhex(stored["upload"])
            assert [client.protect(photo) for client in clients] == [upload, upload]
            assert run.to_bytes(run.protect(run.preprocess(photo))) == upload
            answers = clients[0].send(upload, f"http://127.0.0.1:{port}")["answers"]
            for task in TASKS:
                scores = stored["answers"][task]["scores"]
                np.testing.assert_allclose(answers[task]["scores"], scores, atol=1e-3)

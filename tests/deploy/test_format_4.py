"""Compact clients of format 4 and their servers, less their code. They are never regenerated."""

import json
import shutil
from pathlib import Path

from support import serving

from specpriv_jax.client import Client
from specpriv_jax.deploy.server.app import create_app


def test_bundles_of_format_4_still_open(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("format_4.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)
    with serving(create_app("projected/server", "concepts/server")) as port:
        for release, photos in json.loads(Path("expected.json").read_text()).items():
            client = Client(f"{release}/client")
            assert photos["stranger.png"]["upload"] is None
            for photo, stored in photos.items():
                explained = client.explain(photo)
                assert explained["upload"] == stored["upload"]
                assert [x["caption"] for x in explained["concepts"]] == stored["captions"]
                assert client.predict(photo, f"http://127.0.0.1:{port}")["label"] == stored["label"]

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import TINY

import specpriv_jax
from specpriv_jax.deploy import protecting
from specpriv_jax.deploy.protecting import protect_files


def saved(run, files):
    for file, image in zip(files, run.split("test").images, strict=False):
        Image.fromarray(image[..., 0]).save(file)
    return files


def test_long_names_get_their_own_private_uploads_and_views(trained, tmp_path):
    run, out = specpriv_jax.load(trained, release="indicator"), tmp_path / "out"
    files = saved(run, [tmp_path / f"{'é' * 125}{number}.png" for number in range(3)])
    out.mkdir()
    out.chmod(0o755)
    assert protect_files(run, [tmp_path / "gone.png", *files], out) == 1
    uploads = sorted(out.glob("*.upload"), key=lambda path: ("-" in path.name, path.name))
    for upload, file in zip(uploads, files, strict=True):
        values = run.from_bytes(upload.read_bytes())
        np.testing.assert_allclose(values, run.protect(run.preprocess(file)), atol=1e-4)
        view = Image.open(upload.with_suffix(".png"))
        np.testing.assert_allclose(view, run.restore(values)[..., 0] * 255, atol=0.6)
    assert {path.stat().st_mode & 0o777 for path in out.iterdir()} == {0o600}
    assert out.stat().st_mode & 0o777 == 0o755


def test_a_view_on_somebodys_picture_is_not_written(trained, tmp_path):
    changes = {"releases.sampled": {"count": 1, "carrier": "sample"}, "default_release": "sampled"}
    run = specpriv_jax.train(TINY, shutil.copytree(trained, tmp_path / "run"), overrides=changes)
    assert protect_files(run, saved(run, [tmp_path / "a.png"]), tmp_path / "out") == 0
    assert os.listdir(tmp_path / "out") == ["a.upload"]


@pytest.mark.parametrize("name", ["a", "x" * 250 + "{}"], ids=["equal", "equal-once-shortened"])
def test_naming_many_files_of_one_name_takes_a_few_tries_each(name, monkeypatch):
    tries = []
    monkeypatch.setattr(protecting, "folded", lambda text: tries.append(text) or text.lower())
    stems = protecting._Stems(["A-3"])
    found = {stems.claim(Path(f"{name.format(number)}.png")) for number in range(300)}
    assert len(found) == 300 and "a-3" not in found and len(tries) < 3000

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image
from support import command, phase_hashes

import specpriv_jax
from specpriv_jax.data import sprites

IMAGES = np.stack(list(sprites.read(28, 6).images()))[..., None]


def test_a_loaded_run_is_made_of_pure_functions(trained):
    run = specpriv_jax.load(trained, release="indicator")
    values = run.protect(IMAGES)
    np.testing.assert_array_equal(values, run.encode(IMAGES)[:, np.array(run.kept_dims)])
    np.testing.assert_allclose(jax.jit(jax.vmap(run.protect))(IMAGES), values, atol=1e-4)
    np.testing.assert_array_equal(run.from_bytes(run.to_bytes(values[0])), values[0])

    def score(images, params):
        return run.classify(run.restore(run.protect(images, params), params), params)[:, 0].sum()

    by_image, by_params = jax.jit(jax.grad(score, (0, 1)))(np.float32(IMAGES / 255), run.params)
    assert np.abs(by_image).max() > 0
    assert all(np.any(leaf) for leaf in jax.tree.leaves(by_params["autoencoder"]["decoder"]))


def test_protect_writes_what_the_server_would_decode(trained, tmp_path, capsys):
    photos, out = tmp_path / "photos", tmp_path / "out"
    (photos / "more").mkdir(parents=True)
    Image.fromarray(IMAGES[0, ..., 0]).save(photos / "a.PNG")
    Image.fromarray(IMAGES[1, ..., 0]).save(photos / "more/a.png")
    (photos / "broken.jpg").write_text("not a picture")
    (photos / ".DS_Store").write_text("")
    assert command("protect", trained, photos, "--out", out, "--release", "indicator") == 2
    assert "broken.jpg" in capsys.readouterr().err
    assert sorted(p.name for p in out.iterdir()) == ["a-2.png", "a-2.upload", "a.png", "a.upload"]
    run = specpriv_jax.load(trained, release="indicator")
    for stem, image in zip(("a", "a-2"), IMAGES, strict=False):
        values = run.from_bytes((out / f"{stem}.upload").read_bytes())
        np.testing.assert_allclose(values, run.protect(image), atol=1e-4)
        view = np.asarray(Image.open(out / f"{stem}.png"))
        np.testing.assert_allclose(view, 255 * run.restore(values)[..., 0], atol=0.6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train sprits --out {}/run", "Did you mean 'sprites'"),
        (
            "train sprites --out {}/run --task x --set data.max_images=50",
            "Known: orientation, scale",
        ),
        ("train mnist --out {}/run --data {}/absent", "absent does not exist"),
        ("evaluate {}/run", "is not a run"),
        ("protect {}/run {}/absent.png --out {}/out", "absent.png does not exist"),
    ],
)
def test_a_mistake_exits_with_2_and_leaves_nothing(tmp_path, capsys, arguments, message):
    assert command(*(word.format(tmp_path) for word in arguments.split())) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_folder_of_other_files_is_not_taken_over(tmp_path, capsys):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/mine.txt").write_text("precious")
    assert command("train", "sprites", "--out", tmp_path) == 2
    assert "not empty" in capsys.readouterr().err


@pytest.mark.parametrize("release", ["indicator", "tuned"])
def test_runs_and_uploads_of_format_1_still_open(tmp_path, release):
    """The stored run and its answers are never regenerated: a new format adds its own."""
    shutil.unpack_archive(Path(__file__).with_name("run_format_1.zip"), tmp_path)
    expected = json.loads((tmp_path / "expected.json").read_text())[release]
    run = specpriv_jax.load(tmp_path / "run", release=release)
    values = np.stack([run.from_bytes(bytes.fromhex(upload)) for upload in expected["uploads"]])
    np.testing.assert_allclose(run.protect(IMAGES), values, atol=1e-3)
    np.testing.assert_allclose(run.classify(run.restore(values)), expected["logits"], atol=1e-2)


def test_a_stored_run_trains_further_and_its_releases_keep_their_hashes(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("run_format_1.zip"), tmp_path)
    run, expected = tmp_path / "run", json.loads((tmp_path / "expected.json").read_text())
    before = phase_hashes(run)
    specpriv_jax.train({"releases.more": {"kind": "tuned", "bits": 3}}, run)
    after = phase_hashes(run)
    assert before.items() < after.items() and len(after) == len(before) + 1
    for release in ("indicator", "tuned"):
        upload, opened = (
            bytes.fromhex(expected[release]["uploads"][0]),
            specpriv_jax.load(run, release=release),
        )
        assert opened.upload_format.policy_hash == upload[1:9]


def test_protect_follows_the_tuned_encoder_in_params(trained):
    run = specpriv_jax.load(trained, release="tuned")
    params = jax.tree.map(lambda leaf: leaf, run.params)
    head = params["release"]["student"]["head"]
    head |= {"kernel": head["kernel"][:, ::-1], "bias": head["bias"][::-1]}
    np.testing.assert_array_equal(run.protect(IMAGES, params), 3 - run.protect(IMAGES))
    del params["release"]  # as programs that know only the other three keys pass it
    np.testing.assert_array_equal(run.protect(IMAGES, params), run.protect(IMAGES))


def test_forward_mode_agrees_with_reverse_mode(trained):
    run = specpriv_jax.load(trained, release="indicator")
    z = run.encode(IMAGES[0])

    def serve(z):
        return run.classify(run.decode(z))

    forward, reverse = jax.jit(jax.jacfwd(serve))(z), jax.jit(jax.jacrev(serve))(z)
    assert np.abs(forward).max() > 0
    np.testing.assert_allclose(forward, reverse, atol=1e-4)


def test_a_run_gives_its_splits(trained):
    run = specpriv_jax.load(trained)
    test, train = run.split("test"), run.split("train", limit=5)
    assert test.images.shape == (240, 28, 28, 1) and len(train.images) == 5
    assert not set(test.rows) & set(run.split("train").rows)
    assert test.classes["x_position"] == run.classes
    assert np.mean(run.classify(test.images).argmax(1) == test.labels["x_position"]) > 0.8
    with pytest.raises(specpriv_jax.SpecprivError, match="Did you mean 'validation'"):
        run.split("valid")

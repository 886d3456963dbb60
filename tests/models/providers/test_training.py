"""A model that says whether a sprite is on the right, on photos larger than the autoencoder's."""

import json
import shutil

import jax
import numpy as np
import onnx
import onnx.parser
import pytest
import yaml
from PIL import Image
from support import TINY, command, phase_hashes

import specpriv_jax
from specpriv_jax.client import Client
from specpriv_jax.data import sprites
from specpriv_jax.deploy.server.pipeline import Pipeline
from specpriv_jax.pipeline.layout import RunFolder
from specpriv_jax.settings.parse import merge

PHOTOS = np.stack(list(sprites.read(40, 400).images()))
SLOPE = np.linspace(-0.1, 0.1, 40, dtype=np.float32)
LOGITS = (PHOTOS / 255 * SLOPE[None, None]).sum((1, 2))
SETTINGS = merge(TINY, {"releases": {"indicator": None}, "indicator": {"max_steps": 20}})


class Stop(Exception):
    pass


def rightwards(images):
    return jax.nn.sigmoid((images[..., 0] * SLOPE[None, None]).sum((1, 2)))


def save_model(path, sign=1):
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 17]>
        g (float[1,1,40,40] x) => (float[1,1] y) {
            flat = Flatten(x)  logit = MatMul(flat, w)  y = Sigmoid(logit) }""")
    weights = np.tile(sign * SLOPE, 40)[:, None]
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, path)
    return path


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("own")
    (home / "photos").mkdir()
    rows = ["file,Right,Top"]
    for index, (photo, logit) in enumerate(zip(PHOTOS, LOGITS, strict=True)):
        Image.fromarray(photo).save(home / f"photos/{index:03}.png")
        rows.append(f"{index:03}.png,{logit > 0},{photo[:20].sum() > photo[20:].sum()}")
    (home / "photos/labels.csv").write_text("\n".join(rows))
    (home / "tiny.yaml").write_text(yaml.safe_dump(SETTINGS))
    options = ("--data", home / "photos", "--task", "right", "--out", home / "run")
    model = save_model(home / "model.onnx")
    assert command("train", home / "tiny.yaml", *options, "--task-model", model) == 0
    return home


def test_raw_answers_come_from_the_original_photos(home):
    logits = RunFolder(home / "run").task("Right").task_model.params()["answers"]
    unsaturated = np.abs(LOGITS) < 8
    np.testing.assert_allclose(np.diff(logits)[unsaturated, 0], LOGITS[unsaturated], atol=1e-2)


def test_the_export_answers_like_the_model_and_holds_it_unchanged(home, tmp_path):
    assert command("export", home / "run", "--out", tmp_path) == 0
    client, pipeline = Client(tmp_path / "client"), Pipeline(tmp_path / "server")
    answers = pipeline(np.stack([client.encode(photo) for photo in PHOTOS])).argmax(1)
    assert client.classes == ("no", "yes")
    assert np.mean(answers == (LOGITS > 0)) > 0.9
    assert (tmp_path / "server/task_model.onnx").read_bytes() == (home / "model.onnx").read_bytes()


def test_the_run_keeps_its_model_and_refuses_another(home, tmp_path, capsys):
    run = shutil.copytree(home / "run", tmp_path / "run")
    assert command("train", "sprites", "--out", run) == 0
    other = save_model(tmp_path / "other.onnx", -1)
    assert command("train", "sprites", "--out", run, "--task-model", other) == 2
    assert "contradicts finished work" in capsys.readouterr().err
    assert phase_hashes(run) == phase_hashes(home / "run")


def test_a_useless_model_is_noticed_before_any_training(home, tmp_path, capsys, monkeypatch):
    def stop(*_, **__):
        raise Stop

    monkeypatch.setattr("specpriv_jax.phases.autoencoder.init", stop)
    model = save_model(tmp_path / "model.onnx")
    with pytest.raises(Stop):
        specpriv_jax.train(
            SETTINGS,
            tmp_path / "run",
            data=home / "photos",
            task="Right",
            task_model=model,
            overrides={"task_model.scale": 1e-12},
        )
    said = capsys.readouterr().err
    assert "near or below chance" in said and "normalisation" in said and "`split` column" in said


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("task_model.size=32", "the model takes (40, 40)"),
        ("task_model.mean=[0.4,0.4,0.4]", "1 channel"),
        ("task_model.classes=[no,yes,maybe]", "2 different names"),
        ("task_model.output=softmax", "does not fit"),
        ("task=Rigth", "Did you mean 'Right'"),
    ],
)
def test_a_wrong_description_is_refused(home, tmp_path, capsys, flag, message):
    options = ("--data", home / "photos", "--task-model", home / "model.onnx")
    options += ("--set", "task=Right", "--set", flag)
    assert command("train", "folder", "--out", tmp_path / "run", *options) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_function_needs_no_labels(home, tmp_path):
    run = specpriv_jax.train(
        {}, tmp_path / "run", from_run=home / "run", task="side", task_model=rightwards,
        overrides={**SETTINGS, "task_model": {"size": 40, "classes": ["left", "right"]}},
    )  # fmt: skip
    report = specpriv_jax.audit(lambda images: images.mean(1), run)
    assert report["methods"]["raw"]["accuracy"] == 1
    results = json.loads((run.path / "tasks/side/releases/tuned/phase.json").read_text())["results"]
    assert run.classes == ("left", "right") and results["validation_balanced_accuracy"] > 0.85
    with pytest.raises(specpriv_jax.SpecprivError, match="function rightwards"):
        specpriv_jax.load(run.path, task="side")
    specpriv_jax.export(run, tmp_path / "out")
    scores = Pipeline(tmp_path / "out/server")(np.int32([[0], [1]]))
    np.testing.assert_allclose(scores, results["scores"], atol=1e-3)


def test_recorded_answers_are_served_and_need_no_passing_again(home, tmp_path):
    rows = [f"{index:03}.png,{'yes' if logit > 0 else 'no'}" for index, logit in enumerate(LOGITS)]
    (tmp_path / "answers.csv").write_text("\n".join(["file,answer", *rows]))
    options = ("--from", home / "run", "--task-model", tmp_path / "answers.csv")
    assert command("train", "sprites", "--out", tmp_path / "run", *options) == 0
    (tmp_path / "answers.csv").unlink()
    assert command("train", "sprites", "--out", tmp_path / "run") == 0
    assert command("export", tmp_path / "run", "--out", tmp_path / "out") == 0
    client, pipeline = Client(tmp_path / "out/client"), Pipeline(tmp_path / "out/server")
    answers = pipeline(np.stack([client.encode(photo) for photo in PHOTOS])).argmax(1)
    assert np.mean(answers == (LOGITS > 0)) > 0.9

import numpy as np
import pytest
from task_models import MEANS, PHOTOS, corpus_of, fitted, gradient_of, opened
from tiny_backbones import write_dinov2, write_resnet

from specpriv_jax import SpecprivError
from specpriv_jax.client.sessions import session_of
from specpriv_jax.models.onnx_io.runtime import run_model
from specpriv_jax.models.providers.probe import Probe


def test_a_probe_is_one_model_in_every_form(tmp_path):
    source, strongest = write_resnet(tmp_path / "net"), MEANS.argmax(1)
    truth = strongest + (strongest > 0)  # no photo is of class 1
    corpus = corpus_of(("red", "none", "green", "blue"), truth)
    model = fitted(Probe, tmp_path, corpus=corpus, source=source, size=(32,))
    answers = model.answers
    assert set(answers.argmax(1)) == {0, 2, 3}
    served = model.export()
    outputs = run_model(session_of(served.model, "model"), np.asarray(model.view.prepare(PHOTOS)))
    np.testing.assert_allclose(outputs, answers, atol=2e-3)
    np.testing.assert_allclose(model.ask(PHOTOS[:3]), answers[:3], atol=2e-3)


@pytest.mark.parametrize("truth", [MEANS.argmax(1), MEANS[:, 0] > 0.65], ids=["three", "rare"])
def test_the_layer_learns_what_the_features_hold(tmp_path, monkeypatch, truth):
    features = np.float32(MEANS * [[1, 1000, 0.001]] + 0.01)
    monkeypatch.setattr("specpriv_jax.models.providers.probe.features_of", lambda *_: features)
    corpus = corpus_of(tuple("abc"[: int(truth.max()) + 1]), truth)
    model = fitted(Probe, tmp_path, None, corpus, source=write_dinov2(tmp_path), size=(28,))
    answers = model.answers.argmax(1)
    assert min(np.mean(answers[truth == value] == value) for value in np.unique(truth)) > 0.85


def test_a_probe_has_gradients_and_refuses_other_weights(tmp_path, monkeypatch):
    write_dinov2(tmp_path / "net")
    monkeypatch.chdir(tmp_path)
    settings = {"source": "./net", "size": (28,)}
    fitted(Probe, tmp_path, **settings)
    monkeypatch.chdir(tmp_path / "stage")
    assert np.abs(gradient_of(opened(Probe, tmp_path, **settings))).min() > 0
    write_dinov2(tmp_path / "net", seed=1)
    with pytest.raises(SpecprivError, match="other weights"):
        opened(Probe, tmp_path, **settings).network(False)

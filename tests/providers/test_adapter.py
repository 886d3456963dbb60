import numpy as np
import pytest
from scipy import special

from specpriv_jax import SpecprivError
from specpriv_jax.data.records import Label
from specpriv_jax.data.sources import preprocessing_of
from specpriv_jax.providers.adapter import Function, Imported, View
from specpriv_jax.providers.opening import Opened
from specpriv_jax.settings.data import DataConfig
from specpriv_jax.settings.task_model import TaskModelConfig

DATA = DataConfig(size=32, channels=3, crop=0.9)
RAMP = np.linspace(0, 255, 120)
PHOTO = np.stack(np.broadcast_arrays(RAMP[:, None], RAMP[None], 50), -1).astype(np.uint8)


def view_of(**settings):
    return View.of(Function("f", abs), TaskModelConfig(**settings), DATA)


@pytest.mark.parametrize(
    "settings",
    [
        {"size": (48,)},
        {"size": (16,), "crop": 0.5, "crop_center_y": 0.4},
        {"size": (20, 40), "stretch": True},
    ],
)
def test_a_decoded_image_is_framed_like_the_original(settings):
    view = view_of(**settings)
    resampled = view.resample(preprocessing_of(DATA)(PHOTO)[None])[0]
    np.testing.assert_allclose(resampled * 255, view.cut(PHOTO), atol=3)


def test_normalisation_follows_the_models_channel_order():
    view = view_of(channel_order="bgr", scale=255, mean=(1, 2, 3), std=(2,))
    pixel = np.array([[[[11, 22, 33]]]], np.uint8)
    np.testing.assert_allclose(view.normalise(pixel).ravel(), [16, 10, 4], rtol=1e-6)


@pytest.mark.parametrize(
    ("kind", "outputs"),
    [
        ("logits", [5, 5 + np.log(4)]),
        ("logits", [np.log(4)]),
        ("softmax", [0.2, 0.8]),
        ("sigmoid", [0.8]),
    ],
)
def test_every_kind_of_output_gives_the_models_probabilities(kind, outputs):
    logits = Imported(None, view_of(), kind, (1, 0)).logits(np.float32([outputs]))
    np.testing.assert_allclose(special.softmax(logits, 1), [[0.8, 0.2]], atol=1e-6)


@pytest.mark.parametrize(
    ("names", "data", "expected"),
    [
        ((), ("cat", "dog"), (("cat", "dog"), [0, 1], [0, 1])),
        (("1", "0"), ("no", "yes"), (("no", "yes"), [1, 0], [0, 1])),
        (("plain", "striped"), ("no", "yes"), (("plain", "striped"), [0, 1], [0, 1])),
        (("Dog", "eel", "Cat"), ("cat", "dog"), (("Dog", "eel", "Cat"), [0, 1, 2], [2, 0])),
    ],
)
def test_outputs_are_matched_to_labels_by_name(names, data, expected):
    opened = Opened(None, view_of(classes=names), len(names) or 2)
    assert opened.align("pet", Label(np.zeros(0), data)) == expected


def test_a_mistyped_class_is_refused():
    with pytest.raises(SpecprivError, match="Did you mean 'dgo'"):
        Opened(None, view_of(classes=("dgo", "cat")), 2).align("pet", Label([], ("cat", "dog")))

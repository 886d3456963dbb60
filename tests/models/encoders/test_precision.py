"""`encoder.precision`, from the settings to the features."""

import jax
import numpy as np
import onnx
import pytest
from support import tiny_photos, write_photos
from tiny_backbones import write_resnet

import specpriv_jax
from specpriv_jax.models.pretrained.base import Backbone
from specpriv_jax.models.pretrained.features import embed
from specpriv_jax.settings.parse import merge


class Stop(Exception):
    pass


def train(folder, source, precision):
    settings = merge(tiny_photos(source), {"encoder": {"precision": precision}})
    specpriv_jax.train(settings, folder / "run", data=write_photos(folder / "photos"), task="warm")


def test_the_setting_reaches_the_network(tmp_path, monkeypatch):
    def report(backbone, *_):
        raise Stop(backbone.precision)

    monkeypatch.setattr("specpriv_jax.models.encoders.pretrained.features_of", report)
    with pytest.raises(Stop, match="tensorfloat32"):
        train(tmp_path, write_resnet(tmp_path / "net"), "tensorfloat32")


@pytest.mark.parametrize("precision", ["float32", "tensorfloat32"])
def test_jax_is_asked_for_it_whatever_its_default(precision):
    class Asking:
        width = 1

        def features(self, params, rgb):
            raise Stop(jax.config.jax_default_matmul_precision)

    backbone = Backbone("asking", 8, Asking(), {}, precision)
    with jax.default_matmul_precision("bfloat16"), pytest.raises(Stop) as stop:
        embed(backbone, np.zeros((1, 8, 8, 3), np.uint8))
    assert stop.value.args == (precision,)


def test_an_onnx_encoder_refuses_it_before_anything_is_written(tmp_path):
    text = "g (float[n, 3, 28, 28] x) => (float[n, 3, 28, 28] y) {y = Relu(x)}"
    graph = onnx.parser.parse_model('<ir_version: 9, opset_import: ["" : 18]>' + text)
    onnx.save(graph, tmp_path / "net.onnx")
    with pytest.raises(specpriv_jax.SpecprivError, match=r"encoder\.precision does not apply"):
        train(tmp_path, tmp_path / "net.onnx", "bfloat16")
    assert not (tmp_path / "run/run.json").exists()

import pickle
from pathlib import Path

import jax
import numpy as np
import onnx
import onnx.parser
import pytest

from specpriv_jax import SpecprivError
from specpriv_jax.client.sessions import run_session, session_of
from specpriv_jax.onnx_io import graph

GRAPHS = Path(__file__).with_name("graphs")
X = np.random.default_rng(0).random((3, 3, 32, 32), np.float32)


def written(tmp_path, body):
    text = (
        f'<ir_version: 9, opset_import: ["": 19]> g (float[2,3,32,32] x) => (float[] y) {{{body}}}'
    )
    onnx.save(onnx.parser.parse_model(text.replace("float[] y", "y")), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
@pytest.mark.parametrize("name", ["plain", "resnet", "mobilenet_v2", "mobilenet_v3"])
def test_values_and_gradients_match_onnxruntime(name, exporter):
    path = GRAPHS / f"{name}.{exporter}.onnx"
    network, session = graph.read(path), session_of(path.read_bytes(), name)

    def first(x):
        outputs = network(network.weights, x)
        return outputs[:, 0].sum(), outputs

    gradient, outputs = jax.jit(jax.grad(first, has_aux=True))(X)
    np.testing.assert_allclose(outputs, run_session(session, X), atol=1e-4)
    length = float(np.linalg.norm(gradient))
    step = 2e-3 * np.asarray(gradient) / length
    above, below = (run_session(session, X + sign * step)[:, 0].sum() for sign in (1, -1))
    assert (above - below) / 4e-3 == pytest.approx(length, rel=0.1)


@pytest.mark.parametrize(
    "body",
    [
        "y = MaxPool<kernel_shape=[2,3], strides=[3,2], pads=[1,0,1,0], ceil_mode=1>(x)",
        "y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1, "
        "count_include_pad=1>(x)",
        'y = AveragePool<kernel_shape=[2,4], strides=[1,3], auto_pad="SAME_LOWER">(x)',
        "a, b = Split<axis=1, num_outputs=2>(x)  c = Elu<alpha=0.5>(b)  y = Concat<axis=1>(c, a)",
    ],
)
def test_less_common_attributes_match_onnxruntime(tmp_path, body):
    path = written(tmp_path, body)
    expected = run_session(session_of(path.read_bytes(), "model"), X)
    np.testing.assert_allclose(jax.jit(graph.read(path))({}, X), expected, atol=1e-5)


def test_external_weights_are_read_and_missed(tmp_path):
    original, path = graph.read(GRAPHS / "resnet.dynamo.onnx"), tmp_path / "model.onnx"
    model = onnx.load(GRAPHS / "resnet.dynamo.onnx")
    onnx.save(model, path, save_as_external_data=True, location="weights.data")
    jax.tree.map(np.testing.assert_array_equal, graph.read(path).weights, original.weights)
    (tmp_path / "weights.data").unlink()
    with pytest.raises(SpecprivError, match=r"weights\.data"):
        graph.read(path)


def test_unsupported_operators_are_named(tmp_path):
    with pytest.raises(SpecprivError, match="operators Atan, Sinh"):
        graph.read(written(tmp_path, "a = Sinh(x)  y = Atan(a)")).require_operators()


def test_a_pickle_is_refused(tmp_path):
    (tmp_path / "model.pt").write_bytes(pickle.dumps({"weight": [1.0]}))
    with pytest.raises(SpecprivError, match=r"torch\.onnx\.export"):
        graph.read(tmp_path / "model.pt")

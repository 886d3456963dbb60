import pickle
from pathlib import Path

import jax
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from task_models import write_graph

from specpriv_jax import SpecprivError
from specpriv_jax.client.sessions import run_session, session_of
from specpriv_jax.models.onnx_io import graph
from specpriv_jax.models.onnx_io.operators import OPERATORS

GRAPHS = Path(__file__).with_name("graphs")
X = np.random.default_rng(0).random((3, 3, 32, 32), np.float32)


def written(tmp_path, body, opset=19):
    return write_graph(tmp_path / "model.onnx", body, "(float[2,3,32,32] x) => (y)", opset)


def constant(name, kind, *values):
    return f"{name} = Constant<value={kind}[{len(values)}] {{{', '.join(map(str, values))}}}>()  "


SCALES = constant("s", "float", 1, 1, 1.5, 4)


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


NODES = {
    "partial window": (
        19,
        "y = MaxPool<kernel_shape=[2,3], strides=[3,2], pads=[1,0,1,0], ceil_mode=1>(x)",
    ),
    "large window": (19, "y = MaxPool<kernel_shape=[9,9], strides=[5,5]>(x)"),
    "counted padding": (
        19,
        "y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1, "
        "count_include_pad=1>(x)",
    ),
    "same": (19, 'y = AveragePool<kernel_shape=[2,4], strides=[1,3], auto_pad="SAME_LOWER">(x)'),
    "huge window": (
        17,
        "y = AveragePool<kernel_shape=[1280,1280], strides=[1280,1280], ceil_mode=1>(x)",
    ),
    "split": (
        19,
        "a, b = Split<axis=1, num_outputs=2>(x)  c = Elu<alpha=0.5>(b)  y = Concat<axis=1>(c, a)",
    ),
    "old softmax": (11, "y = LogSoftmax<axis=2>(x)"),
    "new softmax": (13, "y = LogSoftmax<axis=2>(x)"),
    "old resize": (10, SCALES + 'y = Resize<mode="linear">(x, s)'),
    "old shrinking": (10, constant("s", "float", 1, 1, 0.6, 0.35) + "y = Resize(x, s)"),
    "old nearest": (9, constant("s", "float", 1, 1, 1.1, 2.5) + "y = Upsample(x, s)"),
    "linear": (19, SCALES + 'y = Resize<mode="linear">(x, , s)'),
    "corners": (
        19,
        SCALES
        + 'y = Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, , s)',
    ),
    "nearest": (19, SCALES + 'y = Resize<nearest_mode="floor">(x, , s)'),
    "response": (9, "a = LRN<size=3, alpha=0.5>(x)  y = Sum(a, x, x)"),
    "length at zero": (17, "z = Floor(x)  a = Mul(z, x)  b = ReduceL2<axes=[1]>(a)  y = Add(b, x)"),
    "64-bit end": (
        19,
        constant("a", "int64", 1)
        + constant("b", "int64", 2**63 - 1)
        + "e = Concat<axis=0>(b)  y = Slice(x, a, e, a)",
    ),
}


@pytest.mark.parametrize("name", NODES)
def test_nodes_mean_what_they_do_in_onnxruntime(tmp_path, name):
    opset, body = NODES[name]
    path = written(tmp_path, body, opset)
    network = graph.read(path)

    def total(x):
        outputs = network({}, x)
        return outputs.sum(), outputs

    gradient, outputs = jax.jit(jax.grad(total, has_aux=True))(X)
    expected = run_session(session_of(path.read_bytes(), "model"), X)
    np.testing.assert_allclose(outputs, expected, atol=2e-5)
    assert np.isfinite(gradient).all()


BOUNDS = st.sampled_from([-(2**63), -40, -33, -32, -5, -1, 0, 7, 31, 32, 40, 2**31 - 1, 2**63 - 1])


@given(BOUNDS, BOUNDS, st.sampled_from([-3, -1, 1, 2]))
def test_any_slice_is_onnxruntimes(tmp_path_factory, start, end, step):
    bounds = {"a": [start], "b": [end], "c": [3], "d": [step]}
    path = tmp_path_factory.getbasetemp() / "slice.onnx"
    write_graph(path, "y = Slice(x, a, b, c, d)", "(float[N,3,32,32] x) => (y)", **bounds)
    (expected,) = session_of(path.read_bytes(), "model").run(None, {"x": X})
    np.testing.assert_array_equal(OPERATORS["Slice"](X, *bounds.values()), expected)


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

import jax
import numpy as np
import onnx
import pytest
import reference_networks
from hypothesis import given
from hypothesis import strategies as st
from tiny_backbones import write_dinov2, write_mobilenet, write_resnet

from specpriv_jax.client.sessions import run_session, session_of
from specpriv_jax.errors import SpecprivError
from specpriv_jax.models.onnx_io.builder import Builder
from specpriv_jax.models.onnx_io.conversion import to_onnx
from specpriv_jax.models.pretrained import dinov2, rounding
from specpriv_jax.models.pretrained.backbones import open_backbone
from specpriv_jax.models.pretrained.base import IMAGES, finish_graph

NETWORKS = {
    "dinov2": (write_dinov2, 70, reference_networks.dinov2),
    "small": (write_mobilenet, 67, reference_networks.mobilenet),
    "large": (lambda f: write_mobilenet(f, large=True), 40, reference_networks.mobilenet),
    "basic": (write_resnet, 37, reference_networks.resnet),
    "bottleneck": (lambda f: write_resnet(f, bottleneck=True), 32, reference_networks.resnet),
}


def pictures(size, channels=3):
    return np.random.default_rng(1).integers(0, 256, (2, size, size, channels), np.uint8)


@pytest.mark.parametrize("name", NETWORKS)
def test_jax_and_the_graph_give_the_reference_features(name, tmp_path):
    write, size, reference = NETWORKS[name]
    source, images = write(tmp_path), pictures(size)
    backbone, expected = open_backbone(source, size), reference(source, images)
    assert expected.shape == (2, backbone.width) == (2, 32)
    np.testing.assert_allclose(jax.jit(backbone)(backbone.params, images), expected, atol=1e-4)
    for bits, tolerance in [(32, 1e-4), (12, 0.01 * np.abs(expected).max())]:
        graph = backbone.to_onnx(bits)
        onnx.checker.check_model(graph, full_check=True)
        found = session_of(graph, name).run(["features"], {"images": images})[0]
        np.testing.assert_allclose(found, expected, atol=tolerance)


def test_positions_are_resized_as_pytorch_does():
    """The values are the first rows of `interpolate(mode="bicubic", align_corners=False)`."""
    table = (np.arange(25.0) ** 2 % 7)[:, None]
    smaller = [1.483841, 1.926117, 2.942383, 2.983139]
    larger = [-0.418372, 0.100069, 2.116168, 4.314869, 2.839506, 1.744877, 1.823976, 2.65936]
    np.testing.assert_allclose(dinov2._resized(table, 2)[:, 0], smaller, atol=1e-5)
    np.testing.assert_allclose(dinov2._resized(table, 7)[:8, 0], larger, atol=1e-5)


def test_grey_floats_are_the_picture_that_bytes_of_rgb_are(tmp_path):
    backbone, grey = open_backbone(write_dinov2(tmp_path), 28), pictures(28, 1)
    apply = jax.jit(backbone)
    expected = apply(backbone.params, grey.repeat(3, axis=3))
    np.testing.assert_allclose(apply(backbone.params, grey / 255), expected, atol=1e-5)
    with pytest.raises(SpecprivError, match=r"\(28, 28, 1 or 3\), not \(42, 42, 3\)"):
        backbone(backbone.params, pictures(42))


def test_a_resnet_has_gradients_and_exports_inside_a_function(tmp_path):
    source, images = write_resnet(tmp_path), pictures(16) / np.float32(255)
    backbone = open_backbone(source, 16)

    def scores(x):
        return backbone(backbone.params, x)[:, :8]

    step = 1e-6 * np.random.default_rng(2).normal(size=images.shape)
    ahead, behind = (reference_networks.resnet(source, 255 * (images + s)) for s in (step, -step))
    gradient = np.asarray(jax.jit(jax.grad(lambda x: scores(x).sum()))(images))
    assert (gradient * step).sum() == pytest.approx((ahead - behind)[:, :8].sum() / 2, rel=1e-3)
    graph, _ = to_onnx(scores, images, ("images", "scores"))
    found = run_session(session_of(graph, "scores"), images)
    np.testing.assert_allclose(found, ahead[:, :8], atol=1e-3)


def test_a_mobilenet_gives_the_same_in_an_accelerators_form_and_inside_an_export(tmp_path):
    source, images = write_mobilenet(tmp_path), pictures(33)
    backbone = open_backbone(source, 33)
    graph, _ = to_onnx(lambda x: backbone(backbone.params, x), images, ("images", "features"))
    found = run_session(session_of(graph, "features"), images)
    np.testing.assert_allclose(found, reference_networks.mobilenet(source, images), atol=1e-4)


def unpacked(weights, bits):
    b = Builder(IMAGES)
    graph = finish_graph(b, rounding.stored(b, weights, 1, bits), 1, weights.shape[1])
    content = graph.SerializeToString()
    given = {IMAGES: np.zeros((1, 1, 1, 3), np.uint8)}
    return session_of(content, "weights").run(None, given)[0], len(content)


@given(st.sampled_from([8, 9, 10, 12, 16]), st.integers(1, 9), st.integers(0, 99))
def test_a_stored_weight_is_within_half_a_step_of_its_channel(bits, rows, seed):
    weights = np.random.default_rng(seed).normal(size=(rows, 3)) * [1e-4, 0, 50]
    weights = weights.astype(np.float32)
    step = np.abs(weights).max(0) / (127 * 2 ** (bits - 8))
    assert (np.abs(unpacked(weights, bits)[0] - weights) <= 0.51 * step).all()


@pytest.mark.parametrize("bits", rounding.BITS)
def test_weights_take_their_bits(bits):
    weights = np.random.default_rng(0).normal(size=(2**16, 4)).astype(np.float32)
    assert 8 * unpacked(weights, bits)[1] / weights.size == pytest.approx(bits, abs=0.3)

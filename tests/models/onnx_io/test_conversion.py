import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import IMAGES, KEY

from specpriv_jax import SpecprivError
from specpriv_jax.client.sessions import run_session, session_of
from specpriv_jax.models.onnx_io import conversion, primitives
from specpriv_jax.paper import fourier
from specpriv_jax.paper.autoencoder import Autoencoder
from specpriv_jax.releases import indicator
from specpriv_jax.releases.quantisers import fit_quantiser
from specpriv_jax.settings.training import AutoencoderConfig

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((200, 4), np.float32)


def assert_exports(function, inputs):
    """On other inputs and another batch size than the conversion saw."""
    graph, _ = conversion.to_onnx(function, inputs[:2], ("x", "y"))
    found, expected = run_session(session_of(graph, "graph"), inputs), jax.jit(function)(inputs)
    np.testing.assert_allclose(found, np.reshape(expected, found.shape), atol=1e-4)


@pytest.mark.parametrize(
    "choices",
    [
        {"encoder": "hybrid", "decoder": "spectrum", "reconstruction": "spectral"},
        {"encoder": "conv", "decoder": "conv", "front_end": "pixels"},
        {"encoder": "conv", "decoder": "conv", "negative_slope": 0.5},
    ],
)
def test_the_built_in_networks_export(choices):
    config = AutoencoderConfig(hidden=(8,), widths=(4, 4), latent=4, **choices)
    model, images = (
        Autoencoder(config, 28, 3),
        RANDOM.integers(256, size=(5, 28, 28, 3), dtype="u1"),
    )
    params = jax.jit(model.init)(KEY, fourier.fit(images))
    assert_exports(lambda x: model.encode(params, x)[0], images)
    assert_exports(lambda z: model.decode(params, z), X[:5])


def test_a_researchers_own_layers_export():
    class Own(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.GroupNorm(2)(nn.Conv(4, (3, 3), kernel_dilation=2)(x))
            x = nn.max_pool(nn.gelu(x), (3, 3), (2, 2), "SAME")
            x = nn.avg_pool(nn.softplus(nn.ConvTranspose(2, (3, 3), (2, 2))(x)), (4, 4), (4, 4))
            x = x.reshape(len(x), -1, 14)
            return nn.softmax(x @ x.swapaxes(1, 2)) @ jnp.abs(jnp.fft.fft2(x))

    images = np.float32(IMAGES[:3] / 255)
    params = jax.jit(Own().init)(KEY, images)
    assert_exports(lambda x: Own().apply(params, x) / 100, images)


def test_quantisers_export():
    policy = indicator.build([2, 0], X, bits=5)
    assert_exports(lambda means: policy.latent(policy.protect(means)), X)
    hiding = fit_quantiser(X, np.eye(3)[X[:, :3].argmax(1)], 4, np.int8(X[:, 3:] > 0))
    assert_exports(lambda logits: hiding(logits), X)


def test_an_unsupported_primitive_is_named():
    with pytest.raises(SpecprivError, match="'sort'"):
        conversion.to_onnx(jnp.sort, X, ("x", "y"))


def test_a_wrong_conversion_is_caught(monkeypatch):
    monkeypatch.setitem(primitives.RULES, "tanh", primitives.RULES["sin"])
    with pytest.raises(SpecprivError, match="differ from the run's"):
        conversion.to_onnx(jnp.tanh, X, ("x", "y"))


def test_probes_of_64_bits_give_the_graph_of_their_32_bit_type():
    graph, _ = conversion.to_onnx(lambda i: jnp.asarray(X)[i], np.arange(4), ("x", "y"))
    found = run_session(session_of(graph, "graph"), np.int32([7, -1]))
    np.testing.assert_array_equal(found, X[[7, -1]])

import jax
import numpy as np
import pytest
from support import assert_trees_close

from specpriv_jax.backend import cpu_conv
from specpriv_jax.nets import conv


def value_and_gradients(function, x, w, stride, pad):
    def run(x, w):
        y, pull = jax.vjp(lambda x, w: function(x, w, stride, pad), x, w)
        return y, pull(jax.numpy.sin(jax.numpy.arange(y.size)).reshape(y.shape))

    return jax.jit(run)(x, w)


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    """Makes these small arrays take every form, and be cut into slices."""
    monkeypatch.setattr(cpu_conv, "_WIDE", 6)
    for limit in ("_FORWARD_VALUES", "_INPUT_VALUES", "_KERNEL_VALUES"):
        monkeypatch.setattr(cpu_conv, limit, 1)


@pytest.mark.parametrize("shape", [(2, 2, 6), (8, 8, 1), (7, 10, 3), (7, 10, 5), (9, 8, 6)])
@pytest.mark.parametrize(("side", "stride"), [(4, 2), (3, 1), (3, 2), (1, 2), (7, 2), (3, 3)])
def test_fast_convolution_equals_native(side, stride, shape):
    rng = np.random.default_rng(0)
    x, w = (
        rng.standard_normal((3, *shape), "f4"),
        rng.standard_normal((side, side, shape[2], 2), "f4"),
    )
    paths = (cpu_conv.fast_conv, conv.native_conv)
    results = (value_and_gradients(f, x, w, stride, (side - 1) // 2) for f in paths)
    assert_trees_close(*results, atol=1e-4)


@pytest.mark.parametrize(("shape", "channels"), [((1, 1), 2), ((3, 4), 2), ((3, 4), 6)])
def test_fast_transposed_convolution_equals_native(shape, channels):
    rng = np.random.default_rng(0)
    y, w = rng.standard_normal((3, *shape, 5), "f4"), rng.standard_normal((4, 4, channels, 5), "f4")
    paths = (cpu_conv.fast_conv_transpose, conv.native_conv_transpose)
    assert_trees_close(*(value_and_gradients(f, y, w, 2, 1) for f in paths), atol=1e-4)

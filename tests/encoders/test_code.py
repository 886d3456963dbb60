import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from specpriv_jax.encoders import code
from specpriv_jax.encoders.pretrained import LowBand
from specpriv_jax.settings.schema import EncoderConfig


@settings(max_examples=10)
@given(st.integers(0, 99), st.integers(2, 12), st.integers(1, 6), st.integers(0, 20))
def test_a_code_is_white_on_its_training_rows(seed, features, spectrum, rotated):
    rng = np.random.default_rng(seed)
    wide = rng.laplace(size=(400, 30)) @ rng.standard_normal((30, 40)) + 5
    config = EncoderConfig(features=features, spectrum=spectrum, rotated=rotated)
    codes = code.fit(wide[:, :20], wide[:, 20:], config, seed)(wide[:, :20], wide[:, 20:])
    assert codes.shape[1] == features + spectrum
    np.testing.assert_allclose(codes.mean(0), 0, atol=1e-3)
    np.testing.assert_allclose(np.cov(codes.T), np.eye(codes.shape[1]), atol=0.05)


def test_the_rotation_gives_each_independent_factor_a_dimension():
    rng = np.random.default_rng(0)
    factors = rng.random((4000, 4)) < [0.5, 0.1, 0.2, 0.5]
    features = factors @ rng.standard_normal((4, 12)) + 0.02 * rng.standard_normal((4000, 12))

    def best_correlations(rotated):
        config = EncoderConfig(features=4, spectrum=1, rotated=rotated)
        codes = code.fit(features, features, config, 0)(features, features)
        return np.abs(np.corrcoef(factors.T, codes.T)[:4, 4:]).max(1)

    assert best_correlations(4).min() > 0.97 and best_correlations(0).min() < 0.9


def test_the_low_band_is_numpys():
    images = np.random.default_rng(0).random((2, 14, 14, 3), "f4")
    full = np.fft.rfft2(images.transpose(0, 3, 1, 2), norm="ortho")
    kept = full[:, :, [0, 1, 2, -2, -1], :3].reshape(2, -1)
    found = LowBand(3).features({}, images)
    np.testing.assert_allclose(found, np.hstack([kept.real, kept.imag]), atol=1e-4)
    assert found.shape[1] == LowBand(3).width

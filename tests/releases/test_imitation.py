import numpy as np
import pytest

from specpriv_jax.releases.imitation import Head, faithful, with_rates

CODES = np.random.default_rng(0).normal(size=(4000, 3)).astype(np.float32)
MODEL = Head(3 * np.eye(3, dtype=np.float32), np.float32([0, -2, -6]))


def rates(head):
    return np.bincount(head(CODES).argmax(1), minlength=3) / len(CODES)


def shifted(head):
    parts = [(codes, MODEL(codes).argmax(1)) for codes in np.split(CODES, [3000])]
    return faithful(head, *parts)


@pytest.mark.parametrize("seed", range(3))
def test_a_shifted_head_gives_each_answer_as_often_as_the_model(seed):
    noise = np.random.default_rng(seed).normal(size=(3, 3)).astype(np.float32)
    even = Head(MODEL.kernel + 0.5 * noise, np.zeros(3, np.float32))
    assert np.abs(rates(even) - rates(MODEL)).max() > 0.1
    moved = with_rates(even, CODES, MODEL(CODES).argmax(1))
    np.testing.assert_allclose(rates(moved), rates(MODEL), atol=0.005)


def test_an_answer_that_the_model_never_gives_leaves_the_bias_finite():
    moved = with_rates(MODEL, CODES, MODEL(CODES)[:, :2].argmax(1))
    assert np.isfinite(moved.bias).all()
    assert rates(moved)[2] < 0.002


def test_half_the_shift_is_taken_and_only_where_it_clearly_helps():
    too_even = MODEL._replace(bias=np.zeros(3, np.float32))
    halfway = MODEL._replace(bias=MODEL.bias / 2)
    np.testing.assert_allclose(rates(shifted(too_even)), rates(halfway), atol=0.01)
    assert shifted(MODEL) is MODEL

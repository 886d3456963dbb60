import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import balanced_accuracy_score, r2_score, roc_auc_score

from specpriv_jax.common import metrics


@given(st.integers(0, 1000), st.integers(1, 50))
def test_weighted_auc_matches_scikit_learn(seed, levels):
    rng = np.random.default_rng(seed)
    truth, scores, weights = (
        np.arange(60) % 3 == 0,
        rng.integers(0, levels, 60),
        rng.random((2, 60)),
    )
    expected = [roc_auc_score(truth, scores, sample_weight=row) for row in weights]
    np.testing.assert_allclose(metrics.weighted_auc(truth, scores, weights), expected)


@given(st.integers(0, 1000))
def test_r2_and_balanced_accuracy_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    truth, guesses, weights = np.arange(60) % 7 % 4, rng.integers(0, 4, 60), rng.random((2, 60))
    expected = [r2_score(truth, guesses, sample_weight=row) for row in weights]
    np.testing.assert_allclose(metrics.weighted_r2(truth, guesses, weights), expected)
    assert metrics.r2(truth, guesses) == pytest.approx(r2_score(truth, guesses))
    balanced = balanced_accuracy_score(truth, guesses)
    assert metrics.balanced_accuracy(truth, guesses) == pytest.approx(balanced)


def test_normalised_gain():
    assert metrics.normalised_gain(0.8, 0.9, 0.6) == pytest.approx(2 / 3)
    assert metrics.normalised_gain(0.5, 0.9, 0.6) == 0
    assert metrics.normalised_gain(0.8, 0.6, 0.6) is None


def test_equations_9_and_10():
    private, noise = np.array([0.9, 0.2, 0.6, 0.4]), np.array([0.7, 0.7, 0.7, 0.1])
    assert metrics.con_diff(private, noise) == pytest.approx((0.2 - 0.5 - 0.1 + 0.3) / 4)
    assert metrics.abs_con_diff(private, noise) == pytest.approx((0.2 + 0.5 + 0.1 + 0.3) / 4)
    assert metrics.dis_shift(private < 0.5, noise < 0.5) == 1 / 4


def test_always_answering_no():
    truth, answers = np.int32(np.arange(100) < 7), np.zeros(100)
    assert metrics.accuracy(truth, answers) == metrics.majority_rate(truth) == 0.93
    assert metrics.balanced_accuracy(truth, answers) == 0.5


def test_offsets_undo_a_bias_against_a_rare_class():
    truth = np.int32(np.arange(20000) < 2000)
    evidence = 2 * np.random.default_rng(0).normal(2 * truth - 1)  # the true log likelihood ratio
    offsets = metrics.balancing_offsets(np.stack([0 * evidence, evidence - 3], 1), truth)
    assert offsets[1] - offsets[0] == pytest.approx(3, abs=0.1)


def test_mig_is_one_when_aligned_and_zero_when_duplicated():
    factors = np.array(list(itertools.product(range(4), range(5))))
    assert metrics.mutual_information_gap(factors * 1.0, factors) == pytest.approx(1)
    assert metrics.mutual_information_gap(np.tile(factors, 2) * 1.0, factors) == pytest.approx(0)


def test_mutual_information_is_a_factors_entropy_where_a_dimension_holds_it():
    factors = np.array(list(itertools.product(range(4), range(5))))
    found = metrics.mutual_information(factors[:, [1, 0, 0]] * 1.0, factors)
    np.testing.assert_allclose(found, np.log([[1, 5], [4, 1], [4, 1]]), atol=1e-12)


def test_dci_follows_its_closed_form():
    """The rows score 1, 1 - H(1/4, 3/4) in bits, and nothing; their weights are 2/3 and 4/3."""
    importance = np.array([[2 / 3, 0], [1 / 3, 1], [0, 0]])
    second = 1 - (2 / 4 + 3 / 4 * np.log2(4 / 3))
    assert metrics.dci(importance) == pytest.approx((2 / 3 + 4 / 3 * second) / 2)


def test_dci_is_one_when_aligned_and_zero_when_one_dimension_holds_every_factor():
    factors = np.array(list(itertools.product(range(4), range(4))) * 40)
    packed = np.c_[factors @ [4, 1], np.zeros(len(factors))]
    assert metrics.dci(metrics.importances(factors * 1.0, factors)) == pytest.approx(1)
    assert metrics.dci(metrics.importances(packed, factors)) == pytest.approx(0)


def test_l2_distance():
    assert metrics.l2_distance(np.ones((3, 4, 4, 1)), np.zeros((3, 4, 4, 1))) == 4 / 16

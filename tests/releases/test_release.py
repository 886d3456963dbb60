import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

import specpriv_jax
from specpriv_jax.client.wire import UploadFormat
from specpriv_jax.common import metrics
from specpriv_jax.pipeline.layout import RunFolder
from specpriv_jax.releases import imitation, indicator, joint, quantisers, selection

RNG = np.random.default_rng(0)
MEANS = RNG.standard_normal((600, 5), "f4")
WILD = np.vstack([MEANS, 1e6 * MEANS, np.float32([[np.nan] * 5, [np.inf] * 5, [-np.inf] * 5])])


def distinct_uploads(values, radices):
    wire = UploadFormat(bytes(8), len(radices), radices)
    return len({wire.pack(row) for row in np.asarray(values)})


@settings(max_examples=12)
@given(st.integers(1, 7), st.integers(1, 5))
def test_a_capped_indicator_gives_at_most_two_to_the_bits_uploads(bits, count):
    policy = indicator.build(range(count), MEANS, bits)
    assert np.prod(policy.radices) == 2**bits
    assert 2**bits / 2 < distinct_uploads(policy.protect(WILD), policy.radices) <= 2**bits


@pytest.mark.parametrize(("bits", "classes"), [(1, 2), (2, 3), (4, 3), (5, 5)])
def test_a_tuned_release_gives_at_most_two_to_the_bits_uploads(bits, classes):
    logits = MEANS[:, :classes]
    quantiser = quantisers.fit_quantiser(logits, special.softmax(logits, 1), bits)
    codewords = classes * quantiser.levels
    assert distinct_uploads(quantiser(WILD[:, :classes])[:, None], (codewords,)) == codewords
    assert 2**bits - classes < codewords <= 2**bits
    np.testing.assert_array_equal(quantiser(logits) // quantiser.levels, logits.argmax(1))


def test_kept_values_land_on_the_carrier():
    policy = indicator.build([3, 0], MEANS, None).replace(carrier=np.full(5, 9, "f4"))
    z = policy.latent(policy.protect(np.float32([[0, 1, 2, 3, 4]])))
    assert z.tolist() == [[0, 9, 9, 3, 9]]
    fine = indicator.build([3, 0], MEANS, 12)
    assert np.abs(fine.latent(fine.protect(MEANS)) - MEANS)[:, [3, 0]].mean() < 0.03


def test_selection():
    beta, kl = np.array([0.9, -0.2, 0.1, 2.0]), np.array([1, 1, 0.001, 1])
    assert selection.by_psi(beta, 0.9) == [2, 1]
    assert selection.ranking(beta, kl) == [1, 0, 3]
    weights = selection.separation(np.array([[0, 0, 0, 0], [2, 0.1, 9, 8]]), np.array([0, 1]))
    assert selection.ranking(beta, kl, weights) == [3, 0, 1]
    assert [selection.fewest(lambda n: n / 10, 8, goal) for goal in (0, 0.45, 2)] == [1, 5, 8]


def test_codewords_stand_for_mean_scores_and_keep_their_class():
    teacher = np.float32([[0.9, 0.1]] * 500 + [[0.7, 0.3]] * 500 + [[0.8, 0.2]] * 1000)
    scores = quantisers.codeword_scores(quantisers.Quantiser(2), np.repeat([0, 1], 1000), teacher)
    np.testing.assert_allclose(scores, [[0.8, 0.2], [0.45, 0.55]], atol=1e-3)


@pytest.mark.parametrize("bits", [1, 2])
def test_hiding_removes_a_correlated_attribute_on_new_data(bits):
    rng = np.random.default_rng(1)
    hidden = rng.random(12000) < 0.4
    signal = rng.standard_normal(12000) - hidden
    logits = np.float32([-signal, signal, 8 * hidden - 4 + rng.standard_normal(12000)]).T
    fitting = (logits[:6000], special.softmax(logits[:6000, :2], 1), bits)
    plain = np.asarray(quantisers.fit_quantiser(*fitting)(logits[6000:]))
    quantiser = quantisers.fit_quantiser(*fitting, np.int8(hidden[:6000, None]))
    index = np.asarray(quantiser(logits[6000:]))

    def best_auc(index):
        rates = np.bincount(index, hidden[6000:]) / np.bincount(index)
        return metrics.auc(hidden[6000:], rates[index])

    assert best_auc(plain) > 0.65
    assert best_auc(index) < 0.53
    assert metrics.balanced_accuracy(signal[6000:] > 0, index // quantiser.levels) > 0.8


@given(st.lists(st.integers(2, 40), min_size=2, max_size=5), st.integers(0, 9))
def test_tasks_share_exactly_the_bits_and_each_has_enough(classes, spare):
    least = [int(np.ceil(np.log2(count))) for count in classes]
    shares = joint.share_bits(sum(least) + spare, classes)
    extras = np.subtract(shares, least)
    assert extras.sum() == spare and extras.min() >= 0 and np.ptp(extras) <= 1


def test_an_imitation_recovers_a_linear_task_model_with_a_rare_class():
    rng = np.random.default_rng(2)
    codes = rng.standard_normal((3000, 6), "f4") * [1, 10, 0.1, 1, 1, 1] + 3
    logits = np.float32((codes - 3) @ (rng.standard_normal((6, 3)) / codes.std(0)[:, None]))
    logits += np.float32([0, 0, -3])
    assert 0.005 < np.mean(logits.argmax(1) == 2) < 0.1
    scores = [
        metrics.balanced_accuracy(logits[2000:].argmax(1), head(codes[2000:]).argmax(1))
        for head in imitation.candidates(codes[:2000], logits[:2000])
    ]
    assert max(scores) > 0.98 and min(scores) > 0.8


def test_few_bits_are_not_spread_over_more_dimensions_than_help(run_copy):
    releases = {"searched": {"bits": 2}, "one": {"bits": 2, "count": 1}}
    specpriv_jax.train({"releases": releases}, run_copy)
    stages = [RunFolder(run_copy).task("x_position").release(name) for name in releases]
    searched, one = (stage.results["validation_balanced_accuracy"] for stage in stages)
    assert searched >= one

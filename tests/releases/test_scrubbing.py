import jax
import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from specpriv_jax.releases import scrubbing

FITTED, ATTACKED, SCORED = slice(6000), slice(6000, 10000), slice(10000, None)


def auc_of(model, values, labels):
    """The attacker learns from rows that the scrubber never saw, and is scored on others."""
    scores = model.fit(values[ATTACKED], labels[ATTACKED]).decision_function(values[SCORED])
    return roc_auc_score(labels[SCORED], scores)


def test_a_secret_that_no_linear_map_shows_is_hidden_and_an_unnamed_factor_survives():
    codes = np.random.default_rng(0).standard_normal((13000, 6), "f4")
    secret = (codes[:, 0] * codes[:, 1] > 0) ^ (np.abs(codes[:, 2]) > 1.5)
    task, unnamed = codes[:, 3] > 0, codes[:, 4] + codes[:, 5] > 0
    trees = HistGradientBoostingClassifier(max_iter=60, random_state=0)
    assert auc_of(LogisticRegression(), codes, secret) < 0.55 < 0.95 < auc_of(trees, codes, secret)

    columns = np.int8([secret, task]).T[FITTED]
    scrubber = scrubbing.fit(codes[FITTED], columns[:, :1], columns[:, 1:], 6, 30, seed=0)
    values = np.asarray(jax.jit(scrubbing.Scrubber.__call__)(scrubber, codes))
    assert auc_of(trees, values, secret) < 0.6
    assert min(auc_of(trees, values, task), auc_of(trees, values, unnamed)) > 0.95


def test_the_closed_form_slope_is_the_gradient():
    rng = np.random.default_rng(1)
    shapes = [(5, 7), (7,), (7, 2), (5, 2), (2,)]
    network = scrubbing.Network(*(rng.standard_normal(shape, "f4") for shape in shapes))
    x, weights = rng.standard_normal((3, 5), "f4"), rng.standard_normal((3, 2), "f4")
    expected = jax.grad(lambda x: (network(x) * weights).sum())(x)
    np.testing.assert_allclose(network.slope(x, weights), expected, atol=1e-4)

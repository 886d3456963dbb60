import jax
import numpy as np
from scipy import stats
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from specpriv_jax.nets.flow import Flow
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
    scrubber = scrubbing.fit(codes[FITTED], columns[:, :1], columns[:, 1:], 6, 1500, seed=0)
    values = np.asarray(jax.jit(scrubbing.Scrubber.__call__)(scrubber, codes))
    assert values.shape[1] == 6  # the task's score makes one of the six dimensions redundant
    assert auc_of(trees, values, secret) < 0.65  # 0.57 to 0.60, by the seed
    assert min(auc_of(trees, values, task), auc_of(trees, values, unnamed)) > 0.95


def test_the_flow_is_triangular_and_its_density_is_the_change_of_variables():
    rng = np.random.default_rng(1)
    values, context = rng.standard_normal((1, 4), "f4"), np.float32([[0.3, 0.9]])
    shapes = jax.eval_shape(Flow().init, jax.random.key(0), values, context)
    params = jax.tree.map(lambda x: 0.05 * rng.standard_normal(x.shape, "f4"), shapes)
    flow = jax.jit(lambda x: Flow().apply(params, x, context))
    noise, log_density = flow(values)
    jacobian = np.asarray(jax.jacfwd(lambda x: flow(x)[0])(values)).reshape(4, 4)
    assert not np.triu(jacobian, 1).any() and np.tril(jacobian, -1).any()
    expected = stats.logistic.logpdf(noise).sum() + np.log(np.diag(jacobian)).sum()
    np.testing.assert_allclose(log_density, expected, atol=1e-3)

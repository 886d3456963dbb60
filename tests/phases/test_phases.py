import jax
import numpy as np
import pytest
from problems import IMAGES, KEY, autoencoder_problem, planted
from support import assert_trees_close

from specpriv_jax.engine.feed import Feed
from specpriv_jax.engine.loop import Loop, run_phase
from specpriv_jax.phases import autoencoder, indicator
from specpriv_jax.release.selection import by_psi
from specpriv_jax.settings.training import GanConfig
from specpriv_jax.training import stages


@pytest.mark.parametrize(
    "choices", [{}, {"distance": "norm", "lam": 1.2}, {"shared_noise": False, "lam": 1.5}]
)
def test_the_indicator_finds_planted_dimensions(choices):
    problem, columns = planted(**choices)
    beta = run_phase(indicator, problem, Feed(columns, np.arange(512), 64, 0), Loop())
    assert sorted(by_psi(beta, 1.0)) == [2, 5, 7]


def test_a_pool_finds_them_too(monkeypatch):
    problem, columns = planted(pool=700)
    monkeypatch.setattr(
        stages, "posterior", lambda _, __, rows: (x[rows] for x in columns.values())
    )
    beta = stages.fit_indicator(problem, None, np.arange(512), 0, Loop())
    assert sorted(by_psi(beta, 1.0)) == [2, 5, 7]


def stepped(**choices):
    def first_step(problem):
        return autoencoder.step(problem, autoencoder.init(problem, KEY), {"images": IMAGES}, KEY)[0]

    return jax.jit(first_step)(autoencoder_problem(**choices)).params


def test_only_the_gans_feature_loss_reaches_the_encoder():
    without, with_gan, with_features = (
        stepped(gan=GanConfig(widths=(4,), **choices))
        for choices in ({}, {"weight": 1}, {"weight": 1, "features": 100})
    )
    assert_trees_close(with_gan["encoder"], without["encoder"], atol=1e-7)
    for params, part in ((with_gan, "decoder"), (with_features, "encoder")):
        with pytest.raises(AssertionError, match="Not equal"):
            assert_trees_close(params[part], without[part], atol=1e-6)


def test_the_critics_loss_does_not_reach_the_encoder():
    factor, plain = stepped(objective="factor_vae", beta=0), stepped(objective="beta_vae", beta=1)
    assert_trees_close(factor, plain, atol=1e-6)

import dataclasses

import jax
import numpy as np
import pytest
from problems import IMAGES, KEY, autoencoder_problem, planted
from support import assert_trees_close

from specpriv_jax.engine.feed import Feed
from specpriv_jax.engine.loop import Loop
from specpriv_jax.nets.autoencoder import Autoencoder
from specpriv_jax.phases import autoencoder, indicator
from specpriv_jax.release.selection import by_psi
from specpriv_jax.settings import schema
from specpriv_jax.training import stages
from specpriv_jax.training.stages import run_phase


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


def test_the_gan_update_leaves_the_encoder_unchanged():
    problem = autoencoder_problem(gan=schema.GanConfig(weight=1, widths=(4,)))
    config = dataclasses.replace(problem.model.config, gan=schema.GanConfig())
    plain = problem.replace(model=Autoencoder(config, 28, 1))
    with_gan, without = (
        jax.jit(lambda p: autoencoder.step(p, autoencoder.init(p, KEY), {"images": IMAGES}, KEY))(
            p
        )[0]
        for p in (problem, plain)
    )
    assert_trees_close(with_gan.params["encoder"], without.params["encoder"], atol=1e-7)
    with pytest.raises(AssertionError, match="Not equal"):
        assert_trees_close(with_gan.params["decoder"], without.params["decoder"], atol=1e-6)


def test_the_critics_loss_does_not_reach_the_encoder():
    def stepped(problem):
        return autoencoder.step(problem, autoencoder.init(problem, KEY), {"images": IMAGES}, KEY)[0]

    factor = jax.jit(stepped)(autoencoder_problem(objective="factor_vae", beta=0))
    plain = jax.jit(stepped)(autoencoder_problem(objective="beta_vae", beta=1))
    assert_trees_close(factor.params, plain.params, atol=1e-6)

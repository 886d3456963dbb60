"""One's own optimisers and discriminator in `train`, and the problems that a run gives back."""

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from support import TINY

import specpriv_jax
from specpriv_jax import SpecprivError
from specpriv_jax.engine import checkpoints
from specpriv_jax.phases import autoencoder, indicator, task_model, tuning


class Judge(nn.Module):
    @nn.compact
    def __call__(self, images):
        return nn.Dense(1)(images.reshape(len(images), -1))[:, 0]


def test_the_indicators_problem_is_calibrated_as_in_training(trained):
    run = specpriv_jax.load(trained)
    problem, (mean, log_variance) = (
        run.problem("indicator"),
        run.posterior(run.split("train").images),
    )
    state, step = indicator.init(problem, jax.random.key(0)), jax.jit(indicator.step)
    for number in range(problem.steps):
        rows = np.random.default_rng(number).choice(len(mean), problem.config.batch_size)
        batch = {"mean": mean[rows], "log_variance": log_variance[rows]}
        state, _ = step(problem, state, batch, jax.random.key(number))
    np.testing.assert_allclose(abs(state.params), abs(run.params["indicator"]), atol=0.1)


def test_each_phase_has_its_problem(trained):
    run = specpriv_jax.load(trained)
    for name, phase in {
        "autoencoder": autoencoder,
        "task_model": task_model,
        "tuning": tuning,
    }.items():
        problem = run.problem(name)
        assert isinstance(problem, phase.Problem) and problem.steps == TINY[name]["max_steps"]
    with pytest.raises(SpecprivError, match="Did you mean 'indicator'"):
        run.problem("indikator")


def test_an_optimiser_is_used_followed_when_it_changes_and_asked_for_again(run_copy):
    def beta(optimizer):
        run = specpriv_jax.train({}, run_copy, optimizers={"indicator": optimizer})
        return run.params["indicator"], run.problem("indicator")

    still, problem = beta(optax.set_to_zero())
    np.testing.assert_array_equal(still, problem.start)
    assert np.abs(beta(optax.adam(0.05))[0] - still).max() > 0.05
    with pytest.raises(SpecprivError, match="pass it again as optimizer="):
        specpriv_jax.load(run_copy).problem("indicator")
    with pytest.raises(SpecprivError, match="Did you mean 'tuning'"):
        specpriv_jax.train({}, run_copy, optimizers={"tunning": optax.adam(0.1)})
    with pytest.raises(SpecprivError, match="contradicts finished work"):
        specpriv_jax.train({}, run_copy, optimizers={"autoencoder": optax.adam(0.1)})


def test_the_gan_takes_ones_own_discriminator(tmp_path):
    short = {f"{phase}.max_steps": 20 for phase in ("autoencoder", "tuning")}
    short |= {"autoencoder.gan.weight": 0.1, "releases.indicator": None}
    own = {"discriminator": Judge(), "optimizers": {"discriminator": optax.sgd(0.01)}}
    specpriv_jax.train(TINY, tmp_path, overrides=short, **own)
    stored = checkpoints.load(tmp_path / "autoencoder/checkpoints")["discriminator"]["params"]
    assert [np.shape(leaf) for leaf in jax.tree.leaves(stored)] == [(1,), (28 * 28, 1)]

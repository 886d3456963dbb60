"""A researcher's optimiser, schedule or discriminator, and sweeps of the Indicator."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from problems import IMAGES, KEY, autoencoder_problem, case, judged_problem, planted
from support import assert_trees_close

from specpriv_jax import SpecprivError, paper
from specpriv_jax.engine.feed import Feed
from specpriv_jax.engine.loop import Loop, run_phase
from specpriv_jax.phases import autoencoder, codes, indicator
from specpriv_jax.settings.training import GanConfig


def first_step(phase, problem, batch):
    before = jax.jit(phase.init)(problem, KEY)
    return before, *jax.jit(phase.step)(problem, before, batch, KEY)


def changes(before, after):
    pairs = zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True)
    return np.concatenate([np.ravel(new - old) for old, new in pairs])


def adding(amount):
    return optax.stateless(lambda updates, _: jax.tree.map(lambda x: 0 * x + amount, updates))


@pytest.mark.parametrize("name", ["beta_vae", "cnn", "indicator", "tuning", "codes"])
def test_each_phase_moves_as_its_optimiser_says(name):
    if name == "codes":
        z = np.ones((1, 10), "f4")
        phase, problem = codes, codes.Problem(planted()[0].stack, z, np.zeros(10, bool), 5)
        batch = {"index": np.zeros(1, int), "values": z, "targets": np.float32([[1, 0]])}
    else:
        phase, problem, batch = case(name)
    before, after, _ = first_step(phase, problem.replace(optimizer=adding(0.5)), batch)
    moved = changes(before.params, after.params)
    np.testing.assert_allclose(moved[moved != 0], 0.5, atol=1e-5)  # statistics stay
    assert moved.any()


def test_a_schedule_replaces_the_rate_of_the_configured_optimiser():
    phase, problem, batch = case("indicator")  # SGD at 0.01
    faster = problem.replace(optimizer=optax.linear_schedule(0.03, 0, 10))
    plain, scheduled = (
        changes(*(state.params for state in first_step(phase, each, batch)[:2]))
        for each in (problem, faster)
    )
    np.testing.assert_allclose(scheduled, 3 * plain, atol=1e-6)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.lbfgs(),
        optax.polyak_sgd(0.02, f_min=-100),
        optax.chain(optax.adamw(0.05), optax.contrib.reduce_on_plateau(accumulation_size=1000)),
        optax.MultiSteps(optax.adam(0.05), 2),
    ],
    ids=["line search", "value", "plateau", "accumulation"],
)
def test_optimisers_with_further_needs_find_the_planted_dimensions(optimizer):
    problem, columns = planted()
    feed = Feed(columns, np.arange(512), 64, 0)
    beta = run_phase(indicator, problem.replace(optimizer=optimizer), feed, Loop())
    assert set(np.argsort(abs(beta))[:3]) == {2, 5, 7}


@pytest.mark.parametrize("mistake", ["adam", 0.01, optax.adam])
def test_what_is_no_optimiser_is_refused(mistake):
    with pytest.raises(SpecprivError, match="optax transformation"):
        indicator.init(planted()[0].replace(optimizer=mistake), KEY)


def test_the_gan_follows_an_optimiser_that_goes_by_name():
    by_name = optax.partition({"a": adding(1), "b": adding(2)}, {"encoder": "a", "decoder": "b"})
    problem = autoencoder_problem(gan=GanConfig(weight=0.25, widths=(4,)))
    problem = problem.replace(optimizer=by_name, discriminator_optimizer=adding(3))
    before, after, _ = first_step(autoencoder, problem, {"images": IMAGES})
    for part, amount in (("encoder", 1), ("decoder", 2 + 0.25 * 2)):
        np.testing.assert_allclose(changes(before.params[part], after.params[part]), amount, 1e-5)
    judges = before.discriminator.params, after.discriminator.params
    np.testing.assert_allclose(changes(*judges), 3, 1e-5)


@pytest.mark.parametrize("kind", ["linen", "nnx"])
def test_an_own_discriminator_learns_and_keeps_its_statistics(kind):
    for _ in range(2):  # as when a notebook's cell is run again
        before, after, _ = first_step(autoencoder, judged_problem(kind), {"images": IMAGES})
    old, new = before.discriminator.params, after.discriminator.params
    assert (784, 6) in [leaf.shape for leaf in jax.tree.leaves(new["params"])]
    assert changes(old["params"], new["params"]).any() and changes(old["state"], new["state"]).any()


def test_the_papers_discriminator_given_by_hand_is_the_built_in_one():
    problem = autoencoder_problem(gan=GanConfig("sgd", weight=1, widths=(4,), features=9))
    built_in, given = (
        first_step(autoencoder, each, {"images": IMAGES})[1]
        for each in (problem, problem.replace(discriminator=paper.Discriminator((4,))))
    )
    assert_trees_close(given, built_in, atol=1e-5)


@pytest.mark.parametrize(
    ("gan", "message"),
    [({}, "gan.weight"), ({"weight": 1, "features": 1}, "features"), ({"weight": 1}, "one logit")],
)
def test_a_discriminator_that_cannot_be_used_is_refused(gan, message):
    with pytest.raises(SpecprivError, match=message):
        problem = autoencoder_problem(gan=GanConfig(**gan)).replace(discriminator=nn.Dense(2))
        first_step(autoencoder, problem, {"images": IMAGES})


def test_a_sweep_of_lambda_and_delta_is_one_vmap_however_often_it_runs():
    problem, batch = planted()
    lams, deltas, step = [0.5, 2.0], [1.0, 0.5], jax.jit(indicator.step)

    def beta(lam, delta, optimizer=None):
        config = dataclasses.replace(problem.config, lam=lam, delta=delta)
        own = indicator.Problem(config, problem.stack, 20, optimizer=optimizer)
        keys, start = jax.random.split(KEY, 20), indicator.init(own, KEY)
        return jax.lax.scan(lambda state, key: step(own, state, batch, key), start, keys)[0].params

    alone = np.stack([beta(*pair) for pair in zip(lams, deltas, strict=True)])
    assert np.abs(alone[0] - alone[1]).max() > 0.1
    with jax.checking_leaks():
        for _ in range(2):
            swept = jax.vmap(beta)(jnp.array(lams), jnp.array(deltas))
            np.testing.assert_allclose(swept, alone, atol=1e-4)
    fresh = [beta(2.0, 1.0, optax.adam(0.1)) for _ in range(2)]
    np.testing.assert_array_equal(*fresh)


def test_calibration_marks_the_planted_dimensions_before_any_step():
    problem, batch = planted()
    calibrated, lam, sensitivity = indicator.calibrated(problem, **batch)
    np.testing.assert_allclose(sensitivity[[0, 1, 2, 7]], [0.0025, 0, 9, 9], rtol=1e-4)
    assert np.flatnonzero(paper.keep(calibrated.start, 1)).tolist() == [2, 5, 7]
    assert calibrated.unit * problem.config.lam == pytest.approx(lam)

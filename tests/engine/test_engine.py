import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_trees_close

from specpriv_jax import SpecprivError
from specpriv_jax.backend.slicing import sliced_mean
from specpriv_jax.engine import checkpoints, optimizers
from specpriv_jax.engine.feed import Feed
from specpriv_jax.engine.inference import map_rows
from specpriv_jax.engine.journal import read_metrics
from specpriv_jax.engine.loop import Loop
from specpriv_jax.settings.training import OptimizerConfig, RuntimeConfig


@pytest.mark.parametrize("name", ["rmsprop", "sgd"])
def test_paper_optimisers_follow_pytorchs_formulas(name):
    decay = 1e-4 if name == "sgd" else 0
    optimizer = optimizers.build(OptimizerConfig(name, 0.01, "constant", 0.9, decay), 20)
    scale = np.array([1, 1e-7])  # the small gradient shows where epsilon is added
    state, weights, memory = optimizers.start(optimizer, jnp.ones(2)), np.ones(2), 0
    for _ in range(20):
        state = optimizers.descend(optimizer, state, lambda w: (w**2 @ scale / 2, None), None)[0]
        gradient = (scale + decay) * weights
        memory = 0.9 * memory + (gradient if name == "sgd" else 0.1 * gradient**2)
        weights = weights - 0.01 * (memory if name == "sgd" else gradient / (memory**0.5 + 1e-8))
    np.testing.assert_allclose(state.params, weights, rtol=2e-6)


def test_slicing_changes_neither_value_nor_gradients():
    w, x, codes = (np.random.default_rng(0).random(s, "f4") for s in ((3,), (12, 3), (12,)))

    def both(size):
        def loss(w, codes):
            return 3 * sliced_mean(lambda w, x, c: jnp.sin(x @ w) * c, w, x, size, codes)

        return loss(w, codes), jax.value_and_grad(loss, argnums=(0, 1))(w, codes)

    assert_trees_close(both(5), both(None), rtol=1e-5)


def test_an_epoch_visits_every_row_once():
    feed = Feed({}, np.arange(100, 110), 4, seed=0)
    epochs = np.concatenate([feed.rows_at(step) for step in range(5)]).reshape(2, 10)
    assert np.sort(epochs).tolist() == [list(range(100, 110))] * 2
    assert epochs[0].tolist() != epochs[1].tolist()


def test_balancing_draws_a_rare_class_half_the_time():
    feed = Feed({}, np.arange(100), 4000, seed=0, balance=np.int32(np.arange(100) < 2))
    assert np.mean(feed.rows_at(0) < 2) == pytest.approx(0.5, abs=0.03)


def test_map_rows_keeps_order_across_batches():
    values, rows = np.arange(2000, dtype="f4"), np.arange(1500)[::-1]
    np.testing.assert_array_equal(map_rows(jnp.multiply, np.float32(2), values, rows), 2 * rows)


def counting_step(limit, state, batch, key, axis_name):
    return {"n": state["n"] + 1}, {"loss": jnp.log(limit - state["n"])}


def test_a_non_finite_loss_keeps_the_last_good_checkpoint(tmp_path):
    loop = Loop("toy", tmp_path, RuntimeConfig(checkpoint_seconds=0, steps_per_dispatch=5))
    feed, start = Feed({"x": np.zeros(8)}, np.arange(8), 4, 0), {"n": np.float32(0)}
    with pytest.raises(SpecprivError, match=r"non-finite by step 15.*step 10 is kept"):
        loop.run(counting_step, np.float32(12), start, feed, 23)
    assert checkpoints.load(tmp_path / "checkpoints")["n"] == 10
    assert loop.run(counting_step, np.float32(99), start, feed, 23)["n"] == 23
    assert [line["step"] for line in read_metrics(tmp_path)] == [5, 10, 15, 20, 23]


def test_a_mismatched_checkpoint_names_the_leaf_and_both_shapes(tmp_path):
    checkpoints.save(tmp_path, 1, {"params": {"w": np.ones((2, 3))}})
    with pytest.raises(SpecprivError, match=r"params\|w.*\(2, 3\).*\(4,\)"):
        checkpoints.restore(tmp_path, {"params": {"w": np.ones(4)}})

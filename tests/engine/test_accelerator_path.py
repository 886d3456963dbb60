"""What a GPU or TPU runs, run on the CPU."""

import jax
import numpy as np
import pytest
from problems import IMAGES, KEY, autoencoder_problem
from support import assert_trees_close

from specpriv_jax.engine import devices, dispatch
from specpriv_jax.engine.backend import compute
from specpriv_jax.engine.feed import Feed
from specpriv_jax.engine.loop import Loop
from specpriv_jax.phases import autoencoder
from specpriv_jax.settings.training import RuntimeConfig


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.setattr(compute, "on_cpu", lambda: False)


def update(**runtime):
    problem = autoencoder_problem(encoder="conv", decoder="conv")
    state = jax.jit(autoencoder.init)(problem, KEY)
    feed = Feed({"images": IMAGES}, np.arange(3, 15), 4, seed=0)
    loop = Loop(runtime=RuntimeConfig(steps_per_dispatch=2, **runtime))
    trained = loop.run(autoencoder.step, problem, state, feed, 4)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(trained.params)} == {"float32"}
    changes = jax.tree.map(np.subtract, trained.params, jax.device_get(state.params))
    return np.concatenate([np.ravel(change) for change in jax.tree.leaves(changes)])


@pytest.fixture(scope="module")
def on_the_cpu_path():
    return update()


@pytest.mark.parametrize(
    ("precision", "low", "high"), [("float32", 0, 1e-4), ("bfloat16", 1e-4, 0.1)]
)
def test_it_trains_like_the_cpu_path(on_the_cpu_path, accelerator, precision, low, high):
    error = update(resident="always", precision=precision) - on_the_cpu_path
    assert low <= np.linalg.norm(error) / np.linalg.norm(on_the_cpu_path) < high


def summing_step(_, state, batch, key, axis_name):
    return state + batch["x"].sum(), {"loss": state}


def test_resident_data_is_sent_once_and_nothing_is_read_inside_an_epoch(accelerator, monkeypatch):
    events = []

    def watch(owner, name, mark):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: events.append(mark) or original(*args))

    watch(Feed, "take", "T")
    watch(dispatch.Dispatcher, "__call__", "d")
    watch(devices, "first_copy", "r")
    feed = Feed({"x": np.arange(50, dtype="f4")}, np.arange(10, 42), 4, seed=0)
    loop = Loop(runtime=RuntimeConfig(steps_per_dispatch=2, resident="always"))
    assert_trees_close(loop.run(summing_step, (), np.float32(0), feed, 24), 3 * sum(range(10, 42)))
    assert "".join(events) == "T" + "dddd" + "ddddrrrr" * 2 + "rrrr" + "r"

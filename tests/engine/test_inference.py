import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specpriv_jax.engine import inference
from specpriv_jax.engine.backend import compute
from specpriv_jax.engine.inference import map_rows


@pytest.mark.parametrize("count", [0, 1, 33, 128, 1500])
def test_rows_keep_their_order_across_batches(count):
    values, rows = np.arange(2000, dtype="f4"), np.arange(count)[::-1]
    np.testing.assert_array_equal(map_rows(jnp.multiply, np.float32(2), values, rows), 2 * rows)


@pytest.fixture
def watched(monkeypatch):
    """A function, the lengths that it was traced for, and the lengths that it then ran on."""
    monkeypatch.setattr(compute, "on_cpu", lambda: True)
    traced, ran = [], []

    def first_value(_, x):
        traced.append(len(x))
        jax.debug.callback(lambda: ran.append(len(x)))
        return x.reshape(len(x), -1)[:, 0]

    return first_value, traced, ran


def test_a_few_rows_run_one_slice_and_all_counts_share_one_compilation(watched):
    function, traced, ran = watched
    for count in (3, 40, 130):
        map_rows(function, (), np.zeros((count, 2), "f4"))
    jax.effects_barrier()
    assert traced == [32] and len(ran) == 1 + 2 + 5


def test_large_pictures_go_a_few_at_a_time(watched):
    function, traced, _ = watched
    pictures = np.broadcast_to(np.arange(40, dtype="u1")[:, None, None, None], (40, 224, 224, 3))
    assert map_rows(function, (), pictures).tolist() == list(range(40))
    assert traced == [4]


def test_a_bar_appears_only_for_slow_work_with_a_description(capsys, monkeypatch):
    values = np.zeros(300, "f4")
    monkeypatch.setattr(inference, "_QUIET_SECONDS", 1000)
    map_rows(jnp.multiply, np.float32(2), values, description="quick")
    monkeypatch.setattr(inference, "_QUIET_SECONDS", 0)
    map_rows(jnp.multiply, np.float32(2), values)
    assert capsys.readouterr().err == ""
    map_rows(jnp.multiply, np.float32(2), values, description="slow")
    assert "slow: 100%" in capsys.readouterr().err

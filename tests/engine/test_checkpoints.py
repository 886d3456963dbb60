import resource

import numpy as np
import pytest

from specpriv_jax import SpecprivError
from specpriv_jax.engine import checkpoints


def test_a_mismatched_checkpoint_names_the_leaf_and_both_shapes(tmp_path):
    checkpoints.save(tmp_path, 1, {"params": {"w": np.ones((2, 3))}})
    with pytest.raises(SpecprivError, match=r"params\|w.*\(2, 3\).*\(4,\)"):
        checkpoints.restore(tmp_path, {"params": {"w": np.ones(4)}})


@pytest.mark.parametrize(
    "name", ["pets [v2]", "a?*%41#", "é 猫", "back\\slash", "gs:", "\udcff", "a.__lock"]
)
def test_any_name_may_be_in_the_path(tmp_path, name):
    folder = tmp_path / name / "checkpoints"
    for step in (8, 9, 10):
        checkpoints.save(folder, step, {"w": np.full(2, step)})
    assert checkpoints.load(folder)["w"].tolist() == [10, 10]
    assert sorted(path.name for path in folder.iterdir()) == ["10", "9"]


def test_only_a_finished_step_is_the_latest(tmp_path):
    assert checkpoints.latest_step(tmp_path / "absent") is None
    checkpoints.save(tmp_path, 3, {"w": np.ones(2)})
    for other in ("4.orbax-checkpoint-tmp", "copy_5"):
        (tmp_path / other).mkdir()
    assert checkpoints.latest_step(tmp_path) == 3


def test_an_emptied_last_step_is_reported_and_not_passed_over(tmp_path):
    checkpoints.save(tmp_path, 3, {"w": np.ones(2)})
    (tmp_path / "4").mkdir()
    with pytest.raises(SpecprivError, match="4 is damaged"):
        checkpoints.load(tmp_path)


@pytest.mark.parametrize("room", [0, 10_000])
def test_running_out_of_room_gives_one_message_and_loses_nothing(tmp_path, room, caplog):
    weights = np.random.default_rng(0).random(100_000)
    for step in (1, 2):
        checkpoints.save(tmp_path, step, {"w": step * weights})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(SpecprivError, match=r"Cannot write to .* \(File too large\)"):
            checkpoints.save(tmp_path, 3, {"w": 3 * weights})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not caplog.records
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "2"]
    np.testing.assert_array_equal(checkpoints.load(tmp_path)["w"], 2 * weights)
    checkpoints.save(tmp_path, 3, {"w": 3 * weights})
    assert checkpoints.latest_step(tmp_path) == 3

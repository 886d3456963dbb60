import json

import jax
import numpy as np
import pytest
from support import assert_trees_close

import specpriv_jax
from specpriv_jax import SpecprivError
from specpriv_jax.engine import stage
from specpriv_jax.pipeline.layout import RunFolder


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("run.json", {"settings": None}),
        ("run.json", {"data": {"cache": "x"}}),
        ("autoencoder/phase.json", {"built_on": []}),
        ("autoencoder/phase.json", {"hash": 5}),
        ("tasks/x_position/task.json", {"classes": "abcd"}),
    ],
)
def test_a_misshapen_record_is_named(run_copy, file, changes):
    edit(run_copy / file, **changes)
    with pytest.raises(SpecprivError, match=f"{file} is damaged"):
        specpriv_jax.load(run_copy)


def test_other_splits_are_refused(run_copy):
    splits = RunFolder(run_copy).splits()
    np.savez(run_copy / "splits.npz", **splits._replace(test=splits.train[:240])._asdict())
    with pytest.raises(SpecprivError, match="other splits"):
        specpriv_jax.load(run_copy).split("test")


def test_raising_the_architecture_version_migrates_older_runs(run_copy, monkeypatch):
    def double_the_decoder(record, params):
        if "autoencoder" not in record["settings"]:
            return params
        return {**params, "decoder": jax.tree.map(lambda x: 2 * x, params["decoder"])}

    before = specpriv_jax.load(run_copy).params
    monkeypatch.setattr(stage, "MIGRATIONS", [double_the_decoder])
    after = specpriv_jax.load(run_copy).params
    doubled = jax.tree.map(lambda x: 2 * x, before["autoencoder"]["decoder"])
    assert_trees_close(after["autoencoder"]["decoder"], doubled)
    assert_trees_close(after["task_model"], before["task_model"])

    edit(run_copy / "autoencoder/phase.json", architecture_version=2)
    assert_trees_close(specpriv_jax.load(run_copy).params, before)
    edit(run_copy / "autoencoder/phase.json", architecture_version=3)
    with pytest.raises(SpecprivError, match=r"architecture version 3.*Upgrade"):
        specpriv_jax.load(run_copy)


def test_what_a_stage_was_trained_with_is_recorded_outside_its_hash(run_copy):
    folder = RunFolder(run_copy).stage("autoencoder")
    (first,), before = folder.trained_with, folder.record
    assert (first["versions"]["jax"], first["precision"]) == (jax.__version__, "float32")
    assert jax.devices()[0].device_kind in first["devices"]
    folder.begin(before["settings"], before["built_on"])
    for environment in (first, first | {"precision": "bfloat16"}):
        folder.note(environment)
    folder.finish(before["results"], 1)
    assert [each["precision"] for each in folder.trained_with] == ["float32", "bfloat16"]
    assert folder.hash == before["hash"]

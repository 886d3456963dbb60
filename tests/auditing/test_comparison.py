import csv
import json
import shutil

import pandas as pd
import pytest
from support import command

import specpriv_jax
from specpriv_jax import SpecprivError

FORMULA = "=1+1, \N{GREEK SMALL LETTER BETA}"


def with_report(trained, folder, seed, accuracy, **more):
    shutil.copytree(trained, folder)
    leakage = {"a": {"excess_auc": accuracy / 2}, "b": {"excess_auc": -0.1}, "rare": {}}
    methods = {
        "label_only": {"balanced_accuracy": 1.0, "leakage": {"b": leakage["b"]}},
        FORMULA: {"balanced_accuracy": accuracy, "upload_bytes": 10, "leakage": leakage},
    }
    report = {"schema_version": 1, "task": "x_position", "seed": seed, "methods": methods}
    (folder / "tasks/x_position/report.json").write_text(json.dumps(report | more))
    return folder


def test_runs_are_compared_with_means_and_spread(trained, tmp_path, capsys):
    runs = [with_report(trained, tmp_path / f"{n}", n, 0.6 + n / 10) for n in range(3)]
    records = specpriv_jax.compare([*runs, runs[0]])
    frame = pd.DataFrame(records).query("method == @FORMULA")
    assert frame["seed"].tolist() == [0, 1, 2]
    assert frame["worst_excess_auc"].tolist() == pytest.approx([0.3, 0.35, 0.4])
    assert frame["mean_excess_auc"].tolist() == pytest.approx([0.15, 0.175, 0.2])
    assert command("compare", *runs, "--csv", tmp_path / "all.csv") == 0
    assert "0.700 +/- 0.100" in capsys.readouterr().out
    with (tmp_path / "all.csv").open(encoding="utf-8-sig", newline="") as file:
        floor, mine, *_ = csv.DictReader(file)
    assert mine["method"] == f"'{FORMULA}"
    assert (floor["upload_bytes"], floor["worst_excess_auc"]) == ("", "-0.1")
    assert command("compare", *runs, "--json") == 0
    assert json.loads(capsys.readouterr().out) == records


def test_a_missing_or_stale_report_is_refused(trained, tmp_path):
    stale = with_report(trained, tmp_path / "run", 0, 0.5, built_on={"task_model": "another"})
    with pytest.raises(SpecprivError, match="older than its run"):
        specpriv_jax.compare([stale])
    (stale / "tasks/x_position/report.json").unlink()
    with pytest.raises(SpecprivError, match="no report yet"):
        specpriv_jax.compare([stale])


@pytest.mark.parametrize(
    ("file", "keys", "value", "shown"),
    [
        ("run.json", "settings/seed", 5, None),
        ("run.json", "settings/data/source", "/moved", None),
        ("run.json", "data/hash", "other", "data="),
        ("tasks/x_position/task.json", "settings/releases/tuned/epsilon", 2, "tuned.epsilon=2"),
        (
            "tasks/x_position/task_model/phase.json",
            "settings/custom",
            {"model": "a"},
            "task_model=",
        ),
    ],
)
def test_only_runs_of_equal_settings_are_pooled(
    trained, tmp_path, capsys, file, keys, value, shown
):
    runs = [with_report(trained, tmp_path / f"{n}", n, 0.6) for n in range(2)]
    section = record = json.loads((runs[1] / file).read_text())
    *parents, last = keys.split("/")
    for key in parents:
        section = section[key]
    section[last] = value
    (runs[1] / file).write_text(json.dumps(record))
    assert {record["runs"] for record in specpriv_jax.compare(runs)} == {1 if shown else 2}
    assert command("compare", *runs) == 0
    printed = capsys.readouterr()
    assert shown in printed.out if shown else "settings" not in printed.out
    assert "release indicator" in printed.err  # which these reports lack


@pytest.mark.parametrize(
    "damage",
    [
        *({"methods": x} for x in ([1], {}, {"raw": {}}, {"raw": {"leakage": {"a": 1}}})),
        *({"methods": {"a": {"leakage": {}, "upload_bytes": x}}} for x in ("9", float("nan"), [])),
        *({key: [[]]} for key in ("task", "seed", "built_on", "settings", "schema_version")),
    ],
)
def test_a_damaged_report_is_named(trained, tmp_path, damage):
    path = with_report(trained, tmp_path / "run", 0, 0.5) / "tasks/x_position/report.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | damage))
    with pytest.raises(SpecprivError, match=r"report\.json is damaged"):
        specpriv_jax.compare([tmp_path / "run"])

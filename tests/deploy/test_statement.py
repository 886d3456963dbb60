import html
import json
import re
import shutil

import pytest
from support import command

import specpriv_jax

LEAKS = "What was measured to leak"


@pytest.fixture(scope="module")
def audited(trained, tmp_path_factory, brief_attackers):
    run = shutil.copytree(trained, tmp_path_factory.mktemp("statement") / "run")
    specpriv_jax.train({"releases": {"noisy": {"kind": "tuned", "epsilon": 2}}}, run)
    specpriv_jax.evaluate(run, figures=False)
    return run


def statement(run, out, release):
    """The text under each heading."""
    specpriv_jax.export(run, out, release=release, force=True)
    page = (out / "statement.html").read_text("utf-8")
    assert page == (out / "client/statement.html").read_text("utf-8") and str(run) not in page
    parts = (part.split("</h2>") for part in page.split("<h2>")[1:])
    return {title: html.unescape(re.sub("<[^>]+>", " ", text)) for title, text in parts}


def test_it_gives_the_audits_figures_and_names_what_leaks(audited, tmp_path):
    said = statement(audited, tmp_path, "indicator")
    methods = json.loads((audited / "tasks/x_position/report.json").read_text())["methods"]
    leaks = {x: leak for x, leak in methods["indicator"]["leakage"].items() if "excess_auc" in leak}
    for name, leak in leaks.items():
        figures = (
            methods["raw"]["leakage"][name]["auc"],
            leak["auc"] - leak["excess_auc"],
            leak["auc"],
        )
        row = r"\s+".join([name, *(f"{x:.2f}" for x in figures)])
        assert bool(re.search(row, said[LEAKS])) and (
            bool(re.search(f"{row}, a leak", said[LEAKS])) == (leak["excess_auc_bound"] > 0)
        )
    assert any(leak["excess_auc_bound"] > 0 for leak in leaks.values())
    assert "17 bytes" in said["What is sent"] and "64 bits" in said["What is sent"]
    guaranteed = said["What is guaranteed"]
    assert "fingerprint" in guaranteed and "at most" not in guaranteed
    assert "no guarantee of differential privacy" in guaranteed
    assert "who is in the photo" in said["What was not measured"]
    assert "TERMS AND CONDITIONS FOR USE" in said["Licences"]


def test_it_promises_the_caps_that_the_release_has(audited, tmp_path):
    guaranteed = statement(audited, tmp_path, "noisy")["What is guaranteed"]
    assert "at most 2 bits" in guaranteed and "7.39 times as likely" in guaranteed


def test_an_audit_of_another_version_of_the_release_is_not_quoted(audited, tmp_path, capsys):
    run, report = tmp_path / "run", "tasks/x_position/report.json"
    specpriv_jax.train({"releases": {"noisy": {"epsilon": 9}}}, run, from_run=audited)
    shutil.copy(audited / report, run / report)
    assert "Nothing was measured" in statement(run, tmp_path / "new", "noisy")[LEAKS]
    assert "no current audit" in capsys.readouterr().err
    assert "Nothing was measured" not in statement(run, tmp_path / "old", "tuned")[LEAKS]


def test_names_stay_text_and_blind_spots_are_listed(audited, tmp_path):
    path = shutil.copytree(audited, tmp_path / "run") / "tasks/x_position/report.json"
    report = json.loads(path.read_text().replace('"scale"', '"<script>scale"'))
    report["methods"]["tuned"]["leakage"]["<i>rare"] = {"status": "not_measurable"}
    path.write_text(json.dumps(report | {"not_learned_from_raw": ["<u>subtle"]}))
    said = statement(tmp_path / "run", tmp_path / "out", "tuned")
    assert "<script>scale" in said[LEAKS]
    assert all(name in said["What was not measured"] for name in ("<i>rare", "<u>subtle"))


def test_a_blind_audit_gives_no_comfort(audited, tmp_path):
    path = shutil.copytree(audited, tmp_path / "run") / "tasks/x_position/report.json"
    report = json.loads(path.read_text())
    leakage = report["methods"]["tuned"]["leakage"]
    for leak in leakage.values():
        leak |= {key: -1 for key in leak if key.endswith("_bound")}
    for blind, expected in [([], "gave away nothing"), ([*leakage], "could not have found")]:
        path.write_text(json.dumps(report | {"not_learned_from_raw": blind}))
        assert expected in statement(tmp_path / "run", tmp_path / "out", "tuned")[LEAKS]


@pytest.mark.parametrize("name", ["statement.html", "client/statement.html", "server/serve.py"])
def test_a_users_file_with_one_of_our_names_is_never_replaced(trained, tmp_path, capsys, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    assert command("export", trained, "--out", tmp_path, "--force") == 2
    assert "not an export's" in capsys.readouterr().err and (tmp_path / name).read_text() == "mine"

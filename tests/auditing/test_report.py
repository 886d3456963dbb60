import json
import re

import numpy as np
import pytest
from support import TINY, command

import specpriv_jax
from specpriv_jax import SpecprivError
from specpriv_jax.auditing import attackers, picture_attacks
from specpriv_jax.data import sprites

MARKUP = "<script>alert(1)</script> $x^$"
SOURCE = sprites.read(28, 1200)
IMAGES, LABELS = np.stack(list(SOURCE.images())), SOURCE.annotations.labels


@pytest.fixture(scope="module")
def audited(tmp_path_factory):
    """A run on arrays with people and awkward label names, evaluated in full."""
    labels = {
        "../<b>x</b>": LABELS["x_position"].values,
        MARKUP: LABELS["y_position"].values > 1,
        "constant": np.zeros(1200, bool),
        "coin": np.random.default_rng(0).random(1200) < 0.5,
    }
    overrides = {
        "audit.private": [MARKUP],
        "audit.pan.first": None,
        "releases.veiled": {"kind": "tuned", "hide": [MARKUP], "epsilon": 3},
        "releases.empty": {"psi": 1e-9, "carrier": "sample"},
    }
    data = {"images": IMAGES, "labels": labels, "identities": np.arange(1200) // 6}
    out = tmp_path_factory.mktemp("audited") / "run"
    run = specpriv_jax.train(TINY, out, data=data, task="../<b>x</b>", overrides=overrides)
    report = specpriv_jax.evaluate(run, full=True)
    (page,) = out.glob("tasks/*/report.html")
    return out, report, page.read_text()


def test_the_report_has_every_method_and_field(audited):
    _, report, _ = audited
    methods = report["methods"]
    assert set(methods) == {
        *("raw", "label_only", "reconstruction", "indicator", "tuned", "veiled", "empty"),
        *("gaussian_0.5", "gaussian_1", "laplace_0.3", "laplace_0.9", f"pan_{MARKUP}_0.5_0.3_0.2"),
    }
    assert (methods["indicator"]["upload_bytes"], methods["tuned"]["upload_bytes"]) == (17, 10)
    leak = methods["reconstruction"]["leakage"][MARKUP]
    floor = methods["label_only"]["leakage"][MARKUP]
    assert leak["excess_auc"] == pytest.approx(leak["auc"] - floor["auc"])
    assert leak["excess_auc_ci"][0] > 0.3
    assert {"against_noise", "against_carrier", "retrained_cnn", "pooled"} <= set(leak)
    assert "with_true_label" in methods["veiled"]["leakage"][MARKUP]
    assert methods["raw"]["l2_distance"] == 0
    assert methods["gaussian_1"]["l2_distance"] > methods["gaussian_0.5"]["l2_distance"]
    errors = [methods[name]["inversion"]["mse"] for name in ("raw", "reconstruction", "label_only")]
    assert errors == sorted(errors)


def test_what_cannot_be_measured_is_not_called_safe(audited):
    _, report, page = audited
    assert report["methods"]["tuned"]["leakage"]["constant"]["status"] == "not_measurable"
    assert report["not_learned_from_raw"] == ["coin"]
    assert "does not mean safe: constant" in page


def test_an_empty_selection_is_reported_and_leaks_nothing(audited):
    _, report, page = audited
    empty = report["methods"]["empty"]
    assert (empty["kept_dims"], empty["leakage"][MARKUP]["auc"]) == ([], 0.5)
    assert empty["leakage"][MARKUP]["against_carrier"]["dis_shift"] == 0
    assert "keeps no dimension" in page


def test_the_page_is_self_contained_and_labels_stay_text(audited):
    _, _, page = audited
    assert "<script" not in page
    assert "<b>x</b>" not in page
    assert "&lt;script&gt;alert(1)" in page
    assert set(re.findall(r'(?:src|href)="([^;]*);', page)) == {
        "data:image/png",
        "data:image/svg+xml",
    }


def test_a_quick_evaluation_keeps_the_slow_parts_and_can_omit_images(audited, monkeypatch, capsys):
    out, report, _ = audited
    monkeypatch.delattr(attackers, "attack")
    monkeypatch.delattr(picture_attacks, "run_phase")
    assert command("evaluate", out, "--no-images", "--json") == 0
    assert json.loads(capsys.readouterr().out) == report
    (page,) = out.glob("tasks/*/report.html")
    assert "data:image/png" not in page.read_text()
    assert not list(out.glob("tasks/*/*.png"))


def test_data_without_other_labels_gets_utility_and_inversion(tmp_path, capsys):
    data = {"images": IMAGES, "labels": {"x_position": LABELS["x_position"].values}}
    specpriv_jax.train(TINY, tmp_path, data=data)
    assert command("evaluate", tmp_path) == 0
    assert "attribute leakage is unknown" in capsys.readouterr().out
    report = json.loads((tmp_path / "tasks/x_position/report.json").read_text())
    assert report["methods"]["tuned"]["balanced_accuracy"] > 0.8
    assert report["methods"]["tuned"]["inversion"]["mse"] > 0
    assert (tmp_path / "tasks/x_position/overview.png").exists()


def test_audit_takes_any_function(run_copy):
    report = specpriv_jax.audit(lambda images: images.sum((2, 3)), run_copy)  # row sums give y away
    assert report["methods"]["upload"]["leakage"]["y_position"]["excess_auc"] > 0.4
    with pytest.raises(SpecprivError, match="not finite"):
        specpriv_jax.audit(lambda images: images[:, 0, 0] + np.inf, run_copy)


def test_audit_takes_arrays_and_bytes():
    def bright_top(images):
        return [bytes([int(image[:14].sum() > image[14:].sum())]) for image in images]

    data = {"images": IMAGES, "labels": {"low": LABELS["y_position"].values > 1}}
    report = specpriv_jax.audit(bright_top, data=data, config={"data.size": 28})
    assert report["methods"]["upload"]["leakage"]["low"]["auc"] > 0.95
    assert report["methods"]["upload"]["upload_bytes"] == 1

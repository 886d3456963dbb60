"""The tables of docs/results-paper.md."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
from stored_reports import Rows, load, names

PAPER = json.loads((Path(__file__).parent / "paper_figures.json").read_text())
PRIVATE = ("Wearing_Hat", "Bald")
LAPTOP = "b270968"  # the folder of the laptop presets' full audits, named after their release


def reference(name: str) -> str:
    """The paper compares its own method with the carrier, and baselines with noise."""
    return "against_carrier" if name.startswith("psi") else "against_noise"


def beside(ours: str, theirs: list[Any] | None, index: int) -> str:
    return f"{ours} [{theirs[index]}]" if theirs else ours


def table_1(task: str) -> Rows:
    yield (
        *("Method", "Accuracy %", "Balanced", "Hat Dis-Shift %", "Hat Con-Diff"),
        *("Bald Dis-Shift %", "Bald Con-Diff", "L2 x 1e4", "Hat AUC", "Bald AUC"),
    )
    methods = load(f"{LAPTOP}/celeba.{task}")["methods"]
    floor = methods["label_only"]["leakage"]
    for name in sorted(n for n in methods if n.startswith(("gaussian", "laplace", "pan", "psi"))):
        method, paper = methods[name], PAPER["table_1"][task].get(name)
        cells = [f"{100 * method['accuracy']:.1f}"]
        for attribute in PRIVATE:
            shift = method["leakage"][attribute][reference(name)]
            cells += [f"{100 * shift['dis_shift']:.2f}", f"{shift['con_diff']:.1e}"]
        cells.append(f"{1e4 * method['l2_distance']:.1f}")
        cells = [beside(cell, paper, index) for index, cell in enumerate(cells)]
        kept = f" ({len(method['kept_dims'])})" if "kept_dims" in method else ""
        aucs = (method["leakage"][attribute]["auc"] for attribute in PRIVATE)
        yield name + kept, cells[0], method["balanced_accuracy"], *cells[1:], *aucs
    yield "label_only", *[""] * 7, *(floor[attribute]["auc"] for attribute in PRIVATE)


def table_2() -> Rows:
    yield (
        "Method",
        "Dis-Shift %, original attacker",
        "Dis-Shift %, retrained",
        "Retrained AUC",
    )
    methods = load(f"{LAPTOP}/celeba.Male")["methods"]
    for name, paper in PAPER["table_2"].items():
        leak = methods[name]["leakage"]["Wearing_Hat"]
        shifts = (found[reference(name)]["dis_shift"] for found in (leak, leak["retrained_cnn"]))
        cells = (beside(f"{100 * shift:.2f}", paper, index) for index, shift in enumerate(shifts))
        yield name, *cells, leak["retrained_cnn"]["auc"]


def table_3() -> Rows:
    yield "Task", "Release", "Task %", "Hat %", "Bald %"
    for task, releases in PAPER["table_3"].items():
        methods = load(f"{LAPTOP}/celeba.{task}")["methods"]
        for name, paper in releases.items():
            scores = (f"{100 * methods[name]['svm'][label]:.1f}" for label in (task, *PRIVATE))
            yield task, name, *(beside(score, paper, index) for index, score in enumerate(scores))


def objectives() -> Rows:
    yield (
        *("Data", "VAE", "In use", "Marked at psi 0.5", "Agreement", "At psi 1", "Agreement"),
        *("Release keeps", "Balanced accuracy", "MIG"),
    )
    for name in names(f"{LAPTOP}/dsprites*") + names(f"{LAPTOP}/mnist*"):
        report, data = load(name), re.split(r"[-./]", name)[1]
        found, release = report["indicator"], report["methods"]["indicator"]
        agreement, marked = found["stability"]["jaccard_by_psi"], found["kept_by_psi"]
        yield (
            *(data, found["objective"], found["active_dims"]),
            f"{len(marked['0.5'])} [{PAPER['dimensions'][data][found['objective']]}]",
            *(agreement.get("0.5", "-"), len(marked["1"]), agreement.get("1", "-")),
            *(len(release["kept_dims"]), release["balanced_accuracy"], found.get("mig", "-")),
        )


def lambdas() -> Rows:
    yield "Data and task", "Dimensions", "Printed lambda marks", "Calibrated lambda marks"
    for name in names(f"{LAPTOP}/printed-*"):
        calibrated = load(name.replace("printed-", ""))["indicator"]
        counts = (
            " / ".join(str((np.abs(found["beta"]) < psi).sum()) for psi in (0.3, 0.5, 0.7, 1))
            for found in (load(name), calibrated)
        )
        yield name.partition("-")[2].replace(".", ", "), len(calibrated["beta"]), *counts


def ablation() -> Rows:
    variants = load(f"{LAPTOP}/ablation")["variants"]
    tasks = list(next(iter(variants.values()))["all_dimensions"])
    yield "Variant", "Steps", "PSNR (dB)", *(f"{task}, all 96" for task in tasks), "Male, 16 kept"
    for name, found in variants.items():
        scores = (*found["all_dimensions"].values(), found["sixteen_dimensions"]["Male"])
        yield name, found["steps"], f"{found['psnr']:.1f}", *scores


TABLES = {
    "table_1_eyeglasses": lambda: table_1("Eyeglasses"),
    "table_1_male": lambda: table_1("Male"),
    **{table.__name__: table for table in (table_2, table_3, objectives, lambdas, ablation)},
}

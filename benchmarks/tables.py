"""Rebuilds the tables of docs/results.md from the reports in benchmarks/reports.

    python benchmarks/tables.py [RUNS]

With RUNS, it first collects that folder's reports, which hold numbers only.
"""

import gzip
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from specpriv_jax.auditing.report.findings import mean_excess, measured, worst

HERE = Path(__file__).parent
REPORTS, PAGE = HERE / "reports", HERE.parent / "docs" / "results.md"
PAPER = json.loads((HERE / "paper_figures.json").read_text())
PRIVATE = ("Wearing_Hat", "Bald")
Rows = Iterator[Iterable[Any]]  # the first is the heading


def collect(runs: Path) -> None:
    found = {"ablation": runs / "ablation" / "ablation.json"}
    found |= {path.parent.name: path for path in runs.glob("young-*/hiding.json")}
    for task in runs.glob("*/tasks/*"):
        found[f"{task.parents[1].name}.{task.name}"] = task / "report.json"
    REPORTS.mkdir(exist_ok=True)
    contents = {name: json.loads(path.read_text()) for name, path in found.items() if path.exists()}
    for task in runs.glob("printed-*/tasks/*"):
        settings = json.loads((task / "task.json").read_text())["settings"]
        if not settings["indicator"]["calibrate"]:  # --from also copies the source's other tasks
            lines = task / "indicator" / "metrics.jsonl"
            last = json.loads(lines.read_text().splitlines()[-1])
            contents[f"{task.parents[1].name}.{task.name}"] = {"beta": last["beta"]}
    for name, content in contents.items():
        rounded = json.loads(json.dumps(content), parse_float=lambda x: float(f"{float(x):.6g}"))
        packed = gzip.compress(json.dumps(rounded).encode(), mtime=0)
        (REPORTS / f"{name}.json.gz").write_bytes(packed)


def load(name: str) -> Any:
    return json.loads(gzip.decompress((REPORTS / f"{name}.json.gz").read_bytes()))


def names(pattern: str) -> list[str]:
    return sorted(p.name.removesuffix(".json.gz") for p in REPORTS.glob(f"{pattern}.json.gz"))


def with_interval(leak: dict[str, Any], key: str) -> str:
    return "{:.3f} ({:.3f} to {:.3f})".format(leak[key], *leak[f"{key}_ci"])


def sprites() -> Rows:
    yield "Data", "Seed", "raw", "tuned", "indicator", "Kept", "y AUC: indicator", "reconstruction"
    for name in [*names("sprites-*"), "dsprites.x_position"]:
        report = load(name)
        methods = report["methods"]
        yield (
            re.split(r"[-.]", name)[0],
            report["seed"],
            *(methods[m]["balanced_accuracy"] for m in ("raw", "tuned", "indicator")),
            len(methods["indicator"]["kept_dims"]),
            *(methods[m]["leakage"]["y_position"]["auc"] for m in ("indicator", "reconstruction")),
        )


def mnist() -> Rows:
    report = load("mnist.digit")
    yield "Upload", "Bytes", "Accuracy"
    for name in ("raw", "reconstruction", "indicator", "tuned"):
        method = report["methods"][name]
        kept = f", {len(method['kept_dims'])} dimensions" if "kept_dims" in method else ""
        yield name + kept, method["upload_bytes"], f"{method['accuracy']:.4f}"


def mnist_curve() -> Rows:
    points = load("mnist.digit")["curves"]["dimensions"]
    yield "Dimensions kept", *(str(point["dimensions"]) for point in points)
    yield "Accuracy", *(point["accuracy"] for point in points)


def faces() -> Rows:
    yield (
        *("Task (majority rate)", "Upload", "Bytes", "Accuracy", "Balanced", "Mean excess AUC"),
        *("Worst excess AUC", "Clearly over 0.02", "Rank-1", "Same-person AUC"),
    )
    for report in map(load, names("celeba.*")):
        for name in ("raw", "reconstruction", "indicator", "tuned"):
            method = report["methods"][name]
            attribute, leak = worst(method) or ("", {})
            yield (
                f"{report['task']} ({report['majority_rate']:.3f})" if name == "raw" else "",
                name + (f" ({len(method['kept_dims'])})" if "kept_dims" in method else ""),
                *(method[key] for key in ("upload_bytes", "accuracy", "balanced_accuracy")),
                f"{mean_excess(method):.4f}",
                f"{attribute} {with_interval(leak, 'excess_auc')}",
                sum(other["excess_auc_ci"][0] > 0.02 for other in measured(method).values()),
                f"{method['identity']['rank1']:.1%}",
                method["identity"]["same_person_auc"],
            )


def folders() -> Rows:
    yield "Data (test images)", "Upload", "Bytes", "Accuracy", "Balanced", "Mean excess AUC"
    for title, run in (("Faces", "folder-resnet.Male"), ("Digits", "folder-digits.class")):
        report = load(run)
        for name in ("raw", "reconstruction", "indicator", "tuned"):
            method = report["methods"][name]
            excess = mean_excess(method)
            yield (
                f"{title} ({report['n_test']:,})" if name == "raw" else "",
                name + (f" ({len(method['kept_dims'])})" if "kept_dims" in method else ""),
                *(method[key] for key in ("upload_bytes", "accuracy", "balanced_accuracy")),
                "-" if excess is None else excess,
            )


def caps() -> Rows:
    curves = load("celeba.Male")["curves"]
    yield "Upload for Male", "Balanced accuracy", "Mean excess AUC", "Worst excess AUC"
    points = [(f"{point['bits']} bit(s)", point) for point in curves["bits"]]
    points += [(f"1 bit, epsilon {point['epsilon']:g}", point) for point in curves["epsilon"][1:6]]
    for name, point in points:
        yield name, *(point[k] for k in ("balanced_accuracy", "mean_excess_auc", "max_excess_auc"))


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
    methods = load(f"celeba.{task}")["methods"]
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
    methods = load("celeba.Male")["methods"]
    for name, paper in PAPER["table_2"].items():
        leak = methods[name]["leakage"]["Wearing_Hat"]
        shifts = (found[reference(name)]["dis_shift"] for found in (leak, leak["retrained_cnn"]))
        cells = (beside(f"{100 * shift:.2f}", paper, index) for index, shift in enumerate(shifts))
        yield name, *cells, leak["retrained_cnn"]["auc"]


def table_3() -> Rows:
    yield "Task", "Release", "Task %", "Hat %", "Bald %"
    for task, releases in PAPER["table_3"].items():
        methods = load(f"celeba.{task}")["methods"]
        for name, paper in releases.items():
            scores = (f"{100 * methods[name]['svm'][label]:.1f}" for label in (task, *PRIVATE))
            yield task, name, *(beside(score, paper, index) for index, score in enumerate(scores))


def objectives() -> Rows:
    yield (
        *("Data", "VAE", "In use", "Marked at psi 0.5", "Agreement", "At psi 1", "Agreement"),
        *("Release keeps", "Balanced accuracy", "MIG"),
    )
    for name in names("dsprites*") + names("mnist*"):
        report, data = load(name), re.split(r"[-.]", name)[0]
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
    for name in names("printed-*"):
        calibrated = load(name.removeprefix("printed-"))["indicator"]
        counts = (
            " / ".join(str((np.abs(found["beta"]) < psi).sum()) for psi in (0.3, 0.5, 0.7, 1))
            for found in (load(name), calibrated)
        )
        yield name.removeprefix("printed-").replace(".", ", "), len(calibrated["beta"]), *counts


def hiding() -> Rows:
    yield (
        *("Split", "Young: raw", "Young: hidden", "Share kept above 0.5", "Male AUC: raw"),
        *("label_only", "hidden", "With the true label", "True label alone"),
    )
    rows = []
    for name in names("young-*"):
        methods = load(name)["methods"]
        raw, hidden = (methods[m]["balanced_accuracy"] for m in ("raw", "tuned"))
        leaks = [methods[m]["leakage"]["Male"] for m in ("raw", "label_only", "tuned")]
        known = leaks[-1]["with_true_label"]
        aucs = (*(leak["auc"] for leak in leaks), known["auc"], known["label_alone_auc"])
        rows.append((raw, hidden, (hidden - 0.5) / (raw - 0.5), *aucs))
        yield re.split(r"[-.]", name)[1], *rows[-1]
    yield "mean", *np.mean(rows, axis=0)


def ablation() -> Rows:
    variants = load("ablation")["variants"]
    tasks = list(next(iter(variants.values()))["all_dimensions"])
    yield "Variant", "Steps", "PSNR (dB)", *(f"{task}, all 96" for task in tasks), "Male, 16 kept"
    for name, found in variants.items():
        scores = (*found["all_dimensions"].values(), found["sixteen_dimensions"]["Male"])
        yield name, found["steps"], f"{found['psnr']:.1f}", *scores


TABLES: dict[str, Callable[[], Rows]] = {
    "table_1_eyeglasses": lambda: table_1("Eyeglasses"),
    "table_1_male": lambda: table_1("Male"),
    **{f.__name__: f for f in (sprites, mnist, mnist_curve, faces, caps, table_2, table_3)},
    **{f.__name__: f for f in (objectives, lambdas, hiding, ablation, folders)},
}


def markdown(rows: Rows) -> str:
    cells = [[f"{x:.3f}" if isinstance(x, float) else str(x) for x in row] for row in rows]
    cells.insert(1, ["---"] * len(cells[0]))
    return "".join(f"| {' | '.join(row)} |\n" for row in cells)


def rebuilt(page: str) -> str:
    def fill(match: re.Match[str]) -> str:
        return f"<!-- {match[1]} -->\n\n{markdown(TABLES[match[1]]())}\n<!-- end -->"

    return re.sub(r"<!-- (\w+) -->.*?<!-- end -->", fill, page, flags=re.DOTALL)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        collect(Path(sys.argv[1]))
    PAGE.write_text(rebuilt(PAGE.read_text()))

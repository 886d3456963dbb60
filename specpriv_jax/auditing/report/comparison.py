"""`specpriv_jax.compare`: the reports of several runs and seeds in one table."""

import csv
import io
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from specpriv_jax.auditing.report import findings, summary
from specpriv_jax.auditing.report.schema import SCHEMA_VERSION, Fields
from specpriv_jax.common.console import say
from specpriv_jax.common.files import read_json, write_bytes
from specpriv_jax.errors import SpecprivError
from specpriv_jax.pipeline.layout import RunFolder
from specpriv_jax.pipeline.run import Run

Record = dict[str, Any]
FIGURES = ("balanced_accuracy", "upload_bytes", "mean_excess_auc", "worst_excess_auc")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def compare(runs: Iterable[str | Path | Run]) -> list[Record]:
    """A flat record for each evaluated run, task and method, as `pandas.DataFrame` takes them.

    Each has `run`, `seed`, `task`, `method`, `balanced_accuracy`, `upload_bytes`, `mean_excess_auc`
    and `worst_excess_auc`, with None for what does not apply. `FIGURE_mean` and `FIGURE_std` are
    over the `runs` that have the same task and method.
    """
    given = [runs] if isinstance(runs, str | Path | Run) else runs
    paths = [Path(run.path if isinstance(run, Run) else run).expanduser() for run in given]
    if not paths:
        raise SpecprivError("compare needs at least one run.")
    distinct = {path.resolve(): path for path in paths}.values()
    records = [record for path in distinct for record in _records(path)]
    for group in _groups(records).values():
        spread: Record = {"runs": len(group)}
        for name in FIGURES:
            values = [record[name] for record in group if record[name] is not None]
            spread[f"{name}_mean"] = statistics.fmean(values) if values else None
            spread[f"{name}_std"] = statistics.stdev(values) if len(values) > 1 else None
        for record in group:
            record |= spread
    return records


def as_text(records: Sequence[Record]) -> str:
    """A line for each task and method: the mean over runs, and the standard deviation."""
    rows = [["task", "method", "runs", "balanced", "bytes", "mean excess", "worst excess"]]
    for (task, method), (record, *_) in _groups(records).items():
        cells = []
        for name in FIGURES:
            style = ".0f" if name == "upload_bytes" else ".3f"
            mean, deviation = record[f"{name}_mean"], record[f"{name}_std"]
            spread = "" if deviation is None else f" +/- {deviation:{style}}"
            cells.append(summary.figure(mean, style) + spread)
        rows.append([task, method, str(record["runs"]), *cells])
    return summary.aligned(rows)


def write_csv(records: Sequence[Record], path: str | Path) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    file = io.StringIO()
    writer = csv.DictWriter(file, list(records[0]))
    writer.writeheader()
    writer.writerows({key: _inert(value) for key, value in each.items()} for each in records)
    text = file.getvalue()
    # Excel reads UTF-8 only after a byte order mark, which some other readers keep as text.
    write_bytes(Path(path).expanduser(), text.encode("ascii" if text.isascii() else "utf-8-sig"))


def _inert(value: object) -> object:
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value


def _groups(records: Sequence[Record]) -> Mapping[tuple[str, str], list[Record]]:
    groups: dict[tuple[str, str], list[Record]] = {}
    for record in records:
        groups.setdefault((record["task"], record["method"]), []).append(record)
    return groups


def _records(path: Path) -> Iterator[Record]:
    for report in _reports(path):
        for name, method in report["methods"].items():
            worst = findings.worst(method)
            yield {
                "run": str(path),
                "seed": report["seed"],
                "task": report["task"],
                "method": name,
                "balanced_accuracy": method.get("balanced_accuracy"),
                "upload_bytes": method.get("upload_bytes"),
                "mean_excess_auc": findings.mean_excess(method),
                "worst_excess_auc": worst[1]["excess_auc"] if worst else None,
            }


def _reports(path: Path) -> list[Fields]:
    run = RunFolder.existing(path)
    files = {name: run.task(name).path / "report.json" for name in run.tasks()}
    if not any(file.exists() for file in files.values()):
        raise SpecprivError(f"{path} has no report yet. Run `specpriv evaluate {path}` first.")
    stages = [*run.stages(), *(stage for name in files for stage in run.task(name).stages())]
    present, reports = {stage.hash for stage in stages}, []
    for name, file in files.items():
        if not file.exists():
            say(f"Task {name} of {path} has not been evaluated, so it is left out.")
            continue
        report = cast(Fields, read_json(file, "schema_version", "task", "seed", "methods"))
        if report["schema_version"] != SCHEMA_VERSION:
            raise SpecprivError(f"{file} is of a newer kind. Upgrade specpriv-jax.")
        if not present >= set(report.get("built_on", {}).values()):
            raise SpecprivError(
                f"{file} is older than its run. Run `specpriv evaluate {path}` again."
            )
        reports.append(report)
    return reports

"""A report in words: the verdict, and the short table that the command prints."""

from collections.abc import Mapping
from typing import Any

Report = Mapping[str, Any]


def measured(method: Report) -> dict[str, Any]:
    return {name: leak for name, leak in method["leakage"].items() if "excess_auc" in leak}


def mean_excess(method: Report) -> float | None:
    """The mean excess AUC, negatives counted as 0."""
    gains = [max(leak["excess_auc"], 0) for leak in measured(method).values()]
    return sum(gains) / len(gains) if gains else None


def worst(method: Report) -> tuple[str, Any] | None:
    return max(measured(method).items(), key=lambda item: item[1]["excess_auc"], default=None)


def verdict(report: Report, name: str) -> list[str]:
    """What one release keeps, sends and leaks."""
    method, raw = report["methods"][name], report["methods"]["raw"]
    lines = [
        f"Balanced accuracy on {report['task']} is {method['balanced_accuracy']:.1%}, against "
        f"{raw['balanced_accuracy']:.1%} on raw images.",
        f"It sends {method['upload_bytes']:,} bytes in place of {raw['upload_bytes']:,} of pixels.",
    ]
    if leak := worst(method):
        attribute, figures = leak
        low, high = figures["excess_auc_ci"]
        floor = report["methods"]["label_only"]["leakage"][attribute]["auc"]
        leaking = sum(other["excess_auc_ci"][0] > 0.02 for other in measured(method).values())
        opening = (
            f"Beyond the answer itself, {attribute} leaks most"
            if low > 0
            else f"The largest excess over the answer itself, for {attribute}, may be chance"
        )
        lines += [
            f"{opening}: a retrained attacker's AUC is "
            f"{figures['auc']:.2f}, against {floor:.2f} from the answer alone (95% interval of "
            f"the difference: {low:+.2f} to {high:+.2f}).",
            f"{leaking} of {len(measured(method))} measured attributes clearly leak more than "
            "0.02 of AUC beyond the answer.",
        ]
    else:
        lines.append("No other label could be measured, so attribute leakage is unknown.")
    for attribute in method["params"].get("hide", ()):
        hidden = method["leakage"][attribute]
        if known := hidden.get("with_true_label"):
            lines.append(
                f"{attribute} is to be hidden. Its AUC is {hidden['auc']:.2f}; "
                f"an attacker who also knows the true {report['task']} reaches "
                f"{known['auc']:.2f}, against {known['label_alone_auc']:.2f} from that alone."
            )
    if epsilon := method["params"].get("epsilon"):
        lines.append(f"Each upload is {epsilon:g}-locally differentially private; repeats add up.")
    return lines + [f"Warning: {warning}" for warning in method["params"].get("warnings", ())]


def caveats(report: Report) -> list[str]:
    leaks = report["methods"]["raw"]["leakage"]
    missing = [name for name, leak in leaks.items() if leak["status"] != "measured"]
    unlearned = report["not_learned_from_raw"]
    notes = {
        "Not measurable (one class, or too few examples), which does not mean safe": missing,
        "Not learned even from raw images, so a low AUC proves nothing": unlearned,
    }
    lines = [f"{note}: {', '.join(names)}." for note, names in notes.items() if names]
    if report.get("model_labelled"):
        lines.append("The task is model-labelled: accuracy is agreement with the raw answers.")
    return lines + [f"Warning: {warning}" for warning in report.get("warnings", ())]


def as_text(report: Report) -> str:
    rows = [("method", "accuracy", "balanced", "bytes", "dims", "leaks most (AUC, excess)")]
    for name, method in report["methods"].items():
        leak = worst(method) if name != "label_only" else None
        rows.append(
            (
                name,
                f"{method['accuracy']:.3f}",
                f"{method['balanced_accuracy']:.3f}",
                str(method.get("upload_bytes", "-")),
                str(len(method["kept_dims"])) if "kept_dims" in method else "-",
                f"{leak[0]} ({leak[1]['auc']:.2f}, {leak[1]['excess_auc']:+.2f})" if leak else "-",
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    default = report["default_release"]
    heading = (
        f"Task {report['task']}: {report['n_test']:,} test images, majority rate "
        f"{report['majority_rate']:.3f}"
    )
    notes = [f"  {line}" for line in verdict(report, default)] + caveats(report)
    return "\n".join([heading, "", *table, "", f"Default release: {default}", *notes])

"""Renders report.html: one file, with no scripts and nothing to fetch."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from specpriv_jax.auditing import galleries, summary
from specpriv_jax.auditing.plots import Plot


def render(
    report: Mapping[str, Any], plots: Sequence[Plot], pictures: Sequence[galleries.Gallery]
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    environment.filters["figure"] = _figure
    default = report["methods"][report["default_release"]]["leakage"]
    attributes = sorted(default, key=lambda name: -default[name].get("excess_auc", -2))
    return environment.get_template("report.html.j2").render(
        report=report,
        methods=report["methods"],
        attributes=attributes,
        plots=plots,
        galleries=pictures,
        png=galleries.png,
        summary=summary,
    )


def _figure(value: Any, style: str = ".3f") -> str:
    return format(value, style) if isinstance(value, int | float) else "\N{EN DASH}"

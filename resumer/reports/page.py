"""One self-contained HTML page: no script and no request. The template escapes every piece of users' text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from resumer.reports import text
from resumer.reports.timeline import KINDS

Curves = Mapping[str, Sequence[tuple[int, float]]]


def page(runs: Sequence[tuple[dict[str, Any], Curves]]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("resumer.reports", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"span": text.span, "printable": text.printable}
    return (
        environment.get_template("page.html").render(runs=runs, kinds=KINDS, overlays=_overlays(runs)) + "\n"
    )


def _overlays(
    runs: Sequence[tuple[dict[str, Any], Curves]],
) -> dict[str, list[tuple[int, Sequence[tuple[int, float]]]]]:
    """Return the values that several runs have logged, each with those runs' numbers on the page and their points."""
    by_name: dict[str, list[tuple[int, Sequence[tuple[int, float]]]]] = {}
    for number, (_, curves) in enumerate(runs):
        for name, points in curves.items():
            lines = by_name.setdefault(name, [])
            if len(points) > 1:
                lines.append((number, points))
    return {name: lines for name, lines in by_name.items() if len(lines) > 1}

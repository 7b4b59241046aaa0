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
    """For each value that several runs have logged: each one's number on the page, and its points."""
    found: dict[str, list[tuple[int, Sequence[tuple[int, float]]]]] = {}
    for number, (_, curves) in enumerate(runs):
        for name, points in curves.items():
            found.setdefault(name, []).extend([(number, points)] * (len(points) > 1))
    return {name: lines for name, lines in found.items() if len(lines) > 1}

"""One self-contained HTML page: no script, no request, and every piece of users' text escaped."""

from __future__ import annotations

import html
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from resumer.reports import text
from resumer.reports.timeline import KINDS

Curves = Mapping[str, Sequence[tuple[int, float]]]

_LABELS = {"redone": "work redone"}
_STYLE = """
:root { color-scheme: light dark; --ink: #1c2430; --soft: #5d6877; --line: #dde2e9; --card: #fff; --back: #f4f6f9 }
@media (prefers-color-scheme: dark) {
  :root { --ink: #e6eaf0; --soft: #9aa5b4; --line: #333c49; --card: #1b212a; --back: #11151b } }
body { font: 15px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--back); margin: 0 }
main { max-width: 1040px; margin: 0 auto; padding: 24px }
section { background: var(--card); border: 1px solid var(--line); border-radius: 10px;
  padding: 20px 24px; margin: 18px 0 }
h1 { font-size: 22px; margin: 0 } h2 { font-size: 19px; margin: 0; overflow-wrap: anywhere }
h2 small, h3, th, dt, .soft { color: var(--soft); font-weight: 400; font-size: 13px }
h3 { margin: 20px 0 6px; text-transform: uppercase; letter-spacing: .05em }
dl { display: flex; flex-wrap: wrap; gap: 8px 44px; margin: 14px 0 0 } dd { margin: 0; font-size: 24px }
table { border-collapse: collapse; width: 100% } td, th { padding: 3px 0; border-bottom: 1px solid var(--line) }
td, th { text-align: right; font-variant-numeric: tabular-nums } td:first-child, th:first-child { text-align: left }
.columns { display: grid; grid-template-columns: repeat(auto-fit, minmax(280px, 1fr)); gap: 0 36px }
svg { width: 100%; display: block } svg text { fill: var(--soft); font-size: 12px }
i { display: inline-block; width: 11px; height: 11px; border-radius: 3px; margin-right: 8px; background: var(--c) }
rect { fill: var(--c) } polyline { fill: none; stroke: #2a78d6; stroke-width: 1.5 }
line { stroke: var(--line) } line.cut { stroke: #d64545; stroke-dasharray: 3 3 } .warning { color: #c2410c }
.training { --c: #1f9d6b } .saving { --c: #2a78d6 } .starting { --c: #e9a23b } .redone { --c: #d64545 }
.stopping { --c: #9b7bd4 } .queued { --c: #9aa5b4 } .paused { --c: #d3d9e1 }
"""


def _e(value: object) -> str:
    return html.escape(text.printable(str(value)))


def page(runs: Sequence[tuple[dict[str, Any], Curves]]) -> str:
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    overview = ""
    if len(runs) > 1:
        rows = (
            [_e(r["name"]), r["state"], r["step"], text.span(r["wall_seconds"]), _goodput(r)] for r, _ in runs
        )
        overview = f"<section>{_table(['Run', 'State', 'Step', 'Wall time', 'Goodput'], rows)}</section>"
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><meta http-equiv="Content-Security-Policy" '
        f'content="{policy}"><meta name="viewport" content="width=device-width"><title>resumer report</title>'
        f"<style>{_STYLE}</style><main><h1>Where the time went</h1>{overview}"
        f"{''.join(_run(run, curves) for run, curves in runs)}</main></html>\n"
    )


def _goodput(run: Mapping[str, Any]) -> str:
    return "none yet" if run["goodput"] is None else f"{run['goodput']:.1%}"


def _run(run: dict[str, Any], curves: Curves) -> str:
    wall = run["wall_seconds"]
    facts = {
        "Goodput": _goodput(run),
        "Wall time": text.span(wall),
        "Step": run["step"],
        "Interruptions": len(run["interruptions"]),
        f"{run['unit']} lost": f"{sum(run['hours_lost'].values()):.3g}",
    }
    parts = (
        [f'<i class="{kind}"></i>{_LABELS.get(kind, kind)}', _seconds(seconds), f"{seconds / wall:.1%}"]
        for kind in KINDS
        if (seconds := run["seconds"][kind])
    )
    lost = (
        [_e(cause.replace("_", " ")), f"{hours:.3g}"]
        for cause, hours in sorted(run["hours_lost"].items(), key=lambda item: -item[1])
    )
    failures = [[_e(node), count] for node, count in run["failures_by_node"].items()]
    return (
        f"<section><h2>{_e(run['name'])} <small>{run['state']}</small></h2>"
        + "".join(f'<p class="warning">No longer exact: {_e(why)}</p>' for why in run["inexact_because"])
        + f"<dl>{''.join(f'<div><dt>{name}</dt><dd>{value}</dd></div>' for name, value in facts.items())}</dl>"
        + f"<h3>Attempts</h3>{_timeline(run)}"
        + f'<div class="columns"><div><h3>Wall time</h3>{_table(["Part", "Time", "Share"], parts)}</div>'
        + f"<div><h3>Lost, by cause</h3>{_table(['Cause', run['unit']], lost)}</div>"
        + f"<div><h3>Failures by node</h3>{_table(['Node', 'Failures'], failures) if failures else 'None.'}</div></div>"
        + f'<div class="columns">{"".join(_curve(name, points, run) for name, points in curves.items())}</div>'
        + '<p class="soft">Goodput is the share of the time on nodes that went into training that lasted. '
        + "Dashed lines mark interruptions.</p></section>"
    )


def _seconds(seconds: float) -> str:
    return f"{seconds:.2g}s" if seconds < 10 else text.span(seconds)


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f"<table><tr>{''.join(f'<th>{title}</th>' for title in header)}</tr>{body}</table>"


def _timeline(run: Mapping[str, Any]) -> str:
    segments, width = run["segments"], 870
    if not segments:
        return "None yet."
    numbers = list(dict.fromkeys(segment["attempt"] for segment in segments))
    rows = {number: row if len(numbers) <= 16 else 0 for row, number in enumerate(numbers)}
    reasons = {each["attempt"]: each["reason"].replace("_", " ") for each in run["interruptions"]}
    origin, scale, height = segments[0]["start"], width / run["wall_seconds"], 20 * (max(rows.values()) + 1)
    shapes = [
        f'<rect class="{s["kind"]}" x="{120 + (s["start"] - origin) * scale:.2f}" y="{20 * rows[s["attempt"]]}" '
        f'width="{(s["end"] - s["start"]) * scale:.3f}" height="16"><title>attempt {s["attempt"]}: '
        f"{_LABELS.get(s['kind'], s['kind'])}, {_seconds(s['end'] - s['start'])}</title></rect>"
        for s in segments
    ]
    labels = (
        [f"{n} {reasons.get(n, '')}" for n in numbers] if len(numbers) <= 16 else [f"{len(numbers)} attempts"]
    )
    shapes += [f'<text y="{20 * row + 13}">{_e(label)}</text>' for row, label in enumerate(labels)]
    for share, anchor in ((0, "start"), (0.25, "middle"), (0.5, "middle"), (0.75, "middle"), (1, "end")):
        label = text.span(share * run["wall_seconds"])
        shapes.append(
            f'<text x="{120 + share * width}" y="{height + 13}" text-anchor="{anchor}">{label}</text>'
        )
    return f'<svg viewBox="0 0 990 {height + 18}" role="img" aria-label="timeline">{"".join(shapes)}</svg>'


def _curve(name: str, points: Sequence[tuple[int, float]], run: Mapping[str, Any]) -> str:
    if len(points) < 2:
        return ""
    first, last = points[0][0], max(points[-1][0], points[0][0] + 1)
    low, high = min(value for _, value in points), max(value for _, value in points)

    def x(step: int) -> str:
        return f"{64 + 410 * (step - first) / (last - first):.1f}"

    line = " ".join(
        f"{x(step)},{128 - 120 * (value - low) / (high - low or 1):.1f}" for step, value in points
    )
    cuts = "".join(
        f'<line class="cut" x1="{x(each["step"])}" x2="{x(each["step"])}" y1="4" y2="132">'
        f"<title>{_e(each['reason'])} at step {each['step']}</title></line>"
        for each in run["interruptions"]
        if each["step"] is not None and first <= each["step"] <= last
    )
    return (
        f'<div><h3>{_e(name)}</h3><svg viewBox="0 0 480 152" style="max-width: 560px" '
        f'role="img" aria-label="{_e(name)}">'
        f'<line x1="64" x2="474" y1="132" y2="132"/>{cuts}<polyline points="{line}"/>'
        f'<text x="58" y="13" text-anchor="end">{high:.3g}</text><text x="58" y="130" '
        f'text-anchor="end">{low:.3g}</text>'
        f'<text x="64" y="148">{first}</text><text x="474" y="148" text-anchor="end">step {last}</text></svg></div>'
    )

"""Account for a run's wall time, and show that as a page. Each moment from its first submit on is in one segment."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from resumer.control.status import Status, attempts_of
from resumer.reports import text
from resumer.reports.status import exactness_as_json
from resumer.rundir import evaluations
from resumer.rundir.enums import Action, Reason, RunState
from resumer.rundir.layout import AttemptDir, read_lines
from resumer.rundir.records import Attempt, Progress

KINDS = ("training", "saving", "starting", "redone", "stopping", "queued", "paused")
CURVE_POINTS = 600
MAX_CURVES = 8

Curves = Mapping[str, Sequence[tuple[int, float]]]


@dataclass(frozen=True)
class Segment:
    kind: str
    start: float
    end: float
    attempt: int


def account(status: Status, now: float) -> dict[str, Any]:
    attempts = attempts_of(status.run)
    segments = list(_segments(status, attempts, now))
    seconds = dict.fromkeys(KINDS, 0.0)
    records = {record.number: record for record, _ in attempts}
    on_gpus = any(record.gpus for record in records.values())
    before = {after.number: record for (record, _), (after, _) in itertools.pairwise(attempts)}
    lost: dict[str, float] = {}
    for segment in segments:
        length = segment.end - segment.start
        seconds[segment.kind] += length
        if segment.kind not in ("training", "queued", "paused"):
            record = records[segment.attempt]
            cause = _cause(segment.kind, record, before.get(record.number))
            lost[cause] = lost.get(cause, 0.0) + length * (record.gpus if on_gpus else record.cpus) / 3600
    held = sum(seconds.values()) - seconds["queued"] - seconds["paused"]
    return {
        "name": status.identity.name,
        "run_dir": str(status.run.path),
        "state": status.state,
        "step": status.step,
        **exactness_as_json(status),
        "forked_from": status.identity.forked_from and vars(status.identity.forked_from),
        "wall_seconds": segments[-1].end - segments[0].start if segments else 0.0,
        "seconds": seconds,
        "goodput": seconds["training"] / held if held else None,
        "unit": "GPU-hours" if on_gpus else "CPU-hours",
        "hours_lost": lost,
        "failures_by_node": dict(Counter(r.failed_node for r in records.values() if r.failed_node)),
        "interruptions": [
            {"attempt": record.number, "step": record.end_step, "reason": record.reason}
            for record in records.values()
            if record.reason not in (None, Reason.COMPLETED, Reason.LOOKED)
        ],
        "tiers": [{"attempt": r.number, "tier": seen.tier} for r, seen in attempts if seen and seen.tier],
        "segments": [vars(segment) for segment in segments],
    }


def _cause(kind: str, record: Attempt, earlier: Attempt | None) -> str:
    """Return what a loss of time is charged to. For a restart's start-up, that is what ended the attempt before."""
    if kind == "starting" and (earlier is None or earlier.reason == Reason.LOOKED):
        return "first start"
    if kind == "starting" and earlier:
        return earlier.reason or "crashed"
    return "saving" if kind == "saving" else record.reason or "crashed"


def _segments(
    status: Status, attempts: list[tuple[Attempt, Progress | None]], now: float
) -> Iterator[Segment]:
    submitted = status.submission.time if status.submission else now
    at = attempts[0][0].queued if attempts else submitted
    resumed_from = _resumed_from(status, attempts)
    marks: list[tuple[str, float, int]] = []
    for index, (record, progress) in enumerate(attempts):
        running = index == len(attempts) - 1 and status.active
        end = record.ended or (now if running else max(record.started, progress.updated if progress else 0))
        found = [("paused", record.queued), ("queued", record.started)]
        found += _inside(status.run.attempt(record.number), record, progress, end, resumed_from[index])
        marks += [(kind, min(until, end), record.number) for kind, until in found]
    if (
        status.state == RunState.PENDING
        and status.submission
        and not (attempts and attempts[-1][0].ended is None)
    ):
        marks += [("paused", status.submission.time, len(attempts) + 1), ("queued", now, len(attempts) + 1)]
    for kind, until, number in marks:
        if until > at:  # Nodes' clocks differ a little. Time never runs backwards here.
            yield Segment(kind, at, until, number)
            at = until


def _resumed_from(status: Status, attempts: list[tuple[Attempt, Progress | None]]) -> list[float]:
    """Return for each attempt the step beyond which its work did not last."""
    going_on = (
        status.state in (RunState.RUNNING, RunState.COMPLETED)
        and bool(attempts)
        and attempts[-1][0].action in (None, Action.COMPLETE)
    )
    floor = math.inf if going_on else float(status.saved.step if status.saved else 0)
    floors = []
    for _, progress in reversed(attempts):
        floors.append(floor)
        floor = min(floor, progress.start_step) if progress else floor
    return floors[::-1]


def _inside(
    folder: AttemptDir, record: Attempt, progress: Progress | None, end: float, kept_step: float
) -> list[tuple[str, float]]:
    """Return what the attempt was doing, each with the time until which it did."""
    if (
        progress is None
        and record.reason in (None, Reason.COMPLETED, Reason.PREEMPTED, Reason.TIME_LIMIT)
        and not record.uses_resumer
    ):
        return [("training" if record.uses_resumer is False or record.reason else "starting", end)]
    if progress is None or progress.loop_entered is None:
        return [("starting", end)]
    marks = [("starting", progress.loop_entered)]
    for event in filter(_is_pause, folder.events()):
        if event["step"] <= kept_step:
            marks += [("training", event["time"] - event["seconds"]), ("saving", event["time"])]
    last_step = progress.step if record.end_step is None else record.end_step
    if last_step > kept_step or record.reason in (
        Reason.CRASHED,
        Reason.HUNG,
        Reason.NODE_FAILURE,
        Reason.DIVERGED,
    ):
        return [*marks, ("redone", end)]
    # What a script does after its loop is its work too. After a stop there is only the way out.
    return [*marks, ("training" if record.reason in (None, Reason.COMPLETED) else "stopping", end)]


def _is_pause(event: dict[str, Any]) -> bool:
    numbers = (event.get(name) for name in ("step", "time", "seconds"))
    return event.get("event") == "blocked" and all(_is_number(number, 1e15) for number in numbers)


def _is_number(value: Any, limit: float) -> bool:
    """Return whether a value from a file is a number that can be computed with."""
    return type(value) in (int, float) and abs(value) < limit


def curves(status: Status) -> dict[str, list[tuple[int, float]]]:
    """Return the logged values by step, thinned as they are read, so that a million steps take little memory."""
    points: dict[str, list[tuple[int, float]]] = {}
    strides: dict[str, int] = {}
    counts: Counter[str] = Counter()
    evaluated = evaluations.newest_first(status.run)
    results = [{"step": evaluation.step, **evaluation.values} for evaluation in evaluated]
    for record in itertools.chain(read_lines(status.run.metrics), reversed(results)):
        step = record.pop("step", None)
        if type(step) is not int or not _is_number(step, 1e15):
            continue
        for name, value in record.items():
            if not _is_number(value, 1e300) or (name not in points and len(points) >= MAX_CURVES):
                continue
            if counts[name] % strides.setdefault(name, 1) == 0:
                points.setdefault(name, []).append((step, value))
            counts[name] += 1
            if len(points[name]) > CURVE_POINTS:
                points[name] = points[name][::2]
                strides[name] *= 2
    return points


def page(runs: Sequence[tuple[dict[str, Any], Curves]]) -> str:
    """Return one self-contained HTML page, with no script and no request. The template escapes users' text."""
    import jinja2  # It is slow to import.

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

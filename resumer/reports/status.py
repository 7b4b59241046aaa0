"""Runs' states as JSON, as a table, and one run in full."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from resumer.checkpoint import check
from resumer.control.status import Status, attempts_of
from resumer.errors import InputError
from resumer.reports import text
from resumer.rundir import evaluations, rollbacks
from resumer.rundir.enums import Reason, RunState
from resumer.rundir.records import Attempt, Progress

SHOWN_ATTEMPTS = 10
SHOWN_VALUES = 3
OWN_AFFAIR = "the script does not call resumer.start, so its checkpoints and its exactness are its own affair"


def finite(values: dict[str, float]) -> dict[str, float | None]:
    """Replace NaN and infinity by None, since JSON has neither."""
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


def as_json(status: Status) -> dict[str, Any]:
    progress = status.progress
    submission = status.submission
    record = rollbacks.read(status.run)
    mirror = status.run.mirrored()
    return {
        "name": status.identity.name,
        "id": status.identity.id,
        "run_dir": str(status.run.path),
        "state": status.state,
        "step": status.step,
        "total_steps": progress.total_steps if progress else None,
        "world_size": world_size(status),
        "error": status.error,
        **exactness_as_json(status),
        "warnings": status.warnings,
        "scheduler": submission.scheduler if submission else None,
        "job_id": submission.job_id if submission else None,
        "waiting_for": status.waiting_for,
        "checkpoint_step": status.saved.step if status.saved else None,
        "checkpoint_time": status.saved.time if status.saved else None,
        "checkpoint_bytes": check.bytes_held(status.run),
        "forked_from": status.identity.forked_from,
        "swept": status.identity.swept,
        "values": finite(progress.values) if progress else {},
        "rollbacks": [
            {**vars(rollback), "lost_steps": rollback.noticed_at - rollback.back_to}
            for rollback in record.rollbacks
        ],
        "skipped_steps": record.skipped,
        "evaluations": list(map(vars, evaluations.newest_first(status.run)))[::-1],
        "mirror": mirror.url
        and {"url": mirror.url, "step": mirror.step, "time": mirror.time, "error": mirror.error},
        "attempts": [_attempt_as_json(status, *attempt) for attempt in attempts_of(status.run)],
    }


def exactness_as_json(status: Status) -> dict[str, Any]:
    progress = status.progress or Progress()
    return {
        "exact": status.exact,
        "resumes": progress.resumes,
        "proved_resumes": progress.proved_resumes,
        "inexact_because": progress.inexact,
        "unrestored": progress.unrestored,
        "changes": progress.changes,
    }


def _attempt_as_json(status: Status, record: Attempt, progress: Progress | None) -> dict[str, Any]:
    is_last = status.last is not None and record.number == status.last.number
    return {
        "number": record.number,
        "start_step": progress.start_step if progress else None,
        "end_step": _end_step(record, progress),
        "reason": record.reason or _unrecorded_reason(status, is_last),
        "started": record.started,
        "ended": record.ended,
        "job_id": record.job_id,
        "nodes": record.nodes,
        "processes": record.processes,
        "error": record.error,
        "proof": progress.proof if progress else None,
        "tier": progress.tier if progress else None,
    }


def _end_step(record: Attempt, progress: Progress | None) -> int | None:
    return progress.step if progress and record.end_step is None else record.end_step


def _unrecorded_reason(status: Status, is_last: bool) -> str | None:
    """Return the likely reason for an attempt whose lead was killed, until the next lead records one."""
    if is_last and status.active:
        return None
    return status.state if is_last and status.state in (RunState.PAUSED, RunState.CANCELLED) else "crashed"


def world_size(status: Status) -> int | None:
    if status.progress:
        return status.progress.world_size
    if status.last or not status.run.job_file.exists():
        return status.last.processes if status.last else None
    from resumer.job.load import load_recorded

    job = load_recorded(status.run.job_file)
    return None if job.command else job.logical_ranks or job.world_size


def _steps(status: Status) -> str:
    if not status.progress and status.last:
        return ""
    total = status.progress and status.progress.total_steps
    return f"{status.step}/{total}" if total and status.state != RunState.COMPLETED else str(status.step)


def _pace(status: Status) -> tuple[str, str]:
    """Return the rate, and the time to finish."""
    progress = status.progress
    if status.state != RunState.RUNNING or not progress or not (seconds := progress.step_seconds):
        return "", ""
    rate = f"{1 / seconds:.3g}/s" if seconds < 1 else f"{seconds:.3g} s/step"
    return rate, text.span((progress.total_steps - progress.step) * seconds) if progress.total_steps else ""


def _note(status: Status) -> str:
    if status.waiting_for:
        return f"waits: {status.waiting_for}"
    if status.error:
        lines = [line for line in status.error.splitlines() if not line.startswith(("The run failed", " "))]
        return lines[-1][:60] if lines and "Traceback" in status.error else status.error.splitlines()[0][:60]
    if origin := status.identity.forked_from:
        return f"fork of {origin.name} at step {origin.step}" + ", not exact" * (status.exact is False)
    if status.progress and status.progress.step and not status.exact:
        return "not exact" if status.exact is False else "not known to be exact"
    return ""


def in_order(statuses: Sequence[Status], by: str) -> list[Status]:
    """Sort by a value's name, perhaps after `min` or `max`: numbers, then text, then the runs with no such value."""
    descending = by.startswith("max ")
    name = by[4:].strip() if by.startswith(("min ", "max ")) else by
    known = dict.fromkeys(key for status in statuses for key in _sortable(status))
    if statuses and name not in known:
        raise InputError(f"--sort {by}: no run has such a value. There are: {', '.join(known)}.")

    def place(status: Status) -> tuple[int, float, str]:
        value = _sortable(status).get(name, math.nan)
        try:
            number = float(value)
        except ValueError:
            return 1, 0, value
        if math.isnan(number):
            return 2, 0, ""
        return 0, -number if descending else number, ""

    return sorted(statuses, key=place)


def _sortable(status: Status) -> dict[str, Any]:
    logged = status.progress.values if status.progress else {}
    return {"step": status.step, **logged, **status.identity.swept}


def as_table(statuses: Sequence[Status]) -> str:
    counts = Counter(name for status in statuses if status.progress for name in status.progress.values)
    names = sorted(counts, key=lambda name: (-counts[name], name != "loss"))[:SHOWN_VALUES]
    one_sweep = len({status.run.path.parent for status in statuses}) == 1
    swept = (
        list(dict.fromkeys(key for status in statuses for key in status.identity.swept)) if one_sweep else []
    )
    rows = []
    now = time.time()
    for status in statuses:
        values = status.progress.values if status.progress else {}
        rows.append(
            [
                status.identity.name,
                *map(status.identity.swept.get, swept),
                status.state,
                _steps(status),
                *_pace(status),
                f"{text.span(now - status.saved.time)} ago" if status.saved else "",
                status.last.number if status.last else 0,
                *(f"{values[name]:.5g}" if name in values else "" for name in names),
                text.sparkline(status.progress.trend) if status.progress else "",
                _note(status),
            ]
        )
    return text.table(
        ["NAME", *swept, "STATE", "STEP", "RATE", "LEFT", "SAVED", "ATTEMPTS", *names, "TREND", "NOTE"], rows
    )


def as_text(status: Status) -> str:
    lines = [f"{text.printable(status.identity.name)}: {status.state}"]
    lines += [f"  {label:11} {text.printable(str(fact))}" for label, fact in _facts(status).items() if fact]
    rows = [_attempt_as_row(status, *attempt) for attempt in attempts_of(status.run, SHOWN_ATTEMPTS)]
    if rows:
        header = ["ATTEMPT", "STARTED", "TOOK", "STEPS", "NODES", "ENDED", "FROM", "PROOF"]
        lines += ["", text.table(header, rows)]
    for rollback in rollbacks.read(status.run).rollbacks[-SHOWN_ATTEMPTS:]:
        what = text.printable(rollback.what)
        lines.append(f"\nrollback: {what}. Back to step {rollback.back_to}: {rollback.result}.")
    if status.progress:
        lines += [f"\nunrestored: {text.printable(sentence)}" for sentence in status.progress.unrestored]
        lines += [f"\nchanged: {text.printable(sentence)}" for sentence in status.progress.changes]
    lines += [f"\nwarning: {text.printable(warning)}" for warning in status.warnings]
    if status.error:
        lines.append(f"\nerror: {text.printable(status.error, lines=True)}")
    return "\n".join(lines)


def _attempt_as_row(status: Status, record: Attempt, progress: Progress | None) -> list[object]:
    ended = record.ended or (time.time() if status.active else record.started)
    return [
        record.number,
        time.strftime("%F %T", time.localtime(record.started)),
        text.span(ended - record.started),
        progress and f"{progress.start_step} to {_end_step(record, progress)}",
        ",".join(record.nodes[:4]) + ("..." if len(record.nodes) > 4 else ""),
        record.reason,
        progress and progress.tier,
        progress and progress.proof,
    ]


def _facts(status: Status) -> dict[str, object]:
    """Return the labels and values of one run's heading. An empty value is not shown."""
    progress = status.progress
    saved = status.saved
    submission = status.submission
    rate, left = _pace(status)
    values = ", ".join(f"{name} {value:.5g}" for name, value in progress.values.items()) if progress else ""
    origin = status.identity.forked_from
    mirror = status.run.mirrored()
    stages = Counter(evaluation.stage for evaluation in evaluations.newest_first(status.run))
    return {
        "directory": status.run.path,
        "Slurm job": submission and submission.job_id,
        "waits for": status.waiting_for,
        "step": ", ".join(filter(None, [_steps(status), rate, left and f"{left} left"])),
        "world size": world_size(status),
        "checkpoint": saved
        and f"step {saved.step}, {text.size(saved.bytes)}, {text.span(time.time() - saved.time)} ago",
        "on disk": saved and f"{text.size(check.bytes_held(status.run))} of checkpoints",
        "mirrored": mirror.time
        and f"step {mirror.step}, {text.span(time.time() - mirror.time)} ago, in {mirror.url}",
        "evaluations": ", ".join(f"{count} {stage}" for stage, count in stages.items()),
        "forked from": origin and f"step {origin.step} of {origin.name} ({origin.run_dir})",
        "logged": progress and f"{values}  {text.sparkline(progress.trend)}".strip(),
        "exact": _exactness(status),
        "resumes": progress
        and progress.resumes
        and f"{progress.proved_resumes} of {progress.resumes} proved",
    }


def _exactness(status: Status) -> str | None:
    if status.progress and status.progress.inexact:
        return "no: " + " ".join(status.progress.inexact)
    if status.progress and not status.progress.step:
        return "not known, since it has not trained"
    if status.progress and status.state == RunState.FAILED:
        return "not known, since it has failed"
    if status.progress:
        return "yes, as far as resumer can see" if status.exact else "not known; see below"
    if (
        status.last is None
        or status.last.reason == Reason.REFUSED
        or (status.active and status.last.number == 1 and time.time() - status.last.started < 60)
    ):
        return None
    return OWN_AFFAIR if status.state != RunState.FAILED else None

"""Runs as metrics in Prometheus's text format."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

from resumer.control.status import Status
from resumer.rundir.enums import RunState

_METRICS = {
    "run_state": ("gauge", "1 for the state that the run is in, 0 for the others."),
    "step": ("gauge", "Finished steps."),
    "exact": ("gauge", "1 if the run is exact, 0 if it is not. Absent while that is not known."),
    "goodput_ratio": ("gauge", "The share of the time on nodes that went into training that lasted."),
    "last_progress_timestamp_seconds": ("gauge", "When the last step ended, or the attempt started."),
    "attempt_start_timestamp_seconds": ("gauge", "When the newest attempt started."),
    "last_checkpoint_timestamp_seconds": ("gauge", "When the last checkpoint was committed."),
    "last_checkpoint_step": ("gauge", "The step of the last checkpoint."),
    "last_checkpoint_bytes": ("gauge", "The size of the last checkpoint."),
    "last_checkpoint_duration_seconds": ("gauge", "How long the last save took."),
    "last_mirrored_step": ("gauge", "The step of the newest checkpoint in the mirror."),
    "last_mirrored_timestamp_seconds": (
        "gauge",
        "When the mirror last took a checkpoint, or else the run began.",
    ),
    "interruptions_total": ("counter", "Attempts that ended before the run was complete, by reason."),
    "wall_time_seconds": ("gauge", "The run's wall time, by what it went into."),
    "unreadable_runs": ("gauge", "Runs that were skipped because they could not be read."),
}

Sample = tuple[str, dict[str, str], float]


def samples(status: Status, account: dict[str, Any]) -> list[Sample]:
    labels = {"run": status.identity.name, "run_dir": str(status.run.path)}
    return [(name, labels | more, value) for name, more, value in _values(status, account)]


def _values(status: Status, account: dict[str, Any]) -> Iterator[Sample]:
    yield from (("run_state", {"state": state.value}, float(state == status.state)) for state in RunState)
    yield "step", {}, status.step
    if status.exact is not None:
        yield "exact", {}, float(status.exact)
    if status.progress and status.last:
        yield "last_progress_timestamp_seconds", {}, max(status.progress.updated, status.last.started)
        yield "attempt_start_timestamp_seconds", {}, status.last.started
    if account["goodput"] is not None:
        yield "goodput_ratio", {}, account["goodput"]
    if saved := status.saved:
        yield "last_checkpoint_timestamp_seconds", {}, saved.time
        yield "last_checkpoint_step", {}, saved.step
        yield "last_checkpoint_bytes", {}, saved.bytes
        yield "last_checkpoint_duration_seconds", {}, saved.seconds
    mirror = status.run.mirrored()
    if mirror.url:
        yield "last_mirrored_step", {}, mirror.step or 0
        yield "last_mirrored_timestamp_seconds", {}, mirror.time or status.identity.created
    for reason, count in Counter(interruption["reason"] for interruption in account["interruptions"]).items():
        yield "interruptions_total", {"reason": reason}, count
    yield from (
        ("wall_time_seconds", {"part": part}, seconds) for part, seconds in account["seconds"].items()
    )


def exposition(found: list[Sample], unreadable: int) -> str:
    by_name: dict[str, list[str]] = {}
    for name, labels, value in [*found, ("unreadable_runs", {}, unreadable)]:
        pairs = ",".join(f'{key}="{_escaped(text)}"' for key, text in labels.items())
        series = f"resumer_{name}{{{pairs}}}" if pairs else f"resumer_{name}"
        by_name.setdefault(name, []).append(f"{series} {float(value)!r}\n")
    return "".join(
        f"# HELP resumer_{name} {meaning}\n# TYPE resumer_{name} {kind}\n{''.join(by_name[name])}"
        for name, (kind, meaning) in _METRICS.items()
        if name in by_name
    )


def _escaped(text: str) -> str:
    text = text.encode(errors="backslashreplace").decode()
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")

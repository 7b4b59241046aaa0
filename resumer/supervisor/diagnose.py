"""Tell from the ranks' reports how an attempt ended and, if it failed or never got going, the first cause."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from resumer.attempts.decide import Ending, EndingKind
from resumer.errors import Damaged
from resumer.ipc.messages import RankReport
from resumer.ipc.processes import STOP_SIGNALS, signal_name
from resumer.ipc.status_page import Outcome
from resumer.job.spec import Job
from resumer.job.values import show_duration
from resumer.rundir import files
from resumer.rundir.records import Launch

# What a rank raises when another has gone.
_ECHO = re.compile(
    r"Connection (closed|reset|refused)|Broken pipe|DistNetworkError|DistStoreError|ncclRemoteError|"
    r"gloo/transport|Failed to recv|Socket closed|remote process exited"
)
_FULL_DISK = re.compile("No space left on device|Disk quota exceeded")

_NAMED = {
    Outcome.REFUSED: EndingKind.REFUSED,
    Outcome.LOOKED: EndingKind.LOOKED,
    Outcome.BAD_NODE: EndingKind.BAD_NODE,
    Outcome.DAMAGED: EndingKind.DAMAGED,
    Outcome.DIVERGED_AGAIN: EndingKind.DIVERGED_AGAIN,
    Outcome.DIVERGED_HERE: EndingKind.DIVERGED,
    Outcome.DIVERGED: EndingKind.DIVERGED,
    Outcome.NOT_DETERMINISTIC: EndingKind.NOT_DETERMINISTIC,
}
START_UP_SECONDS = 300.0

_STARTS_A_RUN = re.compile(r"\bresumer\.(start|lightning|transformers)\b")


def ending(reports: Sequence[RankReport], problems: dict[str, str], *, stopping: bool) -> Ending:
    """Return how an attempt has ended. `problems` are faults of whole nodes. `stopping` says that a stop came first."""
    named = _named_by_a_rank(reports)
    if named:
        return named
    outcomes = {
        Outcome.FINISHED if report.status == 0 and not report.outcome else report.outcome
        for report in reports
    }
    if not problems and outcomes <= {Outcome.FINISHED, Outcome.STOPPED}:
        # A script's own handler may leave with status 0 long before the training is done.
        cut_short = stopping and any(
            report.looping or (report.told_to_stop and not report.armed) for report in reports
        )
        return Ending(EndingKind.STOPPED if Outcome.STOPPED in outcomes or cut_short else EndingKind.FINISHED)
    # Before `resumer.start` a stop signal just ends a rank, and there is nothing to save.
    if any(not report.armed and (stopping or -(report.status or 0) in STOP_SIGNALS) for report in reports):
        return Ending(EndingKind.STOPPED)
    if stopping and not reports:
        return Ending(EndingKind.STOPPED)
    crash = _crash(reports, problems)
    return replace(crash, node=None) if _FULL_DISK.search(crash.error or "") else crash


def _named_by_a_rank(reports: Sequence[RankReport]) -> Ending | None:
    """Return the ending that a rank has found itself, if any has. The first of `_NAMED` weighs most."""
    for outcome, kind in _NAMED.items():
        for report in reports:
            if report.outcome != outcome:
                continue
            if outcome in (Outcome.BAD_NODE, Outcome.DIVERGED_HERE):
                return Ending(kind, report.error, report.rank, report.node)
            return Ending(kind, report.error)
    return None


def _crash(reports: Sequence[RankReport], problems: dict[str, str]) -> Ending:
    raised = sorted((report for report in reports if report.error), key=lambda report: report.failed_at or 0)
    own = [report for report in raised if not _ECHO.search(report.error or "")]
    killed = [report for report in reports if report.status and not report.outcome]
    if killed and not own:
        first = killed[0]
        return Ending(
            EndingKind.CRASHED, f"rank {first.rank} on {first.node} {_death(first)}", first.rank, first.node
        )
    if problems and not own:
        node, problem = next(iter(problems.items()))
        return Ending(EndingKind.CRASHED, problem, node=node if len(problems) == 1 else None)
    if not raised:
        return Ending(EndingKind.CRASHED, "the ranks ended with no message. Their logs may say why.")
    first = (own or raised)[0]
    suspect = first.node if own and all(report.node == first.node for report in own) else None
    return Ending(
        EndingKind.CRASHED, f"rank {first.rank} on {first.node} failed:\n{first.error}", first.rank, suspect
    )


def _death(report: RankReport) -> str:
    status = report.status or 0
    if report.out_of_memory:
        return "ran out of memory and was killed by the kernel. Raise memory, or use less."
    return f"was killed by {signal_name(-status)}." if status < 0 else f"ended with status {status}."


def hang(reports: Sequence[RankReport], why: str) -> Ending:
    """Return the ending of a hung attempt. Blame the rank that is behind, and never one that gave up waiting for it."""
    for report in reports:
        if report.stack is None and report.outcome == Outcome.FINISHED:
            error = f"{why}. Rank {report.rank} ended, and others still wait for it."
            return Ending(EndingKind.HUNG, error, report.rank)
    suspects = _holding_up(reports)
    if not suspects:
        stuck = next((report for report in reports if report.stack), None)
        where = f" Rank {stuck.rank} is at:\n{main_stack(stuck)}" if stuck else ""
        return Ending(EndingKind.HUNG, f"{why}. No rank is behind the others.{where}")
    first = suspects[0]
    error = f"{why}. The others wait for rank {first.rank} on {first.node}"
    if len(suspects) > 1:
        error += f" and {len(suspects) - 1} more"
    verb = "was frozen" if first.frozen else "is"
    error += f", which {verb} at:\n{main_stack(first)}" if first.stack else "."
    is_one_node = all(report.node == first.node for report in suspects)
    return Ending(EndingKind.HUNG, error, first.rank, first.node if is_one_node else None)


def _holding_up(reports: Sequence[RankReport]) -> list[RankReport]:
    """Return the ranks that were frozen while others ran, or else those that are behind the others."""
    candidates = [report for report in reports if not report.timed_out]
    # One whose script has ended looks frozen while Python exits.
    frozen = [report for report in candidates if report.frozen and not report.outcome]
    if 0 < len(frozen) < len(reports):
        return frozen
    places = {(report.step, report.collectives) for report in reports}
    if len(places) < 2:
        return []
    last = min(places)
    return [report for report in candidates if (report.step, report.collectives) == last]


def main_stack(report: RankReport) -> str:
    """Return the main thread's frames. faulthandler lists that thread last, and the innermost frame first."""
    lines = (report.stack or "").strip().rpartition("\n\n")[2].splitlines()[1:]
    return "\n".join(line for line in lines if not re.search(r"runpy|supervisor/(rank|agent)\.py", line))


def all_stacks(reports: Sequence[RankReport]) -> str:
    return "".join(
        f"=== rank {report.rank} on {report.node}, step {report.step}\n{report.stack}\n"
        for report in reports
        if report.stack
    )


def still_starting(launch: Launch, reports: Sequence[RankReport], seconds: float) -> bool:
    """Return whether an attempt that never reached `resumer.start` was still on its way there.

    False if the script may keep its own checkpoints.
    """
    if seconds < START_UP_SECONDS and not any(report.outcome for report in reports):
        return True  # No rank got far enough to handle the stop.
    kind, name, *_ = launch.target
    try:
        return kind == "script" and bool(_STARTS_A_RUN.search(files.tail(Path(name), 1024**2)))
    except (OSError, Damaged):
        return False


def time_advice(job: Job, on_slurm: bool) -> str:
    """Say which setting left an attempt too little time to start."""
    limit = f"time is {show_duration(job.time)}" if job.time else "the partition limits the time"
    early = " (Slurm may warn a minute sooner)" if on_slurm else ""
    return (
        f"An attempt reached its time limit before it could save a step: {limit}, and preemption.warning takes "
        f"{show_duration(job.preemption.warning)} of that{early}. Raise time, or lower preemption.warning."
    )

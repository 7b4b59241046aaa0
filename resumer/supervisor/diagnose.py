"""Tell from the ranks' reports how an attempt ended and, if it failed or never got going, the first cause."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from resumer.attempts.ending import Ending, EndingKind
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

START_UP_SECONDS = 300.0

_STARTS_A_RUN = re.compile(r"\bresumer\.(start|lightning|transformers)\b")


def ending(reports: Sequence[RankReport], problems: dict[str, str], *, stopping: bool) -> Ending:
    """`problems` are faults of whole nodes. `stopping`: a stop was asked for before anything failed."""
    if refusal := next((r for r in reports if r.outcome == Outcome.REFUSED), None):
        return Ending(EndingKind.REFUSED, refusal.error)
    if finder := next((r for r in reports if r.outcome == Outcome.LOOKED), None):
        return Ending(EndingKind.LOOKED, finder.error)
    if unfit := next((r for r in reports if r.outcome == Outcome.BAD_NODE), None):
        return Ending(EndingKind.BAD_NODE, unfit.error, unfit.rank, unfit.node)
    if finder := next((r for r in reports if r.outcome == Outcome.DAMAGED), None):
        return Ending(EndingKind.DAMAGED, finder.error)
    if diverged := [r for r in reports if r.outcome >= Outcome.DIVERGED]:
        first = max(diverged, key=lambda r: r.outcome)
        if first.outcome == Outcome.DIVERGED_HERE:
            return Ending(EndingKind.DIVERGED, first.error, first.rank, first.node)
        return Ending(
            EndingKind.DIVERGED if first.outcome == Outcome.DIVERGED else EndingKind.DIVERGED_AGAIN,
            first.error,
        )
    if strict := next((r for r in reports if r.outcome == Outcome.NOT_DETERMINISTIC), None):
        return Ending(EndingKind.NOT_DETERMINISTIC, strict.error)
    outcomes = {Outcome.FINISHED if r.status == 0 and not r.outcome else r.outcome for r in reports}
    if not problems and outcomes <= {Outcome.FINISHED, Outcome.STOPPED}:
        # A script's own handler may leave with status 0 long before the training is done.
        cut_short = stopping and any(r.looping or (r.told_to_stop and not r.armed) for r in reports)
        return Ending(EndingKind.STOPPED if Outcome.STOPPED in outcomes or cut_short else EndingKind.FINISHED)
    # Before `resumer.start` a stop signal just ends a rank, and there is nothing to save.
    if any(not r.armed and (stopping or -(r.status or 0) in STOP_SIGNALS) for r in reports):
        return Ending(EndingKind.STOPPED)
    if stopping and not reports:
        return Ending(EndingKind.STOPPED)
    crash = _crash(reports, problems)
    return replace(crash, node=None) if _FULL_DISK.search(crash.error or "") else crash


def _crash(reports: Sequence[RankReport], problems: dict[str, str]) -> Ending:
    raised = sorted((r for r in reports if r.error), key=lambda r: r.failed_at or 0)
    own = [r for r in raised if not _ECHO.search(r.error or "")]
    killed = [r for r in reports if r.status and not r.outcome]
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
    suspect = first.node if own and all(r.node == first.node for r in own) else None
    return Ending(
        EndingKind.CRASHED, f"rank {first.rank} on {first.node} failed:\n{first.error}", first.rank, suspect
    )


def _death(report: RankReport) -> str:
    status = report.status or 0
    if report.out_of_memory:
        return "ran out of memory and was killed by the kernel. Raise memory, or use less."
    return f"was killed by {signal_name(-status)}." if status < 0 else f"ended with status {status}."


def hang(reports: Sequence[RankReport], why: str) -> Ending:
    """The rank that is behind is to blame, and never one that merely gave up waiting for it."""
    if left := [r for r in reports if r.stack is None and r.outcome == Outcome.FINISHED]:
        return Ending(
            EndingKind.HUNG, f"{why}. Rank {left[0].rank} ended, and others still wait for it.", left[0].rank
        )
    places = {r.rank: (r.step, r.collectives) for r in reports}
    last = min(places.values(), default=None)
    behind = [r for r in reports if places[r.rank] == last and not r.timed_out]
    # One whose script has ended looks frozen while Python exits.
    frozen = [r for r in reports if r.frozen and not r.outcome and not r.timed_out]
    suspects = frozen if 0 < len(frozen) < len(reports) else behind if len(set(places.values())) > 1 else []
    if not suspects:
        stuck = next((r for r in reports if r.stack), None)
        where = f" Rank {stuck.rank} is at:\n{main_stack(stuck)}" if stuck else ""
        return Ending(EndingKind.HUNG, f"{why}. No rank is behind the others.{where}")
    first = suspects[0]
    more = f" and {len(suspects) - 1} more" if len(suspects) > 1 else ""
    where = (
        f", which {'was frozen' if first.frozen else 'is'} at:\n{main_stack(first)}" if first.stack else "."
    )
    error = f"{why}. The others wait for rank {first.rank} on {first.node}{more}{where}"
    return Ending(
        EndingKind.HUNG, error, first.rank, first.node if len({r.node for r in suspects}) == 1 else None
    )


def main_stack(report: RankReport) -> str:
    """faulthandler lists the main thread last, and the innermost frame first."""
    lines = (report.stack or "").strip().rpartition("\n\n")[2].splitlines()[1:]
    return "\n".join(line for line in lines if not re.search(r"runpy|supervisor/(rank|agent)\.py", line))


def all_stacks(reports: Sequence[RankReport]) -> str:
    return "".join(f"=== rank {r.rank} on {r.node}, step {r.step}\n{r.stack}\n" for r in reports if r.stack)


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

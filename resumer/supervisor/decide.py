"""What follows an attempt: one pure function of what happened."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from resumer.rundir.records import History
from resumer.schedulers.base import JobStatus
from resumer.supervisor.diagnose import Kind

MAX_STALLS = 20
"""Interruptions in a row with no new checkpoint, after which the run is going nowhere."""

FAILURES_TO_EXCLUDE = 2

Action = Literal["complete", "requeue", "restart", "pause", "cancel", "fail"]

_TAKEN_AWAY: dict[JobStatus, str] = {
    "preempted": "preempted",
    "requeued": "preempted",
    "time_limit": "time_limit",
    "node_failure": "node_failure",
}


@dataclass(frozen=True)
class Facts:
    ranks: Kind
    status: JobStatus
    request: str | None
    progressed: bool | None
    """Whether a checkpoint was committed. None for a script that keeps its own."""
    suspect: str | None = None
    """A node that the failure points at, and that the job could do without."""


@dataclass(frozen=True)
class Decision:
    action: Action
    reason: str
    history: History
    why: str | None = None


def decide(facts: Facts, history: History, retries: int) -> Decision:
    if facts.progressed:
        history = replace(history, failures=0, stalls=0)
    if facts.ranks == "finished":
        return Decision("complete", "completed", history)
    if facts.request == "cancel" or (facts.status == "cancelled" and facts.request != "pause"):
        return Decision("cancel", "cancelled", history)
    if facts.ranks == "refused":
        return Decision("fail", "refused", history)
    if facts.request == "pause":
        return Decision("pause", "paused", history)
    if facts.ranks == "lost":
        return _interrupted(facts, _blamed(history, facts.suspect), "node_failure")
    if facts.status in _TAKEN_AWAY:
        return _interrupted(facts, history, _TAKEN_AWAY[facts.status])
    if facts.ranks == "stopped":
        timed = facts.status == "near_limit" and facts.request != "preempt"
        return _interrupted(facts, history, "time_limit" if timed else "preempted")

    after = _blamed(replace(history, failures=history.failures + 1), facts.suspect)
    if after.failures > retries:
        tries = "once" if after.failures == 1 else f"{after.failures} times in a row"
        return Decision("fail", facts.ranks, after, f"The run failed {tries}, and retries is {retries}.")
    elsewhere = after.excluded != history.excluded or facts.status == "near_limit"
    return Decision("requeue" if elsewhere else "restart", facts.ranks, after)


def _interrupted(facts: Facts, history: History, reason: str) -> Decision:
    history = replace(history, stalls=history.stalls + (facts.progressed is False))
    if history.stalls < MAX_STALLS:
        return Decision("requeue", reason, history)
    why = (
        f"The run was interrupted {history.stalls} times in a row before it could save. "
        "Raise time, lower checkpoint.every, or use a partition with a grace time."
    )
    return Decision("fail", reason, history, why)


def _blamed(history: History, node: str | None) -> History:
    if node is None or node in history.excluded:
        return history
    blame = {**history.blame, node: history.blame.get(node, 0) + 1}
    excluded = [*history.excluded, node] if blame[node] >= FAILURES_TO_EXCLUDE else history.excluded
    return replace(history, blame=blame, excluded=excluded)

"""How the ranks of an attempt ended, and what follows: one pure function of what happened."""

from __future__ import annotations

from dataclasses import dataclass, replace

from resumer.rundir.enums import Action, JobStatus, Reason, Text, Wanted
from resumer.rundir.records import History

NEVER_RESTORED = (
    "the script ended without reaching the loop in which its checkpoint was saved, so nothing was restored "
    "and the run is not complete.\nLet a resumed script reach that loop, or pass --fresh to start a new run."
)
NEVER_IN_A_LOOP = (
    "the script ended without training in a loop or trainer that port holds, so nothing was saved.\n"
    "If it trains with no optimizer's step and no backward pass of torch's, name its loops, as in "
    "`port: [train.py:31]`. If they are named, see that it comes to them."
)

MAX_STALLS = 20
"""Interruptions in a row with no progress, after which the run is going nowhere."""

FAILURES_TO_EXCLUDE = 2

_TAKEN_AWAY = {
    JobStatus.PREEMPTED: Reason.PREEMPTED,
    JobStatus.REQUEUED: Reason.PREEMPTED,
    JobStatus.TIME_LIMIT: Reason.TIME_LIMIT,
    JobStatus.NODE_FAILURE: Reason.NODE_FAILURE,
}


class EndingKind(Text):
    FINISHED = "finished"
    STOPPED = "stopped"
    CRASHED = "crashed"
    HUNG = "hung"
    REFUSED = "refused"
    LOST = "lost"
    """A node stopped answering."""
    BAD_NODE = "bad_node"
    """A node cannot start its ranks, as when a GPU is missing."""
    DAMAGED = "damaged"
    """The checkpoint turned out to be damaged while it was being restored."""
    DIVERGED = "diverged"
    """The next attempt replays the steps since the checkpoint. The ranks bound how often."""
    DIVERGED_AGAIN = "diverged_again"
    NOT_DETERMINISTIC = "not_deterministic"
    """An operation has no deterministic kernel, and the script had not asked for those."""
    LOOKED = "looked"
    """`port` has found the loops, and the next attempt holds them. `Ending.error` has their record."""


@dataclass(frozen=True)
class Ending:
    kind: EndingKind
    error: str | None = None
    rank: int | None = None
    node: str | None = None
    """The node to suspect. None when the same fault showed on others too."""


@dataclass(frozen=True)
class Facts:
    """All that a decision depends on, apart from the history."""

    ranks: EndingKind
    status: JobStatus
    request: Wanted | None
    progressed: bool | None
    """Whether a checkpoint of a higher step was committed. None for a script that keeps its own."""
    suspect: str | None = None
    """A node that the failure points at, and that the job could do without."""
    time_advice: str | None = None
    """What to change, if the time limit left no time to make progress."""
    is_out_of_time: bool = False
    """The script has left its loop since its own time was up."""
    unprotected: str | None = None
    """Why the user's own script must not be started again."""


@dataclass(frozen=True)
class Decision:
    action: Action
    reason: Reason
    history: History
    why: str | None = None


def decide(facts: Facts, history: History, retries: int | None) -> Decision:
    """Return what follows an attempt.

    `retries` is None for a script with no supervisor, which nothing can start again.
    """
    if facts.progressed:
        history = replace(history, failures=0, stalls=0, advice=None, damage=False)
    is_first_damage = facts.ranks == EndingKind.DAMAGED and not history.damage
    history = replace(history, damage=history.damage or is_first_damage)
    relaxes = facts.ranks == EndingKind.NOT_DETERMINISTIC and not history.warn_only
    history = replace(history, warn_only=history.warn_only or relaxes)
    if facts.ranks == EndingKind.FINISHED and facts.is_out_of_time:
        return Decision(Action.PAUSE, Reason.TIME_LIMIT, history)
    if facts.ranks == EndingKind.FINISHED:
        return Decision(Action.COMPLETE, Reason.COMPLETED, replace(history, advice=None))
    if facts.request == Wanted.CANCEL or (
        facts.status == JobStatus.CANCELLED and facts.request != Wanted.PAUSE
    ):
        return Decision(Action.CANCEL, Reason.CANCELLED, history)
    if facts.ranks == EndingKind.REFUSED:
        return Decision(Action.FAIL, Reason.REFUSED, history)
    if facts.ranks == EndingKind.DIVERGED_AGAIN:
        return Decision(Action.FAIL, Reason.DIVERGED, history)
    if facts.request == Wanted.PAUSE:
        return Decision(Action.PAUSE, Reason.PAUSED, history)
    if facts.unprotected:
        reason = Reason.PREEMPTED if facts.ranks == EndingKind.STOPPED else Reason.CRASHED
        return Decision(Action.FAIL, _TAKEN_AWAY.get(facts.status, reason), history, facts.unprotected)
    if retries is None and facts.ranks == EndingKind.STOPPED:
        return Decision(Action.PAUSE, Reason.PREEMPTED, history)
    if retries is None and facts.ranks == EndingKind.DIVERGED:
        return Decision(Action.FAIL, Reason.DIVERGED, history, "Start the script again for that replay.")
    if retries is None:
        return Decision(Action.FAIL, Reason.CRASHED, history)
    if facts.ranks == EndingKind.LOST:
        return _interrupted(facts, _blamed(history, facts.suspect), Reason.NODE_FAILURE)
    if facts.status in _TAKEN_AWAY:
        return _interrupted(facts, history, _TAKEN_AWAY[facts.status])
    if facts.ranks == EndingKind.STOPPED:
        timed = facts.status == JobStatus.NEAR_LIMIT and facts.request != Wanted.PREEMPT
        return _interrupted(facts, history, Reason.TIME_LIMIT if timed else Reason.PREEMPTED)
    again = Action.REQUEUE if facts.status == JobStatus.NEAR_LIMIT else Action.RESTART
    if facts.ranks == EndingKind.LOOKED:
        history = replace(history, stalls=history.stalls + 1)
        if history.stalls < MAX_STALLS:
            return Decision(again, Reason.LOOKED, history)
        why = "port has found other loops in each attempt. Name them, as in `port: [train.py:31]`."
        return Decision(Action.FAIL, Reason.REFUSED, history, why)
    if is_first_damage:
        return Decision(again, Reason.CRASHED, history, "The next attempt takes the checkpoint before it.")
    if facts.ranks == EndingKind.DIVERGED:
        after = _blamed(history, facts.suspect)
        stays = after.excluded == history.excluded and facts.request is None
        return Decision(again if stays else Action.REQUEUE, Reason.DIVERGED, after)
    if relaxes:
        return Decision(again, Reason.CRASHED, history)
    return _failed(facts, history, retries)


def _failed(facts: Facts, history: History, retries: int) -> Decision:
    reason = {EndingKind.HUNG: Reason.HUNG, EndingKind.BAD_NODE: Reason.NODE_FAILURE}.get(
        facts.ranks, Reason.CRASHED
    )
    after = replace(history, failures=history.failures + 1)
    if facts.ranks == EndingKind.BAD_NODE and facts.suspect is None:
        return Decision(Action.FAIL, reason, after, "The job has no other node to go to.")
    after = _blamed(after, facts.suspect, FAILURES_TO_EXCLUDE if facts.ranks == EndingKind.BAD_NODE else 1)
    if after.failures > retries:
        tries = "once" if after.failures == 1 else f"{after.failures} times in a row"
        return Decision(Action.FAIL, reason, after, f"The run failed {tries}, and retries is {retries}.")
    elsewhere = facts.ranks == EndingKind.BAD_NODE or after.excluded != history.excluded
    requeue = elsewhere or facts.status == JobStatus.NEAR_LIMIT
    return Decision(Action.REQUEUE if requeue else Action.RESTART, reason, after)


def _interrupted(facts: Facts, history: History, reason: Reason) -> Decision:
    if facts.progressed is False:
        advice = facts.time_advice if reason == Reason.TIME_LIMIT else history.advice
        history = replace(history, stalls=history.stalls + 1, advice=advice)
    if history.stalls < MAX_STALLS:
        return Decision(Action.REQUEUE, reason, history)
    advice = history.advice or "Raise time, lower checkpoint.every, or use a partition with a grace time."
    why = f"The run was interrupted {history.stalls} times in a row before it could save. {advice}"
    return Decision(Action.FAIL, reason, history, why)


def _blamed(history: History, node: str | None, weight: int = 1) -> History:
    if node is None or node in history.excluded:
        return history
    blame = {**history.blame, node: history.blame.get(node, 0) + weight}
    excluded = [*history.excluded, node] if blame[node] >= FAILURES_TO_EXCLUDE else history.excluded
    return replace(history, blame=blame, excluded=excluded)

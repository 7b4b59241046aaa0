"""A run's state, derived from its records and the scheduler's answer."""

from __future__ import annotations

from dataclasses import dataclass

from resumer.rundir.enums import FINAL_STATES, Action, JobStatus, QueueState, RunState, Wanted
from resumer.rundir.records import Attempt, Submission

ACTIVE = (RunState.PENDING, RunState.RUNNING)


@dataclass(frozen=True)
class Answer:
    """What a scheduler says of a submission."""

    kind: QueueState
    detail: str | None = None


def settled(submission: Submission | None, last: Attempt | None) -> tuple[RunState, str | None] | None:
    """Return the state and error, where the records alone decide them and no scheduler need be asked."""
    if last and last.action in FINAL_STATES and (not submission or last.series == submission.series):
        return FINAL_STATES[last.action], last.error if last.action == Action.FAIL else None
    return None if submission else (RunState.PAUSED, None)


def derive(
    submission: Submission | None, last: Attempt | None, request: Wanted | None, answer: Answer
) -> tuple[RunState, str | None]:
    """Return the state and error of any run."""
    if known := settled(submission, last):
        return known
    ours = last if last and submission and last.series == submission.series else None
    under_way = ours is not None and ours.ended is None
    if answer.kind in (QueueState.RUNNING, QueueState.UNKNOWN):
        return RunState.RUNNING if under_way else RunState.PENDING, None
    if request in (Wanted.PAUSE, Wanted.CANCEL):  # Even if the job starts once more, it ends at once.
        return RunState.PAUSED if request == Wanted.PAUSE else RunState.CANCELLED, None
    if answer.kind == QueueState.QUEUED:
        return RunState.PENDING, None
    if answer.kind == QueueState.CANCELLED or (
        ours and under_way and ours.scheduler_word == JobStatus.CANCELLED
    ):
        return RunState.CANCELLED, None
    # If no restart could follow a failure, as on a full disk, that failure is the cause.
    return RunState.FAILED, "\n".join(filter(None, [ours.error if ours else None, answer.detail])) or None

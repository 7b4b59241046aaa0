"""A run's state, derived from its records and the scheduler's answer."""

from __future__ import annotations

from dataclasses import dataclass

from resumer.rundir.records import FINAL_STATES, Attempt, Submission

ACTIVE = ("pending", "running")


@dataclass(frozen=True)
class Answer:
    """What a scheduler says of a submission."""

    kind: str
    """queued, running, cancelled, ended, or unknown when the scheduler could not be asked."""
    detail: str | None = None


def settled(submission: Submission | None, last: Attempt | None) -> tuple[str, str | None] | None:
    """The state and error, where the records alone decide them and no scheduler need be asked."""
    if last and last.action in FINAL_STATES and (not submission or last.series == submission.series):
        return FINAL_STATES[last.action], last.error if last.action == "fail" else None
    return None if submission else ("paused", None)


def derive(
    submission: Submission | None, last: Attempt | None, request: str | None, answer: Answer
) -> tuple[str, str | None]:
    if known := settled(submission, last):
        return known
    under_way = bool(last and submission and last.series == submission.series and last.ended is None)
    if answer.kind in ("running", "unknown"):
        return "running" if under_way else "pending", None
    if request in ("pause", "cancel"):  # Even if the job starts once more, it ends at once.
        return FINAL_STATES[request], None
    if answer.kind == "queued":
        return "pending", None
    if answer.kind == "cancelled" or (last and under_way and last.scheduler_word == "cancelled"):
        return "cancelled", None
    return "failed", answer.detail

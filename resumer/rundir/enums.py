"""The fixed vocabularies of the records. The values are stored and shown, so they never change."""

from __future__ import annotations

import enum


class Text(str, enum.Enum):
    """An enum whose members compare, print and serialize as their values."""

    __str__ = str.__str__


class RunState(Text):
    PENDING = "pending"
    RUNNING = "running"
    PAUSED = "paused"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"


class Reason(Text):
    """Why an attempt ended."""

    COMPLETED = "completed"
    PREEMPTED = "preempted"
    TIME_LIMIT = "time_limit"
    PAUSED = "paused"
    CANCELLED = "cancelled"
    CRASHED = "crashed"
    HUNG = "hung"
    NODE_FAILURE = "node_failure"
    REFUSED = "refused"
    DIVERGED = "diverged"
    LOOKED = "looked"


class Action(Text):
    """What follows an attempt."""

    COMPLETE = "complete"
    REQUEUE = "requeue"
    RESTART = "restart"
    PAUSE = "pause"
    CANCEL = "cancel"
    FAIL = "fail"


class Wanted(Text):
    """What the user asked for. A pause or a cancel holds for a series, and a preemption for one attempt."""

    PAUSE = "pause"
    CANCEL = "cancel"
    PREEMPT = "preempt"


class Proof(Text):
    """Whether a step that an attempt made again gave the same bits as before."""

    MATCHED = "matched"
    DIFFERED = "differed"


class RestoredFrom(Text):
    """Where a checkpoint is: in the nodes' memory, or in the run directory."""

    MEMORY = "memory"
    DISK = "disk"


class JobStatus(Text):
    """What the scheduler says is happening to the job that asks."""

    RUNNING = "running"
    NEAR_LIMIT = "near_limit"
    """Within the warning of its time limit."""
    PREEMPTED = "preempted"
    TIME_LIMIT = "time_limit"
    REQUEUED = "requeued"
    NODE_FAILURE = "node_failure"
    CANCELLED = "cancelled"
    UNKNOWN = "unknown"


class QueueState(Text):
    """What the scheduler says of a submission, when asked from outside the job."""

    QUEUED = "queued"
    RUNNING = "running"
    CANCELLED = "cancelled"
    ENDED = "ended"
    UNKNOWN = "unknown"
    """The scheduler could not be asked."""


FINAL_STATES = {
    Action.COMPLETE: RunState.COMPLETED,
    Action.FAIL: RunState.FAILED,
    Action.PAUSE: RunState.PAUSED,
    Action.CANCEL: RunState.CANCELLED,
}
"""The state in which each final action leaves a run."""

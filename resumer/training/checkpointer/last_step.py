"""With `prove: true`, a stop trains on through one more optimizer step, for the resume to compare with.

That step begins only once the checkpoint is committed, so it cannot endanger the save.
"""

from __future__ import annotations

import copy
import time
from typing import Any

from resumer.rundir.records import Settings
from resumer.training.coordination.vote import SaveRequest, Vote
from resumer.training.position import LoopPosition
from resumer.training.reporter import Reporter

LONGEST_SECONDS = 120.0
"""The most that a stop may take with it, however long the scheduler would wait."""

SHARE_OF_GRACE = 0.75


def fits(elapsed: float, iteration_seconds: float, grace: float | None) -> bool:
    """Whether there is time for one more iteration. The stop may have come as long ago as the last one began."""
    limit = LONGEST_SECONDS if grace is None else min(LONGEST_SECONDS, SHARE_OF_GRACE * grace)
    return elapsed + 2 * iteration_seconds < limit


class LastStep:
    """On every rank, on the training thread."""

    def __init__(self, settings: Settings, reporter: Reporter, vote: Vote) -> None:
        self._settings, self._reporter, self._vote = settings, reporter, vote
        self._boundary_at: float | None = None
        self._iteration_seconds = 0.0
        self._stop_seen_at: float | None = None
        self._saved: tuple[int, dict[str, Any]] | None = None

    @property
    def under_way(self) -> bool:
        return self._saved is not None

    def at_boundary(self, *, stopping: bool) -> None:
        now = time.monotonic()
        if self._stop_seen_at is None:
            self._iteration_seconds, self._boundary_at = now - (self._boundary_at or now), now
            self._stop_seen_at = now if stopping else None

    def begins(self, position: LoopPosition) -> bool:
        """Collective, after the commit of a stop. Returns whether training goes on."""
        if not self._settings.prove:
            return False
        if self._vote.group.maximum([not self._fits()])[0]:
            self._reporter.tell("there is too little time left to train one step more for the proof")
            return False
        self._saved = position.step, copy.deepcopy(self._reporter.metrics.get())
        return True

    def ends(self, position: LoopPosition, *, done: bool) -> bool:
        """Vote at a boundary. If all ranks end here, the records go back to the checkpoint's step."""
        assert self._saved is not None
        if not self._vote.cast(SaveRequest.STOP, ready=done or not self._fits()):
            return False
        position.step, metrics = self._saved
        self._reporter.stepped(position.step)
        self._reporter.writer.wait()
        self._reporter.metrics.set(metrics)
        return True

    def cancel(self) -> None:
        """The loop has ended in that step, and its end is saved."""
        self._saved = None

    def _fits(self) -> bool:
        return fits(
            time.monotonic() - (self._stop_seen_at or 0), self._iteration_seconds, self._settings.grace
        )

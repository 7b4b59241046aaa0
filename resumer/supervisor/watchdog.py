"""Tell a hang from slow work. The clock is passed in."""

from __future__ import annotations

import math
from dataclasses import dataclass

from resumer.job.values import show_duration

STILL_SECONDS = 20 * 60.0
"""By default: no rank's Python has moved for this long. A compile, a validation or a save all move."""

STEPLESS_SECONDS = 12 * 3600.0
"""By default: Python moves, but no step has ended for this long."""

LEAST_STILL_SECONDS = 60.0
"""Outside the loop a short `hang_timeout` is raised to this, since start-up has no steps."""


@dataclass
class Watchdog:
    timeout: float | None
    _beats: int = -1
    _moves: int = -1
    _looping: bool = False
    _beat_at: float = 0.0
    _move_at: float = 0.0

    def check(self, now: float, *, beats: int, moves: int, looping: bool) -> str | None:
        """Why the attempt counts as hung, if it does. The counts are sums over all ranks."""
        if (beats, looping) != (self._beats, self._looping):
            self._beats, self._looping, self._beat_at, self._move_at = beats, looping, now, now
        if moves != self._moves:
            self._moves, self._move_at = moves, now
        stepless = (self.timeout or STEPLESS_SECONDS) if looping else math.inf
        still = max(self.timeout, LEAST_STILL_SECONDS) if self.timeout else STILL_SECONDS
        if now - self._beat_at > stepless:
            return f"no step ended for {show_duration(stepless)}"
        if now - self._move_at > still:
            return f"no rank moved for {show_duration(still)}"
        return None

"""Foresee the long stretches with no boundary, such as a validation, so that a checkpoint is made just before them.

A gap has the number of the step that it is in, or follows. Its checkpoint is that of the step before. A stop that
comes in the gap need not wait for its end: the lead ends the attempt, and one step is made again.
"""

from __future__ import annotations

import math

LEAST_SECONDS = 5.0
LEAST_STEPS = 5
"""A gap takes at least as long as this many ordinary steps."""
LEAST_SAVES = 10
"""A gap is worth a save if it takes as long as this many of them hold up training."""
_NOTICE = 2
"""How many steps ahead a save is asked for: the other ranks hear of it one boundary later."""


class Gaps:
    """Learns where the gaps are. The clock is passed in. `steps` has the last two, and is changed in place."""

    def __init__(self, steps: list[int]) -> None:
        self._steps = steps
        self._left_at: float | None = None
        self._pass_has_ended = False
        self._step_seconds = math.inf
        self._end_seconds: float | None = None
        """How long it last took from the end of a pass to the next boundary."""
        self._seconds = math.inf
        self.next: int | None = None
        """The gap that a save has last been asked for."""

    def boundary_left(self, now: float, *, pass_has_ended: bool) -> None:
        self._left_at = now
        self._pass_has_ended = pass_has_ended

    def boundary_reached(self, step: int, now: float) -> None:
        if self._left_at is None:
            return
        seconds = now - self._left_at
        if seconds >= self._least_seconds():
            self._seconds = seconds
            self._steps[:] = [*(earlier for earlier in self._steps if earlier < step), step][-2:]
        elif not self._pass_has_ended:
            self._step_seconds = seconds
        if self._pass_has_ended:
            self._end_seconds = seconds

    def _least_seconds(self) -> float:
        return max(LEAST_SECONDS, LEAST_STEPS * self._step_seconds)

    def wants_save(self, step: int, batches_left: int | None, unsaved_seconds: float, cost: float) -> bool:
        """Return whether to ask for a save now. `cost` is how long the last one held up training."""
        gap = step + _NOTICE
        worth = max(self._least_seconds(), LEAST_SAVES * cost)
        # Until a pass has ended, its end may be long.
        end_seconds = unsaved_seconds if self._end_seconds is None else self._end_seconds
        is_end = batches_left == _NOTICE and end_seconds >= worth
        if is_end or (self._recurs_at(gap) and self._seconds >= worth):
            self.next = gap
            return True
        return False

    def _recurs_at(self, step: int) -> bool:
        before, last = [0, 0, *self._steps][-2:]
        return step in (last, 2 * last - before)

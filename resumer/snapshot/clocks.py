"""Tell readings of a clock from other numbers. They belong to one attempt, as the deadlines made from them do."""

from __future__ import annotations

import time
from typing import Any

_BEGAN = time.monotonic()
_BEFORE_IMPORT_SECONDS = 600.0
_LONGEST_LIMIT_SECONDS = 14 * 86400.0


def _has_many_digits(value: float) -> bool:
    return value >= 10 and len(repr(value)) >= 10


class Clocks:
    """The clocks at the end of the script's set-up."""

    def __init__(self) -> None:
        self._time = time.time()
        self._uptime = time.monotonic()
        self.window = self._uptime - _BEGAN + _BEFORE_IMPORT_SECONDS
        """No reading of this attempt is older than this."""

    def is_reading(self, value: float) -> bool:
        """Return whether this attempt may have read the number from a clock, or has added a time limit to the date."""
        if not _has_many_digits(value):
            return False
        is_deadline = not value.is_integer() and 0 < value - self._time < _LONGEST_LIMIT_SECONDS
        return is_deadline or any(0 <= now - value < self.window for now in (self._time, self._uptime))

    def seconds_ahead(self, value: object) -> float | None:
        """Return how far ahead of `time.monotonic()` a number is, if it may be a deadline on that clock."""
        if type(value) is not float or not _has_many_digits(value):
            return None
        return value - self._uptime if 0 < value - self._uptime < _LONGEST_LIMIT_SECONDS else None


class Pause:
    """The time from a save until now, during which the script's timers must not run."""

    def __init__(self, run_created: float, saved: float) -> None:
        self._run_created = run_created
        self._saved = saved
        self._seconds = time.time() - saved
        self._restored: set[float] = set()

    def carry_over(self, stored: float, live: Any) -> Any:
        """Return what a variable gets for a stored number. Only a `time.time()` from the run's life is changed.

        The variable keeps one that this attempt has put there, and otherwise the stored one is moved past the pause.
        """
        if not self._is_date(stored, self._saved):
            return stored
        if self._is_date(live, time.time()) and live not in self._restored:
            return live
        self._restored.add(stored + self._seconds)
        return stored + self._seconds

    def _is_date(self, value: Any, now: float) -> bool:
        if type(value) is not float or value.is_integer():
            return False
        return self._run_created - _BEFORE_IMPORT_SECONDS < value < now + _LONGEST_LIMIT_SECONDS

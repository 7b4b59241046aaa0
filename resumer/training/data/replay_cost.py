"""Estimate how long it would take to load a pass's batches again, with no training to hide that behind."""

from __future__ import annotations

import contextlib
import multiprocessing
import time
from pathlib import Path

LOOK_SECONDS = 20.0


class ReplayCost:
    """The time that training has waited for batches, or that the busiest worker has computed, whichever is more."""

    def __init__(self) -> None:
        self.is_settled = False
        self._waited = 0.0
        self._looked_at = time.monotonic()
        self._at_start = _cpu_seconds()

    def add(self, began: float) -> bool:
        """Count a fetch that has just ended. Return whether it is time for a new estimate."""
        now = time.monotonic()
        self._waited += now - began
        if self.is_settled or now - self._looked_at < LOOK_SECONDS:
            return False
        self._looked_at = now
        return True

    def seconds(self) -> float:
        computed = (seconds - self._at_start.get(pid, 0.0) for pid, seconds in _cpu_seconds().items())
        return max([self._waited, *computed])


def _cpu_seconds() -> dict[int | None, float]:
    by_process = {}
    for child in multiprocessing.active_children():
        with contextlib.suppress(OSError):
            by_process[child.pid] = int(Path(f"/proc/{child.pid}/schedstat").read_text().split()[0]) / 1e9
    return by_process

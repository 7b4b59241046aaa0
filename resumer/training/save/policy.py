"""When a periodic save is due, and whether a stop would fit in the time that the scheduler gives."""

from __future__ import annotations

import math

from resumer.job.values import Every, show_duration
from resumer.rundir.records import Settings
from resumer.training.coordination.vote import SaveRequest

STOP_PATIENCE, SAVE_PATIENCE = 5.0, 120.0
"""How long to wait for the end of a gradient accumulation. After that the gradients are stored too."""

AUTO_LEAST, AUTO_MOST = 60.0, 3600.0
ASSUMED_SECONDS_BETWEEN_LOSSES = 6 * 3600.0
"""Stands in for the history that a new run does not have."""

ASSUMED_BYTES_PER_SECOND = 200e6

MEMORY_AUTO_SHARE, MEMORY_AUTO_LEAST = 0.01, 1.0


def auto_interval(blocked: float, duration: float, run_seconds: float, losses: int) -> float:
    """Young's rule, which balances the cost of saving against the work that an unannounced end loses."""
    cost = max(blocked, duration / 10)  # Writing in the background is not free either.
    between = (run_seconds + ASSUMED_SECONDS_BETWEEN_LOSSES) / (losses + 1)
    return max(min(math.sqrt(2 * cost * between), AUTO_MOST), AUTO_LEAST, 2 * duration)


class SavePolicy:
    """When the next periodic save is due. The clock is passed in."""

    def __init__(self, settings: Settings, step: int, now: float) -> None:
        self.settings, self.step, self.began, self.since = settings, step, now, now
        self.interval = math.inf if settings.every_steps else settings.every_seconds or AUTO_LEAST
        self._wanted_since: float | None = None

    def due_by_step(self, step: int) -> SaveRequest:
        """All ranks find this at once."""
        every, keep_every = self.settings.every_steps, self.settings.keep_every
        exact_steps = (keep_every, self.settings.evaluate_every)
        if step > self.step and any(count and step % count == 0 for count in exact_steps):
            return SaveRequest.SAVE | SaveRequest.NOW
        due = any(count and step // count > self.step // count for count in (every, keep_every))
        return SaveRequest.SAVE if due else SaveRequest.NONE

    def due_by_clock(self, now: float) -> bool:
        """Only one rank may ask, since clocks differ."""
        return now - self.since >= self.interval

    def can_wait(self, request: SaveRequest, now: float) -> bool:
        """Whether there is still time to wait for the end of a gradient accumulation."""
        self._wanted_since = self._wanted_since or now
        return now - self._wanted_since < (STOP_PATIENCE if request & SaveRequest.STOP else SAVE_PATIENCE)

    def saving(self, step: int, now: float) -> None:
        self.step, self.since, self._wanted_since = step, now, None

    def stop_waiting(self) -> None:
        self._wanted_since = None

    def measured(self, blocked: float, duration: float, now: float) -> None:
        settings = self.settings
        if not settings.every_steps and settings.every_seconds is None:
            elapsed = settings.earlier_seconds + now - self.began
            self.interval = auto_interval(blocked, duration, elapsed, settings.earlier_losses)


class MemoryPolicy:
    """When the next save to memory is due. A save of any kind counts as one."""

    def __init__(self, every: Every, step: int, now: float) -> None:
        self.every, self.step, self.since = every, step, now
        self.interval = math.inf if every.steps else every.seconds or MEMORY_AUTO_LEAST

    def due_by_step(self, step: int) -> bool:
        return bool(self.every.steps and step // self.every.steps > self.step // self.every.steps)

    def due_by_clock(self, now: float) -> bool:
        return now - self.since >= self.interval

    def saving(self, step: int, now: float) -> None:
        self.step, self.since = step, now

    def measured(self, cost: float) -> None:
        """`cost`: the seconds that the last save took from training."""
        if not self.every.steps and self.every.seconds is None:
            self.interval = max(cost / MEMORY_AUTO_SHARE, MEMORY_AUTO_LEAST)


def grace_warning(settings: Settings, step_seconds: float, save_seconds: float, measured: bool) -> str | None:
    if settings.grace is None or step_seconds + save_seconds <= settings.grace:
        return None
    return (
        f"a step takes {step_seconds:.1f} s and a save {'takes' if measured else 'may take'} {save_seconds:.1f} s, "
        f"but the job may get only {show_duration(settings.grace)} to stop. It would then lose the work since "
        f"its last periodic checkpoint. {settings.grace_advice}"
    )

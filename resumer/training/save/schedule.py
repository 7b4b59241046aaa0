"""Make the saves of one attempt one after another, and decide when the next periodic one is due."""

from __future__ import annotations

import contextlib
import math
import os
import time

import torch

from resumer.cpython import garbage
from resumer.errors import Damaged, ResumerError
from resumer.job import values
from resumer.rundir.records import Settings
from resumer.training.base.component import Capture
from resumer.training.components.training_state import TrainingState
from resumer.training.coordination.vote import SaveRequest
from resumer.training.save.gaps import Gaps
from resumer.training.save.saver import Result, Saver
from resumer.training.save.tiers import MemoryTier

MAX_FAILED_SAVES = 5

# How many seconds to wait for the end of a gradient accumulation. After that the gradients are stored too.
STOP_PATIENCE = 5.0
SAVE_PATIENCE = 120.0

AUTO_LEAST_SECONDS = 60.0
AUTO_LEAST_SECONDS_AFTER_LOSS = 10.0
AUTO_MOST_SECONDS = 3600.0
MEMORY_AUTO_LEAST_SECONDS = 1.0
MEMORY_AUTO_SHARE = 0.01

# These stand in for the history that a new run does not have.
ASSUMED_SECONDS_BETWEEN_LOSSES = 6 * 3600.0
ASSUMED_BYTES_PER_SECOND = 200e6


class _Timer:
    """Tells when one tier's next periodic save is due: by steps, by seconds, or with neither at an automatic interval.

    That interval starts at `least` seconds. The clock is passed in.
    """

    def __init__(self, steps: int | None, seconds: float | None, least: float, step: int, now: float) -> None:
        self._steps = steps
        self._is_automatic = not steps and seconds is None
        self._interval = math.inf if steps else seconds or least
        self.restart(step, now)

    def restart(self, step: int, now: float) -> None:
        self.last_step = step
        self.since = now

    def adapt(self, interval: float) -> None:
        if self._is_automatic:
            self._interval = interval

    def due_by_step(self, step: int) -> bool:
        return self.passed_multiple(self._steps, step)

    def passed_multiple(self, count: int | None, step: int) -> bool:
        """Return whether the run has come to a multiple of `count` since the last save."""
        return bool(count and step // count > self.last_step // count)

    def due_by_clock(self, now: float) -> bool:
        return now - self.since >= self._interval


class SaveSchedule:
    """Runs the saver, and keeps account of the saves' timing, failures and cost.

    Only the training thread calls it. The methods that save, and `settle`, are collective.
    """

    def __init__(
        self, saver: Saver, state: TrainingState, settings: Settings, step: int, memory: MemoryTier | None
    ) -> None:
        self.saver = saver
        self.state = state
        self.settings = settings
        self.reporter = state.reporter
        self._memory = memory
        self._began = time.monotonic()
        self._earlier_save = saver.workspace.run.saved() if self.reporter.first else None
        took = self._earlier_save.seconds if self._earlier_save else 0.0
        first = auto_interval(0.0, took, settings.earlier_seconds, settings.earlier_losses)
        self._disk_timer = _Timer(settings.every_steps, settings.every_seconds, first, step, self._began)
        if self._earlier_save:
            with contextlib.suppress(Damaged):
                earlier = saver.workspace.run.attempt(self._earlier_save.attempt).progress()
                self.reporter.progress.gaps = earlier.gaps if earlier else []
        self.gaps = Gaps(self.reporter.progress.gaps)
        every = values.every(settings.memory or "never")
        self._memory_timer = _Timer(every.steps, every.seconds, MEMORY_AUTO_LEAST_SECONDS, step, self._began)
        """A save of any kind restarts it."""
        self._wanted_since: float | None = None
        self._failures = 0
        self._blocked_seconds = 0.0
        self._capture_seconds = 0.0
        self._measured: Result | None = None
        self._grace_checked = False
        self._grace_warned = False

    def start_clocks(self, step: int, *, from_memory: bool) -> None:
        """Begin to count towards the first save. Restarts from memory must not keep putting off the one to disk."""
        now = time.monotonic()
        elapsed = 0.0
        if from_memory and self.reporter.first:
            earlier = self._earlier_save
            elapsed = time.time() - (earlier.time if earlier else self.saver.workspace.run.identity().created)
        self._disk_timer.restart(step, now - elapsed)
        self._memory_timer.restart(step, now)

    def due_by_step(self, step: int) -> SaveRequest:
        """Return the save that this step calls for. All ranks find the same."""
        request = self._to_memory_if(self._memory_timer.due_by_step(step))
        timer = self._disk_timer
        exact_steps = (self.settings.keep_every, self.settings.evaluate_every)
        if step > timer.last_step and any(count and step % count == 0 for count in exact_steps):
            request |= SaveRequest.SAVE | SaveRequest.NOW
        elif timer.due_by_step(step) or timer.passed_multiple(self.settings.keep_every, step):
            request |= SaveRequest.SAVE
        return request

    def due_by_clock(self) -> SaveRequest:
        """Return the save that the time calls for, or that has to be made again.

        Only rank 0 asks for these: clocks differ, and only it knows at once how a save has ended.
        """
        if self.state.group.rank or self.saver.busy:
            return SaveRequest.NONE
        last = self.saver.result
        now = time.monotonic()
        if (last and last.changed and not last.in_memory) or self._disk_timer.due_by_clock(now):
            return SaveRequest.SAVE
        return self._to_memory_if(bool(last and last.changed) or self._memory_timer.due_by_clock(now))

    def due_before_gap(self, step: int, batches_left: int | None) -> SaveRequest:
        """Return the save that a gap ahead calls for. Only rank 0 asks for it."""
        if self.state.group.rank or self.settings.every_seconds == math.inf:
            return SaveRequest.NONE
        unsaved_seconds = time.monotonic() - self._disk_timer.since
        is_due = self.gaps.wants_save(step, batches_left, unsaved_seconds, self._blocked_seconds)
        return SaveRequest.SAVE | SaveRequest.NOW if is_due else SaveRequest.NONE

    def _to_memory_if(self, due: bool) -> SaveRequest:
        return SaveRequest.MEMORY if due and self._memory and self._memory.is_on else SaveRequest.NONE

    def can_wait(self, request: SaveRequest, now: float) -> bool:
        """Return whether there is still time to wait for the end of a gradient accumulation."""
        self._wanted_since = self._wanted_since or now
        return now - self._wanted_since < (STOP_PATIENCE if request & SaveRequest.STOP else SAVE_PATIENCE)

    @garbage.paused()
    def save(self, capture: Capture, *, background: bool, to_memory: bool = False) -> Result | None:
        """Settle the save before, and make this one. Return its result, unless it goes on in the background."""
        began = time.monotonic()
        self.settle()
        self._wanted_since = None
        if to_memory and not (self._memory and self._memory.is_on):
            return None
        self.saver.late_copies &= self.state.tracked.has_optimizer()
        self.saver.begin(capture, background=background, tier=self._memory if to_memory else None)
        if self.state.logical:
            self.state.logical.check_replicated(self.saver.differing)
        result = None if background else self.saver.settle()
        now = time.monotonic()
        self.reporter.progress.blocked_seconds += now - began
        self._blocked_seconds = now - began + capture.seconds
        self._capture_seconds = capture.seconds
        self.reporter.event("blocked", step=capture.step, seconds=self._blocked_seconds)
        self._memory_timer.restart(capture.step, now)
        if not to_memory:
            self._disk_timer.restart(capture.step, now)
        return result

    def save_periodic(self, capture: Capture, *, to_memory: bool) -> None:
        self._count_failure(self.save(capture, background=self.settings.background, to_memory=to_memory))

    def save_or_raise(self, capture: Capture) -> None:
        result = self.save(capture, background=False)
        if result and not result.folder:
            raise ResumerError(f"step {result.step} could not be saved: {result.error}")
        self._failures = 0

    def settle(self) -> None:
        self._count_failure(self.saver.settle())

    def _count_failure(self, result: Result | None) -> None:
        """Give up on the memory after one failed save, and on the run after several in a row to its directory."""
        if result is None or result.changed:
            return
        if not result.in_memory:
            self._failures = 0 if result.folder else self._failures + 1
            if self._failures >= MAX_FAILED_SAVES:
                raise ResumerError(
                    f"{self._failures} saves in a row have failed, the last with: {result.error}"
                )
        elif self._memory and result.error:
            self._memory.turn_off(result.error)

    def review(self, step: int) -> None:
        """Learn from the last save, and warn if a stop would not fit. Rank 0 calls it about once a second."""
        result = self.saver.result
        # An attempt's first save costs several times what the others do.
        if result and result.in_memory and result.error is None and self.saver.serial > 1:
            # The proof's fingerprint costs about as much again. With no core to spare, so does the saving thread.
            cost = 2 * self._blocked_seconds - self._capture_seconds
            ranks_per_node = self.state.group.size // self.state.group.nodes
            if len(os.sched_getaffinity(0)) <= ranks_per_node * torch.get_num_threads():
                cost += result.thread_seconds
            self._memory_timer.adapt(max(cost / MEMORY_AUTO_SHARE, MEMORY_AUTO_LEAST_SECONDS))
        is_new = result is not None and result.folder is not None and result is not self._measured
        if result and is_new:
            self._measured = result
            run_seconds = self.settings.earlier_seconds + time.monotonic() - self._began
            self._disk_timer.adapt(
                auto_interval(
                    self._blocked_seconds, result.seconds, run_seconds, self.settings.earlier_losses
                )
            )
        progress = self.reporter.progress
        pace = progress.step_seconds if step - progress.start_step >= 3 else None
        if pace and self.settings.grace and not self._grace_warned and (is_new or not self._grace_checked):
            self._grace_checked = True
            warning = grace_warning(self.settings, pace, self._save_seconds(), self._measured is not None)
            if warning:
                self._grace_warned = True
                self.reporter.warn(warning)

    def _save_seconds(self) -> float:
        """Return how long the last save to disk took, or else a guess from the size of the weights."""
        last = self._measured or self._earlier_save
        if last:
            return last.seconds
        weights = sum(parameter.nbytes for parameter in self.state.tracked.parameters().values())
        return 3 * weights / self.state.group.nodes / ASSUMED_BYTES_PER_SECOND  # with two moments


def auto_interval(blocked: float, duration: float, run_seconds: float, losses: int) -> float:
    """Apply Young's rule, which balances the cost of saving against the work that an unannounced end loses."""
    cost = max(blocked, duration / 10)  # Writing in the background is not free either.
    between = run_seconds / losses if losses else run_seconds + ASSUMED_SECONDS_BETWEEN_LOSSES
    least = AUTO_LEAST_SECONDS_AFTER_LOSS if losses else AUTO_LEAST_SECONDS
    return max(min(math.sqrt(2 * cost * between), AUTO_MOST_SECONDS), least, 2 * duration)


def grace_warning(settings: Settings, step_seconds: float, save_seconds: float, measured: bool) -> str | None:
    """Return a warning if a step and a save would not fit in the time that the scheduler gives a stop."""
    if settings.grace is None or step_seconds + save_seconds <= settings.grace:
        return None
    return (
        f"a step takes {step_seconds:.1f} s and a save {'takes' if measured else 'may take'} {save_seconds:.1f} s, "
        f"but the job may get only {values.show_duration(settings.grace)} to stop. It would then lose the work "
        f"since its last periodic checkpoint. {settings.grace_advice}"
    )

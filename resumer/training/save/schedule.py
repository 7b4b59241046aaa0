"""The saves of one attempt, one after another: their timing, their failures and their cost."""

from __future__ import annotations

import os
import time

import torch

from resumer.cpython import garbage
from resumer.errors import ResumerError
from resumer.job import values
from resumer.rundir.records import Settings
from resumer.training.base.component import Capture
from resumer.training.components.training_state import TrainingState
from resumer.training.coordination.vote import SaveRequest
from resumer.training.save import policy
from resumer.training.save.memory_tier import MemoryTier
from resumer.training.save.policy import MemoryPolicy, SavePolicy
from resumer.training.save.saver import Result, Saver

MAX_FAILED_SAVES = 5


class Saves:
    """Called on the training thread. `save`, `save_or_raise` and `settle` are collective."""

    def __init__(
        self,
        saver: Saver,
        state: TrainingState,
        settings: Settings,
        step: int,
        memory: MemoryTier | None = None,
    ) -> None:
        self.saver, self.state, self.settings, self.reporter = saver, state, settings, state.reporter
        self.policy, self._memory = SavePolicy(settings, step, time.monotonic()), memory
        self._memory_policy = MemoryPolicy(values.every(settings.memory or "never"), step, time.monotonic())
        self._failures = 0
        self._earlier = saver.workspace.run.saved() if self.reporter.first else None
        self._blocked = self._capturing = 0.0
        self._measured: Result | None = None
        self._grace_checked = self._grace_warned = False

    def start_clocks(self, step: int, *, from_memory: bool) -> None:
        """Restarts from memory must not keep putting off the save to the run directory."""
        now, since = time.monotonic(), 0.0
        if from_memory and self.reporter.first:
            since = time.time() - (
                self._earlier.time if self._earlier else self.saver.workspace.run.identity().created
            )
        self.policy.saving(step, now - since)
        self._memory_policy.saving(step, now)

    def due_by_step(self, step: int) -> SaveRequest:
        """All ranks find this at once."""
        return self.policy.due_by_step(step) | self._to_memory_if(self._memory_policy.due_by_step(step))

    def due_by_clock(self) -> SaveRequest:
        """Only rank 0 goes by the clock, and only it knows at once that a save has to be made again."""
        if self.state.group.rank or self.saver.busy:
            return SaveRequest.NONE
        last, now = self.saver.result, time.monotonic()
        if (last and last.changed and not last.in_memory) or self.policy.due_by_clock(now):
            return SaveRequest.SAVE
        return self._to_memory_if(bool(last and last.changed) or self._memory_policy.due_by_clock(now))

    def _to_memory_if(self, due: bool) -> SaveRequest:
        return SaveRequest.MEMORY if due and self._memory and self._memory.on else SaveRequest.NONE

    @garbage.paused()
    def save(self, capture: Capture, *, background: bool, to_memory: bool = False) -> Result | None:
        """The result, unless the save goes on in the background."""
        began, saver = time.monotonic(), self.saver
        self.settle()
        self.policy.stop_waiting()
        if to_memory and not self._to_memory_if(True):
            return None
        saver.late_copies &= self.state.tracked.has_optimizer()
        saver.begin(capture, background=background, tier=self._memory if to_memory else None)
        if self.state.logical:
            self.state.logical.check_replicated(saver.differing)
        result = None if background else saver.settle()
        now = time.monotonic()
        self._blocked, self._capturing = now - began, capture.seconds
        self.reporter.progress.blocked_seconds += self._blocked
        self.reporter.event("blocked", step=capture.step, seconds=self._blocked)
        self._memory_policy.saving(capture.step, now)
        if not to_memory:
            self.policy.saving(capture.step, now)
        return result

    def save_to_memory(self, capture: Capture) -> None:
        self._count(self.save(capture, background=self.settings.background, to_memory=True))

    def save_periodic(self, capture: Capture) -> None:
        self._count(self.save(capture, background=self.settings.background))

    def save_or_raise(self, capture: Capture) -> None:
        result = self.save(capture, background=False)
        if result and not result.folder:
            raise ResumerError(f"step {result.step} could not be saved: {result.error}")
        self._failures = 0

    def settle(self) -> None:
        self._count(self.saver.settle())

    def _count(self, result: Result | None) -> None:
        if result and result.in_memory:
            if self._memory and result.error and not result.changed:
                self._memory.turn_off(result.error)
        elif result and not result.changed:
            self._failures = 0 if result.folder else self._failures + 1
            if self._failures >= MAX_FAILED_SAVES:
                raise ResumerError(
                    f"{self._failures} saves in a row have failed, the last with: {result.error}"
                )

    def review(self, step: int) -> None:
        """On rank 0, about once a second: learn from the last save, and warn if a stop would not fit."""
        result, progress = self.saver.result, self.reporter.progress
        # An attempt's first save costs several times what the others do.
        if result and result.in_memory and result.error is None and self.saver.serial > 1:
            # The proof's fingerprint costs about as much again. With no core to spare, so does the saving thread.
            ranks = self.state.group.size // self.state.group.nodes
            crowded = len(os.sched_getaffinity(0)) <= ranks * torch.get_num_threads()
            self._memory_policy.measured(
                self._capturing + 2 * self._blocked + crowded * result.thread_seconds
            )
        fresh = result is not None and result.folder is not None and result is not self._measured
        if result and fresh:
            self._measured = result
            self.policy.measured(self._blocked, result.seconds, time.monotonic())
        pace = progress.step_seconds if step - progress.start_step >= 3 else None
        if pace and self.settings.grace and not self._grace_warned and (fresh or not self._grace_checked):
            self._grace_checked = True
            seconds = self._measured.seconds if self._measured else self._guess_seconds()
            if warning := policy.grace_warning(self.settings, pace, seconds, self._measured is not None):
                self._grace_warned = True
                self.reporter.warn(warning)

    def _guess_seconds(self) -> float:
        if self._earlier:
            return self._earlier.seconds
        weights = sum(parameter.nbytes for parameter in self.state.tracked.parameters().values())
        return 3 * weights / self.state.group.nodes / policy.ASSUMED_BYTES_PER_SECOND  # with two moments

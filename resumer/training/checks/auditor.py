"""Say early what would keep a resume from being exact, and compare the run's inputs after one."""

from __future__ import annotations

import math
import time
from collections import Counter

from resumer.checkpoint.format.manifest import Manifest
from resumer.cpython import frames
from resumer.exactness.inputs import Inputs
from resumer.training.base.component import Capture
from resumer.training.base.observer import Observer
from resumer.training.base.position import LoopPosition
from resumer.training.components.training_state import TrainingState
from resumer.training.state import adapters

LAST_REHEARSAL_SECONDS = 30.0
LONG_SECONDS = 60.0
MANY_STEPS = 10
STRAY_STEPS = 3
"""So many optimizer steps in a row outside any iteration are training that resumer does not see."""


class Auditor(Observer):
    """Rehearses a save, warns of loops in which the run cannot stop, and reports inputs that have changed."""

    def __init__(self, state: TrainingState, inputs: Inputs, resumed_from: Manifest | None) -> None:
        self.state = state
        self.reporter = state.reporter
        self._inputs = inputs
        self._resumed_from = resumed_from
        if self.reporter.first:
            inputs.note_modules()
        self._began: float | None = None
        self._rehearsals = 0
        self._steps_in_iteration = 0
        self._iteration_began = math.inf
        self._stray_steps: Counter[int] = Counter()

    def saving(self, capture: Capture) -> None:
        if self.reporter.first:
            capture.notes.setdefault("audit", {})["inputs"] = self._inputs.get()

    def loop_entered(self) -> None:
        if self._began is not None:
            return
        self._began = time.monotonic()
        manifest = self._resumed_from
        if manifest:
            then = manifest.audit.get("inputs", {})
            for change in self.state.group.on_first(lambda: self._inputs.changes(then)):
                self.reporter.changed(f"{change} at step {manifest.step}.")

    def at_boundary(self) -> None:
        """Try a save and a restore, with no file: after the first optimizer step, and again half a minute in."""
        self._stray_steps.clear()
        if self._rehearsals == 2:
            return
        is_late = time.monotonic() - (self._began or 0.0) > LAST_REHEARSAL_SECONDS
        if is_late or (self.state.gradients.steps and not self._rehearsals):
            self._rehearsals = 2 if is_late else 1
            self.state.objects.rehearse(with_restore=self._resumed_from is None)

    def optimizer_stepped(self, position: LoopPosition) -> None:
        """Warn of an iteration that is a long training of its own."""
        self._steps_in_iteration += 1
        if self._steps_in_iteration >= MANY_STEPS and time.monotonic() - self._iteration_began > LONG_SECONDS:
            self._iteration_began = math.inf
            self.reporter.warn(
                f"one step of the run takes over {LONG_SECONDS:.0f} s, and an optimizer steps many times in it, at "
                f"{_script_line()}. The run can neither save nor stop there. To hold that inner loop too, list all "
                "loops as in `port: [FILE:LINE, FILE:LINE]`, or write `run.batches` or `run.steps` there."
            )

    def iteration_begins(self, position: LoopPosition, batch: object) -> None:
        self._steps_in_iteration = 0
        self._iteration_began = time.monotonic()
        if self.state.gradients.were_lost:
            self.state.gradients.were_lost = False
            self.reporter.unrestored(
                f"the loop had ended at step {position.step} in the middle of a gradient accumulation, and the "
                "sharding library's gradients could not be stored."
            )

    def stray_step(self, optimizer: object) -> None:
        self._iteration_began = math.inf
        self._stray_steps[id(optimizer)] += 1
        if self._stray_steps[id(optimizer)] != STRAY_STEPS:
            return
        if any(optimizer is known for known in self.state.tracked.targets(adapters.Optimizer).values()):
            self.reporter.warn(
                f"an optimizer steps again and again at {_script_line()}, in a loop that is not resumer's, so the "
                "run can neither save nor stop there. Iterate the loader as `for batch in run.batches(loader)`."
            )


def _script_line() -> str:
    return next(
        (frames.where(frame.f_code.co_filename, frame.f_lineno) for frame in frames.script_frames()), ""
    )

"""Say early what would keep a resume from being exact, and compare the run's inputs after one."""

from __future__ import annotations

import time
from collections import Counter
from typing import Any

from resumer.checkpoint.format.manifest import Manifest
from resumer.cpython import frames
from resumer.exactness.inputs import Inputs
from resumer.patches import opened_files
from resumer.training.checkpointer.capture import TrainingState
from resumer.training.kernels import Determinism
from resumer.training.state import adapters

LAST_LOOK_SECONDS = 30.0
STRAY_STEPS = 3
"""So many optimizer steps in a row outside any iteration are training that resumer does not see."""


class Auditor:
    """Called on the training thread."""

    def __init__(self, state: TrainingState, inputs: Inputs, determinism: Determinism) -> None:
        self.determinism = determinism
        self.state = state
        self.reporter = state.reporter
        self.inputs = inputs
        if self.reporter.first:
            inputs.note_modules()
        self._began = time.monotonic()
        self._looks = 0
        self._stray_steps: Counter[int] = Counter()

    def record(self) -> dict[str, Any]:
        """This rank's part of the manifest's `audit`."""
        return {"inputs": self.inputs.get()} if self.reporter.first else {}

    def compare_inputs(self, manifest: Manifest) -> None:
        """Collective."""
        for change in self.state.group.on_first(
            lambda: self.inputs.changes(manifest.audit.get("inputs", {}))
        ):
            self.reporter.changed(f"{change} at step {manifest.step}.")

    def loop_entered(self) -> None:
        opened_files.watching = False
        self._began = time.monotonic()
        self.determinism.loop_entered()

    def at_boundary(self) -> None:
        """Try a save without writing it: after the first optimizer step, and again half a minute in."""
        self._stray_steps.clear()
        if self._looks == 2:
            return
        is_late = time.monotonic() - self._began > LAST_LOOK_SECONDS
        if is_late or (self.state.gradients.steps and not self._looks):
            self._looks = 1 + is_late
            self.state.capture_objects(at_end=False, hash_all=True)

    def stray_step(self, optimizer: Any) -> None:
        """An optimizer has stepped outside any iteration."""
        self._stray_steps[id(optimizer)] += 1
        if self._stray_steps[id(optimizer)] != STRAY_STEPS:
            return
        if any(optimizer is each for each in self.state.tracked.targets(adapters.Optimizer).values()):
            places = (frames.where(each.f_code.co_filename, each.f_lineno) for each in frames.script_frames())
            self.reporter.warn(
                f"an optimizer steps again and again at {next(places, '')}, in a loop that is not resumer's, so the "
                "run can neither save nor stop there. Iterate the loader as `for batch in run.batches(loader)`."
            )

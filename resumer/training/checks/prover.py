"""The proof: a step that two attempts both make must give the same bits in each.

After each checkpoint, every rank records a fingerprint of the result of the next optimizer step. An attempt that
resumes from the checkpoint makes that step again, and compares.
"""

from __future__ import annotations

import contextlib
import json
from typing import Any

import xxhash

from resumer.checkpoint.format import sharded, tensors
from resumer.checkpoint.format.manifest import Manifest
from resumer.errors import Damaged
from resumer.rundir import files
from resumer.rundir.layout import RunDir
from resumer.snapshot import digests
from resumer.training.base.component import Capture
from resumer.training.base.observer import Observer
from resumer.training.base.position import LoopPosition
from resumer.training.components.training_state import TrainingState
from resumer.training.data.choose import fingerprint
from resumer.training.save.last_step import LastStep
from resumer.training.state import randomness

KEPT = 4
"""How many fingerprints an attempt keeps: its newest checkpoints may turn out to be unfinished or damaged."""


class Prover(Observer):
    """It never waits for another rank. After a stop, it ends the process once the fingerprint is recorded."""

    def __init__(
        self,
        state: TrainingState,
        run: RunDir,
        last_step: LastStep,
        resumed_from: Manifest | None,
        *,
        is_replay: bool,
    ) -> None:
        """`is_replay`: the attempt before has diverged, so if a step differs, the fault was most likely its."""
        self._is_replay = is_replay
        self._last_step = last_step
        self.state, self.reporter, group = state, state.reporter, state.group
        # With logical ranks every process holds the same, and their number may change.
        self._takes_part = not state.logical or group.rank == 0
        self._name = f"proof-{group.rank:05}.json"
        self._recorded: dict[str, str] = {}
        self._expected: dict[str, str] = {}
        self._waiting = False
        """Whether no fingerprint has been recorded since the last checkpoint."""
        self._stepped_in: str | None = None
        self.reporter.proofs_needed = 1 if state.logical else group.size
        if resumed_from and self._takes_part and (state.logical or resumed_from.processes == group.size):
            with contextlib.suppress(OSError, Damaged):
                found = files.read_json(run.attempt(resumed_from.attempt).path / self._name)
                self._expected = found if isinstance(found, dict) else {}
        self._start = resumed_from.step if resumed_from else 0
        self._needs_proof = bool(resumed_from and resumed_from.attempt)  # The start of a fork is no resume.
        self._expected = {key: each for key, each in self._expected.items() if _step_of(key) >= self._start}

    def saving(self, capture: Capture) -> None:
        self._waiting = True

    def optimizer_stepped(self, position: LoopPosition) -> None:
        """Only the first step of an iteration counts."""
        if (key := f"{position.step} {position.passes} stepped") != self._stepped_in:
            self._stepped_in = key
            self._compare_and_record(key, may_record=True, with_gradients=False)
        if self._last_step.under_way:
            self._last_step.end()

    def iteration_ended(self, position: LoopPosition) -> None:
        """One in which no optimizer steps is proved by its end, unless it only accumulates gradients."""
        if self._last_step.must_end:
            self._last_step.give_up()
        step = position.step - 1
        gradients = self.state.gradients
        if self._needs_proof:
            self._needs_proof = False
            self.reporter.resumed()
        if self._waiting or self._expected:
            may_record = self._waiting and not (gradients.accumulating() or gradients.out_of_sight())
            self._compare_and_record(
                f"{step} {position.passes} ended", may_record=may_record, with_gradients=True
            )
            if self._expected.pop(f"{step} {position.passes} stepped", None):
                self._report(position.step, matched=False)
        if self._last_step.under_way and not self._waiting:
            self._last_step.end()

    def _compare_and_record(self, key: str, *, may_record: bool, with_gradients: bool) -> None:
        digest = None
        if expected := self._expected.pop(key, None):
            digest = self._fingerprint(with_gradients)
            self._report(_step_of(key) + 1, matched=digest == expected)
        if self._waiting and may_record:
            self._waiting = False
            if self._takes_part:
                newest = key, digest or self._fingerprint(with_gradients)
                self._recorded = dict([*self._recorded.items(), newest][-KEPT:])
                path, text = self.reporter.attempt.path / self._name, json.dumps(self._recorded)
                self.reporter.writer.submit(lambda: files.replace(path, text, sync=False))

    def _report(self, step: int, *, matched: bool) -> None:
        if matched or not self._is_replay:
            self.reporter.proved(step, matched=matched)

    def _fingerprint(self, with_gradients: bool) -> str:
        """Of the weights, which the gradients and the optimizer's state have gone into, and of the generators."""
        tracked = self.state.tracked
        found: dict[str, Any] = tracked.parameters()
        if with_gradients:
            found |= {
                f"{name}.grad": each.grad for name, each in found.items() if self.state.gradients.unused(each)
            }
        weights = {name: sharded.local(each) for name, each in found.items()}
        weights = {
            name: each.to_dense().contiguous() for name, each in weights.items() if digests.size_of(each)
        }
        numbers = [
            list(tensors.fingerprint_all(weights).values()),
            fingerprint(randomness.states(tracked.process_generators)),
        ]
        return xxhash.xxh3_64_hexdigest(json.dumps(numbers).encode())


def _step_of(key: str) -> int:
    """The number of iterations that had ended before the one that the key stands for."""
    step = key.partition(" ")[0]
    return int(step) if step.isdigit() else -1

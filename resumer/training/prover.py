"""The proof: a step that two attempts both make must give the same bits in each.

After each checkpoint, every rank records a fingerprint of the result of the next optimizer step. An attempt that
resumes from the checkpoint makes that step again, and compares.
"""

from __future__ import annotations

import contextlib
import json

import xxhash

from resumer.checkpoint.format import sharded, tensors
from resumer.checkpoint.format.manifest import Manifest
from resumer.errors import Damaged
from resumer.rundir import files
from resumer.rundir.layout import RunDir
from resumer.training.checkpointer.capture import TrainingState
from resumer.training.data.choose import fingerprint
from resumer.training.position import LoopPosition
from resumer.training.state import adapters, randomness

KEPT = 4
"""How many fingerprints an attempt keeps: its newest checkpoints may turn out to be unfinished or damaged."""


class Prover:
    """One rank's side, on the training thread. It never waits for another rank."""

    def __init__(self, state: TrainingState, run: RunDir, resumed_from: Manifest | None) -> None:
        self.state, self.reporter, group = state, state.reporter, state.group
        # With logical ranks every process holds the same, and their number may change.
        self._takes_part = not state.logical or group.rank == 0
        self._name = f"proof-{group.rank:05}.json"
        self._recorded: dict[str, str] = {}
        self._expected: dict[str, str] = {}
        self._since: tuple[int, int] | None = None
        self.reporter.proofs_needed = 1 if state.logical else group.size
        if resumed_from and self._takes_part and (state.logical or resumed_from.processes == group.size):
            with contextlib.suppress(OSError, Damaged):
                found = files.read_json(run.attempt(resumed_from.attempt).path / self._name)
                self._expected = found if isinstance(found, dict) else {}
        self._start = resumed_from.step if resumed_from else 0

    @property
    def waiting(self) -> bool:
        """Whether no optimizer has stepped since the last checkpoint."""
        return self._since is not None

    def saved(self, step: int) -> None:
        self._since = step, self.state.gradients.steps

    def at_boundary(self, position: LoopPosition) -> None:
        key, digest = f"{position.step} {position.passes}", None
        if position.step > self._start and (expected := self._expected.pop(key, None)):
            self.reporter.proved(position.step, matched=(digest := self._fingerprint()) == expected)
        if self._since and position.step > self._since[0] and self._has_stepped(self._since[1]):
            self._since = None
            if self._takes_part:
                self._recorded = dict([*self._recorded.items(), (key, digest or self._fingerprint())][-KEPT:])
                path, text = self.reporter.attempt.path / self._name, json.dumps(self._recorded)
                self.reporter.writer.submit(lambda: files.replace(path, text, sync=False))

    def _has_stepped(self, before: int) -> bool:
        return self.state.gradients.steps > before or not self.state.tracked.targets(adapters.Optimizer)

    def _fingerprint(self) -> str:
        """Of the weights, which the gradients and the optimizer's state have gone into, and of the generators."""
        tracked = self.state.tracked
        weights = {
            name: (sharded.local(each) if sharded.is_dtensor(each) else each.detach()).contiguous()
            for name, each in tracked.parameters().items()
        }
        numbers = [
            tensors.fingerprint_all(weights),
            fingerprint(randomness.states(tracked.process_generators)),
        ]
        return xxhash.xxh3_64_hexdigest(json.dumps(numbers).encode())

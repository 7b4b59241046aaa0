"""Prove a resume: a step that two attempts both make must give the same bits in each.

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
from resumer.training.data.batches import fingerprint
from resumer.training.save.last_step import LastStep
from resumer.training.state import randomness
from resumer.training.state.optimizers import parameters_in

KEPT = 4
"""How many fingerprints an attempt keeps: its newest checkpoints may turn out to be unfinished or damaged."""
_AFTER = "after loop"


class Prover(Observer):
    """Records and compares the fingerprints. After a stop, it ends the process once the fingerprint is recorded.

    It never waits for another rank. `is_replay` says that the attempt before has diverged, so if a step differs,
    the fault was most likely that attempt's.
    """

    def __init__(
        self,
        state: TrainingState,
        run: RunDir,
        last_step: LastStep,
        resumed_from: Manifest | None,
        *,
        is_replay: bool,
    ) -> None:
        self._is_replay = is_replay
        self._last_step = last_step
        self.state = state
        self.reporter = state.reporter
        group = state.group
        # With logical ranks every process holds the same, and their number may change.
        self._takes_part = not state.logical or group.rank == 0
        self._file_name = f"proof-{group.rank:05}.json"
        self._recorded: dict[str, str] = {}
        self._expected: dict[str, str] = {}
        self._waiting = False
        """True while no fingerprint has been recorded since the last checkpoint."""
        self._loop: int | None = None
        self._key_after_loop: str | None = None
        """Set from the save at a loop's end until the next optimizer step."""
        self._stepped_in: str | None = None
        self.reporter.proofs_needed = 1 if state.logical else group.size
        if resumed_from and self._takes_part and (state.logical or resumed_from.processes == group.size):
            with contextlib.suppress(OSError, Damaged):
                recorded = files.read_json(run.attempt(resumed_from.attempt).path / self._file_name)
                if isinstance(recorded, dict):
                    self._expected = {
                        key: digest for key, digest in recorded.items() if _may_come(key, resumed_from.step)
                    }
        self._needs_proof = bool(resumed_from and resumed_from.attempt)  # The start of a fork is no resume.

    def saving(self, capture: Capture) -> None:
        self._waiting = True
        is_loops_end = capture.source is None and self._takes_part and self._loop is not None
        self._key_after_loop = f"{capture.step} {_AFTER} {self._loop}" if is_loops_end else None

    def iteration_begins(self, position: LoopPosition, batch: Any) -> None:
        self._loop = position.loop
        if self._expected:  # If the loop that had ended goes on, another step comes next.
            self._expected.pop(f"{position.step} {_AFTER} {position.loop}", None)

    def any_optimizer_stepped(self, optimizer: Any) -> None:
        """Prove a resume from the end of a loop by the next step. `port` may not have held that one's loop then."""
        keys = [key for key in self._expected if _AFTER in key] if self.reporter.live else []
        if not keys and self._key_after_loop is None:
            return
        weights = parameters_in(optimizer.param_groups)
        digest = self._digest({str(number): weight for number, weight in enumerate(weights)})
        for key in keys:
            self._report(_step_of(key) + 1, matched=digest == self._expected.pop(key))
        if self._key_after_loop:
            self._record(self._key_after_loop, digest)
            self._key_after_loop = None

    def optimizer_stepped(self, position: LoopPosition) -> None:
        """Prove the iteration by its first optimizer step. Later ones do not count."""
        key = f"{position.step} {position.passes} stepped"
        if key != self._stepped_in:
            self._stepped_in = key
            self._compare_and_record(key, may_record=True, with_gradients=False)
        if self._last_step.under_way:
            self._last_step.end()

    def iteration_ended(self, position: LoopPosition) -> None:
        """Prove an iteration in which no optimizer steps by its end, unless it only accumulates gradients."""
        self._last_step.give_up_if_told()
        step = position.step - 1
        gradients = self.state.gradients
        if self._needs_proof:
            self._needs_proof = False
            self.reporter.resumed()
        if self._waiting or self._expected:
            may_record = self._waiting and not (
                gradients.accumulating() or gradients.may_be_held_by_library()
            )
            self._compare_and_record(
                f"{step} {position.passes} ended", may_record=may_record, with_gradients=True
            )
            if self._expected.pop(f"{step} {position.passes} stepped", None):
                self._report(position.step, matched=False)
        if self._last_step.under_way and not self._waiting:
            self._last_step.end()

    def _compare_and_record(self, key: str, *, may_record: bool, with_gradients: bool) -> None:
        """Compare this moment with the earlier attempt's record of it, and record it if a checkpoint waits for one."""
        digest = None
        expected = self._expected.pop(key, None)
        if expected:
            digest = self._fingerprint(with_gradients)
            self._report(_step_of(key) + 1, matched=digest == expected)
        if self._waiting and may_record:
            self._waiting = False
            if self._takes_part:
                self._record(key, digest or self._fingerprint(with_gradients))

    def _record(self, key: str, digest: str) -> None:
        self._recorded = dict([*self._recorded.items(), (key, digest)][-KEPT:])
        path = self.reporter.attempt.path / self._file_name
        text = json.dumps(self._recorded)
        self.reporter.writer.submit(lambda: files.replace(path, text, sync=False))

    def _report(self, step: int, *, matched: bool) -> None:
        if matched or not self._is_replay:
            self.reporter.proved(step, matched=matched)

    def _fingerprint(self, with_gradients: bool) -> str:
        """Hash the generators and the weights, which the gradients and the optimizer's state have gone into."""
        tracked = self.state.tracked
        hashed: dict[str, Any] = tracked.parameters()
        if with_gradients:
            unused = self.state.gradients.unused
            hashed |= {f"{name}.grad": weight.grad for name, weight in hashed.items() if unused(weight)}
        return self._digest(hashed)

    def _digest(self, hashed: dict[str, Any]) -> str:
        shards = {name: sharded.local(tensor) for name, tensor in hashed.items()}
        weights = {
            name: shard.to_dense().contiguous() for name, shard in shards.items() if digests.size_of(shard)
        }
        numbers = [
            list(tensors.fingerprint_all(weights).values()),
            fingerprint(randomness.states(self.state.tracked.process_generators)),
        ]
        return xxhash.xxh3_64_hexdigest(json.dumps(numbers).encode())


def _may_come(key: str, first_step: int) -> bool:
    return _step_of(key) == first_step if _AFTER in key else _step_of(key) >= first_step


def _step_of(key: str) -> int:
    """Return the number of iterations that had ended before the one that the key stands for."""
    step = key.partition(" ")[0]
    return int(step) if step.isdigit() else -1

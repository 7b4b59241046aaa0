"""Watch a run for divergence, end the attempt if it has diverged, and judge the replay."""

from __future__ import annotations

import collections
import contextlib
import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from resumer.checkpoint import check
from resumer.checkpoint.format import sharded, tensors
from resumer.errors import Diverged
from resumer.ipc.status_page import ENV_ATTEMPT, Outcome
from resumer.rundir import rollbacks
from resumer.rundir.findings import Found
from resumer.rundir.layout import RunDir
from resumer.rundir.records import Settings
from resumer.rundir.rollbacks import Fault, Result, Rollback, Rollbacks
from resumer.training.base.observer import Observer
from resumer.training.base.position import LoopPosition
from resumer.training.components.training_state import TrainingState
from resumer.training.divergence import skipping
from resumer.training.divergence.updates import Updates
from resumer.training.divergence.weights import Weights
from resumer.training.records.spikes import Spikes
from resumer.training.state import adapters

SAMPLE_EVERY = 4
_TELLS_NOTHING = "The kernels are not deterministic, so a replay tells nothing about the cause."


@dataclass(frozen=True)
class _Sign:
    """What one rank has found."""

    fault: Fault
    step: int
    is_located: bool
    name: str
    rank: int | None = None


def can_restart() -> bool:
    return ENV_ATTEMPT in os.environ


class Watch(Observer):
    def __init__(self, state: TrainingState, run: RunDir, settings: Settings, first_step: int) -> None:
        self._state = state
        self._group = state.group
        self._reporter = state.reporter
        self._run = run
        self._settings = settings
        self.spikes = Spikes(settings.spike_watch, settings.spike_factor, settings.spike_patience)
        self._is_on = settings.on_divergence != "ignore"
        self._record: Rollbacks = self._group.on_first(lambda: rollbacks.read(run))
        self._weights: Weights | None = None
        self._update_sizes = Updates()
        self._reduced: list[torch.Tensor] = []
        """The parameters that DDP keeps alike on all ranks."""
        self._sign: _Sign | None = None
        self._updates = collections.deque([first_step], maxlen=2 * settings.spike_patience + 8)
        """The last steps in which an optimizer stepped."""
        self._clean_at = first_step
        self._skipping = contextlib.ExitStack()
        self._saved_step = first_step
        """Of the newest checkpoint of either tier."""
        if self._is_on:
            self._reporter.metrics.on_record = self._logged

    def _logged(self, record: dict[str, object]) -> None:
        if record["step"] not in self._record.skipped:
            self.spikes.add(record)

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._is_on:
            self._update_sizes.after_step(optimizer)

    def committed(self, step: int) -> None:
        self._saved_step = step

    def loop_entered(self) -> None:
        self._weights = Weights(self._state.tracked.parameters, self._update_sizes) if self._is_on else None
        whole = (
            ddp for ddp in self._state.gradients.wrappers if ddp.process_group.size() == self._group.size
        )
        parameters = (each for ddp in whole for each in ddp._module_parameters)
        self._reduced = [each for each in parameters if each.requires_grad and not sharded.is_dtensor(each)]

    def iteration_begins(self, position: LoopPosition, batch: object) -> None:
        self._skipping.close()
        if position.step + 1 in self._record.skipped:
            self._skipping.enter_context(
                skipping.dropped(self._state.tracked.targets(adapters.Model).values())
            )

    def iteration_ended(self, position: LoopPosition) -> None:
        step = position.step
        self._skipping.close()
        if not self._reporter.live:  # It was the step for the proof.
            return
        if self._state.gradients.stepped:
            self._updates.append(step)
        suspect = self._record.replaying
        if self._weights is None or self._sign:
            return
        if suspect and suspect.fault != Fault.REPLICAS:
            self.look(step)
        elif step % SAMPLE_EVERY == 0:
            if self.spikes.name:
                self._reporter.metrics.take_in(wait=False)
            if not self._weights.last_sample_was_finite(step // SAMPLE_EVERY) or self.spikes.is_confirmed:
                self.look(step)

    @property
    def is_replay(self) -> bool:
        """Whether an attempt has diverged since it resumed from, or saved, this checkpoint."""
        last = self._record.rollbacks[-1] if self._record.rollbacks else None
        return last is not None and last.back_to == self._saved_step

    @property
    def has_diverged(self) -> bool:
        return self._sign is not None

    def look(self, step: int) -> bool:
        """At everything that this rank has, as before a save. Returns whether that is healthy beyond doubt."""
        spikes = self.spikes
        if self._weights is None or self._sign:
            return self._sign is None
        if spikes.name and self._reporter.first and self._reporter.live:
            self._reporter.metrics.take_in(wait=True)
        if name := self._weights.first_not_finite():
            self._sign = _Sign(Fault.NOT_FINITE, step, self._clean_at == step - 1, name)
        elif spikes.is_confirmed and spikes.since is not None:
            self._sign = _Sign(Fault.SPIKE, spikes.since, True, str(spikes.name))
        else:
            self._clean_at = step
            suspect = self._record.replaying
            if (
                suspect
                and suspect.fault != Fault.REPLICAS
                and step >= suspect.noticed_at
                and spikes.since is None
            ):
                self._passed(suspect)
        return self._sign is None and spikes.since is None

    def wants_save(self, step: int) -> bool:
        """Replicas are compared at saves, so their replay needs one at the same step."""
        suspect = self._record.replaying
        return suspect is not None and suspect.fault == Fault.REPLICAS and step == suspect.step

    def compare_replicas(self, step: int, differing: list[str], saved: Mapping[str, torch.Tensor]) -> None:
        """Collective, at a save. `differing` names those of the `saved` tensors that are not alike on all ranks."""
        if not self._is_on or self._record.replicas_differ:
            return
        names = self._group.gather_any(next(iter(self._replicated(differing, saved)), None))
        if not names:
            if (
                (suspect := self._record.replaying)
                and suspect.fault == Fault.REPLICAS
                and step >= suspect.step
            ):
                self._passed(suspect)
            return
        if not can_restart():  # The script may mean them to, and only a replay could tell.
            self._reporter.warn(
                f"{names[0].replace('/', '.')} differs between the ranks, though DDP reduces its gradient."
            )
            return
        tensor = saved.get(names[0])
        marks = self._group.gather_any(repr(tensor is not None and tensors.fingerprint_all({"": tensor})))
        odd = [rank for rank, mark in enumerate(marks) if marks.count(mark) == 1]
        rank = odd[0] if len(odd) == 1 else None
        self._go_back(_Sign(Fault.REPLICAS, step, False, names[0].replace("/", "."), rank), step)

    def _replicated(self, differing: list[str], saved: Mapping[str, torch.Tensor]) -> list[str]:
        addresses = {each.data_ptr() for each in self._reduced} if differing else set()
        return [name for name in differing if name in saved and saved[name].data_ptr() in addresses]

    def conclude(self, step: int) -> None:
        """Collective, once any rank has diverged. Raises Diverged."""
        self.look(step)
        signs = self._group.gather_any(self._sign and replace(self._sign, rank=self._group.rank))
        sign = min(signs, key=lambda each: each.step)
        is_alone = len(signs) == 1 < self._group.size and sign.fault == Fault.NOT_FINITE
        self._go_back(sign if is_alone else replace(sign, rank=None), step)

    def _go_back(self, sign: _Sign, step: int) -> None:
        attempt = self._reporter.attempt.number
        new = Rollback(
            sign.fault, sign.step, sign.is_located, step, sign.name, self._saved_step, attempt, sign.rank
        )
        allowed = self._settings.most_skips if self._settings.on_divergence == "skip" else 0
        self._record = self._group.on_first(
            lambda: self._recorded(rollbacks.after(self._record, new, self._offending(sign), allowed))
        )
        if sign.fault == Fault.REPLICAS and self._record.replicas_differ:
            self._reporter.warn(
                f"{new.what}, and did so before. resumer takes it that the script means it to."
            )
            return
        last = self._record.rollbacks[-1]
        outcome = Outcome.DIVERGED_HERE if last.rank == self._group.rank else Outcome.DIVERGED
        text = self._group.on_first(lambda: self._explained(last))
        self._reporter.event("diverged", step=last.step)
        self._reporter.flush(wait=True)
        self._reporter.page.fail(Outcome.DIVERGED_AGAIN if last.result == Result.STOPPED else outcome, text)
        self._group.maximum(
            [0]
        )  # torchrun ends the others once one has failed, so each has to have said why.
        raise Diverged(text)

    def _offending(self, sign: _Sign) -> range:
        """The steps of the update that did it. A value is computed ahead of its step's update, so that takes two."""
        earlier = [each for each in self._updates if each < sign.step] or [sign.step - 1]
        return range(earlier[-2 if sign.fault == Fault.SPIKE and len(earlier) > 1 else -1] + 1, sign.step + 1)

    def _recorded(self, record: Rollbacks) -> Rollbacks:
        rollbacks.write(self._run, record)
        return record

    def _passed(self, suspect: Rollback) -> None:
        self._record = self._record.with_result(Result.PASSED)
        if self._reporter.first:
            self._recorded(self._record)
        cause = (
            "It was a passing fault, most likely of the hardware."
            if self._kernels_repeat()
            else _TELLS_NOTHING
        )
        self._reporter.tell(
            f"the replay has passed step {suspect.step}. {cause}", "replayed", step=suspect.step
        )

    def _kernels_repeat(self) -> bool:
        return not any(each.kind == Found.NOT_REPEATABLE for each in self._reporter.progress.findings)

    def _explained(self, last: Rollback) -> str:
        doubt = "" if self._kernels_repeat() else f" {_TELLS_NOTHING}"
        if last.result == Result.REPLAYING:
            return f"{last.what}. The run goes back to step {last.back_to}, and replays.{doubt}"
        if last.result == Result.SKIPPED:
            steps = ", ".join(str(each) for each in self._record.skipped if each > last.back_to)
            return f"{last.what}, again. The run goes back to step {last.back_to}, and skips step {steps}.{doubt}"
        newest = check.newest_manifest(self._run.checkpoints)
        path = str(self._run.path)
        replay = "It has no checkpoint from before that."
        if newest:
            fork = ["resumer", "fork", path, f"{path}-replay", "--step", str(newest.step)]
            replay = f"To replay it: {shlex.join(fork)}"
        more = "Set `on_divergence: skip` to pass over such batches."
        if self._settings.on_divergence == "skip":
            more = "Skipping has not helped, or divergence.max_skips is used up."
        return f"the run has diverged: {last.what}, in a replay too.{doubt}\n{more}\n{replay}"

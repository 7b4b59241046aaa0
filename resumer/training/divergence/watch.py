"""Watch a run for divergence, end the attempt if it has diverged, and judge the replay.

There are three signs: a weight that is not finite, a spike of a logged value, and DDP replicas that differ.
"""

from __future__ import annotations

import collections
import contextlib
import os
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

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
from resumer.training.divergence.weights import Updates, Weights
from resumer.training.records.metrics import Spikes
from resumer.training.state import adapters

SAMPLE_EVERY = 4
_TELLS_NOTHING = "The kernels are not deterministic, so a replay tells nothing about the cause."


@dataclass(frozen=True)
class _Sign:
    """A sign of divergence that one rank has found."""

    fault: Fault
    step: int
    is_located: bool
    name: str
    rank: int | None = None


def can_restart() -> bool:
    """Return whether a supervisor is there to start another attempt."""
    return ENV_ATTEMPT in os.environ


class DivergenceWatch(Observer):
    """Samples the weights every few steps, and looks at everything before a save and in each step of a replay."""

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
        self._update_steps = collections.deque([first_step], maxlen=2 * settings.spike_patience + 8)
        """The last steps in which an optimizer stepped."""
        self._clean_at = first_step
        self._skipping = contextlib.ExitStack()
        self._saved_step = first_step
        """The step of the newest checkpoint of either tier."""
        if self._is_on:
            self._reporter.metrics.on_record = self._logged

    # Following the loop

    def _logged(self, record: dict[str, object]) -> None:
        if record["step"] not in self._record.skipped:
            self.spikes.add(record)

    def any_optimizer_stepped(self, optimizer: Any) -> None:
        if self._is_on:
            self._update_sizes.after_step(optimizer)

    def committed(self, step: int) -> None:
        self._saved_step = step

    def loop_entered(self) -> None:
        self._weights = Weights(self._state.tracked.parameters, self._update_sizes) if self._is_on else None
        self._reduced = []
        for ddp in self._state.gradients.wrappers:
            if ddp.process_group.size() == self._group.size:
                trained = (parameter for parameter in ddp._module_parameters if parameter.requires_grad)
                self._reduced += [parameter for parameter in trained if not sharded.is_dtensor(parameter)]

    def iteration_begins(self, position: LoopPosition, batch: object) -> None:
        self._skipping.close()
        if position.step + 1 in self._record.skipped:
            self._skipping.enter_context(_skipped_step(self._state.tracked.targets(adapters.Model).values()))

    def iteration_ended(self, position: LoopPosition) -> None:
        step = position.step
        self._skipping.close()
        if not self._reporter.live:  # It was the step for the proof.
            return
        if self._state.gradients.stepped:
            self._update_steps.append(step)
        if self._weights is None or self._sign:
            return
        suspect = self._record.replaying
        if suspect and suspect.fault != Fault.REPLICAS:
            self.check_health(step)
        elif step % SAMPLE_EVERY == 0:
            if self.spikes.name:
                self._reporter.metrics.take_in(wait=False)
            if not self._weights.last_sample_was_finite(step // SAMPLE_EVERY) or self.spikes.is_confirmed:
                self.check_health(step)

    # Looking for signs

    @property
    def is_replay(self) -> bool:
        """Return whether an attempt has diverged since it resumed from, or saved, the newest checkpoint."""
        return bool(self._record.rollbacks) and self._record.rollbacks[-1].back_to == self._saved_step

    @property
    def has_diverged(self) -> bool:
        return self._sign is not None

    def check_health(self, step: int) -> bool:
        """Check all of this rank's weights and logged values. Return whether they are healthy beyond doubt."""
        spikes = self.spikes
        if self._weights is None or self._sign:
            return self._sign is None
        if spikes.name and self._reporter.first and self._reporter.live:
            self._reporter.metrics.take_in(wait=True)
        not_finite = self._weights.first_not_finite()
        if not_finite:
            self._sign = _Sign(Fault.NOT_FINITE, step, is_located=self._clean_at == step - 1, name=not_finite)
        elif spikes.is_confirmed and spikes.since is not None:
            self._sign = _Sign(Fault.SPIKE, spikes.since, is_located=True, name=str(spikes.name))
        else:
            self._clean_at = step
            suspect = self._record.replaying
            if (
                suspect
                and suspect.fault != Fault.REPLICAS
                and step >= suspect.noticed_at
                and spikes.since is None
            ):
                self._replay_passed(suspect)
        return self._sign is None and spikes.since is None

    def wants_save(self, step: int) -> bool:
        """Return whether a replay needs a save at this step, since replicas are compared only at saves."""
        suspect = self._record.replaying
        return suspect is not None and suspect.fault == Fault.REPLICAS and step == suspect.step

    def compare_replicas(self, step: int, differing: list[str], saved: Mapping[str, torch.Tensor]) -> None:
        """Go back if a parameter that DDP reduces differs between the ranks. Collective, at a save.

        `differing` names those of the `saved` tensors that are not alike on all ranks.
        """
        if not self._is_on or self._record.replicas_differ:
            return
        names = self._group.gather_any(self._first_reduced(differing, saved))
        if not names:
            suspect = self._record.replaying
            if suspect and suspect.fault == Fault.REPLICAS and step >= suspect.step:
                self._replay_passed(suspect)
            return
        shown_name = names[0].replace("/", ".")
        if not can_restart():  # The script may mean them to, and only a replay could tell.
            self._reporter.warn(f"{shown_name} differs between the ranks, though DDP reduces its gradient.")
            return
        tensor = saved.get(names[0])
        marks = self._group.gather_any(repr(tensor is not None and tensors.fingerprint_all({"": tensor})))
        odd_ranks = [rank for rank, mark in enumerate(marks) if marks.count(mark) == 1]
        culprit = odd_ranks[0] if len(odd_ranks) == 1 else None
        self._go_back(_Sign(Fault.REPLICAS, step, is_located=False, name=shown_name, rank=culprit), step)

    def _first_reduced(self, names: list[str], saved: Mapping[str, torch.Tensor]) -> str | None:
        """Return the first of these names whose tensor is a parameter that DDP reduces."""
        addresses = {parameter.data_ptr() for parameter in self._reduced} if names else set()
        return next((name for name in names if name in saved and saved[name].data_ptr() in addresses), None)

    # Going back

    def conclude(self, step: int) -> None:
        """Agree on the earliest sign, and raise Diverged. Collective, once any rank has diverged."""
        self.check_health(step)
        signs = self._group.gather_any(self._sign and replace(self._sign, rank=self._group.rank))
        earliest = min(signs, key=lambda sign: sign.step)
        blames_one_rank = len(signs) == 1 and self._group.size > 1 and earliest.fault == Fault.NOT_FINITE
        self._go_back(earliest if blames_one_rank else replace(earliest, rank=None), step)

    def _go_back(self, sign: _Sign, step: int) -> None:
        """Record a rollback, and raise Diverged unless the script means its replicas to differ. Collective."""
        attempt = self._reporter.attempt.number
        new = Rollback(
            sign.fault, sign.step, sign.is_located, step, sign.name, self._saved_step, attempt, sign.rank
        )
        most_skips = self._settings.most_skips if self._settings.on_divergence == "skip" else 0

        def add_to_record() -> Rollbacks:
            record = rollbacks.after(self._record, new, self._offending_steps(sign), most_skips)
            rollbacks.write(self._run, record)
            return record

        self._record = self._group.on_first(add_to_record)
        if sign.fault == Fault.REPLICAS and self._record.replicas_differ:
            self._reporter.warn(
                f"{new.what}, and did so before. resumer takes it that the script means it to."
            )
            return
        last = self._record.rollbacks[-1]
        outcome = Outcome.DIVERGED_HERE if last.rank == self._group.rank else Outcome.DIVERGED
        text = self._group.on_first(lambda: self._explain(last))
        self._reporter.event("diverged", step=last.step)
        self._reporter.flush(wait=True)
        self._reporter.page.fail(Outcome.DIVERGED_AGAIN if last.result == Result.STOPPED else outcome, text)
        # A barrier: torchrun ends the others once one has failed, so each has to have said why.
        self._group.maximum([0])
        raise Diverged(text)

    def _offending_steps(self, sign: _Sign) -> range:
        """Return the steps of the update that caused the fault.

        A logged value is computed ahead of its step's update, so a spike takes in the update before too.
        """
        earlier = [step for step in self._update_steps if step < sign.step] or [sign.step - 1]
        last_good = earlier[-2] if sign.fault == Fault.SPIKE and len(earlier) > 1 else earlier[-1]
        return range(last_good + 1, sign.step + 1)

    def _replay_passed(self, suspect: Rollback) -> None:
        self._record = self._record.with_result(Result.PASSED)
        if self._reporter.first:
            rollbacks.write(self._run, self._record)
        cause = (
            "It was a passing fault, most likely of the hardware."
            if self._kernels_repeat()
            else _TELLS_NOTHING
        )
        self._reporter.tell(
            f"the replay has passed step {suspect.step}. {cause}", "replayed", step=suspect.step
        )

    def _kernels_repeat(self) -> bool:
        return not any(finding.kind == Found.NOT_REPEATABLE for finding in self._reporter.progress.findings)

    def _explain(self, last: Rollback) -> str:
        """Return the message for the user: what has happened, and what comes next."""
        doubt = "" if self._kernels_repeat() else f" {_TELLS_NOTHING}"
        if last.result == Result.REPLAYING:
            return f"{last.what}. The run goes back to step {last.back_to}, and replays.{doubt}"
        if last.result == Result.SKIPPED:
            steps = ", ".join(str(step) for step in self._record.skipped if step > last.back_to)
            return f"{last.what}, again. The run goes back to step {last.back_to}, and skips step {steps}.{doubt}"
        advice = "Set `on_divergence: skip` to pass over such batches."
        if self._settings.on_divergence == "skip":
            advice = "Skipping has not helped, or divergence.max_skips is used up."
        newest = check.newest_manifest(self._run.checkpoints)
        if newest and not self._run.job_file.exists():  # For a job, the lead names the debugger.
            path = str(self._run.path)
            fork = ["resumer", "fork", path, f"{path}-replay", "--step", str(newest.step)]
            advice += f"\nTo replay it: {shlex.join(fork)}"
        return f"the run has diverged: {last.what}, in a replay too.{doubt}\n{advice}"


@contextlib.contextmanager
def _skipped_step(models: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Let a step run, so that the data and all counters move on, but change no weight and no buffer."""
    buffers = []
    for model in models:
        buffers += [(buffer, buffer.clone()) for buffer in model.buffers()]
    handle = register_optimizer_step_pre_hook(torch.compiler.disable(_drop_gradients))
    try:
        yield
    finally:
        handle.remove()
    with torch.no_grad():
        for live, before in buffers:
            if live.shape == before.shape and not live.equal(before):
                live.copy_(before)


def _drop_gradients(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Clear the gradients before a step, since an optimizer leaves a parameter alone that has none.

    A closure makes them inside the step, so it is wrapped to clear them too.
    """
    closure: Any = kwargs.get("closure") or next(iter(args[1:]), None)

    def clear() -> None:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def run_and_clear() -> Any:
        loss = closure()
        clear()
        return loss

    clear()
    if not callable(closure):
        return args, kwargs
    return args[:1], {**kwargs, "closure": run_and_clear}

"""The checkpointer of a real run: it votes with the other ranks, and saves and restores with them."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from resumer.checkpoint import check
from resumer.checkpoint.format import manifest as manifests
from resumer.checkpoint.format.encode import State
from resumer.checkpoint.format.held import HeldFolder
from resumer.checkpoint.reader import Checkpoint
from resumer.errors import Damaged, ResumerError
from resumer.ipc.status_page import Slot
from resumer.patches.stop_signals import StopFlag
from resumer.rundir.enums import Tier
from resumer.training.auditor import Auditor
from resumer.training.checkpointer import platform, select
from resumer.training.checkpointer.capture import DATA, NEXT_BATCH
from resumer.training.checkpointer.last_step import LastStep
from resumer.training.checkpointer.loader import Loader
from resumer.training.checkpointer.restore import Restore
from resumer.training.checkpointer.saver import Capture
from resumer.training.checkpointer.saves import Saves
from resumer.training.coordination.barrier import Barrier, Verdict
from resumer.training.coordination.vote import SaveRequest, Vote
from resumer.training.data.base import END, Source
from resumer.training.data.choose import fingerprint
from resumer.training.divergence.watch import Watch
from resumer.training.position import LoopPosition
from resumer.training.prover import Prover
from resumer.training.state.changes.component import EPOCH, PASS

ARRIVE_SECONDS = 120.0
"""How long a rank that has left the loop by itself waits for the others."""


@dataclass
class _Ballot:
    """What a rank has prepared before the fetch, for the vote after it."""

    request: SaveRequest = SaveRequest.NONE
    mid_accumulation: bool = False
    has_diverged: bool = False
    capture: Capture | None = None


class DistributedCheckpointer:
    """Implements `base.Checkpointer`, which describes each method."""

    def __init__(
        self,
        saves: Saves,
        stop: StopFlag,
        restore: Restore | None,
        auditor: Auditor,
        prover: Prover,
        watch: Watch,
        poll: Callable[[], None],
    ) -> None:
        """`poll` is called on rank 0 about once a second."""
        self.state, self.saves, self.stop, self.restore = saves.state, saves, stop, restore
        self.group, self.reporter, self.auditor, self.prover = (
            self.state.group,
            self.state.reporter,
            auditor,
            prover,
        )
        self.watch = watch
        saves.saver.on_compared = watch.compare_replicas
        saves.saver.on_committed = watch.committed
        self.first_step = restore.manifest.step if restore else 0
        self.saved_position = restore.position() if restore else None
        self.asked = SaveRequest.NONE
        self.unsaved = False
        """Whether the state has changed since the run directory last had it."""
        self._poll, self._vote = poll, Vote(self.group)
        self._ends, self._meetings = Barrier(self.group, "ended"), 0
        self._ballot = _Ballot()
        self._last_step = LastStep(saves.settings, self.reporter, self.group)
        self._owes_vote = self._entered = False
        self._expected_batch: list[int | None] = []
        self.reporter.live = restore is None
        self.reporter.page[Slot.RESTORING] = int(restore is not None)

    @property
    def has_stopped(self) -> bool:
        """The checkpoint of a stop is committed. What the script has trained since was for the proof alone."""
        return self._last_step.under_way

    @property
    def script_saw_stop(self) -> bool:
        return self.stop.seen_by_script or self._last_step.under_way

    # Restoring

    def enter(self, position: LoopPosition, saved: LoopPosition | None) -> None:
        tracked, first = self.state.tracked, not self._entered
        from_memory = first and self.reporter.progress.tier == Tier.MEMORY
        self._entered, self.unsaved = True, saved is None or from_memory
        self._note_loop()
        self.watch.loop_entered()
        if first:
            self.auditor.loop_entered()
            self._record_platform()
        self.state.rnn_dropout.loop_entered(resuming=self.restore is not None)
        if self.restore:
            self.auditor.compare_inputs(self.restore.manifest)
            if self.restore.put_numbers():
                with self.state.looking():
                    self.state.changes.enter()
        if self.restore and (not saved or saved.iteration is None):
            self._complete_restore()
        elif self.restore and saved and saved.epoch is not None:
            self.restore.objects.put(EPOCH)
        elif first and not self.restore:
            self.saves.saver.note_frozen(tracked.capture(tracked.common.values()))
            self.state.give_own_stream(position.step)
        if first:
            self.saves.start_clocks(position.step, from_memory=from_memory)

    def _note_loop(self) -> None:
        state = self.state
        state.source = None
        with state.looking():
            state.changes.enter()
        state.hyperparameters.note(state.changes.of_class(LRScheduler).values())

    def _record_platform(self) -> None:
        """Now that the script has set its precision switches."""
        saver, state = self.saves.saver, self.state
        ordered = bool(state.logical) or state.ordered.is_in_charge(state.tracked)
        now = platform.measure(self.group, with_all_reduce=not ordered)
        saver.template = replace(saver.template, platform=now)
        for text in platform.differences(self.restore.manifest.platform, now) if self.restore else ():
            self.reporter.inexact(f"at step {self.first_step}, {text}")

    def begin_epoch(self, *, may_have_passes: bool) -> None:
        self.state.source = None
        self._note(EPOCH, wanted=may_have_passes)

    def _note(self, moment: str, *, wanted: bool = True) -> None:
        self.state.changes.forget(moment)
        if wanted and not self._last_step.under_way:
            with self.state.looking():
                self.state.changes.note(moment)

    def begin_pass(self, position: LoopPosition, source: Source) -> None:
        self._align(position)
        state, restore = self.state, self.restore
        state.source = source
        if state.logical:
            state.logical.check()
        self._note(PASS)
        data = restore.own(DATA) if restore else None
        if restore and data:
            self.group.together(lambda: restore.require_same_data(data["signature"], source.signature))
        if restore and (source.loader is not None or state.streams.living()):
            restore.objects.put(PASS)
            self._note(PASS)
        epoch = position.passes - 1 if position.epoch is None else position.epoch
        context = state.context(epoch, position.passes, state.workers)
        begin = functools.partial(source.begin, context, position.iteration or 0, data)
        if restore:
            self._expected_batch = [restore.next_batch(source.signature)]
            self._complete_restore(begin)
        else:
            begin()
        State().add("the loader's state", source.position())  # What cannot be stored is refused now.

    def _complete_restore(self, position_data: Callable[[], None] = lambda: None) -> None:
        restore = self.restore
        assert restore is not None
        self.saves.saver.note_frozen(*restore.complete(position_data))
        self.restore = None
        restore.load_metrics()
        restore.settle_hyperparameters()
        if isinstance(folder := restore.loader.checkpoint.folder, HeldFolder):
            folder.close()  # Left to the garbage collector, it could stay as a third generation.
        self.reporter.page[Slot.RESTORING] = 0

    def keep_loop_end(self, loop: int) -> None:
        try:
            if self.group.rank == 0:
                self.saves.saver.keep(check.loop_end_name(loop))
        except (OSError, ResumerError) as error:
            self.reporter.warn(f"the state at the end of loop {loop + 1} could not be kept: {error}")

    def restore_loop_end(self, loop: int) -> LoopPosition | None:
        assert self.restore is not None
        group, beat, run = self.group, self.reporter.page.beat, self.saves.saver.workspace.run
        folder = run.checkpoints / check.loop_end_name(loop)
        try:
            manifest = group.on_first(lambda: manifests.read(folder))
        except Damaged:
            return None
        ours = manifest.run_id == self.restore.manifest.run_id
        if not ours or group.gather_any(select.check_mine(folder, manifest, group, beat)):
            return None
        loader = Loader(Checkpoint(folder, manifest, beat), group)
        restore = Restore(loader, self.state, run, ["tracked"])
        self._note_loop()
        restore.complete()
        return restore.position()

    # Boundaries

    def begin_iteration(self, position: LoopPosition) -> None:
        self.watch.iteration_begins(position.step + 1)
        self.unsaved, self.state.gradients.stepped = True, False
        self.state.rnn_dropout.begin_iteration()

    def optimizer_stepped(self, position: LoopPosition) -> None:
        if not self.restore:
            self.prover.stepped(position)
        if self._last_step.under_way:
            self._last_step.end()

    def iteration_ended(self, position: LoopPosition) -> None:
        if self._last_step.must_end:
            self._last_step.give_up()
        self.prover.iteration_ended(position)
        if self._last_step.under_way and not self.prover.waiting:
            self._last_step.end()
        if not self._last_step.under_way:
            self.watch.iteration_ended(position.step)

    def leave_iteration(self) -> bool:
        if self._last_step.under_way:
            self._last_step.must_end = True
            return False
        self._owes_vote = True
        return self.state.gradients.stepped

    def state_changed(self) -> None:
        self.unsaved = True

    def request(self, *, wait: bool) -> None:
        if not self.restore:
            self.asked |= (
                SaveRequest.SAVE | SaveRequest.NOW | (SaveRequest.WAIT if wait else SaveRequest.NONE)
            )

    def before_fetch(self, position: LoopPosition, source: Source) -> bool:
        if self.state.logical:
            self.state.logical.require_played()
        if self._last_step.under_way:
            return True
        self.auditor.at_boundary()
        vote, policy = self._vote, self.saves.policy
        self.stop.rearm()
        vote.collect()
        if self.state.best.rule:
            vote.ask_now(
                SaveRequest.SAVE | SaveRequest.NOW
                if self.state.best.take(position.step)
                else SaveRequest.NONE
            )
        request = self.asked | self.saves.due_by_step(position.step)
        if self.watch.wants_save(position.step):
            request |= SaveRequest.SAVE | SaveRequest.NOW | SaveRequest.WAIT
        request |= SaveRequest.STOP if self.stop.raised else SaveRequest.NONE
        wanted = SaveRequest.NONE if vote.uneven else request | vote.pending
        is_healthy = bool(wanted) and self.watch.look(position.step)
        if self.watch.has_diverged:
            request, wanted = request | SaveRequest.DIVERGED, wanted | SaveRequest.DIVERGED
        self._last_step.at_boundary(stopping=bool(wanted & SaveRequest.STOP))
        if self.reporter.due():
            self.reporter.flush()
            self._poll()
            self.saves.review(position.step)
        self._ballot = ballot = _Ballot(request | self.saves.due_by_clock())
        ballot.has_diverged = bool(wanted & SaveRequest.DIVERGED)
        if is_healthy and not ballot.has_diverged and not (gradients := self.state.gradients).out_of_sight():
            ballot.mid_accumulation = policy.can_wait(wanted, time.monotonic()) and gradients.accumulating()
            if not ballot.mid_accumulation or wanted & SaveRequest.NOW:
                began, is_routine = (
                    time.monotonic(),
                    wanted & ~(SaveRequest.SAVE | SaveRequest.MEMORY) == SaveRequest.NONE,
                )
                capture = self.state.capture(position, source, hash_all=not is_routine)
                ballot.capture = replace(capture, seconds=time.monotonic() - began)
        return True

    def after_fetch(self, position: LoopPosition, batch: Any) -> bool:
        if self._last_step.under_way:
            return batch is not END or self._last_step.give_up()
        ballot, self._ballot = self._ballot, _Ballot()
        if self._expected_batch:
            self._check_batch(batch, self._expected_batch.pop(), position.step)
        ready = ballot.capture is not None or ballot.has_diverged
        agreed = self._vote.cast(
            ballot.request, ready=ready, mid_accumulation=ballot.mid_accumulation, ended=batch is END
        )
        if agreed & SaveRequest.DIVERGED:
            self._conclude_divergence(position)
        if not agreed or not ballot.capture:
            return True
        next(iter(ballot.capture.own.values())).add(NEXT_BATCH, fingerprint(batch))
        if agreed == SaveRequest.MEMORY:
            self.saves.save_to_memory(self._audited(ballot.capture))
            return True
        unsaved, self.unsaved, self.asked = self.unsaved, False, SaveRequest.NONE
        if agreed & SaveRequest.STOP and not (unsaved or agreed & SaveRequest.NOW):
            return self._stopped(position)
        capture = self._audited(ballot.capture)
        if not agreed & SaveRequest.STOP:
            (self.saves.save_or_raise if agreed & SaveRequest.WAIT else self.saves.save_periodic)(capture)
            return True
        result = self.saves.save(capture, background=False)  # If it fails, the checkpoint before it serves.
        return (bool(result and result.folder) and self._last_step.begins(position.step)) or self._stopped(
            position
        )

    def _conclude_divergence(self, position: LoopPosition) -> None:
        self.saves.settle()
        self.watch.conclude(position.step)

    def _audited(self, capture: Capture) -> Capture:
        self.prover.waiting = True
        return replace(capture, audit=self.auditor.record())

    def _stopped(self, position: LoopPosition) -> bool:
        self.reporter.tell(f"stopped at step {position.step}", "stopped", step=position.step)
        return False

    def _check_batch(self, batch: Any, expected: int | None, step: int) -> None:
        differs = expected is not None and (batch is END or fingerprint(batch) != expected)
        if ranks := self.group.gather_any(self.group.rank if differs else None):
            self.reporter.inexact(
                f"after step {step}, rank {ranks[0]} got another batch than it had before the stop. "
                "Its data depends on something that is not restored. `resumer verify` shows more."
            )

    # The end of a loop

    def finish(self, position: LoopPosition, *, patient: bool, explicit: bool) -> Verdict:
        if self._last_step.under_way:
            self._last_step.give_up()
        self.state.source = None
        self._cast_last_vote()
        self.saves.saver.wait()  # Its thread needs the store, which a meeting holds.
        verdict, deadline = Verdict.LATE, time.monotonic() + self.group.patience
        while verdict is Verdict.LATE:
            self._meetings += 1
            verdict = self._ends.meet(self._meetings, self.group.patience if patient else ARRIVE_SECONDS)
            if verdict is Verdict.LATE and (explicit or time.monotonic() > deadline):
                doing = "call run.save(), which after the loop all ranks must" if explicit else "end the loop"
                self._ends.require_all(self._meetings, doing)
            elif not patient:
                break
        if verdict is Verdict.MET:
            self._align(position)
            self.watch.look(position.step)
            if self.group.maximum([self.watch.has_diverged])[0]:
                self._conclude_divergence(position)
            if self.group.maximum([self.unsaved or explicit or bool(self.asked)])[0]:
                self.saves.save_or_raise(self._audited(self.state.capture(position, None)))
            self.saves.settle()
            self.unsaved, self.asked = False, SaveRequest.NONE
            self._vote.pending &= SaveRequest.STOP
            self.state.best.take(position.step)
            self.state.best.loop_ended()
        return verdict

    def abandon(self) -> None:
        self._meetings += 1
        try:
            self._ends.decide(self._meetings, Verdict.ABANDONED)
        except RuntimeError:  # The store has gone, and with it whoever could wait.
            return

    def _cast_last_vote(self) -> None:
        if self._owes_vote:
            self._owes_vote = False
            self._vote.cast(SaveRequest.NONE, ready=False, ended=True)

    def _align(self, position: LoopPosition) -> None:
        """Between two passes: close the last vote, and agree on the step if the ranks' data was uneven."""
        self._cast_last_vote()
        self._vote.collect()
        if self._vote.uneven:
            self._vote.uneven = False
            position.step = self.group.maximum([position.step])[0]
            self.reporter.stepped(position.step)
            self.reporter.warn(
                "the ranks' data ends at different steps. Saves and stops wait while some have none left."
            )

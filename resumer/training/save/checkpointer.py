"""Vote with the other ranks at each boundary between two iterations, and save and stop with them."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass

from resumer.checkpoint import check
from resumer.errors import ResumerError
from resumer.ipc.status_page import Slot
from resumer.patches.stop_signals import StopFlag
from resumer.rundir.enums import RestoredFrom
from resumer.training.base.component import Capture
from resumer.training.base.observer import Observers
from resumer.training.base.position import LoopPosition
from resumer.training.coordination.barrier import Barrier, Meeting
from resumer.training.coordination.vote import SaveRequest, Vote
from resumer.training.data.base import END, Source
from resumer.training.divergence.watch import DivergenceWatch
from resumer.training.save.best import Best
from resumer.training.save.last_step import LastStep
from resumer.training.save.schedule import SaveSchedule

ARRIVE_SECONDS = 120.0
"""How long a rank that has left the loop by itself waits for the others."""

_AT_ONCE = SaveRequest.SAVE | SaveRequest.NOW


@dataclass
class _Ballot:
    """What a rank has prepared before the fetch, for the vote after it."""

    request: SaveRequest = SaveRequest.NONE
    has_diverged: bool = False
    mid_accumulation: bool = False
    capture: Capture | None = None


class Checkpointer:
    """All that the loop knows of saving. The loop calls it on the training thread.

    A method that is collective needs the same call on every rank. `poll`, if there is one, is handed to rank 0's
    writing thread about once a second.
    """

    def __init__(
        self,
        saves: SaveSchedule,
        stop: StopFlag,
        watch: DivergenceWatch,
        best: Best,
        observers: Observers,
        poll: Callable[[], None] | None,
    ) -> None:
        self.saves = saves
        self.stop = stop
        self.watch = watch
        self.state = saves.state
        self.group = saves.state.group
        self.reporter = saves.state.reporter
        self.last_step = LastStep(saves.settings, self.reporter, self.group)
        self.asked = SaveRequest.NONE
        self.unsaved = False
        """True if the state has changed since the run directory last had it."""
        self._best = best
        self._observers = observers
        self._poll = poll
        self._vote = Vote(self.group)
        self._end_barrier = Barrier(self.group, "ended")
        self._meetings = 0
        self._ballot = _Ballot()
        self._owes_vote = False
        self._is_first_loop = True

    @property
    def has_stopped(self) -> bool:
        """Return whether a stop's checkpoint is committed. What the script has trained since is for the proof alone."""
        return self.last_step.under_way

    @property
    def script_saw_stop(self) -> bool:
        """Return whether a stop signal has reached a handler of the script's own, or the stop is saved already."""
        return self.stop.seen_by_script or self.has_stopped

    def loop_entered(self, position: LoopPosition, *, resumed: bool) -> None:
        """Note that an outermost loop begins. `resumed` says that the checkpoint was made in this loop."""
        from_memory = self._is_first_loop and self.reporter.progress.tier == RestoredFrom.MEMORY
        self.unsaved = from_memory or not resumed
        self.stop.hold()
        if self._is_first_loop:
            self._is_first_loop = False
            self.saves.start_clocks(position.step, from_memory=from_memory)

    def begin_iteration(self) -> None:
        self.unsaved = True
        self.state.gradients.stepped = False

    def leave_iteration(self) -> bool:
        """Note that the iteration is left early, and return whether an optimizer has stepped in it. Never waits."""
        if self.has_stopped:
            self.last_step.must_end = True
            return False
        self._owes_vote = True
        return self.state.gradients.stepped

    def state_changed(self) -> None:
        """Note that code of the script's has run outside an iteration."""
        self.unsaved = True

    def release_signals(self) -> None:
        """Call the script's own handlers for the signals that have come. No save can hold their effect now."""
        self.stop.release()

    def all_agree(self, is_true: bool) -> bool:
        """Return whether this is true on every rank. Collective."""
        return not self.group.maximum([not is_true])[0]

    def request(self, *, wait: bool) -> None:
        """Ask for a save at the next boundary."""
        if self.reporter.live:
            self.asked |= (_AT_ONCE | SaveRequest.WAIT) if wait else _AT_ONCE

    # Boundaries

    def before_fetch(self, position: LoopPosition, source: Source) -> None:
        """Prepare this rank's vote, and capture the state if a save may happen at this boundary."""
        if self.state.logical:
            self.state.logical.require_played()
        if self.has_stopped:
            return
        self.reporter.page[Slot.SAVED_BEFORE_GAP] = 0
        self.saves.gaps.boundary_reached(position.step, time.monotonic())
        for observer in self._observers:
            observer.at_boundary()
        self._vote.collect()
        self._best.ask(self._vote, position.step)
        request = self._own_request(position.step)
        wanted = SaveRequest.NONE if self._vote.uneven else request | self._vote.pending
        is_healthy = bool(wanted) and self.watch.check_health(position.step)
        if self.watch.has_diverged:
            request |= SaveRequest.DIVERGED
            wanted |= SaveRequest.DIVERGED
        self.last_step.at_boundary(stopping=bool(wanted & SaveRequest.STOP))
        if self.reporter.due():
            self.reporter.flush()
            if self._poll:
                self.reporter.writer.offer(self._poll)
            self.saves.review(position.step)
        batches_left = None if source.length is None else source.length - position.levels[-1].index
        request |= self.saves.due_by_clock() | self.saves.due_before_gap(position.step, batches_left)
        ballot = _Ballot(request, has_diverged=bool(wanted & SaveRequest.DIVERGED))
        self._ballot = ballot
        if not is_healthy or ballot.has_diverged or self.state.gradients.may_be_held_by_library():
            return
        can_wait = self.saves.can_wait(wanted, time.monotonic())
        ballot.mid_accumulation = can_wait and self.state.gradients.accumulating()
        if not ballot.mid_accumulation or wanted & SaveRequest.NOW:
            is_routine = not wanted & ~(SaveRequest.SAVE | SaveRequest.MEMORY)
            ballot.capture = self.state.capture(position, source, is_routine=is_routine)

    def _own_request(self, step: int) -> SaveRequest:
        self.stop.rearm()
        request = self.asked | self.saves.due_by_step(step)
        if self.watch.wants_save(step):
            request |= _AT_ONCE | SaveRequest.WAIT
        if self.stop.raised:
            request |= SaveRequest.STOP
        return request

    def after_fetch(self, position: LoopPosition, batch: object) -> bool:
        """Vote, and save if the ranks agree to. Return whether training goes on."""
        if self.has_stopped:
            if batch is END:
                self.last_step.give_up()
            return True
        goes_on = self._vote_and_save(position, batch)
        gaps = self.saves.gaps
        gaps.boundary_left(time.monotonic(), pass_has_ended=batch is END)
        coming = position.step if batch is END else position.step + 1
        if goes_on and coming == gaps.next and not self.has_stopped:
            self.reporter.page[Slot.SAVED_BEFORE_GAP] = coming - 1
        return goes_on

    def _vote_and_save(self, position: LoopPosition, batch: object) -> bool:
        ballot = self._ballot
        self._ballot = _Ballot()
        if ballot.capture and ballot.capture.is_spoiled():
            ballot.capture = None  # The request stays pending, for the next boundary.
        self.state.data.check_next_batch(batch, position.step)
        agreed = self._vote.cast(
            ballot.request,
            ready=ballot.capture is not None or ballot.has_diverged,
            mid_accumulation=ballot.mid_accumulation,
            ended=batch is END,
        )
        if agreed & SaveRequest.DIVERGED:
            self._conclude_divergence(position)
        if not agreed or not ballot.capture:
            return True
        self.state.data.note_next_batch(ballot.capture, batch)
        if agreed & SaveRequest.STOP:
            return self._save_and_stop(ballot.capture, agreed)
        to_memory = agreed == SaveRequest.MEMORY
        self._announce(ballot.capture, to_disk=not to_memory)
        if agreed & SaveRequest.WAIT:
            self.saves.save_or_raise(ballot.capture)
        else:
            self.saves.save_periodic(ballot.capture, to_memory=to_memory)
        return True

    def _save_and_stop(self, capture: Capture, agreed: SaveRequest) -> bool:
        """Save for a stop, and return whether training goes on for the proof.

        If the save fails, the checkpoint before it serves.
        """
        result = None
        if self.unsaved or agreed & SaveRequest.NOW:
            self._announce(capture, to_disk=True)
            result = self.saves.save(capture, background=False)
        with contextlib.suppress(SystemExit):  # The run is about to stop anyway.
            self.release_signals()
        if result and result.error is None and self.last_step.begin(capture.step):
            return True
        self.reporter.tell(f"stopped at step {capture.step}", "stopped", step=capture.step)
        return False

    def _announce(self, capture: Capture, *, to_disk: bool) -> None:
        if to_disk:
            self.unsaved = False
            self.asked = SaveRequest.NONE
        for observer in self._observers:
            observer.saving(capture)

    def _conclude_divergence(self, position: LoopPosition) -> None:
        self.saves.settle()
        self.watch.conclude(position.step)

    # The end of a pass, and of a loop

    def align(self, position: LoopPosition) -> None:
        """Agree on the step between two passes, if the ranks' data was uneven. Collective."""
        self._cast_last_vote()
        self._vote.collect()
        if self._vote.uneven:
            self._vote.uneven = False
            position.step = self.group.maximum([position.step])[0]
            self.reporter.stepped(position.step)
            self.reporter.warn(
                "the ranks' data ends at different steps. Saves and stops wait while some have none left."
            )

    def _cast_last_vote(self) -> None:
        if self._owes_vote:
            self._owes_vote = False
            self._vote.cast(SaveRequest.NONE, ready=False, ended=True)

    def finish(self, position: LoopPosition, *, patient: bool, explicit: bool) -> Meeting:
        """Meet the other ranks at the end of an outermost loop, and save if all come.

        A rank that is not `patient` gives up after a while. `explicit` says that the script called `run.save()`.
        """
        if self.has_stopped:
            self.last_step.give_up()
        self.reporter.page[Slot.SAVED_BEFORE_GAP] = 0
        self.state.data.go_back_to(-1)
        self._cast_last_vote()
        self.saves.saver.wait()  # Its thread needs the store, which a meeting holds.
        verdict = self._meet(patient=patient, explicit=explicit)
        if verdict is not Meeting.MET:
            return verdict
        self.align(position)
        self.watch.check_health(position.step)
        if self.group.maximum([self.watch.has_diverged])[0]:
            self._conclude_divergence(position)
        if self.group.maximum([self.unsaved or explicit or bool(self.asked)])[0]:
            capture = self.state.capture(position, None)
            self._announce(capture, to_disk=False)  # Until the commit, the state counts as unsaved.
            self.saves.save_or_raise(capture)
        self.saves.settle()
        self.unsaved = False
        self.asked = SaveRequest.NONE
        self._vote.pending &= SaveRequest.STOP
        self._best.loop_ended(position.step)
        return verdict

    def _meet(self, *, patient: bool, explicit: bool) -> Meeting:
        deadline = time.monotonic() + self.group.patience
        while True:
            self._meetings += 1
            timeout = self.group.patience if patient else ARRIVE_SECONDS
            verdict = self._end_barrier.meet(self._meetings, timeout)
            if verdict is Meeting.LATE and (explicit or time.monotonic() > deadline):
                doing = "call run.save(), which after the loop all ranks must" if explicit else "end the loop"
                self._end_barrier.require_all(self._meetings, doing)
            elif verdict is not Meeting.LATE or not patient:
                return verdict

    def keep_loop_end(self, loop: int) -> None:
        """Keep the state that this loop ended with. Another loop follows it, so a resume will need that."""
        try:
            if self.group.rank == 0:
                self.saves.saver.keep(check.loop_end_name(loop))
        except (OSError, ResumerError) as error:
            self.reporter.warn(f"the state at the end of loop {loop + 1} could not be kept: {error}")

    def abandon(self) -> None:
        """Tell the other ranks that this one will not come to the end of the loop. Never waits."""
        self._meetings += 1
        try:
            self._end_barrier.decide(self._meetings, Meeting.ABANDONED)
        except RuntimeError:  # The store has gone, and with it whoever could wait.
            return

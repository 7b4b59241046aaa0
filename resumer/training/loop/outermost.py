"""The script's outermost loops, one after another: how each begins after its set-up, and ends with a final save."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator
from types import FrameType

from resumer.cpython import exits, statements
from resumer.cpython.exits import Exit
from resumer.errors import Stopping
from resumer.patches.stop_signals import Stop
from resumer.training.base.observer import Observers
from resumer.training.base.position import Leaving, Level, LoopPosition, Site
from resumer.training.coordination.barrier import Meeting
from resumer.training.data.base import Source
from resumer.training.loop.breaks import Break, Head, read_clocks
from resumer.training.records.reporter import Reporter
from resumer.training.restore.restorer import Restorer
from resumer.training.save.checkpointer import Checkpointer


class Phase(enum.Enum):
    """What the script is doing, as the loop sees it."""

    OUTSIDE = enum.auto()
    """Before the first loop, or after one whose end is saved."""
    EPOCH = enum.auto()
    """In a loop, but in no step of a pass."""
    ITERATION = enum.auto()
    """In the body of the innermost loop."""
    LEFT = enum.auto()
    """The outermost loop was left on purpose, and its final save is still to come."""
    DROPPED = enum.auto()
    """The script let go of the outermost loop, and it is not known why. Only `run.save()` finishes it."""
    FAILED = enum.auto()
    """An exception left the outermost loop. The state may hold half a step, so it is never saved."""
    STOPPED = enum.auto()
    """The run was told to stop. Nothing may follow in this attempt."""


class OutermostLoops:
    """The base of `Loop`, which adds all that happens inside such a loop."""

    def __init__(
        self, restorer: Restorer, checkpointer: Checkpointer, reporter: Reporter, observers: Observers
    ) -> None:
        self.restorer = restorer
        self.checkpointer = checkpointer
        self.reporter = reporter
        self.observers = observers
        self.phase = Phase.OUTSIDE
        self.position = LoopPosition(restorer.first_step)
        self.saved = restorer.saved_position
        """Where the checkpoint was made, until the script has got there again."""
        if self.saved:
            self.position.history = self.saved.history
        self._half_done = False
        """An exception left a step, and none has begun since."""
        self._head: Head | None = None
        """The loop's `for` statement, if the loop could go on after a `break`."""
        self._has_counted = self._is_whole = False
        """Of the iteration that a `break` has left: it was counted as a step, and nothing in it was cut short."""

    @property
    def is_inside(self) -> bool:
        return self.phase in (Phase.EPOCH, Phase.ITERATION)

    @property
    def is_stopped(self) -> bool:
        """Tell whether the run has stopped. The proof's step may end by a `SystemExit` that bypasses the loop."""
        return self.phase is Phase.STOPPED or self.checkpointer.has_stopped

    # The start

    def _open_outermost(self, site: Site, level: Level) -> bool:
        """Record the set-up, and begin the restore. Return False if an earlier attempt has been through the loop."""
        if self.phase in (Phase.LEFT, Phase.DROPPED):
            self._save_end(patient=True)
        earlier = self.position
        saved = self.saved
        number = self._find_loop(site) if saved else self._add_loop(site)
        self.position = LoopPosition(earlier.step, number, [level], earlier.passes, history=earlier.history)
        self.phase = Phase.OUTSIDE
        self.reporter.progress.is_out_of_time = False
        self._head = Head.of(exits.consumer())
        for observer in self.observers:
            observer.loop_reached()
        with self._restoring():
            if saved and number < saved.loop:
                self._skip_loop(site)
                return False
            if saved:
                self.position.step = saved.step
            self.restorer.note_setup()
            for observer in self.observers:
                observer.loop_entered()
            self.restorer.enter_outermost(self.position)
            if not saved or saved.finished or not saved.levels:
                self._complete_restore()
        self.checkpointer.loop_entered(self.position, resumed=saved is not None)
        if saved and saved.finished and not self._goes_on_after_break(saved, level):
            self.position = saved
            self._check_end(site, saved)
            self.checkpointer.release_signals()
        else:
            self.phase = Phase.EPOCH
        self.reporter.looping(self.is_inside, self.position.step)
        return self.is_inside

    def _add_loop(self, site: Site) -> int:
        position = self.position
        repeated = position.history.add(site, position.loop + 1)
        if repeated and site.kind in ("batches", "steps"):
            self.reporter.warn(
                f"{site} is started again and again, as in `for epoch in range(n)`. A resume would run the code "
                "around it once more for every earlier epoch, with the wrong weights. "
                "Write `for epoch in run.epochs(n)`."
            )
        elif position.loop >= 0 and self.phase is Phase.OUTSIDE:
            self.checkpointer.keep_loop_end(position.loop)
        return position.loop + 1

    def _find_loop(self, site: Site) -> int:
        number, sure = self.position.history.find(site, self.position.loop)
        if not sure:
            self.reporter.unrestored(
                f"{site} is none of those that the run has been through, but took the place of one."
            )
        return number

    def _skip_loop(self, site: Site) -> None:
        ended = self.restorer.restore_loop_end(self.position.loop)
        if ended:
            self.position.step = ended.step
            self._check_end(site, ended)
        else:
            self.reporter.unrestored(
                f"the state that {site} ended with was not kept, so the code after it ran with another. "
                "If that loop is one epoch of several, write `for epoch in run.epochs(n)` around it."
            )

    def _check_end(self, site: Site, ended: LoopPosition) -> None:
        """Report a loop that was left early, if the script takes another way now that it finds the loop empty."""
        head = self._head
        if ended.finished and head and statements.depends_on_how_it_ends(head.file, head.line):
            self.reporter.unrestored(
                f"{site} may have been left early, and a resume goes on after it, whatever its `return` or `else` "
                "would have done. Leave it by `break`, and keep the result in a variable."
            )

    def _complete_restore(self) -> None:
        if self.saved:
            self.position.passes = self.saved.passes
        self.restorer.complete()
        self.saved = None

    @contextlib.contextmanager
    def _restoring(self) -> Iterator[None]:
        try:
            yield
        except Stopping:
            self.reporter.tell("stopped during the restore", "stopped", step=self.restorer.first_step)
            self.reporter.stepped(self.restorer.first_step)
            self.phase = Phase.STOPPED
            self.checkpointer.release_signals()
            raise Stop from None

    # The end

    def _close_outermost(self, *, for_good: bool) -> None:
        for observer in self.observers:
            observer.loop_ended()
        self.position.finished |= for_good
        self.phase = Phase.LEFT
        self._head = None
        self._save_end(patient=True)

    def _leave_outermost(
        self, how: Exit, source: Source | None, *, has_counted: bool, is_whole: bool
    ) -> None:
        """Note that the loop is left before its end. Nothing here may wait: other ranks may be anywhere."""
        if self.checkpointer.script_saw_stop:  # Its own handler has most likely ended the loop.
            self.phase = Phase.STOPPED
        elif self._half_done or self.saved:
            self.phase = Phase.FAILED
        else:
            self.phase = Phase.DROPPED if how is Exit.UNKNOWN else Phase.LEFT
            self.position.finished = True
        if source and source.loader is not None:  # The final checkpoint has no place in the data.
            self._head = None
        self._has_counted = has_counted
        self._is_whole = is_whole
        if self.phase in (Phase.STOPPED, Phase.FAILED):
            self.checkpointer.abandon()
        if self.phase is not Phase.STOPPED:
            self.reporter.looping(False, self.position.step)
        if self.phase in (Phase.FAILED, Phase.DROPPED):
            self.checkpointer.release_signals()

    def save(self, *, wait: bool, handling_error: bool) -> None:
        """Carry out `run.save()`: inside a loop as a request, and after it as a save that all ranks make together."""
        if self.saved or self.phase is Phase.STOPPED:
            return
        if self.is_inside or self.position.loop < 0:
            self.checkpointer.request(wait=wait)
        elif self.phase is Phase.FAILED or (self.phase is Phase.DROPPED and handling_error):
            self.reporter.warn(
                "run.save() saved nothing: an exception left the loop, perhaps in the middle of a step. "
                "The last checkpoint stands. To end training early, use `break`."
            )
        else:
            self._save_end(patient=False, explicit=True)

    def finish_if_left(self) -> None:
        """Make the final save of a loop that was left on purpose, if the other ranks have left it too."""
        if self.phase is Phase.LEFT:
            self._save_end(patient=False)

    def _save_end(self, *, patient: bool, explicit: bool = False) -> None:
        verdict = self.checkpointer.finish(self.position, patient=patient, explicit=explicit)
        if verdict is not Meeting.LATE:
            self.phase = Phase.OUTSIDE if verdict is Meeting.MET else Phase.FAILED
        self.reporter.looping(False, self.position.step)
        self.checkpointer.release_signals()

    # Going on after a `break`

    def note_break(self, frame: FrameType) -> None:
        """Record by which `break` the frame is leaving the loop, if a later attempt may go on from there."""
        head = self._head
        taken = Break.taken(frame, head) if head and self.phase is Phase.LEFT else None
        if not head or not taken:
            return
        self._head = None
        self.position.left = Leaving(taken.number, taken.is_first or (taken.is_last and self._is_whole))
        if not (taken.is_first or self._has_counted):
            self.position.levels[0].index += 1
        self.restorer.keep_live(frame, taken.needed(frame, head))
        if taken.holds(frame, head.clocks) is False:
            self.reporter.tell(
                "the script has left its loop since its own time is up. The next submit goes on."
            )
            self.reporter.progress.is_out_of_time = True

    def _goes_on_after_break(self, saved: LoopPosition, level: Level) -> bool:
        """Return whether the script would no longer leave where it did, and if so move the level there. Collective."""
        frame = exits.consumer()
        would_leave = None
        if saved.left and frame and self._head:
            for taken in Break.all_of(self._head)[saved.left.number :][:1]:
                would_leave = taken.holds(frame, read_clocks())
                self.restorer.keep_live(frame, taken.needed(frame, self._head))
        if not self.checkpointer.all_agree(would_leave is False) or not saved.left:
            return False
        level.index = saved.levels[0].index
        level.counters = saved.levels[0].counters
        self.reporter.tell(
            f"the loop goes on from step {saved.step}, since the script would no longer leave it there"
        )
        if not saved.left.is_between_iterations:
            self.reporter.unrestored(
                f"the script left its loop at step {saved.step} in the middle of an iteration, and went on with the "
                "next. It goes on exactly only from a `break` in the outermost loop's first or last statement."
            )
        return True

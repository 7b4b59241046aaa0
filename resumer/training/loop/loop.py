"""The script's loops: where the run is in them, and what happens between two iterations.

A save happens just before a batch is handed out, once it is known that there is one. So a resumed epoch
always has a batch left, and a stop in an epoch's last iteration waits until the code at the epoch's end has run.
"""

from __future__ import annotations

import bisect
import contextlib
import enum
from collections.abc import Callable, Generator, Iterator
from typing import Any

from resumer.cpython.exits import Exit
from resumer.errors import InputError, Refused, Stopping
from resumer.ipc.status_page import STOPPED_STATUS
from resumer.training.base.observer import Observers
from resumer.training.base.position import LoopPosition, Site
from resumer.training.coordination.barrier import Meeting
from resumer.training.data.base import END, Counting, Source
from resumer.training.legacy import unrecorded
from resumer.training.records.reporter import Reporter
from resumer.training.restore.restorer import Restorer
from resumer.training.save.checkpointer import Checkpointer


class Phase(enum.Enum):
    """What the script is doing, as the loop sees it."""

    OUTSIDE = enum.auto()
    """Before the first loop, or after one whose end is saved."""
    EPOCH = enum.auto()
    """In an outermost loop, between two passes."""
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


class Loop:
    """One rank's position in the script's loops. Only the training thread calls it."""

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
        self._epochs: range | None = None
        self._had_passes = True
        """False if the epoch before had no pass."""
        self._half_done = False
        """An exception left an iteration, and no iteration has begun since."""

    @property
    def is_stopped(self) -> bool:
        """Tell whether the run has stopped. The proof's step may end by a `SystemExit` that bypasses the loop."""
        return self.phase is Phase.STOPPED or self.checkpointer.has_stopped

    # The outermost loop

    def open(self, site: Site) -> bool:
        """Enter an outermost loop, and begin its restore. Return False if an earlier attempt has been through it."""
        self._require_running()
        if self.phase in (Phase.EPOCH, Phase.ITERATION):
            raise InputError(
                "this loop is inside another of resumer's. Only run.epochs can hold other loops."
            )
        if self.phase in (Phase.LEFT, Phase.DROPPED):
            self._save_end(patient=True)
        earlier = self.position
        saved = self.saved
        number = self._find_loop(site) if saved else self._add_loop(site)
        self.position = LoopPosition(earlier.step, number, passes=earlier.passes, history=earlier.history)
        self.phase = Phase.OUTSIDE
        self._had_passes = True
        if saved and number < saved.loop:
            with self._restoring():
                self._skip_loop(site)
            return False
        if saved:
            self.position.step = saved.step
        with self._restoring():
            self.restorer.note_setup()
            for observer in self.observers:
                observer.loop_entered()
            self.restorer.enter(self.position, saved)
        self.checkpointer.loop_entered(self.position, resumed=saved is not None)
        if saved and saved.iteration is None:
            self.position = saved
            self.saved = None
        if not self.position.finished:
            self.phase = Phase.EPOCH
        self.reporter.looping(self.phase is Phase.EPOCH, self.position.step)
        return self.phase is Phase.EPOCH

    def close(self, *, for_good: bool = False) -> None:
        """Make the final save of an outermost loop that has run to its end."""
        self._require_resumed()
        self.position.finished |= for_good
        self.phase = Phase.LEFT
        self._save_end(patient=True)

    def save(self, *, wait: bool, handling_error: bool) -> None:
        """Carry out `run.save()`: inside a loop as a request, and after it as a save that all ranks make together."""
        if self.saved or self.phase is Phase.STOPPED:
            return
        if self.phase in (Phase.EPOCH, Phase.ITERATION) or self.position.loop < 0:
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

    def _leave(self, how: Exit) -> None:
        """Note that the outermost loop is left before its end. Nothing here may wait: other ranks may be anywhere."""
        if self.phase is Phase.STOPPED:
            return
        if self.checkpointer.script_saw_stop:  # Its own handler has most likely ended the loop.
            self.phase = Phase.STOPPED
        elif how is Exit.ERROR or self._half_done or self.saved:
            self.phase = Phase.FAILED
        else:
            self.phase = Phase.DROPPED if how is Exit.UNKNOWN else Phase.LEFT
            self.position.finished = True
            self.position.iteration = None
        if self.phase in (Phase.STOPPED, Phase.FAILED):
            self.checkpointer.abandon()
        if self.phase is not Phase.STOPPED:
            self.reporter.looping(False, self.position.step)

    # Several outermost loops

    def _add_loop(self, site: Site) -> int:
        position = self.position
        repeated = position.history.add(site, position.loop + 1)
        if repeated and site.kind in ("batches", "steps"):
            self.reporter.warn(
                f"{site} is started again and again, as in `for epoch in range(n)`. A resume would run the code "
                "around it once more for every earlier epoch, with the wrong weights, and rewrite that epoch's "
                "files. Write `for epoch in run.epochs(n)`."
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
        else:
            self.reporter.unrestored(
                f"the state that {site} ended with was not kept, so the code after it ran with another. "
                "If that loop is one epoch of several, write `for epoch in run.epochs(n)` around it."
            )

    # Epochs

    def epochs(
        self,
        site: Site,
        numbers: range,
        goes_on: Callable[[], object],
        how_left: Callable[[], Exit],
        end_pass: Callable[[], None],
    ) -> Generator[int, None, None]:
        """Yield the epochs that are still to do. `end_pass` closes a pass that the script has left but holds."""
        if not self.open(site):
            return
        saved = self.saved
        first = (saved or self.position).epoch or 0
        if saved and first < numbers.start:  # The script has loaded a later checkpoint of its own.
            numbers = range(first, numbers.stop, numbers.step)
        self._epochs = numbers
        try:
            if saved and first not in numbers:
                raise Refused(
                    f"the run is in epoch {first} already, but the script's epochs end before {numbers.stop}."
                )
            for epoch in numbers[bisect.bisect_left(numbers, first) :]:
                if not (self.saved or goes_on()):
                    break
                self.begin_epoch(epoch)
                yield epoch
                end_pass()
                if not self.end_epoch():  # With no inner loop of ours, an epoch is one iteration.
                    self._count_iteration()
                    if epoch != numbers[-1]:
                        self._boundary(Source(None))
        except BaseException as error:
            end_pass()
            self._leave(how_left() if isinstance(error, GeneratorExit) else Exit.ERROR)
            raise
        finally:
            self._epochs = None
        self.close()

    def begin_epoch(self, epoch: int) -> None:
        self._move_to_epoch(epoch)
        self.restorer.begin_epoch(may_have_passes=self._had_passes)

    def end_epoch(self) -> int:
        """Move on to the next epoch, and return how many passes this one had."""
        self._require_running()
        self._require_resumed()
        self.checkpointer.state_changed()
        passes = self.position.pass_in_epoch
        self._move_to_epoch((self.position.epoch or 0) + 1)
        self._had_passes = passes > 0
        return passes

    def _move_to_epoch(self, epoch: int) -> None:
        self.position.epoch = epoch
        self.position.pass_in_epoch = 0
        self.position.iteration = None

    # One pass

    def iterate(
        self, site: Site, source: Source, how_left: Callable[[], Exit], counters: list[int] | None = None
    ) -> Generator[Any, None, None]:
        """Yield the batches of one pass over the source, which is an outermost loop or part of an epoch."""
        self._require_running()
        outermost = self.phase is not Phase.EPOCH
        if outermost and not self.open(site):
            return
        position = self.position
        if self.saved and position.pass_in_epoch < self.saved.pass_in_epoch:
            position.pass_in_epoch += 1
            return
        try:
            batch = self._begin_pass(source, outermost, counters)
            while batch is not END:
                self.phase = Phase.ITERATION
                self._half_done = False
                self.checkpointer.begin_iteration()
                for observer in self.observers:
                    observer.iteration_begins(self.position, batch)
                yield batch
                del batch
                self._count_iteration()
                batch = self._boundary(source)
        except BaseException as error:
            how = how_left() if isinstance(error, GeneratorExit) else Exit.ERROR
            self._leave_pass(how)
            if outermost:
                self._leave(how)
            raise
        finally:
            if not outermost:
                position.pass_in_epoch += 1
            position.counters = None
            source.close()
        for observer in self.observers:
            observer.pass_ended()
        can_be_extended = outermost and type(source) in (Source, Counting)  # as `run.steps` can
        if not can_be_extended:
            position.iteration = None
        if outermost:
            self.close(for_good=position.iteration is None)

    def _begin_pass(self, source: Source, outermost: bool, counters: list[int] | None) -> Any:
        """Bring the source to where the pass begins or goes on, and return its first batch."""
        position = self.position
        saved = self.saved
        position.iteration = (saved.iteration or 0) if saved else 0
        position.passes = saved.passes if saved else position.passes + 1
        position.counters = _counters(counters or [], saved)
        self.checkpointer.align(position)
        with self._restoring():
            self.restorer.begin_pass(position, source)
        self.saved = None
        if source.length is not None and (outermost or self._epochs is not None):
            epochs_left = 0
            if not outermost and self._epochs:
                epochs_left = len(self._epochs) - bisect.bisect_right(self._epochs, position.epoch or 0)
            total = position.step + source.length * (1 + epochs_left) - position.iteration
            self.reporter.progress.total_steps = total if total < 2**48 else None
        batch = self._boundary(source)
        if not saved:
            self.checkpointer.state_changed()
        return batch

    def _leave_pass(self, how: Exit) -> None:
        if self.phase is not Phase.ITERATION:
            return
        self.phase = Phase.EPOCH
        self._half_done = how is Exit.ERROR
        if self.checkpointer.leave_iteration():  # It counts if it got as far as an optimizer's step.
            self._count_iteration()
        if self.checkpointer.script_saw_stop:
            self.phase = Phase.STOPPED
            self.checkpointer.abandon()

    def _boundary(self, source: Source) -> Any:
        """Fetch the next batch. If the ranks agree to, save as things stood before the fetch, and stop."""
        position = self.position
        self.checkpointer.before_fetch(position, source)
        is_cut = any(observer.cuts(position) for observer in self.observers)
        batch = END if is_cut else source.fetch()
        if self.checkpointer.after_fetch(position, batch):
            return batch
        self.phase = Phase.STOPPED
        raise SystemExit(STOPPED_STATUS)

    def _count_iteration(self) -> None:
        self.phase = Phase.EPOCH
        self.position.step += 1
        if self.position.iteration is not None:
            self.position.iteration += 1
        self.reporter.stepped(self.position.step)
        for observer in self.observers:
            observer.iteration_ended(self.position)

    def optimizer_stepped(self, optimizer: object) -> None:
        """Tell the observers of an optimizer's step. If it was the step for the proof, this raises `SystemExit`."""
        for observer in self.observers:
            if self.phase is not Phase.ITERATION:
                observer.stray_step(optimizer)
            if self.phase in (Phase.ITERATION, Phase.EPOCH) and not self.saved:
                observer.optimizer_stepped(self.position)

    @contextlib.contextmanager
    def _restoring(self) -> Iterator[None]:
        try:
            yield
        except Stopping:
            self.reporter.tell("stopped during the restore", "stopped", step=self.restorer.first_step)
            self.reporter.stepped(self.restorer.first_step)
            self.phase = Phase.STOPPED
            raise SystemExit(STOPPED_STATUS) from None

    def _require_running(self) -> None:
        if self.phase is Phase.STOPPED:  # The script has caught the SystemExit, or left the loop by itself.
            raise SystemExit(STOPPED_STATUS)

    def _require_resumed(self) -> None:
        if self.saved:
            raise Refused(
                f"the checkpoint was saved inside pass {self.saved.pass_in_epoch + 1} of epoch {self.saved.epoch}, "
                "but the script has not come to that pass. Put its loops back as they were, or pass --fresh."
            )


def _counters(starts: list[int], saved: LoopPosition | None) -> list[int]:
    """Return what each `enumerate` around the pass began with in the attempt that began the pass."""
    if not saved:
        return list(starts)
    if saved.counters is not None and len(saved.counters) == len(starts):
        return saved.counters
    return unrecorded.counters(starts, saved.iteration or 0)

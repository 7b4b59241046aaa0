"""Bring a rank to where its checkpoint was made, step by step as the script comes to that place."""

from __future__ import annotations

from collections.abc import Set
from types import FrameType

from resumer import files
from resumer.checkpoint import check
from resumer.checkpoint.format.manifest import DiskFolder
from resumer.checkpoint.reader import Checkpoint
from resumer.errors import Damaged
from resumer.ipc.status_page import Slot
from resumer.training.base.component import SavedState
from resumer.training.base.loader import CheckpointLoader
from resumer.training.base.position import LoopPosition
from resumer.training.components.training_state import TrainingState
from resumer.training.data.base import Source
from resumer.training.legacy import unrecorded
from resumer.training.restore import select, shared_iterators
from resumer.training.save.saver import Saver
from resumer.training.state import inner_loader
from resumer.training.state.waypoints import Moment, Point

_MOST_ENDS = 8
"""A plain loop around one of resumer's may start it very often in one iteration."""


class Restorer:
    """All that the loop knows of restoring. The loop calls it on the training thread.

    A method that is collective needs the same call on every rank.
    """

    def __init__(self, state: TrainingState, saver: Saver, saved: SavedState | None) -> None:
        self._state = state
        self._waypoints = state.objects.waypoints
        self._saver = saver
        self._saved = saved
        """The checkpoint, until it is restored."""
        self._is_fresh = saved is None
        self.first_step = saved.manifest.step if saved else 0
        """The step that this attempt starts from."""
        self.saved_position = unrecorded.position_in(saved) if saved else None
        """Where the checkpoint that it starts from was made."""
        self._shared: list[tuple[Source, shared_iterators.Holder]] = []
        state.reporter.live = saved is None
        state.reporter.page[Slot.RESTORING] = int(saved is not None)

    @property
    def setup_may_differ(self) -> bool:
        """Return whether a restore is under way in which the script has a reason to compute other things."""
        return self._saved is not None and self._saved.setup_may_differ

    def note_setup(self) -> None:
        """Record the set-up just before an outermost loop. What the script changes from here on is its state."""
        self._state.data.go_back_to(-1)
        self._state.objects.note_setup()

    def enter_outermost(self, position: LoopPosition) -> None:
        """Begin an outermost loop, whose set-up has been recorded. Collective."""
        state = self._state
        if self._is_fresh:
            self._is_fresh = False
            self._saver.note_frozen(state.tracked.capture(state.tracked.common.values()))
            state.random.give_own_stream(position.step)
        if self._saved:
            state.objects.reset_setup(self._saved)

    def enter(self, position: LoopPosition, source: Source | None) -> bool:
        """Begin the position's innermost loop, and return whether a new model or optimizer got a name."""
        depth = len(position.levels) - 1
        self._state.data.enter(position, source)
        if source is None and depth == 0:
            return False
        loader = source.built() if source and depth > 0 else None
        may_name = depth > 0 and not (self._saved and unrecorded.lacks_inner_names(self._saved))
        return self._waypoints.take_at_start(depth, loader, may_name=may_name)

    def begin_pass(self, position: LoopPosition, source: Source, *, holds_saved: bool) -> Source:
        """Bring the pass that was just entered to its position, and return the source to go on with. Collective.

        If the checkpoint was made in this very pass, `complete` has to follow.
        """
        state = self._state
        saved = self._saved
        if saved is None:
            state.data.begin()
            return source
        depth = len(position.levels) - 1
        holder = shared_iterators.holder_of(state.changes, source.given)
        if saved.setup_may_differ:  # The script may then mean to build another loader.
            state.data.require_same(saved)
        if source.loader is not None or state.data.in_use.streams():
            moment = Moment(depth, Point.START)
            state.objects.rewind(saved, moment)
            if holder:
                source = state.data.source_for(holder.now(state.changes, source.given))
            elif source.given is not None and not saved.setup_may_differ:
                inner_loader.restore(saved, moment.table, source.built(), state.changes, state.reporter)
                source = state.data.source_for(source.given)
            self.enter(position, source)
        if not saved.setup_may_differ:
            state.data.require_same(saved)
        if holder:
            self._shared.append((source, holder))
        if holds_saved:
            state.data.resume_outer(saved)
        return source

    def go_back_to_iteration(self, depth: int) -> None:
        """Set the objects back to the start of the saved iteration of the loop at this depth. Collective."""
        assert self._saved is not None
        self._state.objects.rewind(self._saved, Moment(depth, Point.ITERATION))

    def begin_iteration(self, depth: int, *, may_hold_loops: bool) -> None:
        """Take the waypoint at the start of an iteration, just before the script's code there runs."""
        self._state.data.go_back_to(depth)
        if may_hold_loops:
            self._waypoints.take(Moment(depth, Point.ITERATION))
        else:
            self._waypoints.forget(Moment(depth, Point.ITERATION))

    def note_end(self, depth: int, number: int) -> None:
        """Take the waypoint at the end of a loop that another may follow in the same iteration."""
        if number < _MOST_ENDS:
            self._waypoints.take(Moment(depth, Point.END, number))

    def skip_inner_loop(self, position: LoopPosition, number: int) -> None:
        """Give the code after a loop that had ended, and so is empty now, what that loop had left. Collective."""
        moment = Moment(len(position.levels) - 1, Point.END, number)
        if self._saved and self._saved.has(moment.table):
            self.enter(position, None)
            self._state.objects.rewind(self._saved, moment)
            self.note_end(moment.depth, number)

    def keep_live(self, frame: FrameType, names: Set[str]) -> None:
        """Have the next checkpoint hold these variables of a frame, though it will not read them again."""
        self._state.changes.keep_live(frame, names)

    def complete(self) -> None:
        """Give everything the state of the save, if a restore is under way. Collective."""
        saved = self._saved
        if saved is None:
            return
        self._state.restore(saved)
        while self._shared:
            source, holder = self._shared.pop()
            source.go_on_with(holder.now(self._state.changes, source.given))
        self._saver.note_frozen(saved.live, saved.fingerprints)
        self._saved = None
        saved.loader.checkpoint.folder.close()  # Or memory could hold a third generation.
        self._state.reporter.live = True
        self._state.reporter.page[Slot.RESTORING] = 0

    def restore_loop_end(self, loop: int) -> LoopPosition | None:
        """Restore the state that an earlier loop ended with, if it was kept, and return its position. Collective."""
        assert self._saved is not None
        group = self._state.group
        beat = self._state.reporter.page.beat
        folder = DiskFolder(self._saved.run.checkpoints / check.loop_end_name(loop))
        try:
            manifest = group.on_first(folder.manifest)
        except Damaged:
            return None
        is_ours = manifest.run_id == self._saved.manifest.run_id
        if not is_ours or group.gather_any(select.check_own_files(folder, manifest, group, beat)):
            return None
        loader = CheckpointLoader(Checkpoint(folder, manifest, beat), group)
        ended = SavedState(loader, self._saved.run, self._state.reporter, allow_changes=["tracked"])
        self.note_setup()
        if files.outputs():
            self._state.objects.reset_setup(ended)
        self._state.restore(ended, is_earlier_loop=True)
        return unrecorded.position_in(ended)

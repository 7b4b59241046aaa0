"""Bring a rank to where its checkpoint was made, step by step as the script comes to that place."""

from __future__ import annotations

from resumer.checkpoint import check
from resumer.checkpoint.format.folder import DiskFolder
from resumer.checkpoint.reader import Checkpoint
from resumer.errors import Damaged
from resumer.ipc.status_page import Slot
from resumer.training.base.loader import CheckpointLoader
from resumer.training.base.position import LoopPosition
from resumer.training.base.saved import SavedState
from resumer.training.components.training_state import TrainingState
from resumer.training.data.base import Source
from resumer.training.restore import select
from resumer.training.save.saver import Saver
from resumer.training.state.changes import EPOCH, PASS


class Restorer:
    """All that the loop knows of restoring. The loop calls it on the training thread.

    A method that is collective needs the same call on every rank.
    """

    def __init__(self, state: TrainingState, saver: Saver, saved: SavedState | None) -> None:
        self._state = state
        self._saver = saver
        self._saved = saved
        """The checkpoint, until it is restored."""
        self._is_fresh = saved is None
        self.first_step = saved.manifest.step if saved else 0
        """The step that this attempt starts from."""
        self.saved_position = saved.position() if saved else None
        """Where the checkpoint that it starts from was made."""
        state.reporter.live = saved is None
        state.reporter.page[Slot.RESTORING] = int(saved is not None)

    def note_setup(self) -> None:
        """Record the set-up just before an outermost loop. What the script changes from here on is its state."""
        self._state.data.close()
        self._state.objects.note_setup()

    def enter(self, position: LoopPosition, saved: LoopPosition | None) -> None:
        """Begin an outermost loop. `saved` is given if the checkpoint was made in it. Collective.

        A checkpoint from between two passes is restored here. For one from inside an epoch's pass, the objects
        go back to the start of that epoch.
        """
        state = self._state
        if self._is_fresh:
            self._is_fresh = False
            self._saver.note_frozen(state.tracked.capture(state.tracked.common.values()))
            state.random.give_own_stream(position.step)
        if self._saved is None:
            return
        state.objects.reset_numbers(self._saved)
        if saved is None or saved.iteration is None:
            self._complete(self._saved)
        elif saved.epoch is not None:
            state.objects.rewind(self._saved, EPOCH)

    def begin_epoch(self, *, may_have_passes: bool) -> None:
        """Take the epoch's snapshot, just before the script's code at the start of the epoch runs."""
        self._state.data.close()
        self._state.objects.take_snapshot(EPOCH, wanted=may_have_passes)

    def begin_pass(self, position: LoopPosition, source: Source) -> None:
        """Bring the source to the position, and complete a restore that is under way. Collective."""
        state = self._state
        state.data.open(source, position)
        state.objects.take_snapshot(PASS)
        if self._saved is None:
            state.data.begin()
            return
        state.data.require_same(self._saved)
        if source.loader is not None or state.data.streams.living():
            state.objects.rewind(self._saved, PASS)
            state.objects.take_snapshot(PASS)
        self._complete(self._saved)

    def _complete(self, saved: SavedState) -> None:
        self._state.restore(saved)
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
        self._state.restore(ended, is_earlier_loop=True)
        return ended.position()

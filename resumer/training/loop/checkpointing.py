"""All that the loop knows of saving and restoring.

The loop calls these on the training thread. A method that is collective needs the same call on every rank.
"""

from __future__ import annotations

from typing import Any, Protocol

from resumer.training.base.position import LoopPosition
from resumer.training.coordination.barrier import Verdict
from resumer.training.data.base import Source

__all__ = ["Restoring", "Saving", "Verdict"]


class Restoring(Protocol):
    first_step: int
    """The step that this attempt starts from."""
    saved_position: LoopPosition | None
    """Where the checkpoint that it starts from was made."""

    def note_setup(self) -> None:
        """An outermost loop is about to begin. What the script changes from here on is its state."""

    def enter(self, position: LoopPosition, saved: LoopPosition | None) -> None:
        """Collective. That loop begins. `saved` is given if the checkpoint was made in it."""

    def begin_epoch(self, *, may_have_passes: bool) -> None:
        """The script's code at the start of an epoch is about to run."""

    def begin_pass(self, position: LoopPosition, source: Source) -> None:
        """Collective. Bring the source to the position, and complete a restore that is under way."""

    def restore_loop_end(self, loop: int) -> LoopPosition | None:
        """Collective. Restore the state that an earlier loop ended with, if it was kept."""


class Saving(Protocol):
    @property
    def has_stopped(self) -> bool:
        """The checkpoint of a stop is committed. What the script has trained since was for the proof alone."""

    @property
    def script_saw_stop(self) -> bool:
        """Whether a stop signal has reached a handler of the script's own, or the stop is saved already."""

    def loop_entered(self, position: LoopPosition, *, resumed: bool) -> None:
        """`resumed`: the checkpoint was made in this loop."""

    def align(self, position: LoopPosition) -> None:
        """Collective, between two passes. Agree on the step, if the ranks' data was uneven."""

    def before_fetch(self, position: LoopPosition, source: Source) -> None:
        """Capture the state if a save may happen at this boundary."""

    def after_fetch(self, position: LoopPosition, batch: Any) -> bool:
        """Vote, and save if the ranks agree to. Returns whether training goes on."""

    def begin_iteration(self) -> None: ...

    def leave_iteration(self) -> bool:
        """The iteration is left early. Returns whether an optimizer has stepped in it. Never waits."""

    def state_changed(self) -> None:
        """Code of the script's has run outside an iteration."""

    def request(self, *, wait: bool) -> None:
        """Save at the next boundary."""

    def finish(self, position: LoopPosition, *, patient: bool, explicit: bool) -> Verdict:
        """Meet the other ranks at the end of an outermost loop, and save if all come.

        A rank that is not `patient` gives up after a while. `explicit`: the script called `run.save()`.
        """

    def keep_loop_end(self, loop: int) -> None:
        """Another loop follows this one, so a resume will need the state that it ended with."""

    def abandon(self) -> None:
        """Tell the other ranks that this one will not come. Never waits."""

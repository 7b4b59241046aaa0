"""All that the loop knows of saving and restoring."""

from __future__ import annotations

from typing import Any, Protocol

from resumer.training.coordination.barrier import Verdict
from resumer.training.data.base import Source
from resumer.training.position import LoopPosition

__all__ = ["Checkpointer", "Verdict"]


class Checkpointer(Protocol):
    """Called on the training thread. A method that is collective needs the same call on every rank."""

    first_step: int
    """The step that this attempt starts from."""
    saved_position: LoopPosition | None
    """Where the checkpoint that it starts from was made."""

    @property
    def script_saw_stop(self) -> bool:
        """Whether a stop signal has reached a handler of the script's own, or the stop is saved already."""

    # Restoring

    def enter(self, position: LoopPosition, saved: LoopPosition | None) -> None:
        """Collective. An outermost loop begins. `saved` is given if the checkpoint was made in this one."""

    def begin_epoch(self, *, may_have_passes: bool) -> None:
        """The script's code at the start of an epoch is about to run."""

    def begin_pass(self, position: LoopPosition, source: Source) -> None:
        """Collective. Bring the source to the position, and complete a restore that is under way."""

    def keep_loop_end(self, loop: int) -> None:
        """Another loop follows this one, so a resume will need the state that it ended with."""

    def restore_loop_end(self, loop: int) -> LoopPosition | None:
        """Collective. Restore that state, if it was kept."""

    # Saving

    def before_fetch(self, position: LoopPosition, source: Source) -> bool:
        """Capture the state if a save may happen at this boundary. Returns whether training goes on."""

    def after_fetch(self, position: LoopPosition, batch: Any) -> bool:
        """Vote, and save if the ranks agree to. Returns whether training goes on."""

    def begin_iteration(self, position: LoopPosition) -> None: ...

    def optimizer_stepped(self, position: LoopPosition) -> None:
        """It ends the process by `SystemExit` if that was the step for the proof."""

    def iteration_ended(self, position: LoopPosition) -> None:
        """As `optimizer_stepped`."""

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

    def abandon(self) -> None:
        """Tell the other ranks that this one will not come. Never waits."""

"""The points at which checks, and other work beside training, look into the loop."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from resumer.training.base.component import Capture
from resumer.training.base.position import LoopPosition


class Observer:
    """Has a hook for each point of the loop, which does nothing until a subclass overrides it.

    The hooks are called on the training thread of every rank. An observer gives its findings to the reporter.
    """

    def loop_reached(self) -> None:
        """Called when the script comes to an outermost loop, even to one that an earlier attempt has ended."""

    def loop_entered(self) -> None:
        """Called when an outermost loop begins, before any state is restored."""

    def objects_named(self) -> None:
        """Called when a loop inside another begins with new models or optimizers, before they are restored."""

    def at_boundary(self) -> None:
        """Called between two iterations, except in the step that is made only for the proof."""

    def saving(self, capture: Capture) -> None:
        """Called once the ranks have agreed to save this capture. An observer may add to its notes."""

    def iteration_begins(self, position: LoopPosition, batch: Any) -> None:
        """Called before the script gets the batch."""

    def share_begins(self, rank: int, batch: Any) -> None:
        """Called before the script gets a logical rank's batch."""

    def logged(self, values: Mapping[str, Any]) -> None:
        """Called with the values that the script logs inside an iteration."""

    def any_optimizer_stepped(self, optimizer: Any) -> None:
        """Called after every optimizer's step, wherever it is."""

    def optimizer_stepped(self, position: LoopPosition) -> None:
        """Called after an optimizer's step inside a loop, once the restore is complete."""

    def stray_step(self, optimizer: Any) -> None:
        """Called when an optimizer has stepped outside any iteration."""

    def iteration_ended(self, position: LoopPosition) -> None:
        """Called after the loop's body."""

    def pass_ended(self) -> None:
        """Called at the end of a pass."""

    def loop_ended(self) -> None:
        """Called when an outermost loop has run to its end, before its final save."""

    def exiting(self) -> None:
        """Called as the process exits, before the last records are written."""

    # Only `resumer verify` changes the course of the loop.

    epoch_batches: int | None = None
    """The length to which it cuts each epoch, for a framework that has to know beforehand."""

    def cuts(self, position: LoopPosition) -> bool:
        """Return whether to end the pass here, ahead of its data."""
        return False


class Observers:
    """One rank's observers, in the order in which they are called."""

    def __init__(self) -> None:
        self._all: list[Observer] = []

    def add(self, *observers: Observer) -> None:
        self._all += observers

    def __iter__(self) -> Iterator[Observer]:
        return iter(self._all)

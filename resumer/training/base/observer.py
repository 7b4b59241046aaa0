"""The points at which checks, and other work beside training, look into the loop."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from resumer.training.base.component import Capture
from resumer.training.base.position import LoopPosition


class Observer:
    """Does nothing. Called on the training thread of every rank. It gives its findings to the reporter."""

    def loop_entered(self) -> None:
        """An outermost loop begins. No state is restored yet."""

    def at_boundary(self) -> None:
        """Not in the step for the proof."""

    def saving(self, capture: Capture) -> None:
        """The ranks have agreed to save this. An observer may add to its notes."""

    def iteration_begins(self, position: LoopPosition, batch: Any) -> None:
        pass

    def share_begins(self, rank: int, batch: Any) -> None:
        """Of a logical rank."""

    def logged(self, values: Mapping[str, Any]) -> None:
        pass

    def optimizer_stepped(self, position: LoopPosition) -> None:
        """Inside a loop, once the restore is complete."""

    def stray_step(self, optimizer: Any) -> None:
        """An optimizer has stepped outside any iteration."""

    def iteration_ended(self, position: LoopPosition) -> None:
        pass

    def pass_ended(self) -> None:
        pass

    # Only `resumer verify` steps in.

    epoch_batches: int | None = None
    """The length to which it cuts each epoch, for a framework that has to know beforehand."""

    def cuts(self, position: LoopPosition) -> bool:
        """Whether to end the pass here, ahead of its data."""
        return False


class Observers:
    """All of one rank's, in the order in which they are called."""

    def __init__(self) -> None:
        self._all: list[Observer] = []

    def add(self, *observers: Observer) -> None:
        self._all += observers

    def __iter__(self) -> Iterator[Observer]:
        return iter(self._all)

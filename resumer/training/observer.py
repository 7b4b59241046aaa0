"""The points at which checks look into the loop. They watch, and only `resumer verify` ever steps in."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from resumer.training.position import LoopPosition


class Observer:
    """Does nothing. Called on the training thread of every rank."""

    epoch_batches: int | None = None
    """The length to which it cuts each epoch, for a framework that has to know beforehand."""

    def loop_entered(self) -> None:
        pass

    def cuts(self, position: LoopPosition) -> bool:
        """Whether to end the pass here, ahead of its data."""
        return False

    def iteration_begins(self, batch: Any) -> None:
        pass

    def share_begins(self, rank: int, batch: Any) -> None:
        pass

    def logged(self, values: Mapping[str, Any]) -> None:
        pass

    def iteration_ends(self) -> None:
        pass

    def pass_ends(self) -> None:
        pass

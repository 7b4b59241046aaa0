"""The points at which `resumer verify` looks into the loop. In an ordinary run they do nothing."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


class Observer:
    def loop_entered(self) -> None:
        pass

    def cuts(self, epoch: int | None, turn: int | None) -> bool:
        """Whether to end the epoch here, ahead of its data."""
        return False

    def turn_begins(self, batch: Any) -> None:
        pass

    def share_begins(self, rank: int, batch: Any) -> None:
        pass

    def logged(self, values: Mapping[str, Any]) -> None:
        pass

    def turn_ends(self) -> None:
        pass

    def pass_ends(self) -> None:
        pass

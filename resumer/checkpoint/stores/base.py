"""What the stores have in common: the draft that ranks write into, and the error of a superseded writer."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Protocol

from resumer.checkpoint.format.manifest import FileEntry
from resumer.errors import Refused


class Superseded(Refused):
    def __init__(
        self, text: str = "a later attempt has taken over this run, so this one ends without saving."
    ) -> None:
        super().__init__(text)


class Draft(Protocol):
    """A checkpoint in the making, which the ranks write into."""

    def place_for(self, name: str) -> Path:
        """Return where to write this file."""

    def link(self, source: Any, entry: FileEntry, *, thorough: bool) -> bool:
        """Share a file with an earlier checkpoint of this store, if that is possible."""

"""What all stores have in common: the draft that becomes a checkpoint, and the error of a superseded writer."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from resumer.checkpoint.format.folder import Folder
from resumer.checkpoint.format.manifest import FileEntry, Manifest
from resumer.errors import Refused


class Superseded(Refused):
    def __init__(
        self, text: str = "a later attempt has taken over this run, so this one ends without saving."
    ) -> None:
        super().__init__(text)


class Draft(Protocol):
    """A checkpoint in the making, which the ranks write into."""

    def add(self, source: Folder, entries: Sequence[FileEntry]) -> None:
        """Copy these files from a checkpoint in any store. Raises Damaged unless every byte holds."""

    def commit(self, manifest: Manifest) -> Folder:
        """Finish it, once it has all its files. It replaces an earlier checkpoint of its step. Raises Superseded."""

    def abort(self) -> None: ...

    def place_for(self, name: str) -> Path:
        """Return where to write this file."""

    def link(self, source: Any, entry: FileEntry, *, thorough: bool) -> bool:
        """Share a file with an earlier checkpoint of this store, if that is possible."""

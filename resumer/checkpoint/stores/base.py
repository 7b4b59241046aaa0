"""What all stores have in common. A checkpoint is whole from the moment that its store lists it."""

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
    """A checkpoint in the making."""

    def add(self, source: Folder, entries: Sequence[FileEntry]) -> None:
        """Copy these files from a checkpoint in any store. Raises Damaged unless every byte holds."""

    def commit(self, manifest: Manifest) -> Folder:
        """Once it has all the files. It replaces an earlier checkpoint of its step. Raises Superseded."""

    def abort(self) -> None: ...


class LocalDraft(Draft, Protocol):
    """One that the ranks write into."""

    def place_for(self, name: str) -> Path:
        """Where to write this file."""

    def link(self, source: Any, entry: FileEntry, *, thorough: bool) -> bool:
        """Share a file with an earlier checkpoint of this store, if that is possible."""


class Store(Protocol):
    """One writer's access to a run's checkpoints."""

    def fence(self) -> object:
        """Become the one writer. From here on no earlier one can commit or delete. Raises Superseded."""

    def begin(self, serial: int, step: int) -> Draft:
        """All who give the same numbers work on one draft."""

    def list(self) -> Sequence[Folder]:
        """Newest first."""

    def delete(self, folder: Any) -> None:
        """One of those that `list` gave. Raises Superseded."""

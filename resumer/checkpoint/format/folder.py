"""The files of one checkpoint, wherever they are."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from resumer.checkpoint.format import manifest as manifests
from resumer.checkpoint.format.manifest import Manifest
from resumer.errors import Damaged
from resumer.rundir import files


class Folder:
    """Each store has a subclass. Nothing in it is checked yet."""

    name: str
    step: int
    is_in_memory = False
    is_local = True
    """Whether it is on this host, whose page cache serves all processes."""

    def open(self, name: str) -> BinaryIO:
        """Open one of its files, with a position of its own. Raises FileNotFoundError."""
        raise NotImplementedError

    def manifest(self) -> Manifest:
        """Read and check the manifest. Raises Damaged."""
        try:
            with self.open(manifests.NAME) as file:
                return manifests.checked(files.parse_json(file.read(), manifests.NAME), self)
        except FileNotFoundError:
            raise Damaged(f"{manifests.NAME} is missing") from None

    def close(self) -> None:
        """Let go of what this process holds of it."""


@dataclass(frozen=True)
class DiskFolder(Folder):
    path: Path
    step: int = -1
    """As its name says, if it does."""

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.path.name

    @property
    def is_local(self) -> bool:  # type: ignore[override]
        return files.is_local(self.path)

    def __str__(self) -> str:
        return str(self.path)

    def open(self, name: str) -> BinaryIO:
        return files.open_plain(self.path / name)

    def manifest(self) -> Manifest:
        manifest = manifests.read(self.path)
        if self.step not in (-1, manifest.step):
            raise Damaged(f"{manifests.NAME} is misplaced: it is of step {manifest.step}")
        return manifest

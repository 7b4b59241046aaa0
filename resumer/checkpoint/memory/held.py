"""Files in memory that have no name, so that nothing is left of them once their last process has gone."""

from __future__ import annotations

import os
import tempfile
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from resumer.checkpoint.format import manifest as manifests
from resumer.checkpoint.format.folder import Folder
from resumer.checkpoint.format.manifest import FileEntry

MOUNT = "/dev/shm"


class HeldFile:
    """It owns the descriptor."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.close = weakref.finalize(self, os.close, descriptor)
        self.close.atexit = False
        _OPEN.add(self)

    @classmethod
    def new(cls) -> HeldFile:
        with tempfile.TemporaryFile(dir=MOUNT) as file:
            return cls(os.dup(file.fileno()))

    @property
    def path(self) -> Path:
        """A path for the file. Each process that opens it has a position of its own."""
        return Path(f"/proc/self/fd/{self.descriptor}")


_OPEN: weakref.WeakSet[HeldFile] = weakref.WeakSet()
# A loader's worker would otherwise keep the generation alive that was open when it was forked.
os.register_at_fork(after_in_child=lambda: [file.close() for file in list(_OPEN)])


@dataclass
class Generation(Folder):
    """A checkpoint in memory: those of its files that are on this node."""

    name: str
    step: int
    files: dict[str, HeldFile] = field(default_factory=dict)
    entries: dict[str, FileEntry] = field(default_factory=dict)
    """Of all files but the manifest."""

    is_in_memory = True

    @property
    def committed(self) -> bool:
        """Whether it has its manifest, which comes after every node has got all its files."""
        return manifests.NAME in self.files

    def __str__(self) -> str:
        return f"step {self.step} in memory"

    def open(self, name: str) -> BinaryIO:
        if name not in self.files:
            raise FileNotFoundError(name)
        return self.files[name].path.open("rb")

    def close(self) -> None:
        for file in self.files.values():
            file.close()

"""Files in memory that have no name, so that nothing is left of them once their last process has gone."""

from __future__ import annotations

import os
import tempfile
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from resumer.rundir import files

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

    def open(self, mode: str = "rb") -> BinaryIO:
        """With a position of its own."""
        return open(f"/proc/self/fd/{self.descriptor}", mode)  # type: ignore[return-value]


_OPEN: weakref.WeakSet[HeldFile] = weakref.WeakSet()
# A loader's worker would otherwise keep the generation alive that was open when it was forked.
os.register_at_fork(after_in_child=lambda: [each.close() for each in list(_OPEN)])


@dataclass
class HeldFolder:
    """Stands in for a checkpoint's folder. It has those of the files that are on this node."""

    name: str
    step: int
    files: dict[str, HeldFile] = field(default_factory=dict)

    def close(self) -> None:
        for file in self.files.values():
            file.close()


Folder = Path | HeldFolder


def open_in(folder: Folder, name: str) -> BinaryIO:
    if isinstance(folder, Path):
        return files.open_plain(folder / name)
    if name not in folder.files:
        raise FileNotFoundError(name)
    return folder.files[name].open()

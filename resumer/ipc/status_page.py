"""A page of memory that a rank shares with its node's supervisor.

The supervisor needs each rank's progress many times a second. A mapped file on the node's own disk costs
the rank one store, and keeps that traffic off the shared file system.
"""

from __future__ import annotations

import enum
import mmap
import os

ENV_FOLDER = "RESUMER_BOARD"
ENV_ATTEMPT = "RESUMER_ATTEMPT"

STOPPED_STATUS = 75
"""The exit status of a process that saved and stopped: EX_TEMPFAIL, "try again later"."""


class Slot(enum.IntEnum):
    PID = 0
    ARMED = 1
    """The script has called `resumer.start`, so it reads STOP."""
    STOP = 2
    """Written by the supervisor."""
    SIGNAL = 3
    """A stop signal that the rank itself received."""
    STEP = 4
    BEATS = 5
    """Counts turns, replayed batches and blocks of checkpoint I/O."""
    MOVES = 6
    """Counts the times that the main thread was seen in a new place."""
    TICKS = 7
    """Counts up while the process is scheduled at all."""
    LOOPING = 8
    """A loop was entered and has not ended."""
    SAVING = 9
    OUTCOME = 10
    WRITING = 11
    """The part of SAVING in which the rank waits for storage, and not for other ranks."""


class Outcome(enum.IntEnum):
    NONE = 0
    FINISHED = 1
    STOPPED = 2
    RAISED = 3
    REFUSED = 4


class RankStatus:
    SIZE = 8 * len(Slot)

    def __init__(self, folder: str | None = None, local_rank: int = 0) -> None:
        """With no folder, a private board that nobody reads."""
        self.path = os.path.join(folder, str(local_rank)) if folder else None
        if self.path:
            descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)
            try:
                os.ftruncate(descriptor, self.SIZE)
                self._slots = memoryview(mmap.mmap(descriptor, self.SIZE)).cast("q")
            finally:
                os.close(descriptor)
        else:
            self._slots = memoryview(bytearray(self.SIZE)).cast("q")

    @classmethod
    def of_this_rank(cls) -> RankStatus:
        return cls(os.environ.get(ENV_FOLDER), int(os.environ.get("LOCAL_RANK", 0)))

    def __getitem__(self, slot: Slot) -> int:
        return self._slots[slot]

    def __setitem__(self, slot: Slot, value: int) -> None:
        self._slots[slot] = value

    def beat(self) -> None:
        self._slots[Slot.BEATS] += 1

    @property
    def error_file(self) -> str:
        return f"{self.path}.error"

    @property
    def stack_file(self) -> str:
        return f"{self.path}.stack"

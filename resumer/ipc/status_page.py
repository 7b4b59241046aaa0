"""A page of memory that a rank shares with its node's supervisor.

The supervisor needs each rank's progress many times a second. A mapped file in the node's memory costs
the rank one store, and keeps that traffic off the shared file system.
"""

from __future__ import annotations

import contextlib
import enum
import mmap
import os

ENV_FOLDER = "RESUMER_BOARD"
ENV_ATTEMPT = "RESUMER_ATTEMPT"
ENV_SCRATCH = "RESUMER_SCRATCH"
ENV_ATTACH = "RESUMER_ATTACH"
"""Set for a user's own script. `resumer.pth` names it too."""
ENV_PAGE = "RESUMER_PAGE"
"""In such a script: the name of the rank's page. Otherwise that is its local rank."""
ENV_ARGUMENTS = "RESUMER_ARGUMENTS"
"""In such a script: the rank's arguments as the run records them, in JSON."""
MEMORY = "/dev/shm"

VERSION = 6
"""Of all that a supervisor and its ranks share. They may run in different environments."""

MAX_ERROR_CHARS = 20_000

STOPPED_STATUS = 75
"""The exit status of a process that saved and stopped: EX_TEMPFAIL, "try again later"."""


class Slot(enum.IntEnum):
    """The numbers on the page."""

    PID = 0
    ARMED = 1
    """The script has called `resumer.start`, so it reads STOP."""
    STOP = 2
    """Written by the supervisor."""
    SIGNAL = 3
    """A stop signal that the rank itself received."""
    STEP = 4
    BEATS = 5
    """Counts iterations, replayed batches and blocks of checkpoint I/O."""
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
    RESTORING = 12
    """A checkpoint was selected, and the script has not yet reached the point where it was saved."""
    COLLECTIVES = 13
    """How many the rank has entered. Updated while it makes no step."""
    NAMESPACE = 14
    """The namespace in which PID holds. A container may have one of its own."""
    MAY_RELAX = 15
    """The kernels are strictly deterministic only by default."""
    SAVED_BEFORE_GAP = 16
    """While the script is in a long stretch with no boundary: the step whose checkpoint a stop can make do with."""
    EXITED = 17
    """This and the next two are written by the keeper of an attached rank."""
    EXIT_STATUS = 18
    RELEASED = 19
    """The training is complete, and the script goes on."""
    DEBUGGING = 20
    """The rank has the user's terminal, so its standing still is no hang."""


class Outcome(enum.IntEnum):
    """How a rank's script ended."""

    NONE = 0
    FINISHED = 1
    STOPPED = 2
    RAISED = 3
    REFUSED = 4
    BAD_NODE = 5
    DAMAGED = 6
    NOT_DETERMINISTIC = 7
    LOOKED = 8
    """The rank has found training loops that are new. Their record stands in place of an error."""
    DIVERGED = 9
    DIVERGED_HERE = 10
    """The evidence points at this rank."""
    DIVERGED_AGAIN = 11


class RankStatus:
    """One rank's page, indexed by `Slot`. Any thread may read or write it."""

    SIZE = 8 * len(Slot)

    def __init__(self, folder: str | None = None, name: int | str = 0) -> None:
        """Map the page. With no folder it is a private one, which nobody reads."""
        self.path = os.path.join(folder, str(name)) if folder else None
        self.error: str | None = None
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
        return cls(os.environ.get(ENV_FOLDER), os.environ.get(ENV_PAGE) or os.environ.get("LOCAL_RANK", 0))

    def __getitem__(self, slot: Slot) -> int:
        return self._slots[slot]

    def __setitem__(self, slot: Slot, value: int) -> None:
        self._slots[slot] = value

    @property
    def stopping(self) -> bool:
        return bool(self[Slot.SIGNAL] or self[Slot.STOP])

    def beat(self) -> None:
        self._slots[Slot.BEATS] += 1

    def fail(self, outcome: Outcome, error: str) -> None:
        """End the attempt as a failure, with this text."""
        self.error = error
        if self.path:
            with contextlib.suppress(OSError), open(self.error_file, "w", errors="replace") as file:
                file.write(error[-MAX_ERROR_CHARS:])
        self[Slot.OUTCOME] = outcome

    @property
    def error_file(self) -> str:
        return f"{self.path}.error"

    @property
    def log_pipe(self) -> str:
        return f"{self.path}.log"

    @property
    def stack_file(self) -> str:
        return f"{self.path}.stack"

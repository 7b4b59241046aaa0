"""Carry a rank's output to its log, so that a `print` never waits for the shared file system."""

from __future__ import annotations

import contextlib
import os
import queue
import select
import threading
import time
from pathlib import Path

from resumer.ipc.processes import wait_until
from resumer.rundir import files

_PIECE = 65536
_MOST_PIECES = 100_000
_TAIL = 32768


class RankLog:
    """The rank writes into a pipe that never ends. One thread empties that into memory, and another writes the file.

    `echo` is a descriptor that gets the output too.
    """

    def __init__(self, pipe: int, file: Path, echo: int | None = None) -> None:
        self._pipe = pipe
        self._file = file
        self._echo = echo
        self._pieces: queue.Queue[bytes] = queue.Queue(_MOST_PIECES)
        self._tail = b""
        self._reading = threading.Lock()
        self._open = True
        for work in (self._read, self._write):
            threading.Thread(target=work, name="resumer-log", daemon=True).start()

    def tail(self) -> str:
        """Return the last that the rank has printed by now."""
        self._take()
        return self._tail.decode(errors="replace")

    def drain(self) -> None:
        """Wait until all that is in the file, unless the file system has stalled for good."""
        self._take()
        wait_until(lambda: not self._pieces.unfinished_tasks, files.CACHE_SECONDS / 2, pause=0.005)

    def close(self) -> None:
        self._open = False

    def _take(self) -> None:
        with self._reading:
            for _ in range(32):  # More than the pipe holds
                if not select.select([self._pipe], [], [], 0)[0]:
                    return
                piece = os.read(self._pipe, _PIECE)
                self._pieces.put(piece)
                self._tail = (self._tail + piece)[-_TAIL:]

    def _read(self) -> None:
        while self._open:
            select.select([self._pipe], [], [], 1)
            self._take()
        os.close(self._pipe)
        self._pieces.put(b"")

    def _write(self) -> None:
        pieces = [b"\n"]
        while pieces[-1]:  # An empty one is the last.
            pieces = [self._pieces.get(), *(self._pieces.get() for _ in range(self._pieces.qsize()))]
            if any(pieces):
                with contextlib.suppress(OSError), self._file.open("ab") as file:
                    file.writelines(pieces)
            if self._echo is not None:
                with contextlib.suppress(OSError), open(self._echo, "wb", closefd=False) as file:
                    file.writelines(pieces)
            for _ in pieces:
                self._pieces.task_done()
            time.sleep(0.05)  # Each close is a round trip to the server, and shows the lines to other hosts.

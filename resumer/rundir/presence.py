"""Whether the process that carries a run is still there, where no scheduler can say so."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from pathlib import Path

from resumer.ipc.processes import birth
from resumer.rundir.layout import RunDir
from resumer.rundir.records import Process

TOUCH_SECONDS = 30
STALE_SECONDS = 300


def of(pid: int) -> Process:
    return Process(os.uname().nodename, pid, birth(pid) or "")


def alive(run: RunDir, process: Process | None) -> bool:
    if process is None:
        return False
    if process.host == os.uname().nodename:
        return birth(process.pid) == process.born
    return was_touched(run)


def was_touched(run: RunDir, seconds: float = STALE_SECONDS) -> bool:
    return time.time() - (run.path / "submission.json").stat().st_mtime < seconds


def keep_showing(run: RunDir) -> None:
    """Keep touching the submission's file. Other hosts cannot see this process, so they go by that file's age."""
    keep_touching(run.path / "submission.json", TOUCH_SECONDS)


def keep_touching(path: Path, seconds: float) -> threading.Event:
    """Touch a file every so often, until the event that is returned is set."""
    done = threading.Event()

    def touch() -> None:
        while not done.wait(seconds):
            with contextlib.suppress(OSError):
                os.utime(path)

    threading.Thread(target=touch, name="resumer-presence", daemon=True).start()
    return done

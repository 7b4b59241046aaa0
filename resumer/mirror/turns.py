"""Let one process at a time send a run to its mirror: the lead, or an evaluation that has ended.

A second sender would sweep away the chunks of the first one's unfinished commit. Jobs are killed while they send, so
the holder keeps touching the lock, and one that is no longer touched is broken.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from resumer.errors import Damaged
from resumer.rundir import files, presence, typed
from resumer.rundir.layout import RunDir
from resumer.rundir.records import Process

TOUCH_SECONDS = 5
STALE_SECONDS = 45


@contextlib.contextmanager
def turn(run: RunDir) -> Iterator[None]:
    """Wait for the run's lock, and hold it."""
    path = run.path / ".mirror.lock"
    while not _take(path):
        with contextlib.suppress(FileNotFoundError):
            if _is_abandoned(run, path):
                path.unlink()
        time.sleep(0.1)
    released = threading.Event()
    threading.Thread(target=_keep_touching, args=(path, released), daemon=True).start()
    try:
        yield
    finally:
        released.set()
        path.unlink(missing_ok=True)


def _take(path: Path) -> bool:
    try:
        with path.open("x") as file:
            file.write(typed.dumps(presence.of(os.getpid())))
    except FileExistsError:
        return False
    return True


def _is_abandoned(run: RunDir, path: Path) -> bool:
    with contextlib.suppress(Damaged):  # Its holder has yet to write it.
        holder = typed.read(path, Process)
        if holder and holder.host == os.uname().nodename and not presence.alive(run, holder):
            return True
    with files.open_plain(path) as file:
        return time.time() - os.fstat(file.fileno()).st_mtime > STALE_SECONDS


def _keep_touching(path: Path, released: threading.Event) -> None:
    while not released.wait(TOUCH_SECONDS):
        with contextlib.suppress(OSError):
            os.utime(path)

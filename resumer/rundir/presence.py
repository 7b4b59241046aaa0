"""Who works on a run, as seen from any host: signs of life where no scheduler can tell, and two locks.

A lock is a file that is created exclusively. `flock` is missing on some cluster file systems, and on others (Lustre
with localflock) it succeeds on every node at once. A lock is broken if it is old, or its holder has died on this host.
"""

from __future__ import annotations

import contextlib
import math
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from resumer.errors import Damaged, ResumerError
from resumer.ipc.processes import birth, wait_until
from resumer.rundir import files
from resumer.rundir.layout import RunDir
from resumer.rundir.records import Process

TOUCH_SECONDS = 30
STALE_SECONDS = 300

START_STALE_SECONDS = 600
START_WAIT_SECONDS = 120
SENDER_TOUCH_SECONDS = 5
SENDER_STALE_SECONDS = 45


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


@contextlib.contextmanager
def lock_for_start(run_path: Path) -> Iterator[None]:
    """Be the one process that starts this run."""
    # Beside the run, not in it: --fresh moves the directory away while it holds the lock.
    path = run_path.with_name(f".{run_path.name}.lock")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not wait_until(lambda: _take_lock(path, START_STALE_SECONDS), START_WAIT_SECONDS, pause=0.05):
        raise ResumerError(f"another process is starting {run_path}. If none is, delete {path}.")
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def lock_for_sending(run_path: Path) -> Iterator[None]:
    """Be the one process that sends this run to its mirror: the lead, or an evaluation that has ended.

    A second sender would sweep away the chunks of the first one's unfinished commit. Jobs are killed while they send,
    so the holder keeps touching the lock.
    """
    path = run_path / ".mirror.lock"
    wait_until(lambda: _take_lock(path, SENDER_STALE_SECONDS), math.inf, pause=0.1)
    released = keep_touching(path, SENDER_TOUCH_SECONDS)
    try:
        yield
    finally:
        released.set()
        path.unlink(missing_ok=True)


def _take_lock(path: Path, stale_seconds: float) -> bool:
    """Try once. If the lock is held but abandoned, free it for the next try."""
    with contextlib.suppress(FileExistsError), path.open("x") as file:
        file.write(files.record_text(of(os.getpid())))
        return True
    with contextlib.suppress(FileNotFoundError):
        if _is_abandoned(path, stale_seconds):
            path.unlink()
    return False


def _is_abandoned(path: Path, stale_seconds: float) -> bool:
    with contextlib.suppress(Damaged):  # Its holder has yet to write it.
        holder = files.read_record(path, Process)
        if holder and holder.host == os.uname().nodename and birth(holder.pid) != holder.born:
            return True
    with files.open_plain(path) as file:
        return time.time() - os.fstat(file.fileno()).st_mtime > stale_seconds

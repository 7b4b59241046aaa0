"""One process at a time may start a run.

The lock is a file that is created exclusively. `flock` is missing on some cluster file systems, and on
others (Lustre with localflock) it succeeds on every node at once.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from resumer.errors import ResumerError

STALE_SECONDS = 600
WAIT_SECONDS = 120


@contextlib.contextmanager
def starting(run_path: Path) -> Iterator[None]:
    from filelock import SoftFileLock, Timeout

    # Beside the run, not in it: --fresh moves the directory away while it holds the lock.
    path = run_path.with_name(f".{run_path.name}.lock")
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileNotFoundError):
        if time.time() - path.stat().st_mtime > STALE_SECONDS:
            path.unlink()
    lock = SoftFileLock(path, timeout=WAIT_SECONDS)
    try:
        lock.acquire()
    except Timeout:
        raise ResumerError(f"another process is starting {run_path}. If none is, delete {path}.") from None
    try:
        yield
    finally:
        lock.release()

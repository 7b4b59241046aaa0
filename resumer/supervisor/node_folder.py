"""A folder in the node's memory, for the ranks' status pages. TMPDIR may be on a shared file system."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import os
import shutil
import tempfile
import time
from collections.abc import Iterator

MEMORY = "/dev/shm"
LEAST_FREE_BYTES = 1024**2


def why_not_in_memory() -> str | None:
    """A process that writes to a mapped file on a full file system dies of SIGBUS."""
    if os.access(MEMORY, os.W_OK) and shutil.disk_usage(MEMORY).free < LEAST_FREE_BYTES:
        return f"{MEMORY} is full on {os.uname().nodename}, and loader workers need room there. Free some."
    return None


@contextlib.contextmanager
def in_memory() -> Iterator[str]:
    """Before and after, it removes those that killed supervisors of this user have left."""
    prefix = f"resumer-{os.getuid()}-"
    _remove_abandoned(prefix)
    parent = MEMORY if os.access(MEMORY, os.W_OK) and not why_not_in_memory() else None
    with (
        tempfile.TemporaryDirectory(prefix=prefix, dir=parent, ignore_cleanup_errors=True) as folder,
        _locked(folder) if parent else contextlib.nullcontext(),
    ):
        yield folder
    _remove_abandoned(prefix)


def _remove_abandoned(prefix: str) -> None:
    for old in glob.glob(f"{MEMORY}/{prefix}*"):
        with contextlib.suppress(OSError):
            # A new one is not locked at once, but stays empty until it is.
            if os.listdir(old) or time.time() - os.stat(old).st_mtime > 10:
                with _locked(old):
                    shutil.rmtree(old)


@contextlib.contextmanager
def _locked(folder: str) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)

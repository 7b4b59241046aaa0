"""Report how a rank ends that has no supervisor: its exit status, and resumer's own errors."""

from __future__ import annotations

import ctypes
import os
import sys
from pathlib import Path
from types import TracebackType

from resumer.errors import ResumerError, explained
from resumer.patches import base


def record_exit_status(path: Path) -> base.Undo:
    """Have the status appended to this file at exit. Do nothing where the C library has no `on_exit`.

    Python does not show the status to its exit hooks. glibc's `on_exit` calls a function with the status and one
    pointer. `fputc` takes just those two, so the status is appended as one byte, after the interpreter has gone.
    """
    libc = ctypes.CDLL(None)
    libc.fopen.restype = ctypes.c_void_p
    stream = ctypes.c_void_p(libc.fopen(os.fsencode(path), b"ae")) if hasattr(libc, "on_exit") else None
    if not stream:
        return lambda: None
    libc.on_exit(libc.fputc, stream)
    descriptor = libc.fileno(stream)

    def undo() -> None:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), descriptor, inheritable=False)

    os.register_at_fork(after_in_child=undo)
    return undo


def print_errors_plainly() -> base.Undo:
    """Print resumer's own errors as a message, without a traceback."""
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        known = explained(error)
        if isinstance(known, ResumerError):
            print(f"error: {known}", file=sys.stderr)
        else:
            previous(kind, error, frames)

    return base.replace(sys, "excepthook", hook)

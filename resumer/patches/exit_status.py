"""Record the exit status of a rank that has no supervisor. Python does not show that to its exit hooks.

glibc's `on_exit` calls a function with the status and one pointer. `fputc` takes just those two, so the
status is appended to a file as one byte, after the interpreter has gone.
"""

from __future__ import annotations

import ctypes
import os
from pathlib import Path

from resumer.patches import base


def install(path: Path) -> base.Undo:
    """Have the status appended to this file at exit. Do nothing where the C library has no `on_exit`."""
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

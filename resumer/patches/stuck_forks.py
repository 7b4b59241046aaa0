"""Start a loader worker again if it is stuck inside `fork`.

After a collective, gloo's thread may enter Python to let go of a tensor, and takes a lock of the interpreter
for that. Before Python 3.12, a child that is forked in that moment waits for the lock for ever, and its
rank for the child. Workers are forked right after collectives, at the start of every pass.
"""

from __future__ import annotations

import functools
import multiprocessing
import socket
from collections.abc import Callable
from typing import Any

PATIENCE_SECONDS = 3.0


def is_forked(process: Any) -> bool:
    return (process._start_method or multiprocessing.get_start_method()) == "fork"


def start_guarded(start: Callable[[Any], None], process: Any) -> None:
    """`start` is multiprocessing's own."""
    before, patience = dict(vars(process)), PATIENCE_SECONDS
    while not _comes_alive(start, process, patience):
        process.kill()
        process.join()
        vars(process).update(before)
        patience *= 2


def _comes_alive(start: Callable[[Any], None], process: Any, patience: float) -> bool:
    """The child does nothing until it is answered, so one that is merely slow can be killed too."""
    ours, theirs = socket.socketpair()
    loop = process._target

    @functools.wraps(loop)
    def report_then_loop(*args: Any) -> None:
        ours.close()
        with theirs:
            theirs.settimeout(None)
            theirs.send(b"?")
            theirs.recv(1)
        loop(*args)

    process._target = report_then_loop
    with ours:
        with theirs:
            start(process)
        ours.settimeout(patience)
        try:
            if ours.recv(1):  # If the child has died, the loader says so.
                ours.send(b"!")
        except TimeoutError:
            return False
    return True

"""Connect one rank's debugger to the user's terminal, through two files in the attempt's folder.

The rank may be on another node, and the run directory is all that it is sure to share with the command.
"""

from __future__ import annotations

import contextlib
import os
import select
import sys
import termios
import threading
import tty
from collections.abc import Iterator
from typing import BinaryIO

from resumer.rundir import files
from resumer.rundir.layout import AttemptDir

ENV_TERMINAL = "RESUMER_TERMINAL"
"""Set if a command shows the run: its terminal's lines and columns."""
OPENS = "resumer: the debugger opens\n"
"""In a rank's log: all that follows was on the terminal."""
POLL_SECONDS = 0.02
_SCREEN = "terminal-screen"
_KEYS = "terminal-keys"
_END_OF_FILE = b"\x04"


def _opener(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _append(file: BinaryIO, data: bytes) -> None:
    file.write(data)
    os.fsync(file.fileno())


def _read_new(file: BinaryIO) -> bytes:
    files.refresh(file.fileno())
    return file.read() or b""


def claim(attempt: AttemptDir) -> bool:
    """Give this rank the terminal as its stdin, stdout and stderr. Return False if another rank has it."""
    try:
        keys = open(attempt.path / _KEYS, "x+b", buffering=0, opener=_opener)  # noqa: SIM115
    except FileExistsError:
        return False
    screen = open(attempt.path / _SCREEN, "ab", buffering=0, opener=_opener)  # noqa: SIM115
    outer, inner = os.openpty()
    os.environ["LINES"], os.environ["COLUMNS"] = os.environ[ENV_TERMINAL].split()
    log = os.dup(1)
    print(OPENS, end="", flush=True)
    for descriptor in (0, 1, 2):
        os.dup2(inner, descriptor)

    def relay() -> None:
        while True:
            if select.select([outer], [], [], POLL_SECONDS)[0]:
                shown = os.read(outer, 65536)
                _append(screen, shown)
                os.write(log, shown.replace(b"\r\n", b"\n"))
            os.write(outer, _read_new(keys))

    threading.Thread(target=relay, name="resumer-terminal", daemon=True).start()
    return True


def is_claimed(attempt: AttemptDir) -> bool:
    return files.exists_now(attempt.path / _SCREEN)


def serve(attempt: AttemptDir) -> Iterator[None]:
    """Pass keys to the rank and its output to stdout, once for each item. Ctrl-C stays with the command."""
    with (
        _keys_as_typed(),
        open(attempt.path / _KEYS, "ab", buffering=0) as keys,
        open(attempt.path / _SCREEN, "rb", buffering=0) as screen,
    ):
        has_ended = False
        while True:
            if select.select([] if has_ended else [0], [], [], POLL_SECONDS)[0]:
                typed = os.read(0, 4096)
                has_ended = not typed
                _append(keys, typed)
            shown = _read_new(screen)
            if has_ended and shown:  # Each new prompt has to hear of it.
                _append(keys, _END_OF_FILE)
            sys.stdout.buffer.write(shown)
            sys.stdout.flush()
            yield


@contextlib.contextmanager
def _keys_as_typed() -> Iterator[None]:
    if not os.isatty(0):
        yield
        return
    before = termios.tcgetattr(0)
    tty.setcbreak(0, termios.TCSANOW)
    try:
        yield
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, before)

"""Bring a rank to the user's terminal: its output over all attempts, and its debugger.

The debugger goes through two files in the attempt's folder. The rank may be on another node, and the run directory is
all that it is sure to share with the command.
"""

from __future__ import annotations

import codecs
import contextlib
import os
import select
import sys
import termios
import threading
import tty
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from resumer.rundir import files
from resumer.rundir.layout import AttemptDir, RunDir

_CHUNK = 1024**2

ENV_TERMINAL = "RESUMER_TERMINAL"
"""Set if a command shows the run: its terminal's lines and columns."""
OPENS = "resumer: the debugger opens\n"
"""In a rank's log: all that follows was on the terminal."""
POLL_SECONDS = 0.02
_SCREEN = "terminal-screen"
_KEYS = "terminal-keys"
_END_OF_FILE = b"\x04"


class LogReader:
    """Reads a rank's output over all attempts, from the start or as it grows."""

    def __init__(self, run: RunDir, rank: int = 0, first: int = 1, last: int | None = None) -> None:
        self.run = run
        self.rank = rank
        self.number = first
        self.last = last
        self._offset: int | None = None
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._line_open = False

    def read(self) -> Iterator[str]:
        """Yield what is new since the last call."""
        numbers = [n for n in self.run.attempt_numbers() if self.number <= n <= (self.last or n)]
        for number in numbers:
            attempt = self.run.attempt(number)
            record = attempt.record()  # Before the log, so that an attempt that has ended is read whole.
            if self._offset is None or number != self.number:
                self.number = number
                self._offset = 0
                yield self._note(f"attempt {number}")
            path = attempt.rank_log(self.rank)
            if self.rank == 0 and attempt.command_log.exists():
                path = attempt.command_log
            yield from self._new_text(path)
            if record and record.ended is not None:
                at = "" if record.end_step is None else f" at step {record.end_step}"
                told = record.error and record.error[-200:] in files.tail(path)
                yield self._note(f"attempt {number} ended{at}: {record.reason}")
                if record.error and not told:
                    yield record.error + "\n"
                self.number = number + 1
                self._offset = None

    def _note(self, text: str) -> str:
        start = "\n" if self._line_open else ""
        self._line_open = False
        return f"{start}--- {text} ---\n"

    def _new_text(self, path: Path) -> Iterator[str]:
        try:
            file = files.open_plain(path)
        except FileNotFoundError:
            return
        with file:
            file.seek(self._offset or 0)
            while data := file.read(_CHUNK):
                self._offset = file.tell()
                self._line_open = not data.endswith(b"\n")
                yield self._decoder.decode(data)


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

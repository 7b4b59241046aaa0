"""Read a rank's output over all attempts, as it grows."""

from __future__ import annotations

import codecs
from collections.abc import Iterator
from pathlib import Path

from resumer.rundir import files
from resumer.rundir.layout import RunDir

_CHUNK = 1024**2


class LogReader:
    """Covers the attempts from `first` to `last`, and remembers how far it has read."""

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

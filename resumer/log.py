"""resumer's own messages in the logs of ranks and of the lead."""

from __future__ import annotations

import logging
import sys


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        record.label = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        return super().formatMessage(record)


class _Stderr(logging.StreamHandler):  # type: ignore[type-arg]
    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr  # Scripts and trackers replace it.
        super().emit(record)


def show_times() -> None:
    """Put the time in each message. That is for the lead, whose log covers all attempts."""
    _handler.setFormatter(_Formatter("resumer: %(asctime)s %(label)s%(message)s", "%F %T"))


_handler = _Stderr()
_handler.setFormatter(_Formatter("resumer: %(label)s%(message)s"))

log = logging.getLogger("resumer")
log.addHandler(_handler)
log.setLevel(logging.INFO)
log.propagate = False  # A script that configures the root logger would print each message twice.

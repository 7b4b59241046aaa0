"""Signals as something to `select` on. A handler only notes the signal: the main loop acts on it."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Sequence


class SignalQueue:
    def __init__(self, numbers: Sequence[int]) -> None:
        self._received: list[int] = []
        self._wake, writer = os.pipe()
        os.set_blocking(self._wake, False)
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        for number in numbers:
            signal.signal(number, lambda number, _: self._received.append(number))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)

    def fileno(self) -> int:
        return self._wake

    def take(self) -> list[int]:
        with contextlib.suppress(BlockingIOError):
            os.read(self._wake, 4096)
        return [self._received.pop(0) for _ in range(len(self._received))]

"""Stop signals in a rank. The handler only sets a flag."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from resumer.ipc.processes import STOP_SIGNALS
from resumer.ipc.status_page import RankStatus, Slot


class StopFlag:
    def __init__(self, page: RankStatus, warn: Callable[[str], None]) -> None:
        self.page, self.warn = page, warn
        self._theirs: dict[int, Any] = {}
        self._handler = self._handle
        self._calling = False
        if threading.current_thread() is not threading.main_thread():
            warn("resumer.start was not called on the main thread, so a signal ends this rank with no save.")
        self.rearm(first=True)
        page[Slot.ARMED] = 1

    @property
    def raised(self) -> bool:
        return bool(self.page[Slot.SIGNAL] or self.page[Slot.STOP])

    def rearm(self, first: bool = False) -> None:
        """Take the signals back from a handler that the script installed. It is still called, after ours."""
        for number in STOP_SIGNALS:
            current = signal.getsignal(number)
            if current is not self._handler and threading.current_thread() is threading.main_thread():
                if callable(current):
                    self._theirs[number] = current
                    self.warn(
                        f"the script has its own handler for {number.name}. It is called, and then the run saves "
                        "and stops. If it exits, the work since the last checkpoint is done again."
                    )
                signal.signal(number, self._handler)
        if first:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.page[Slot.SIGNAL] = number
        if number in self._theirs and not self._calling:  # Theirs may call ours in turn.
            self._calling = True
            try:
                self._theirs[number](number, frame)
            finally:
                self._calling = False

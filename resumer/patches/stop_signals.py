"""Catch the stop signals in a rank. The handler only sets a flag, and children that the script forks do not keep it.

In a loop, a handler of the script's own is called only after the save. What it sets belongs to this attempt.
"""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from resumer.cpython import frames, statements
from resumer.ipc.processes import STOP_SIGNALS
from resumer.ipc.status_page import STOPPED_STATUS, RankStatus, Slot
from resumer.patches import base


class Stop(SystemExit):
    """Leaves the script when the run has stopped. If a bare `except` swallows it, the next line raises another.

    Otherwise the script would go on, and record the result of a training that is not over.
    """

    def __init__(self) -> None:
        super().__init__(STOPPED_STATUS)

    def __del__(self) -> None:
        caught = self.__traceback__  # It begins at the last frame that it has reached.
        if caught is None or sys.is_finalizing():
            return
        frame: FrameType | None = caught.tb_frame
        if statements.catches_everything(caught.tb_frame.f_code.co_filename, caught.tb_lineno):
            while frame:
                if frames.is_script(frame):
                    frame.f_trace = _stop_again
                    sys.settrace(lambda *_: None)
                frame = frame.f_back


def _stop_again(frame: FrameType, event: str, argument: object) -> Any:
    if event == "line":
        raise Stop
    return _stop_again


class StopFlag:
    """Tell whether this rank was told to stop, by a signal or by its supervisor."""

    def __init__(self, page: RankStatus, warn: Callable[[str], None]) -> None:
        self.page = page
        self.warn = warn
        self.seen_by_script = False
        """A handler of the script's own has been called for it."""
        self.submitit_handler: Any = None
        """submitit's handler, which requeues the job."""
        self._replaced: dict[signal.Signals, Any] = {}
        self._handler = self._handle
        self._calling = False
        self._held: list[int] | None = None
        self._forking = threading.local()

    @property
    def raised(self) -> bool:
        return self.page.stopping

    def install(self) -> base.Undo:
        """Take the stop signals over, and tell the supervisor that this rank now saves on one."""
        if threading.current_thread() is not threading.main_thread():
            self.warn(
                "resumer.start was not called on the main thread, so a signal ends this rank with no save."
            )
        self.rearm()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        # Blocked across the fork, a signal that is sent to the child at once waits for the child's own handler.
        os.register_at_fork(before=self._block, after_in_parent=self._unblock, after_in_child=self._in_child)
        self.page[Slot.ARMED] = 1
        return self._undo

    def rearm(self) -> None:
        """Take the signals back from a handler that the script installed. It is still called, after ours."""
        for number in STOP_SIGNALS:
            current = signal.getsignal(number)
            if current is not self._handler and threading.current_thread() is threading.main_thread():
                if getattr(current, "__module__", "").startswith("submitit."):
                    # It would end the process at once. It is called after the save instead.
                    if number != signal.SIGTERM:
                        self.submitit_handler = current
                    current = signal.SIG_DFL
                self._replaced[number] = signal.SIG_DFL if current is None else current
                signal.signal(number, self._handler)

    def hold(self) -> None:
        """Put off the calls to the script's own handlers until `release`."""
        self._held = self._held or []

    def release(self) -> None:
        """Make the calls that were put off, and put off no more."""
        held = self._held or []
        self._held = None
        for number in dict.fromkeys(held):
            self._call_previous(number, sys._getframe(1))

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # With none replaced this is a forked child, and a handler of the script's has passed the signal on.
        if self._replaced:
            self.page[Slot.SIGNAL] = number
        if self._held is None:
            self._call_previous(number, frame)
        else:
            self._held.append(number)

    def _call_previous(self, number: int, frame: FrameType | None) -> None:
        previous = self._replaced.get(signal.Signals(number))
        if callable(previous) and not self._calling:  # The script's handler may call ours in turn.
            self._calling = True
            self.seen_by_script = True
            try:
                previous(number, frame)
            finally:
                self._calling = False

    def _undo(self, *, in_child: bool = False) -> None:
        replaced = self._replaced
        self._replaced = {}
        for number, previous in replaced.items():
            if signal.getsignal(number) is self._handler:
                # Slurm sends the time-limit warning, which resumer asked for, to the script's children too.
                is_warning = in_child and number != signal.SIGTERM and previous == signal.SIG_DFL
                signal.signal(number, (lambda *_: None) if is_warning else previous)

    def _block(self) -> None:
        self._forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS if self._replaced else ())

    def _unblock(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._forking.mask)

    def _in_child(self) -> None:
        self._undo(in_child=True)
        self._unblock()
